"""Makes the project's own packages editable, and notes what their packaging files declare."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from urllib.parse import unquote

from trainrig.cluster import poetry
from trainrig.cluster.lock_files import with_marker
from trainrig.cluster.project_files import ProjectFiles
from trainrig.cluster.pyproject import Package, extras_of
from trainrig.images.requirements import NEEDS, PLACE, Line, LocalPath, directive, lines, rewrite
from trainrig.inventories.errors import TrainrigError


def with_own_packages(files: ProjectFiles, requirements: Mapping[str, str]) -> dict[str, str]:
    """What is noted goes at the end of the main file."""
    own = _OwnPackages(files)
    texts = rewrite(requirements, own.convert)
    declared = [Line(text, "") for text in own.added]
    added = [*own.added, *_exact_addresses(list(lines(texts)), declared)]
    texts[next(iter(texts))] += "".join(f"{text}\n" for text in dict.fromkeys(added))
    return texts


def _exact_addresses(given: Sequence[Line], declared: Sequence[Line]) -> Iterator[str]:
    """A locked or exported address has its commit, and the one that a package declares may have moved on."""
    addresses = [line for line in given if line.package and "://" in line.text and not line.is_note]
    locked = {line.package for line in addresses if line.is_locked}
    for line in addresses:
        if line.is_locked or line.package in {each.package for each in declared} - locked:
            same = (each for each in (*given, *declared) if each.package == line.package)
            extras = ",".join(sorted({name for each in same for name in extras_of(each.text)}))
            address = line.text.partition("@")[2].strip()
            yield directive("override", f"{line.package}{extras and f'[{extras}]'} @ {address}")


def path_in_project(local: LocalPath, project: Path) -> str | None:
    """Freezes and exports write the project's own folders as absolute addresses."""
    path = local.path
    if path.startswith("file:"):
        path = unquote(re.sub(r"^file:(//(localhost)?)?", "", path))
    if posixpath.isabs(path):
        path = os.path.relpath(os.path.realpath(path), project)
    path = posixpath.normpath(path)
    return None if f"{path}/".startswith("../") or "${" in path else path


class _OwnPackages:
    def __init__(self, files: ProjectFiles) -> None:
        self._files = files
        self._seen: set[tuple[str, str]] = set()
        self.added: list[str] = []

    def convert(self, line: Line) -> str | None:
        """Returns the new text of a line that installs from the project."""
        if not (local := line.local) or (path := path_in_project(local, self._files.root)) is None:
            return None
        files, package, editable = self._files, Package(self._files, path), False
        is_archive = path in files and files.source(path).is_file()
        if is_archive:
            self.added.append(files.digest([path]))
        elif any(package.path(name) in files for name in ("pyproject.toml", "setup.py")):
            editable = local.editable or package.can_be_editable
            self._note(package, local.extras, line.marker)
        else:
            raise TrainrigError(
                f"{line.place} names {path}, but no package there is among the files that are sent.",
                "Check the path, `git submodule update --init`, and your .gitignore and .trainrigignore.",
            )
        if line.is_note and (is_archive or package.get("tool", "uv", "package") is False):
            return ""
        where = path if path == "." else f"./{path}"
        text = with_marker(f"{'-e ' if editable else ''}{where}{local.extras}", line.marker)
        # uv sees a conflict where one package declares as a copy what is installed as editable.
        if editable and (line.is_note or (line.is_locked and path != ".")):
            self.added.append(directive("override", text))
        return f"{text}{PLACE}{line.place}"

    def _note(self, package: Package, extras: str, marker: str) -> None:
        if (package.folder, extras) in self._seen:
            return
        self._seen.add((package.folder, extras))
        self.added += package.build_directives()
        # The dependencies of a package that only some machines get are left for uv to find.
        if marker:
            return
        self.added += (*package.python_range(), *poetry.python_range(package))
        read = poetry.dependencies if package.uses_poetry else Package.dependencies
        for line in read(package, extras_of(extras)):
            if line.text:
                note = Line(NEEDS + line.raw, line.place)
                self.added.append(note.raw if (converted := self.convert(note)) is None else converted)
