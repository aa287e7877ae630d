"""Seeds each library and wraps `Model.fit` as soon as the script has imported it, and imports none for it."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

from . import seeds
from .settings import is_automatic, set_variables


def _wrap(keras: ModuleType) -> None:
    if hasattr(keras, "Model"):
        from .wrapper import wrap

        wrap(keras)


_AFTER_IMPORT: dict[str, Callable[[ModuleType], None]] = {
    "numpy.random": seeds.seed_numpy,
    "tensorflow.python.framework.random_seed": seeds.seed_tensorflow,
    "keras": _wrap,
    "tf_keras": _wrap,
}


def install() -> None:
    if is_automatic():
        seeds.seed_python()
    sys.meta_path.insert(0, _Finder())
    for name, prepare in _AFTER_IMPORT.items():
        if name in sys.modules:
            prepare(sys.modules[name])


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name == "tensorflow" and is_automatic():
            set_variables()
        if name not in _AFTER_IMPORT or not (spec := PathFinder.find_spec(name, path)) or not spec.loader:
            return None
        execute = spec.loader.exec_module

        def execute_and_prepare(module: ModuleType) -> None:
            execute(module)
            _AFTER_IMPORT[name](module)

        spec.loader.exec_module = execute_and_prepare  # type: ignore[method-assign]
        return spec
