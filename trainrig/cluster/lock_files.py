"""Turns pylock.toml, and uv's locks through their export to it, into pinned lines."""

from __future__ import annotations

import json
import os
import posixpath
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import unquote

from trainrig.cluster.project_files import parse_toml, run_uv
from trainrig.cluster.pyproject import Package, Script
from trainrig.images.requirements import (
    PLACE,
    TENSORFLOW_PACKAGES,
    Constraint,
    Line,
    canonical,
    directive,
    is_pypi,
)
from trainrig.inventories.errors import TrainrigError

Table = Mapping[str, Any]
_UNHASHED = re.compile(r'^(?: +|sdist = )\{ (?:url|path) = "[^"]*"(?!.*hash = )', re.M)
_NO_HASH = f"sha256:{'0' * 64}"
_CHOICE = re.compile(
    r"""extra *(?P<operator>[=!]=) *["'](?P<extra>[^"']*)["']"""
    r"""|["'](?P<name>[^"']*)["'] +(?P<negated>not +)?in +(?:extras|dependency_groups)"""
)


class LockFile:
    """A lock in TOML, and the line on which it names each package."""

    def __init__(self, package: Package, name: str) -> None:
        self.package, self.path = package, package.path(name)
        text = package.files.read(self.path)
        self.toml = parse_toml(text, self.path)
        rows = enumerate(text.splitlines(), 1)
        self._numbers = {canonical(row[8:-1]): number for number, row in rows if row.startswith('name = "')}

    def place(self, name: str = "") -> str:
        return f"{PLACE}{self.path}:{self._numbers.get(canonical(name), 1)}"


def for_choices(marker: str, chosen: Collection[str]) -> str:
    """Replaces each test for an extra or group by one that is always true, or never."""

    def answer(match: re.Match[str]) -> str:
        is_chosen = canonical(match["extra"] or match["name"] or "") in chosen
        holds = is_chosen != bool(match["negated"] or match["operator"] == "!=")
        return f'os_name {"!=" if holds else "=="} "none"'

    return _CHOICE.sub(answer, marker)


def with_marker(text: str, marker: str) -> str:
    return f"{text} ; {marker}" if marker else text


def with_hashes(text: str, hashes: Iterable[str]) -> str:
    return " ".join([text, *(f"--hash={each}" for each in hashes)])


def git_address(url: str, revision: str | None, subdirectory: str | None) -> str:
    url = re.sub(r"^([\w.-]+@[\w.-]+):", r"ssh://\1/", url.removeprefix("git+"))
    return in_subdirectory(f"git+{url}@{revision}" if revision else f"git+{url}", subdirectory)


def in_subdirectory(url: str, subdirectory: str | None) -> str:
    return f"{url}#subdirectory={subdirectory}" if subdirectory else url


def from_index(requirement: str, marker: str, index: Table) -> str:
    """Returns the directive that lets only `index` serve a requirement."""
    return directive("from", requirement, marker, json.dumps(index, sort_keys=True))


def read_pylock(package: Package, name: str, chosen: Sequence[str]) -> Iterator[str]:
    lock = LockFile(package, name)
    if not str(lock.toml.get("lock-version")).startswith("1."):
        raise TrainrigError(f"{lock.path} has no `lock-version` of 1.", "Export it again.")
    defaults = {canonical(group) for group in lock.toml.get("default-groups", ())} - {"dev"}
    yield from _limits(lock, "environments")
    yield from _pinned(lock, lock.toml, {*defaults, *chosen})


def read_uv_lock(package: Package, name: str, flags: Sequence[str]) -> Iterator[str]:
    """This needs no network, and never changes the lock."""
    lock = LockFile(package, name)
    flags = [*flags, "--script", package.manifest] if isinstance(package, Script) else flags
    # The export would download each file for which the index gave no hash.
    hashed = _UNHASHED.sub(rf'\g<0>, hash = "{_NO_HASH}"', package.files.read(lock.path))
    with TemporaryDirectory(prefix="trainrig-export-") as scratch:
        top = Path(scratch).resolve()
        folder = top / package.folder
        members = (path for path in package.files.code.files if path.endswith("/pyproject.toml"))
        for path in (package.path(package.manifest), *members):
            (top / path).parent.mkdir(parents=True, exist_ok=True)
            (top / path).write_text(package.files.read(path), "utf-8")
        (folder / name).write_text(hashed, "utf-8")
        always = ("--frozen", "--offline", "--no-cache", "--format", "pylock.toml")
        done = run_uv("export", *always, *flags, cwd=folder, timeout=120)
    if done.returncode:
        raise TrainrigError(f"uv cannot read {lock.path}:\n{done.stderr.strip()}", "Run `uv lock`.")
    exported = done.stdout.replace(f'"{top.as_uri()}/', f'"{os.path.relpath(top, folder)}/')
    yield from _limits(lock, "supported-markers")
    yield from _pinned(lock, parse_toml(exported, lock.path), ())


