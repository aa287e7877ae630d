"""The wire format: typed messages as JSON, in frames of a header and a block of bytes."""

from __future__ import annotations

import json

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping
    from typing import Any, ClassVar

    from typing_extensions import Self, dataclass_transform

    Json = dict[str, Any]
    Frame = tuple[Json, bytes]
else:

    def dataclass_transform(**_):
        return lambda cls: cls


BANNER = b"\0trainrig-agent\0"
BLOCK = 1 << 20
_MAX_PART = 1 << 28
_TYPE_KEY = "\0"  # No file name or variable name can hold this character.
_TYPES: dict[str, type[Message]] = {}
_SECRET_FIELDS = ("secrets", "private_key", "token", "addresses")


class AgentError(Exception):
    """A request failed, for a reason that the user should read."""


@dataclass_transform(frozen_default=True)
class Message:
    """A frozen dataclass that can cross the wire. Importing `dataclasses` would slow every agent start."""

    _fields: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        cls._fields = (*cls._fields, *cls.__annotations__)
        _TYPES[cls.__name__] = cls

    def __init__(self, *values: object, **named: object) -> None:
        cls, own = type(self), vars(self)
        own.update(zip(cls._fields, values))
        if len(values) == len(cls._fields) and not named:
            return
        for name in cls._fields[len(values) :]:
            own[name] = named.pop(name) if name in named else getattr(cls, name)
        if named or len(values) > len(cls._fields):
            raise TypeError(f"{cls.__name__} has no field {next(iter(named), len(values))}")

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        """From a flat JSON file. Keys that another version added are ignored."""
        return cls(**{name: record[name] for name in cls._fields if name in record})

    def updated(self, **changes: object) -> Self:
        return type(self)(**{**vars(self), **changes})

    def to_record(self) -> Json:
        return dict(vars(self))

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(tuple(vars(self).values()))

    def __repr__(self) -> str:
        shown = (f"{name}={value!r}" for name, value in vars(self).items() if name not in _SECRET_FIELDS)
        return f"{type(self).__name__}({', '.join(shown)})"


def _tagged(message: Message) -> Json:
    return {_TYPE_KEY: type(message).__name__, **vars(message)}


def _untagged(fields: Json) -> object:
    return _TYPES[fields.pop(_TYPE_KEY)](**fields) if _TYPE_KEY in fields else fields


dumps = json.JSONEncoder(separators=(",", ":"), default=_tagged).encode
loads = json.JSONDecoder(object_hook=_untagged).decode


def encode(header: Json, block: bytes = b"") -> bytes:
    text = dumps(header).encode()
    return len(text).to_bytes(4, "big") + len(block).to_bytes(4, "big") + text + block


def read_frame(read_exactly: Callable[[int], bytes]) -> Frame:
    lengths = read_exactly(8)
    sizes = int.from_bytes(lengths[:4], "big"), int.from_bytes(lengths[4:], "big")
    if max(sizes) > _MAX_PART:
        raise EOFError("the stream holds something other than frames")
    return loads(read_exactly(sizes[0]).decode()), read_exactly(sizes[1])
