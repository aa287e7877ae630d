"""Reads `stack.requirements`, in whichever format, into the requirements files that hosts install."""

from __future__ import annotations

import os
import posixpath
import re
import subprocess
from collections.abc import Iterator, Mapping
from pathlib import Path
from urllib.parse import unquote

from trainrig.cluster.pyproject import Package, ProjectFiles
from trainrig.images.requirements import PLACE, Line, LocalPath, canonical, lines, rewrite, split_lines
from trainrig.inventories.errors import TrainrigError
from trainrig.inventories.schema import Inventory
from trainrig.remote.sync.tree import Tree, scan_project

_INCLUDE = re.compile(r"^\s*(?:-[rc]|--requirement|--constraint)[\s=]*(?!\w+://)([^#\n]+?)\s*(?:#|$)", re.M)
EXPORTS = {
    "poetry.lock": "poetry export --output requirements.txt",
    "pdm.lock": "pdm export --output requirements.txt",
    "Pipfile": "pipenv requirements > requirements.txt",
    "Pipfile.lock": "pipenv requirements > requirements.txt",
}


def read_requirements(inventory: Inventory, project: Path, code: Tree | None = None) -> dict[str, str]:
    """The main file first, then those that it includes. See `images.requirements` for what is added."""
    if not (main := inventory.stack.requirements):
        return {}
    files = ProjectFiles(project, code or scan_project(project))
    folder, name = posixpath.split(main)
    package = Package(files, folder or ".")
    if name in EXPORTS:
        raise TrainrigError(
            f"`stack.requirements` is {main}, which uv cannot install.",
            f"Run `{EXPORTS[name]}`, and name that file.",
        )
    if name not in ("pyproject.toml", "uv.lock"):
        return _OwnPackages(files, _with_includes(files, main)).expand()
    files.read(main)
    if not package.is_installable and not package.get("project") and name != "uv.lock":
        raise TrainrigError(
            f"{main} has no [project] table, so uv finds no dependencies in it.",
            f"Name a requirements file instead. With Poetry, run `{EXPORTS['poetry.lock']}`.",
        )
    locked = list(_export_lock(package)) if name == "uv.lock" else []
    own = (
        [f"-e ./{package.folder}{PLACE}{package.path('pyproject.toml')}:1"] if package.is_installable else []
    )
    return _OwnPackages(files, {main: "".join(f"{line}\n" for line in locked)}).expand(package, *own)


def run_uv(*arguments: str, cwd: Path, timeout: float, **variables: str) -> subprocess.CompletedProcess[str]:
    from uv import find_uv_bin

    command = [find_uv_bin(), "--no-python-downloads", "--color", "never", *arguments]
    env = {**os.environ, "UV_SYSTEM_CERTS": "1", "UV_NO_WRAP": "1", **variables}
    return subprocess.run(
        command, cwd=cwd, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=timeout
    )


def path_in_project(local: LocalPath, project: Path) -> str | None:
    """Freezes and exports write the project's own folders as absolute addresses."""
    path = local.path
    if path.startswith("file:"):
        path = unquote(re.sub(r"^file:(//(localhost)?)?", "", path))
    if posixpath.isabs(path):
        path = os.path.relpath(os.path.realpath(path), project)
    path = posixpath.normpath(path)
    return None if f"{path}/".startswith("../") or "${" in path else path


def _with_includes(files: ProjectFiles, main: str) -> dict[str, str]:
    texts: dict[str, str] = {}
    pending = [main]
    while pending:
        if (path := posixpath.normpath(pending.pop(0))) in texts:
            continue
        if path.startswith(("/", "../")):
            raise TrainrigError(f"The requirements include {path}, outside the project.", "Move it inside.")
        texts[path] = files.read(path)
        pending += [posixpath.join(posixpath.dirname(path), name) for name in _INCLUDE.findall(texts[path])]
    return texts


def _export_lock(package: Package) -> Iterator[str]:
    """Every locked package but the `dev` group's. This needs no network, and never changes the lock."""
    lock = package.path("uv.lock")
    flags = ("--frozen", "--offline", "--no-cache", "--no-dev", "--no-header", "--no-annotate")
    folder = package.files.source(lock).parent
    done = run_uv("export", *flags, "--emit-index-url", "--emit-find-links", cwd=folder, timeout=120)
    if done.returncode:
        raise TrainrigError(f"uv cannot read {lock}:\n{done.stderr.strip()}", "Run `uv lock`.")
    rows = enumerate(package.files.read(lock).splitlines(), 1)
    numbers = {canonical(row[8:-1]): number for number, row in rows if row.startswith('name = "')}
    for line in split_lines(lock, done.stdout):
        text = " ".join(line.raw.replace("\\\n", " ").split())
        if line.local:
            text = _path_line(line, line.local, package.path(line.local.path), line.local.editable)
        # PyPI is the default anyway, and naming it would bypass a mirror.
        if text and text != "--index-url https://pypi.org/simple":
            yield f"{text}{PLACE}{lock}:{numbers.get(line.package or '', 1)}"


def _path_line(line: Line, local: LocalPath, path: str, editable: bool) -> str:
    place = path if path.startswith(("/", "../")) or path == "." else f"./{path}"
    return f"{'-e ' if editable else ''}{place}{local.extras}{f' ; {line.marker}' if line.marker else ''}"


class _OwnPackages:
    """Makes the project's packages editable, and adds what their packaging files say to the main file."""

    def __init__(self, files: ProjectFiles, texts: Mapping[str, str]) -> None:
        self._files, self._texts = files, texts
        self._added: list[str] = []
        self._seen: set[tuple[str, str]] = set()
        self._named = {line.package for line in lines(texts) if line.package}

    def expand(self, root: Package | None = None, *more: str) -> dict[str, str]:
        texts = rewrite(self._texts, self._convert)
        for text in more:
            self._add(Line(text, text.partition(PLACE)[2]))
        if root and not root.is_installable:
            self._add_dependencies(root, "", "")
        main = next(iter(texts))
        texts[main] += "".join(f"{line}\n" for line in dict.fromkeys(self._added))
        return texts

    def _add(self, line: Line) -> None:
        # A locked address has its commit, and the one in pyproject.toml may have moved on.
        if not ("://" in line.text and line.package in self._named):
            converted = self._convert(line)
            self._added.append(line.raw if converted is None else converted)

    def _convert(self, line: Line) -> str | None:
        if not (local := line.local) or (path := path_in_project(local, self._files.root)) is None:
            return None
        files, package, editable = self._files, Package(self._files, path), False
        if path in files.code.files and files.source(path).is_file():
            self._added.append(files.digest([path]))
        elif any(package.path(name) in files.code.files for name in ("pyproject.toml", "setup.py")):
            editable = local.editable or package.can_be_editable
            if (path, local.extras) not in self._seen:
                self._seen.add((path, local.extras))
                self._added += package.build_directives()
                self._add_dependencies(package, local.extras, line.marker)
        else:
            raise TrainrigError(
                f"{line.place} names {path}, but no package there is among the files that are sent.",
                "Check the path, `git submodule update --init`, and your .gitignore and .trainrigignore.",
            )
        return f"{_path_line(line, local, path, editable)}{PLACE}{line.place}"

    def _add_dependencies(self, package: Package, extras: str, marker: str) -> None:
        """Those of a package that only some machines get are left for the installer to find."""
        if not marker:
            self._added += package.python_range()
            for line in package.dependencies(extras):
                self._add(line)
