"""State as JSON and arrays, and back into the objects that hold it."""

import datetime
import enum
import functools
import random
import sys
from collections import Counter, deque
from dataclasses import dataclass, field
from pathlib import Path
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from .arrays import digest_of_array, is_array
from .kinds import is_a, is_keras, is_own_class, is_surroundings, is_variable, package_of

Arrays = dict[str, Any]
#: Stands for a value that needs no saving here. A restore leaves the script's own in place.
ELSEWHERE = {"elsewhere": None}
# A restore can put these kinds of value only into an object that the script has created again.
_NEEDS_OBJECT = ("unsaved", "generator", "variables", "fields", "subclass")
_COLLECTIONS = {"list": list, "tuple": tuple, "set": set, "deque": deque}
# Keras and TensorFlow wrap the lists and dictionaries that a layer holds.
_PLAIN_COLLECTIONS = ("builtins", "keras", "tf_keras", "tensorflow")
_CODE = (type, FunctionType, MethodType, BuiltinFunctionType, ModuleType, functools.partial)


def read_variable(variable: Any) -> Any:
    array = np.array(variable.numpy())
    return array if array.dtype.isbuiltin == 1 else array.astype(np.float32)  # .npz has no bfloat16


def assign_variable(variable: Any, array: Any) -> None:
    variable.assign(array.astype(np.asarray(variable.numpy()).dtype))


def is_generator(value: Any) -> bool:
    """Whether it is a random generator of Python, NumPy, TensorFlow or Keras."""
    if isinstance(value, random.Random):
        return not isinstance(value, random.SystemRandom)
    if package_of(value) in ("numpy", "tensorflow"):
        return is_a(value, "Generator", "RandomState")
    return is_keras(value, "SeedGenerator")


def is_trial(value: Any) -> bool:
    return package_of(value) == "optuna" and is_a(value, "Trial")


