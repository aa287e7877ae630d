"""Values that replace an inventory file's own, from `--set KEY=VALUE` or the Python API.

Keys are dotted, like `machines.count` and `job.env.NAME`. Values become the text, lists and mappings that the
file would hold, so they pass the same checks. None removes the file's value.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import timedelta
from typing import Any, Literal, get_origin

from trainrig.inventories.document import Bare, means_nothing, parse_document
from trainrig.inventories.errors import InventoryError
from trainrig.inventories.schema import ALTERNATIVES, Inventory, Section

Key = tuple[str, ...]
_Kind = Literal["mapping", "list", "scalar", "entry"]


def parse_override(text: str) -> tuple[str, object]:
    """The key and value of `KEY=VALUE`. The value is plain JSON, so it can be stored.

    Brackets make a list or mapping only for a key that takes one, and `job.env.NAME` is always as typed.
    """
    key, equals, value = text.partition("=")
    if not equals or not (key := key.strip()):
        raise InventoryError(f"The override '{text}' is not KEY=VALUE.", "Write it like machines.count=2.")
    kind, source = _resolve(key)[1], f"override {key}"
    if kind == "entry":
        return key, value
    if kind != "scalar" and value.lstrip().startswith(("[", "{")):
        return key, _with_nones(key, parse_document(value, source).value)
    if value.startswith(("'", '"')):
        # A command line may merely begin with a quoted word.
        with suppress(InventoryError):
            if isinstance(unquoted := parse_document(value, source).value or "", str):
                return key, str(unquoted)
    return key, _with_nones(key, Bare(value))


def format_override(key: str, value: object) -> str:
    """The `KEY=VALUE` that `parse_override` reads as this key and value."""
    plain = f"{key}={'' if value is None else value}"
    if isinstance(value, str | None) and parse_override(plain) == (key, value):
        return plain
    return f"{key}={json.dumps(value, ensure_ascii=False)}"


def as_json(overrides: Mapping[str, object]) -> dict[str, Any]:
    """The same overrides, with numbers, paths and the like as the text that a file would hold."""
    return {key: _as_text(key, value) for key, value in overrides.items()}


def apply_overrides(values: Any, overrides: Mapping[str, object]) -> tuple[Any, list[Key]]:
    """A copy of a document's values with the overrides in place, and the keys that they set."""
    changes = dict(_flattened(as_json(overrides)))
    for one, other, _ in ALTERNATIVES:
        # Choosing by `gpu` replaces the file's choice by `type`, and so on.
        for given, rival in ((one, other), (other, one)):
            if changes.get(("machines", given)):
                values = _with_value(values, ("machines", rival), Bare(""))
    for key, value in changes.items():
        is_entry = _resolve(".".join(key))[1] == "entry"
        values = _with_value(values, key, Bare("") if value is None and not is_entry else value)
    return values, list(changes)


def _resolve(dotted: str) -> tuple[Key, _Kind]:
    """The parts of a key, and what it takes. The name of a mapping's entry may itself hold dots."""
    section: type[Section] = Inventory
    parents: Key = ()
    while True:
        name, dot, rest = dotted.partition(".")
        inner, field = section.subsection(name), section.model_fields.get(name)
        origin = get_origin(field.annotation) if field else None
        if inner and dot:
            section, parents, dotted = inner, (*parents, name), rest
        elif origin is dict and dot:
            return (*parents, name, rest), "entry"
        elif inner or origin is dict:
            return (*parents, name), "mapping"
        else:
            return (*parents, dotted), "list" if origin is tuple else "scalar"


def _with_nones(key: str, value: Any) -> object:
    if isinstance(value, dict):
        return {str(name): _with_nones(f"{key}.{name}", item) for name, item in value.items()}
    return None if means_nothing(value) and _resolve(key)[1] != "entry" else _as_text(key, value)


def _as_text(key: str, value: object) -> Any:
    if value is None:
        return None
    if isinstance(value, Mapping):
        return {str(name): _as_text(key, item) for name, item in value.items()}
    is_array = hasattr(value, "ndim") and value.ndim > 0
    if isinstance(value, Iterable) and (isinstance(value, list | tuple | range) or is_array):
        return [_as_text(key, item) for item in value]
    if isinstance(value, timedelta):
        return f"{value.total_seconds():f}s"
    if isinstance(value, str | int | float | os.PathLike) or hasattr(value, "__float__"):
        return str(value)
    raise InventoryError(f"override {key}: a {type(value).__name__} is not an inventory value.")


def _flattened(overrides: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[Key, Any]]:
    """A mapping sets the keys that it names and leaves the file's others."""
    for name, value in overrides.items():
        key, kind = _resolve(prefix + name)
        if kind == "mapping" and isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield key, value


def _with_value(values: Any, key: Key, value: Any) -> Any:
    """Copies on the way down, because YAML aliases share their mappings."""
    if not key:
        return value
    values = {} if means_nothing(values) else values
    if not isinstance(values, dict):
        return values  # The file's own mistake, which the schema reports.
    changed = {**values, key[0]: _with_value(values.get(key[0], {}), key[1:], value)}
    return {name: item for name, item in changed.items() if item is not None}
