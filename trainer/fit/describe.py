"""A digest of everything that an object's behaviour depends on: its class, code, settings and data.

It leaves out what differs between two runs of one script: addresses, automatic names and clock readings.
On its way it collects the places where the script keeps state outside the model's variables.
"""

import datetime
import enum
import functools
import hashlib
import os
import re
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from types import CellType, CodeType, FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any

import numpy as np

from .arrays import digest_of_array, digest_of_files, is_array, portable_text
from .kinds import is_a, is_keras, is_own_class, is_own_file, is_surroundings, is_variable, names_in
from .layers import KERAS_KINDS, own_attributes, settings_of
from .pipelines import PythonCall, UnseededSplit, parts_of_pipeline
from .process import CLOCKS_AT_START
from .values import is_generator

_PLAIN = (bool, int, float, complex, range, slice, np.dtype, enum.Enum, re.Pattern, type(None))
_CLASS_BOOKKEEPING = re.compile(r"__(?!call__|getitem__|len__|iter__|next__)\w+__|_abc_impl")
_TEXT_TYPE = re.compile("string|object|^str|[<|][US]")


class Unknown(Exception):
    """The object depends on something that cannot be compared between attempts."""


@dataclass(frozen=True)
class Place:
    """A global, an attribute or a variable of a closure."""

    name: str
    holder: dict[str, Any] | CellType

    def get(self) -> Any:
        return self.holder.get(self.name) if isinstance(self.holder, dict) else _content(self.holder)

    def set(self, value: Any) -> None:
        if isinstance(self.holder, dict):
            self.holder[self.name] = value
        else:
            self.holder.cell_contents = value


class Description:
    def __init__(self, known: set[int]) -> None:
        """`known` has the ids of the objects that another description covers."""
        self._digest, self._known = hashlib.sha256(), known
        self._seen: dict[int, tuple[int, Any]] = {}
        self.places: list[Place] = []
        self.generators: list[Any] = []
        self.runs_python = False

    def of(self, value: Any) -> str:
        try:
            self.add(value)
        except RecursionError:
            raise Unknown("objects that are nested too deeply") from None
        return self._digest.hexdigest()[:24]

    def add(self, value: Any) -> None:
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        if isinstance(value, str | bytes):
            self.add_text(value)
        elif _is_clock_reading(value):
            self.write("a time")
        elif isinstance(value, _PLAIN):
            self.write(value)
        elif isinstance(value, tuple):
            self._add_items(value)
        elif id(value) in self._seen:
            self.write(f"seen {self._seen[id(value)][0]}")
        else:
            self._seen[id(value)] = len(self._seen), value
            self._add_object(value)

    def write(self, fact: object) -> None:
        self._digest.update(ascii(fact).encode() + b";")

    def add_text(self, text: str | bytes) -> None:
        self.write(portable_text(text))

    def add_array(self, array: Any) -> None:
        self.write(digest_of_array(array))

    def add_keras_object(self, value: Any) -> None:
        self._add_class(type(value))
        self.add(settings_of(value))
        self.places += [Place(name, vars(value)) for name in own_attributes(value)]

    def add_foreign(self, value: Any) -> None:
        """Adds an object of a library that we know nothing about."""
        if hasattr(value, "__dict__"):
            self.add(vars(value))

    def _add_object(self, value: Any) -> None:
        if is_variable(value):
            self.write(tuple(value.shape))
            if id(value) not in self._known:
                self._add_variable(value)
        elif id(value) in self._known:
            self.write(type(value).__name__)
        elif is_generator(value):
            self.generators.append(value)
        elif (parts := parts_of_pipeline(value)) is not None:
            self.add(parts)
        elif isinstance(value, Mapping):
            self._add_items(list(value.items()))
        elif isinstance(value, list | deque):
            self._add_items(list(value))
        elif isinstance(value, set | frozenset):
            self._add_items(sorted(value, key=ascii))
        elif isinstance(value, type):
            self._add_class(value)
        elif is_keras(value, *KERAS_KINDS):
            self.add_keras_object(value)
        elif is_a(value, "KerasTensor"):
            self.write(tuple(value.shape))
        elif is_array(value):
            self.add_array(value)
        else:
            self._add_code_or_instance(value)

    def _add_variable(self, variable: Any) -> None:
        if "seed_generator_state" in variable.name:
            self.generators.append(variable)
        else:
            self.add_array(variable.numpy())

    def _add_items(self, items: Any) -> None:
        self.write(len(items))
        for item in items:
            self.add(item)

    def _add_code_or_instance(self, value: Any) -> None:
        if isinstance(value, FunctionType):
            self._add_function(value)
        elif isinstance(value, PythonCall):
            self.runs_python = True
            self.add(value.function)
        elif isinstance(value, UnseededSplit):
            self.add_foreign(value)
        elif isinstance(value, MethodType):
            self.add((value.__func__, value.__self__))
        elif isinstance(value, functools.partial):
            self.add((value.func, value.args, value.keywords))
        elif isinstance(value, staticmethod | classmethod | property):
            self.add(value.fget if isinstance(value, property) else value.__func__)
        elif isinstance(value, CodeType):
            self.write((value.co_code, value.co_names))
            self.add(value.co_consts)
        elif isinstance(value, GeneratorType):
            self._add_generator(value)
        elif isinstance(value, ModuleType) or is_a(value, "builtin_function_or_method", "ufunc"):
            self.write(value.__name__)
        elif is_a(value, "PolymorphicFunction", "GenericFunction"):
            self.add(value.python_function)
        elif is_a(value, "IOBase"):
            self.add(name if isinstance(name := getattr(value, "name", None), str) else None)
        else:
            self._add_class(type(value))
            if is_own_class(type(value)) or is_a(value, "Namespace", "SimpleNamespace"):
                slots = {name: getattr(value, name, None) for name in getattr(value, "__slots__", ())}
                self.add((slots, getattr(value, "__dict__", None)))
            elif not is_surroundings(value):
                self.add_foreign(value)

    def _add_class(self, kind: type) -> None:
        self.write(kind.__qualname__)
        for base in filter(is_own_class, kind.__mro__):
            self.add(
                {name: each for name, each in vars(base).items() if not _CLASS_BOOKKEEPING.fullmatch(name)}
            )

    def _add_function(self, function: FunctionType) -> None:
        code, is_own = function.__code__, is_own_file(function.__code__.co_filename)
        self.write(function.__qualname__)
        cells = [Place(*each) for each in zip(code.co_freevars, function.__closure__ or (), strict=True)]
        if is_own:
            self.add((code, function.__defaults__, function.__kwdefaults__))
            self._add_globals(code, function.__globals__)
            self.places += cells
        self.add([cell.get() for cell in cells])

    def _add_globals(self, code: CodeType, namespace: dict[str, Any]) -> None:
        for name in dict.fromkeys(names_in(code)):
            if name in namespace and not name.startswith("__"):
                self.places.append(Place(name, namespace))
                self.add(value := namespace[name])
                if isinstance(value, ModuleType) and is_own_file(getattr(value, "__file__", None)):
                    # Only the members of the script's own module that this code names.
                    self.add({each: vars(value)[each] for each in names_in(code) if each in vars(value)})

    def _add_generator(self, generator: Any) -> None:
        """Reads its code and its variables, and never advances it."""
        self.runs_python = True
        self.add(generator.gi_code)
        if frame := generator.gi_frame:
            self.add((frame.f_lasti, dict(frame.f_locals)))
            if is_own_file(frame.f_code.co_filename):
                self._add_globals(frame.f_code, frame.f_globals)