@dataclass
class Encoder:
    """Turns values into JSON, in which an array stands by its digest."""

    #: The ids of the objects that are saved elsewhere.
    elsewhere: set[int] = field(default_factory=set)
    #: The arrays that were there before the training, by id. A restore fills those in place.
    originals: dict[int, Any] = field(default_factory=dict)
    is_before_training: bool = False
    arrays: Arrays = field(default_factory=dict)
    _within: set[int] = field(default_factory=set)

    def encode(self, value: Any) -> Any:
        if isinstance(value, np.generic):
            value = value.item()
        if value is None or type(value) in (bool, int, float, str):
            return value
        if id(value) in self.elsewhere or id(value) in self._within or is_a(value, "SymbolicTensor"):
            return ELSEWHERE
        self._within.add(id(value))
        try:
            return self._encode_object(value)
        finally:
            self._within.remove(id(value))

    def _encode_object(self, value: Any) -> Any:
        if is_variable(value):
            return (
                ELSEWHERE if "string" in str(value.dtype) else self._array("variable", read_variable(value))
            )
        if isinstance(value, np.ndarray):
            if self.is_before_training:
                self.originals[id(value)] = value
            return self._array("filled" if id(value) in self.originals else "array", value)
        if isinstance(value, datetime.datetime):
            return {"time": value.isoformat()}
        if isinstance(value, datetime.timedelta):
            return {"seconds": value.total_seconds()}
        if is_a(value, "EagerTensor") and is_array(value) and value.dtype.is_numpy_compatible:
            return self._array("tensor", np.asarray(value))
        if is_generator(value):
            return {"generator": self.encode(_generator_state(value))}
        if is_trial(value):
            trials = value.study.get_trials(deepcopy=False)
            return {"trial": self.encode(trials[value.number].intermediate_values)}
        if is_keras(value, "Layer", "Metric", "Optimizer", "BaseOptimizer"):
            return {"variables": self.encode(variables_of(value))}
        if isinstance(value, (dict, *_COLLECTIONS.values())):
            encoded = self._collection(value)
            return encoded if package_of(value) in _PLAIN_COLLECTIONS else self._instance(value, encoded)
        if is_keras(value, "Callback") or is_surroundings(value) or isinstance(value, _CODE):
            return ELSEWHERE
        if isinstance(value, Path):
            return {"path": str(value)}
        if is_own_class(type(value)) and hasattr(value, "__dict__") and not isinstance(value, enum.Enum):
            return self._instance(value, {"fields": self.encode(vars(value))})
        # The content shows whether the training has changed or replaced it.
        return {"unsaved": digest_of_array(value) if is_array(value) else id(value)}

    def _collection(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {"dict": [[self.encode(key), self.encode(item)] for key, item in list(value.items())]}
        name = next(name for name, kind in _COLLECTIONS.items() if isinstance(value, kind))
        return {name: [self.encode(item) for item in list(value)]}

    def _instance(self, value: Any, encoded: Any) -> Any:
        """Names the class where a restore can create the object, such as a record of each epoch."""
        kind: Any = type(value)
        name = [kind.__module__, kind.__name__]
        can_create = hasattr(kind, "_make") or ("fields" in encoded and kind.__new__ is object.__new__)
        if can_create and _class_named(*name) is kind:
            return {"instance": [name, encoded.get("fields", encoded)]}
        return encoded if "fields" in encoded else {"subclass": encoded}

    def _array(self, kind: str, array: Any) -> Any:
        if array.dtype.hasobject or array.dtype.kind == "V":
            return {"unsaved": digest_of_array(array)}
        self.arrays[key := digest_of_array(array) + "s" * (not array.shape)] = array
        return {kind: key}


def restore(held: Any, encoded: Any, arrays: Arrays) -> Any:
    """Returns the saved value. It changes `held` in place where it can, since the script may share that."""
    if not isinstance(encoded, dict):
        return encoded
    ((kind, content),) = encoded.items()
    if kind in ("array", "filled", "tensor", "variable"):
        return _restore_array(held, kind, arrays[content])
    if kind == "instance":
        return _restore_instance(held, _class_named(*content[0]), content[1], arrays)
    if kind == "subclass":
        return restore(held, content, arrays)
    if kind == "path":
        return Path(content)
    if kind == "time":
        return datetime.datetime.fromisoformat(content)
    if kind == "seconds":
        return datetime.timedelta(seconds=content)
    if kind == "dict":
        old = held if isinstance(held, dict) else {}
        keys = [restore(None, key, arrays) for key, _ in content]
        new = {key: restore(old.get(key), item, arrays) for key, (_, item) in zip(keys, content, strict=True)}
        for key in old.keys() - new.keys():
            del old[key]
        old.update({key: item for key, item in new.items() if key not in old or old[key] is not item})
        return old
    if kind in _COLLECTIONS:
        return _restore_collection(held, _COLLECTIONS[kind], content, arrays)
    if kind == "generator" and is_generator(held):
        _set_generator_state(held, content, arrays)
    elif kind == "trial" and is_trial(held):
        for step, value in restore(None, content, arrays).items():
            held.report(value, step)
    elif kind == "variables" and hasattr(held, "variables"):
        if is_keras(held, "Metric") or getattr(held, "built", False):
            restore(variables_of(held), content, arrays)
    elif kind == "fields" and hasattr(held, "__dict__"):
        restore(vars(held), content, arrays)
    return held


def gaps_in(encoded: Any) -> Counter[str]:
    """Counts the parts that a restore cannot create."""
    found: Counter[str] = Counter()
    if isinstance(encoded, dict):
        ((kind, content),) = encoded.items()
        if kind in _NEEDS_OBJECT:
            found[f"{kind} {content if kind == 'unsaved' else ''}"] += 1
        encoded = [content]
    for part in encoded if isinstance(encoded, list) else ():
        if isinstance(part, dict | list):
            found.update(gaps_in(part))
    return found


def _class_named(module: str, name: str) -> Any:
    return getattr(sys.modules.get(module), name, None)


def _restore_instance(held: Any, kind: Any, content: Any, arrays: Arrays) -> Any:
    if hasattr(kind, "_make"):
        items = restore(held, content, arrays)
        return items if type(items) is kind else kind._make(items)
    instance = held if type(held) is kind else object.__new__(kind)
    restore(vars(instance), content, arrays)
    return instance


def _restore_array(held: Any, kind: str, array: Any) -> Any:
    if is_variable(held):
        assign_variable(held, array)
        return held
    if kind in ("tensor", "variable"):
        import tensorflow as tf

        return tf.constant(array) if kind == "tensor" else tf.Variable(array, trainable=False)
    is_alike = isinstance(held, np.ndarray) and (held.shape, held.dtype) == (array.shape, array.dtype)
    if kind == "filled" and is_alike:
        if held.flags.writeable:
            held[...] = array
        return held
    return array.copy()


def _restore_collection(held: Any, kind: Any, content: list[Any], arrays: Arrays) -> Any:
    old = list(held) if isinstance(held, kind) else []
    items = [restore(old[i] if i < len(old) else None, item, arrays) for i, item in enumerate(content)]
    if not isinstance(held, kind):
        return kind(items)
    if len(old) == len(items) and all(before is item for before, item in zip(old, items, strict=True)):
        return held
    if kind is tuple:
        return held._make(items) if hasattr(held, "_make") else tuple(items)
    held.clear()
    (held.update if kind is set else held.extend)(items)
    return held


def variables_of(owner: Any) -> list[Any]:
    try:
        return list(owner.variables() if callable(owner.variables) else owner.variables)
    except ValueError:  # tf-keras, for a model that is not built yet
        return []


def _generator_state(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.state


def _set_generator_state(generator: Any, content: Any, arrays: Arrays) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(restore(None, content, arrays))
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(restore(None, content, arrays))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = restore(None, content, arrays)
    else:
        restore(generator.state, content, arrays)
