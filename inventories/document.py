"""YAML read as plain text, lists and mappings, with a line number for each value.

Scalars stay strings, so none of YAML's guesses (2.20, no, 0755, 12:30) can change a meaning.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.reader import ReaderError

from trainrig.inventories.errors import InventoryError

MAX_DEPTH = 12
MAX_VALUES = 10_000

Location = tuple[str | int, ...]


class Bare(str):
    """A scalar typed without quotes, which may therefore mean "nothing" (empty, ~ or null)."""


def means_nothing(value: object) -> bool:
    return isinstance(value, Bare) and value in ("", "~", "null", "Null", "NULL")


@dataclass
class Document:
    source: str
    value: Any = None
    lines: dict[Location, int] = field(default_factory=dict)

    def place(self, location: Location) -> str:
        """File and line of the nearest part of `location` that the file holds."""
        while location and location not in self.lines:
            location = location[:-1]
        return f"{self.source}:{self.lines.get(location, 1)}"


def parse_document(text: str, source: str) -> Document:
    try:
        return _Builder(_shallow_events(text, source), Document(source)).build()
    except ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise InventoryError(f"{source}:{line}: a control character is not allowed", "Remove it.") from None
    except MarkedYAMLError as error:
        raise _syntax_error(error, text, source) from None


def _shallow_events(text: str, source: str) -> Iterator[Any]:
    parser = YAML(typ="base", pure=True)
    for event in parser.parse(text):
        # The scanner looks ahead through open brackets, at a cost that grows with their square.
        if parser.scanner.flow_level > MAX_DEPTH:
            raise InventoryError(f"{source}:{event.start_mark.line + 1}: nested over {MAX_DEPTH} levels deep")
        yield event


def _syntax_error(error: MarkedYAMLError, text: str, source: str) -> InventoryError:
    lines = text.split("\n")
    mark = error.problem_mark
    if "\t" in lines[min(mark.line, len(lines) - 1)]:
        return InventoryError(f"{source}:{mark.line + 1}: YAML allows no tab here", "Replace it with spaces.")
    for number, line in enumerate(lines[: mark.line + 1]):
        if ":\xa0" in line or (number >= mark.line - 1 and "\xa0" in line):
            problem = f"{source}:{number + 1}: this line holds a no-break space, as pasted text can"
            return InventoryError(problem, "Replace it with a plain space.")
    began = f" ({error.context} from line {error.context_mark.line + 1})" if error.context_mark else ""
    return InventoryError(
        f"{source}:{mark.line + 1}: {error.problem}{began}",
        "Check the indentation and brackets, and put quotes around values that hold ': ', '#' or '{'.",
    )


class _Builder:
    def __init__(self, stream: Iterator[Any], document: Document) -> None:
        self._stream = stream
        self._document = document
        self._anchors: dict[str, tuple[Any, int]] = {}
        self._values = 0

    def build(self) -> Document:
        for event in self._stream:
            if isinstance(event, events.DocumentStartEvent):
                value = self._node(next(self._stream), ())
                if value == "":
                    continue
                if self._document.value is not None:
                    raise self._error(event, "a second document starts here", "Keep one inventory a file.")
                self._document.value = value
        return self._document

    def _node(self, event: Any, location: Location) -> Any:
        self._document.lines.setdefault(location, event.start_mark.line + 1)
        if len(location) > MAX_DEPTH:
            raise self._error(event, f"nested over {MAX_DEPTH} levels deep")
        if isinstance(event, events.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._error(event, f"no anchor is named '{event.anchor}'", "For text, use quotes.")
            value, size = self._anchors[event.anchor]
            self._count(event, size)
            return value
        if event.tag not in (None, "tag:yaml.org,2002:str"):
            raise self._error(event, "a value that starts with '!' is a YAML tag", "Put quotes around it.")
        before = self._values
        self._count(event, 1)
        if isinstance(event, events.ScalarEvent):
            value = event.value if event.style else Bare(event.value)
        elif isinstance(event, events.SequenceStartEvent):
            value = [self._node(item, (*location, i)) for i, item in enumerate(self._until_end())]
        else:
            value = self._mapping(location)
        if event.anchor:
            self._anchors[event.anchor] = (value, self._values - before)
        return value

    def _mapping(self, location: Location) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for event in self._until_end():
            if not isinstance(event, events.ScalarEvent):
                raise self._error(event, "a key must be plain text", "Put quotes around it.")
            key = event.value
            if key in own:
                first = self._document.lines[(*location, key)]
                raise self._error(event, f"'{key}' is already set on line {first}", "Keep one of the two.")
            self._document.lines[(*location, key)] = event.start_mark.line + 1
            value = self._node(next(self._stream), (*location, key))
            if key != "<<" or event.style:
                own[key] = value
                continue
            for base in value if isinstance(value, list) else [value]:
                if not isinstance(base, dict):
                    raise self._error(event, "'<<' merges mappings only")
                merged = {**base, **merged}
        return {**merged, **own}

    def _until_end(self) -> Iterator[Any]:
        while not isinstance(event := next(self._stream), events.CollectionEndEvent):
            yield event

    def _count(self, event: Any, values: int) -> None:
        self._values += values
        if self._values > MAX_VALUES:
            raise self._error(event, f"over {MAX_VALUES:,} values, counting each use of an alias")

    def _error(self, event: Any, message: str, remedy: str = "") -> InventoryError:
        return InventoryError(f"{self._document.source}:{event.start_mark.line + 1}: {message}", remedy)
