"""Turns Poetry's tables and poetry.lock, which uv does not read, into lines of a requirements file."""

from __future__ import annotations

import posixpath
from collections.abc import Collection, Iterator, Sequence
from itertools import pairwise
from typing import Any

from trainrig.cluster.lock_files import (
    LockFile,
    Table,
    for_choices,
    from_index,
    git_address,
    in_subdirectory,
    with_hashes,
    with_marker,
)
from trainrig.cluster.pyproject import Package
from trainrig.images.requirements import PLACE, PYPI_VARIABLE, Line, canonical, directive
from trainrig.inventories.errors import TrainrigError


def poetry_extras(package: Package) -> dict[str, list[str]]:
    return package.named("tool", "poetry", "extras")


def poetry_groups(package: Package) -> dict[str, Table]:
    groups = package.named("tool", "poetry", "group")
    if older := package.get("tool", "poetry", "dev-dependencies"):
        groups["dev"] = {"dependencies": {**older, **groups.get("dev", {}).get("dependencies", {})}}
    return {**{name: {} for name in package.groups}, **groups}


def python_range(package: Package) -> Iterator[str]:
    if (wanted := package.get("tool", "poetry", "dependencies", "python")) and wanted != "*":
        yield directive("python", _specifier(_parsed(package, "python", wanted).constraint)) + package.place(
            "python"
        )


def dependencies(package: Package, extras: Sequence[str], groups: Sequence[str] = ()) -> Iterator[Line]:
    """Yields those of `[project]` and of Poetry's own tables, and the index of each that names one."""
    standard = list(package.dependencies(extras, groups))
    main = {k: v for k, v in package.named("tool", "poetry", "dependencies").items() if k != "python"}
    optional = {canonical(name) for extra in extras for name in poetry_extras(package).get(extra, ())}
    # Where `[project]` lists the dependencies, Poetry's table only says more about them.
    only_adds = bool(package.get("project", "dependencies"))
    tables = [(main, only_adds)]
    tables += [(poetry_groups(package)[group].get("dependencies", {}), False) for group in groups]
    replaced, texts = set(), []
    for table, only_adds in tables:
        for name, value in table.items():
            listed = [line for line in standard if line.package == canonical(name)]
            for entry in value if isinstance(value, list) else [value]:
                entry = entry if isinstance(entry, dict) else {"version": entry}
                is_wanted = not only_adds and (not entry.get("optional") or canonical(name) in optional)
                for marker in [line.marker for line in listed] or ([""] if is_wanted else []):
                    texts += [each + package.place(name) for each in _lines(package, name, entry, marker)]
                if "path" in entry:
                    replaced.add(canonical(name))
    yield from (line for line in standard if line.package not in replaced)
    yield from (Line(text, text.partition(PLACE)[2]) for text in texts)


def _parsed(package: Package, name: str, entry: str | Table) -> Any:
    from poetry.core.factory import Factory

    try:
        return Factory.create_dependency(name, entry)
    except (ValueError, TypeError, AttributeError) as error:
        raise TrainrigError(
            f"{package.place(name).removeprefix(PLACE)}: {error}", "`poetry check` finds such mistakes."
        ) from None


def _specifier(constraint: Any) -> str:
    """Writes Poetry's `^`, `~` and `||` as pip does. A gap between two ranges is left out by series."""
    from poetry.core.constraints.version import Version, VersionRange, parse_constraint

    if isinstance(constraint, Version):
        return f"=={constraint}"
    if "||" not in (text := "" if constraint.is_any() else str(constraint)):
        return text
    first, last = constraint.ranges[0], constraint.ranges[-1]
    parts = [str(VersionRange(first.min, last.max, first.include_min, last.include_max))]
    for below, above in pairwise(constraint.ranges):
        if below.max == above.min:
            parts.append(f"!={below.max}")
        for major in range(below.max.major, above.min.major + 1):
            is_used = constraint.allows_any(parse_constraint(f"~{major}"))
            for series in [f"{major}.{minor}" for minor in range(100)] if is_used else [str(major)]:
                if not constraint.allows_any(parse_constraint(f"~{series}")):
                    parts.append(f"!={series}.*")
    return ",".join(part for part in parts if part != "*")