class DataDescription(Description):
    """Also samples the files that the data names, and refuses what it cannot look into."""

    def __init__(self, known: set[int]) -> None:
        super().__init__(known)
        self._texts: list[Any] = []

    def of(self, value: Any) -> str:
        return super().of(value) + digest_of_files(self._texts)

    def add_text(self, text: str | bytes) -> None:
        super().add_text(text)
        if os.path.splitext(text)[1] or len(os.path.split(text)[0]):
            self._texts.append(text)

    def add_array(self, array: Any) -> None:
        super().add_array(array)
        if _TEXT_TYPE.search(str(getattr(array, "dtype", "object"))):
            self.write(digest_of_files(np.asarray(array).reshape(-1)))

    def add_foreign(self, value: Any) -> None:
        if isinstance(value, UnseededSplit):
            raise Unknown("a part of a data set that is shuffled without a seed")
        if is_a(value, "Queue", "SimpleQueue", "socket"):
            raise Unknown(f"a {type(value).__name__}")
        if hasattr(value, "__dict__"):
            self.add(vars(value))
            return
        try:
            # An iterator of Python's own, such as `zip`, shows its sources and position to pickle alone.
            reduced = value.__reduce_ex__(4)
        except TypeError:
            raise Unknown(f"a {type(value).__name__}") from None
        self.add(reduced[1:3])


class CallbackDescription(Description):
    """Leaves out where a callback writes its logs, which is often named after the time."""

    def add_text(self, text: str | bytes) -> None:
        self.write("a name" if re.search(r"/|\d{4}|\d\d:\d\d", ascii(text)) else text)

    def add_foreign(self, value: Any) -> None:
        """Its class is enough."""


def _content(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # It is not assigned yet.
        return None


def _is_clock_reading(value: Any) -> bool:
    if isinstance(value, datetime.datetime) and value.year >= 2000:
        value = value.timestamp()
    if not isinstance(value, float) or value == round(value, 3):
        return False
    return any(start <= value <= getattr(time, clock)() for clock, start in CLOCKS_AT_START.items())