def _limits(lock: LockFile, platforms_key: str) -> Iterator[str]:
    if wanted := lock.toml.get("requires-python"):
        yield directive("python", wanted) + lock.place()
    if markers := lock.toml.get(platforms_key):
        yield directive("only", " or ".join(f"({marker})" for marker in markers)) + lock.place()


def _pinned(lock: LockFile, pylock: Table, chosen: Collection[str]) -> Iterator[str]:
    for entry in pylock.get("packages", ()):
        marker = for_choices(entry.get("marker", ""), chosen)
        yield from (text + lock.place(entry["name"]) for text in _entry_lines(lock, entry, marker))


def _entry_lines(lock: LockFile, entry: Table, marker: str) -> Iterator[str]:
    name = canonical(entry["name"])
    if git := entry.get("vcs"):
        address = git_address(git["url"], git["commit-id"], git.get("subdirectory"))
        yield with_marker(f"{name} @ {address}", marker)
        return
    if folder := entry.get("directory"):
        yield with_marker(f"{'-e ' if folder.get('editable') else ''}{_path(lock, folder['path'])}", marker)
        return
    files = [*entry.get("wheels", ()), *filter(None, (entry.get("sdist"), entry.get("archive")))]
    hashes = [f"{kind}:{value}" for file in files for kind, value in file.get("hashes", {}).items()]
    hashes = [] if _NO_HASH in hashes else hashes
    addresses = [file.get("url") or file["path"] for file in files]
    index = entry.get("index", "")
    # The stack's own packages are matched by version, because it may hold another build of them.
    in_stack = name in TENSORFLOW_PACKAGES or name.startswith("nvidia-")
    if "archive" in entry or (len(files) == 1 and not index and not in_stack):
        address = in_subdirectory(addresses[0], files[0].get("subdirectory"))
        if "://" in address:
            yield with_hashes(with_marker(f"{name} @ {address}", marker), hashes)
        else:
            yield with_marker(_path(lock, address), marker)
        return
    pin = f"{name}=={entry['version']}"
    yield with_hashes(with_marker(pin, marker), hashes)
    if addresses and not addresses[0].startswith("http"):
        yield f"--find-links {posixpath.dirname(unquote(addresses[0])) or '.'}"
    elif index and not is_pypi(index):
        yield from_index(pin, marker, _declared_index(lock.package, index))


def _path(lock: LockFile, path: str) -> str:
    return posixpath.join(".", lock.package.path(path))


def _declared_index(package: Package, url: str) -> Table:
    """The project's entry for an index has its format and its name, by which uv finds the login."""
    settings = package.uv_settings
    flat = [{"url": each, "format": "flat"} for each in settings.get("find-links", ())]
    for index in (*settings.get("index", ()), *flat):
        if re.sub(r"//[^/]*@", "//", index["url"]).rstrip("/") == url.rstrip("/"):
            return {key: index[key] for key in ("name", "url", "format") if key in index}
    return {"url": url}


def refuse_stale_lock(declared: Iterable[Line], locked: Sequence[Line], lock: str, command: str) -> None:
    """A requirement with a marker is passed over, because it may rightly be missing from the lock."""
    for line in declared:
        if not line.package or line.marker:
            continue
        limit = Constraint(line.package, line.specifier, line.place)
        pins = [each.specifier.removeprefix("==") for each in locked if each.package == line.package]
        if not any(not pin or limit.allows(pin) for pin in pins):
            raise TrainrigError(
                f"{lock} is out of date: {line.place} asks for {line.text}, and it has "
                f"{', '.join(pins) or 'no such package'}.",
                f"Run `{command}`.",
            )
