"""Telling objects apart without importing their libraries, and the script's own code from a library's."""

import functools
import re
import site
import sys
import sysconfig
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

_LIBRARY_FOLDERS = ("<frozen", sysconfig.get_path("stdlib"), *site.getsitepackages())
# Keras and TensorFlow may also lie in a source checkout, or in a folder on PYTHONPATH.
_LIBRARY_PATH = re.compile(r"-packages/|/(tf_)?keras/src/|/tensorflow/python/")
_SURROUNDINGS = frozenset(
    {"_thread", "threading", "logging", "concurrent", "multiprocessing", "weakref", "tqdm", "tensorflow"}
    | {"optuna", "keras_tuner", "wandb", "mlflow", "matplotlib", "rich", "IPython", "_io", "_csv", "csv"}
)


def is_a(value: Any, *names: str) -> bool:
    """Whether the value's class, or one of its bases, has one of these names."""
    return not _class_names(type(value)).isdisjoint(names)  # type: ignore[arg-type]


def package_of(value: Any) -> str:
    return str(type(value).__module__).partition(".")[0]


def is_surroundings(value: Any) -> bool:
    """Whether it connects a script to files, screens or services, and holds nothing that is trained."""
    return package_of(value) in _SURROUNDINGS


def is_keras(value: Any, *names: str) -> bool:
    """Like `is_a`, for classes of Keras 3 or tf-keras."""
    return any(
        kind.__name__ in names and kind.__module__.startswith(("keras.", "tf_keras."))
        for kind in type(value).__mro__
    )


def is_variable(value: Any) -> bool:
    return hasattr(type(value), "assign") and hasattr(type(value), "numpy")


def is_own_file(path: str | None) -> bool:
    return path is not None and not path.startswith(_LIBRARY_FOLDERS) and not _LIBRARY_PATH.search(path)


def is_own_class(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return kind.__module__ == "__main__" or is_own_file(file)


def names_in(code: CodeType) -> Iterator[str]:
    """Yields the globals and attributes that the code and its nested functions use."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from names_in(constant)


def own_attribute_names(kind: type) -> set[str]:
    """Returns the names that the script's own methods of this class use."""
    methods = [each for base in filter(is_own_class, kind.__mro__) for each in vars(base).values()]
    return {name for each in methods if isinstance(each, FunctionType) for name in names_in(each.__code__)}


@functools.lru_cache(1024)
def _class_names(kind: type) -> frozenset[str]:
    return frozenset(base.__name__ for base in kind.__mro__)
