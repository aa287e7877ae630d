"""What uv is given to install the user's requirements, on a host and in the check before renting."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from trainrig.images.requirements import (
    LOCK_FILE,
    PLACE,
    Line,
    canonical,
    directives,
    is_pypi,
    lines,
    rewrite,
)

_OVERRIDES = ".trainrig/overrides.txt"
_INDEX_URL = re.compile(r"(?:-i|--index-url)[\s=]*(\S+)")


@dataclass(frozen=True)
class UvInputs:
    files: Mapping[str, str]
    """The texts to write into a folder of their own, by path."""
    requirements: tuple[str, ...]
    """The paths in that folder to install."""
    overrides: str | None
    sources: tuple[str, ...]
    """The paths in the project to install."""
    flags: tuple[str, ...]
    index_strategy: str
    """Empty where the project's own settings for uv decide."""
    has_own_index: bool
    build_settings: str
    """The text of a uv.toml that gives single packages variables for their builds."""


def uv_inputs(requirements: Mapping[str, str]) -> UvInputs:
    def words(kind: str) -> list[list[str]]:
        return [found for found, _ in directives(requirements, kind)]

    main = next(iter(requirements))
    name = main.rpartition("/")[2]
    is_converted = bool(LOCK_FILE.fullmatch(name)) or name.endswith((".toml", ".py", "setup.cfg"))
    # uv tells a file's format by its name.
    first = f"{main}.txt" if is_converted else main
    files = {first if path == main else path: text for path, text in rewrite(requirements, _plain).items()}
    if overrides := words("override"):
        files[_OVERRIDES] = "".join(f"{text}\n" for (text,) in overrides)
    projects = [json.loads(text) for (text,) in words("project")]
    projects += [_project_with_indexes(tied)] if (tied := words("from")) else []
    manifests = {f".trainrig/{n}/pyproject.toml": _document(tables) for n, tables in enumerate(projects)}
    variables: dict[str, dict[str, str]] = {}
    for package, variable, value in words("build"):
        variables.setdefault(package, {})[variable] = value
    urls = [found[1] for line in lines(requirements) if (found := _INDEX_URL.fullmatch(line.text))]
    # pip weighs all indexes together, where uv takes the first that has the package.
    (strategy,) = next(iter(words("strategy")), ["" if is_converted else "unsafe-best-match"])
    return UvInputs(
        files=files | manifests,
        requirements=(first, *manifests),
        overrides=_OVERRIDES if overrides else None,
        sources=tuple(path for (path,) in words("source")),
        flags=tuple(flag for flags in words("uv") for flag in flags),
        index_strategy=strategy,
        has_own_index=bool(words("own-index")) or not all(map(is_pypi, urls)),
        build_settings=_document({"extra-build-variables": variables}) if variables else "",
    )


def _plain(line: Line) -> str | None:
    """Drops directives, whose addresses would otherwise pass for requirements of their own."""
    return "" if line.raw.startswith("#: ") else line.raw.partition(PLACE)[0] if PLACE in line.raw else None


def _project_with_indexes(tied: list[list[str]]) -> dict[str, Any]:
    """A requirements file cannot tie a package to an index, so a project depends on those packages."""
    indexes: dict[str, dict[str, Any]] = {}
    sources: dict[str, dict[str, list[str]]] = {}
    for requirement, marker, text in tied:
        index = json.loads(text)
        name = re.sub(r"[^A-Za-z0-9._-]", "-", index.get("name", f"index-{len(indexes)}"))
        name = indexes.setdefault(index["url"], {**index, "name": name, "explicit": True})["name"]
        sources.setdefault(canonical(requirement.partition("==")[0]), {}).setdefault(name, []).append(marker)
    project = {
        "name": "trainrig-requirements",
        "version": "0",
        "dependencies": [f"{text} ; {marker}" if marker else text for text, marker, _ in tied],
    }

    def source(index: str, markers: list[str]) -> dict[str, str]:
        either = " or ".join(f"({marker})" for marker in markers)
        return {"index": index, "marker": either} if all(markers) else {"index": index}

    by_package = {name: [source(*each) for each in used.items()] for name, used in sources.items()}
    settings = {"uv": {"index": list(indexes.values()), "sources": by_package}}
    return {"project": project, "tool": settings}


def _document(tables: Mapping[str, object]) -> str:
    return "".join(f"{key} = {_toml(value)}\n" for key, value in tables.items())


def _toml(value: object) -> str:
    """Writes a value inline. TOML's strings and booleans are JSON's."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_toml(key)} = {_toml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_toml, value))}]"
    return json.dumps(value, ensure_ascii=False)