def _lines(package: Package, name: str, entry: Table, outer_marker: str) -> Iterator[str]:
    limits = {key: entry[key] for key in ("python", "platform", "markers") if key in entry}
    parsed = _parsed(package, name, {"version": entry.get("version", "*"), **limits})
    markers = filter(None, (outer_marker, "" if parsed.marker.is_any() else str(parsed.marker)))
    marker = " and ".join(f"({each})" for each in markers)
    extras = f"[{','.join(entry['extras'])}]" if entry.get("extras") else ""
    if path := entry.get("path") or entry.get("file"):
        yield with_marker(posixpath.join(".", package.path(path)) + extras, marker)
    elif "git" in entry:
        revision = entry.get("rev") or entry.get("tag") or entry.get("branch")
        address = git_address(entry["git"], revision, entry.get("subdirectory"))
        yield with_marker(f"{name}{extras} @ {address}", marker)
    elif "url" in entry:
        yield with_marker(
            f"{name}{extras} @ {in_subdirectory(entry['url'], entry.get('subdirectory'))}", marker
        )
    else:
        yield with_marker(f"{name}{extras}{_specifier(parsed.constraint)}", marker)
        if (source := entry.get("source", "pypi")).lower() != "pypi":
            yield from_index(name, marker, _source(package, source))


def _source(package: Package, name: str) -> Table:
    for source in package.get("tool", "poetry", "source") or ():
        if source["name"].lower() == name.lower():
            return {"name": source["name"], "url": source["url"]}
    raise TrainrigError(
        f"{package.path(package.manifest)} has no source named '{name}'.", "Add it with `poetry source add`."
    )


def index_options(package: Package) -> Iterator[str]:
    """Poetry weighs its primary sources together, in place of PyPI, and only then tries the others."""
    primary, later = [], []
    for source in package.get("tool", "poetry", "source") or ():
        priority = source.get("priority", "secondary" if source.get("secondary") else "primary")
        url = source.get("url", f"${{{PYPI_VARIABLE}}}")
        if priority in ("primary", "default"):
            primary.append(url)
        elif priority != "explicit":
            later.append(url)
    if primary or later:
        *first, last = *(primary or [f"${{{PYPI_VARIABLE}}}"]), *later
        yield from (f"--extra-index-url {url}" for url in first)
        yield f"--index-url {last}"
        yield directive("strategy", "unsafe-first-match" if later else "unsafe-best-match")


def has_markers(lock: LockFile) -> bool:
    """Since Poetry 2, the lock itself says for which groups, extras and machines each package is."""
    return all("groups" in entry for entry in lock.toml.get("package", ()))


def locked(lock: LockFile, extras: Sequence[str], groups: Sequence[str]) -> Iterator[str]:
    for entry in lock.toml.get("package", ()):
        if not (used := [group for group in entry["groups"] if canonical(group) in ("main", *groups)]):
            continue
        given = entry.get("markers", "")
        markers = [given.get(group, "") if isinstance(given, dict) else given for group in used]
        marker = " or ".join(f"({each})" for each in dict.fromkeys(markers)) if all(markers) else ""
        yield from _pinned(lock, entry, for_choices(marker, extras))


def locked_limits(lock: LockFile, wanted: Collection[str]) -> Iterator[str]:
    """Yields the versions in a lock of Poetry 1, for the packages that those in `wanted` can lead to."""
    names = list(wanted)
    for name in names:
        entries = [entry for entry in lock.toml["package"] if canonical(entry["name"]) == name]
        if len(entries) > 1:
            raise TrainrigError(
                f"{lock.path} has several versions of {name}, and does not say which machine gets which.",
                "Run `poetry lock` with Poetry 2, which keeps the versions. Or run "
                "`poetry export --output requirements.txt` with Poetry 1, and name that file.",
            )
        for entry in entries:
            names += sorted({canonical(each) for each in entry.get("dependencies", ())} - set(names))
            yield from (text for text in _pinned(lock, entry, "") if not text.startswith(("#", ".", "/")))


def _pinned(lock: LockFile, entry: Table, marker: str) -> Iterator[str]:
    name, source, place = canonical(entry["name"]), entry.get("source", {}), lock.place(entry["name"])
    kind, subdirectory = source.get("type"), source.get("subdirectory")
    hashes = [file["hash"] for file in entry.get("files", ())]
    if kind in ("directory", "file"):
        yield with_marker(posixpath.join(".", lock.package.path(source["url"])), marker) + place
    elif kind == "git":
        address = git_address(source["url"], source["resolved_reference"], subdirectory)
        yield with_marker(f"{name} @ {address}", marker) + place
    elif kind == "url":
        address = in_subdirectory(source["url"], subdirectory)
        yield with_hashes(with_marker(f"{name} @ {address}", marker), hashes) + place
    else:
        pin = f"{name}=={entry['version']}"
        yield with_hashes(with_marker(pin, marker), hashes) + place
        if kind == "legacy":
            yield from_index(pin, marker, {"name": source["reference"], "url": source["url"]}) + place
