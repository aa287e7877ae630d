"""Finding an inventory file and checking it against the schema."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from trainrig.inventories.document import Document, Location, means_nothing, parse_document
from trainrig.inventories.encoding import decode_text
from trainrig.inventories.errors import InventoryError, did_you_mean
from trainrig.inventories.overrides import Key, apply_overrides
from trainrig.inventories.schema import PROVIDERS, Inventory, Section

MAX_BYTES = 128 * 1024
SHIPPED = Path(__file__).resolve().parent
_MAX_PROBLEMS = 8
_WANTED = {
    "bool": "true or false",
    "int": "a whole number",
    "float": "a number, like 0.60",
    "finite": "a number, like 0.60",
    "string": "one piece of text (put quotes around anything with ': ' or brackets)",
    "tuple": "a list, like [a, b]",
    "dict": "keys with values, like {key: value}",
    "model": "indented keys with values",
}


def find_inventory(name: str, project: Path) -> Path:
    """The project's `inventories/NAME.yaml`, else the shipped one."""
    known = {
        path.stem.lower(): path
        for folder in (SHIPPED, project / "inventories")
        for pattern in ("*.yml", "*.yaml")
        for path in sorted(folder.glob(pattern))
    }
    if name.lower() not in known:
        raise InventoryError(f"There is no inventory named '{name}'.", did_you_mean(name, known))
    return known[name.lower()]


def load_inventory(path: Path, overrides: Mapping[str, object] | None = None) -> Inventory:
    """`overrides` replace the file's values by dotted key. See `inventories.overrides`."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise InventoryError(f"{path}: an inventory may hold at most {MAX_BYTES // 1024} KiB")
        text = decode_text(data)
    except OSError as error:
        raise InventoryError(f"Cannot read the inventory {path}: {error.strerror}") from None
    except UnicodeError:
        raise InventoryError(f"{path}: this is not a text file", "Save it as UTF-8.") from None
    return parse_inventory(text, str(path), overrides)


def parse_inventory(
    text: str, source: str = "inventory", overrides: Mapping[str, object] | None = None
) -> Inventory:
    document = parse_document(text, source)
    values, overridden = apply_overrides(document.value or {}, overrides or {})
    try:
        return Inventory.model_validate(_without_empty_keys(values, Inventory))
    except ValidationError as error:
        problems = [_describe(problem, document, overridden) for problem in error.errors()[:_MAX_PROBLEMS]]
        raise InventoryError("\n".join(problems)) from None


def cluster_name(inventory: Inventory, project: Path) -> str:
    folder = re.sub(r"[^A-Za-z0-9._-]+", "-", project.name).strip("._-")[:40] or "project"
    return inventory.name or f"{folder}-{inventory.provider}"


def _without_empty_keys(value: Any, section: type[Section] | None) -> Any:
    """A known key with no value takes its default. In arguments and variables, `null` stays a word."""
    if section is None or not isinstance(value, dict):
        return value
    return {
        key: _without_empty_keys(item, section.subsection(key))
        for key, item in value.items()
        if not (key in section.model_fields and means_nothing(item))
    }


def _describe(problem: ErrorDetails, document: Document, overridden: list[Key]) -> str:
    location = tuple(part for part in problem["loc"] if part != "[key]")
    name = ".".join(part for part in location if isinstance(part, str))
    kind = problem["type"]
    involved = [(*location, *inner) for inner in problem.get("ctx", {}).get("locations", [()])]
    override = _override_at(involved, overridden, or_below=kind == "conflict")
    if kind == "extra_forbidden":
        detail = f"unknown key '{name}'. {_suggest_key(location, dotted=bool(override))}"
    elif kind == "missing":
        detail = f"'{name}' is missing. Add `provider:` with one of {', '.join(PROVIDERS)}."
    elif wanted := _WANTED.get(kind.split("_")[0]):
        typed = f", not '{problem['input']}'" if isinstance(problem["input"], str) else ""
        detail = f"{name or 'an inventory'} must be {wanted}{typed}."
    else:
        reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it must")
        detail = f"{name}: {reason}" if name else reason
    return f"override {override}: {detail}" if override else f"{document.place(involved[0])}: {detail}"


def _override_at(locations: list[Location], overridden: list[Key], or_below: bool) -> str | None:
    for location in locations:
        for key in overridden:
            if location[: len(key)] == key or (or_below and key[: len(location)] == location):
                return ".".join(key)
    return None


def _suggest_key(location: Location, dotted: bool) -> str:
    section: type[Section] = Inventory
    for key in location[:-1]:
        section = section.subsection(key) or section
    key = str(location[-1])
    if key in Inventory.model_fields:
        return f"Did you mean '{key}'?" if dotted else f"'{key}' belongs at the top level, with no indent."
    for name in Inventory.model_fields:
        if (other := Inventory.subsection(name)) and key in other.model_fields:
            return f"Did you mean '{name}.{key}'?" if dotted else f"'{key}' belongs under '{name}:'."
    return did_you_mean(key, section.model_fields)
