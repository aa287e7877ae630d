"""The `trainrig` command."""

from __future__ import annotations

import gc
import sys
from importlib import import_module
from types import ModuleType


def main() -> None:
    gc.set_threshold(50_000)  # Imports make next to no garbage.
    _import_invoke()
    from fabric import Config, Executor

    from trainrig.cli.program import Program
    from trainrig.tasks import ns

    Program(
        name="trainrig", binary="trainrig", namespace=ns, executor_class=Executor, config_class=Config
    ).run()


def _import_invoke() -> None:
    """Two thirds of its import go to its test double and its YAML parser. Those now load on first use."""
    mock, yaml = _Deferred("unittest.mock"), _Deferred("invoke.vendor.yaml")
    vars(mock)["Mock"] = lambda **keywords: import_module("unittest.mock").Mock(**keywords)
    deferred = {module.__name__: module for module in (mock, yaml) if module.__name__ not in sys.modules}
    sys.modules.update(deferred)
    try:
        import_module("invoke")
    finally:
        for name, module in deferred.items():
            if sys.modules.get(name) is module:
                del sys.modules[name]


class _Deferred(ModuleType):
    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):
            raise AttributeError(name)
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]
        return getattr(import_module(self.__name__), name)
