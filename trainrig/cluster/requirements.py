"""Reads `stack.requirements`, in whichever format, into the requirements files that hosts install."""

from __future__ import annotations

import json
import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from trainrig.cluster import poetry
from trainrig.cluster.declarations import refuse_other_tools
from trainrig.cluster.lock_files import LockFile, read_pylock, read_uv_lock, refuse_stale_lock
from trainrig.cluster.own_packages import with_own_packages
from trainrig.cluster.project_files import ProjectFiles
from trainrig.cluster.pyproject import Package, Script, extras_of, package_at
from trainrig.images.requirements import (
    LOCK_FILE,
    NEEDS,
    PLACE,
    TENSORFLOW_PACKAGES,
    Line,
    canonical,
    directive,
    is_pypi,
    lines,
)
from trainrig.inventories.errors import TrainrigError, did_you_mean
from trainrig.inventories.schema import Inventory
from trainrig.remote.sync.tree import Tree, scan_project

PYTHON_VERSION = ".python-version"
_INCLUDE = re.compile(r"^\s*(?:-[rc]|--requirement|--constraint)[\s=]*(?!\w+://)([^#\n]+?)\s*(?:#|$)", re.M)
_MANIFESTS = ("pyproject.toml", "setup.py", "setup.cfg")


@dataclass(frozen=True)
class _Choices:
    """The extras and dependency groups to install."""

    extras: tuple[str, ...] = ()
    groups: tuple[str, ...] = ()


def requirements_file(inventory: Inventory) -> str | None:
    """Returns the path in `stack.requirements`, without the extras and groups that may follow it."""
    path = re.sub(r"\s*\[[^\[\]/]*\]$", "", inventory.stack.requirements or "none")
    return None if path.lower() == "none" else path


def read_requirements(inventory: Inventory, project: Path, code: Tree | None = None) -> dict[str, str]:
    """The main file first, then those that it includes. See `images.requirements` for what is added."""
    main, request = requirements_file(inventory), inventory.stack
    if not main and ((request.tensorflow or "").lower() == "none" or not (project / PYTHON_VERSION).exists()):
        return {}
    files = ProjectFiles(project, code or scan_project(project))
    pinned_python = [] if request.python else list(_pinned_python(files, posixpath.dirname(main or "")))
    if not main:
        return {PYTHON_VERSION: _joined(pinned_python)} if pinned_python else {}
    files.read(main)
    refuse_other_tools(files, main)
    package, names = package_at(files, main), extras_of((request.requirements or "").removeprefix(main))
    texts = with_own_packages(files, _read(package, posixpath.basename(main), names))
    texts[next(iter(texts))] += _joined([*pinned_python, *_own_index(package)])
    return texts


def _joined(texts: Sequence[str]) -> str:
    return "".join(f"{text}\n" for text in dict.fromkeys(texts))


def _read(package: Package, name: str, names: Sequence[str]) -> dict[str, str]:
    """A manifest stands for the lock beside it, as it does for the tool that wrote the lock."""
    files, main = package.files, package.path(name)
    if name.startswith("pylock.") and LOCK_FILE.fullmatch(name):
        toml = LockFile(package, name).toml
        _split(
            main, names, *({*map(canonical, toml.get(key, ()))} for key in ("extras", "dependency-groups"))
        )
        return {main: _joined(list(read_pylock(package, name, names)))}
    if not (name in _MANIFESTS or LOCK_FILE.fullmatch(name) or isinstance(package, Script)):
        _split(main, names, set(), set())
        return _with_includes(files, main)
    if name == "poetry.lock" or package.uses_poetry:
        return _read_poetry(package, name, names)
    choices = _split(main, names, set(package.extras), set(package.groups))
    defaults = package.get("tool", "uv", "default-groups") or ()
    groups = {*map(canonical, package.groups if defaults == "all" else defaults)} - {"dev"}
    choices = _Choices(choices.extras, tuple(sorted({*groups, *choices.groups})))
    lock = f"{package.manifest}.lock" if isinstance(package, Script) else "uv.lock"
    if name == lock or package.path(lock) in files:
        return _read_uv_lock(package, package, lock, choices)
    if lock in files and package.name in _members(workspace := Package(files, ".")):
        return _read_uv_lock(package, workspace, lock, choices)
    return {main: _joined(list(_unlocked(package, name, choices)))}


def _members(workspace: Package) -> Sequence[str]:
    members: Sequence[str] = LockFile(workspace, "uv.lock").toml.get("manifest", {}).get("members", ())
    return members


def _split(main: str, names: Sequence[str], extras: set[str], groups: set[str]) -> _Choices:
    if unknown := [name for name in names if name not in extras | groups]:
        raise TrainrigError(
            f"{main} has no extra or dependency group named '{unknown[0]}'.",
            did_you_mean(unknown[0], sorted(extras | groups)) if extras | groups else "Remove the brackets.",
        )
    return _Choices(tuple(n for n in names if n in extras), tuple(n for n in names if n in groups))


def _own_line(package: Package, extras: Sequence[str]) -> list[str]:
    brackets = f"[{','.join(extras)}]" if extras else ""
    return [f"-e ./{package.folder}{brackets}{package.place(package.name)}"] if package.is_installable else []


def _unlocked(package: Package, name: str, choices: _Choices) -> Iterator[str]:
    """uv reads the file on the host, with its sources, indexes, overrides and constraints."""
    main, declared = package.path(name), list(_as_uv_sees(package, choices))
    if not (declared or package.is_installable or package.get("project") or package.groups):
        where = "`# /// script` block" if isinstance(package, Script) else "[project] table"
        raise TrainrigError(
            f"{main} has no {where}, so it declares no dependencies.", "Name a requirements file instead."
        )
    if main not in package.files:
        raise TrainrigError(f"{main} is not among the files that are sent.", "Check your ignore files.")
    yield from _own_line(package, choices.extras)
    yield from (package.settings_digest(), *package.python_range())
    if package.is_installable or package.get("project") or package.groups:
        yield from (NEEDS + line.raw.removeprefix(NEEDS) for line in declared)
    else:
        # Without a setup.py or a pyproject.toml, no installer reads a setup.cfg.
        yield from (line.raw for line in declared)
    if package.get("project") and not package.is_installable:
        yield directive("source", package.path(package.manifest))
        yield directive("uv", *(f"--extra={extra}" for extra in choices.extras))
    yield directive("uv", *(f"--group={package.path('pyproject.toml')}:{name}" for name in choices.groups))
    if isinstance(package, Script):
        yield from _script_settings(package)
    elif package.folder != ".":
        yield directive("uv", f"--project={package.folder}")


def _script_settings(script: Script) -> Iterator[str]:
    """`uv pip` passes over a script's sources and indexes, so it gets them as a project and as flags."""
    settings = script.get("tool", "uv") or {}
    indexes, own = settings.get("index", []), {line.package for line in script.dependencies()}
    if sources := {
        name: value for name, value in script.named("tool", "uv", "sources").items() if name in own
    }:
        listed = [line.text for line in script.dependencies() if line.package in sources]
        project = {"name": "trainrig-script", "version": "0", "dependencies": listed}
        tables = {"project": project, "tool": {"uv": {"sources": sources, "index": indexes}}}
        yield directive("project", json.dumps(tables))
    for index in indexes:
        if not index.get("explicit"):
            named = f"{index['name']}={index['url']}" if "name" in index else index["url"]
            yield directive("uv", f"--{'default-' if index.get('default') else ''}index={named}")
    for key in ("exclude-newer", "index-strategy", "prerelease", "resolution"):
        if key in settings:
            yield directive("uv", f"--{key}={settings[key]}")


def _as_uv_sees(package: Package, choices: _Choices) -> Iterator[Line]:
    """Yields the declared dependencies after uv's overrides and exclusions, and its limits on TensorFlow."""

    def setting(key: str) -> list[Line]:
        places = {
            text: package.place(text) for text in package.uv_settings.get(key, ()) if isinstance(text, str)
        }
        return [Line(text + place, place.removeprefix(PLACE)) for text, place in places.items()]

    overrides, excluded = setting("override-dependencies"), setting("exclude-dependencies")
    for line in package.dependencies(choices.extras, choices.groups):
        if line.local or not any(each.package == line.package for each in excluded):
            yield from [each for each in overrides if not line.local and each.package == line.package] or [
                line
            ]
    limits = setting("constraint-dependencies")
    yield from (Line(NEEDS + each.raw, each.place) for each in limits if each.package in TENSORFLOW_PACKAGES)


def _read_uv_lock(package: Package, workspace: Package, name: str, choices: _Choices) -> dict[str, str]:
    flags = [f"--extra={extra}" for extra in choices.extras] + [f"--group={each}" for each in choices.groups]
    flags += [] if isinstance(package, Script) else ["--no-default-groups"]
    flags += [] if package is workspace else [f"--package={package.name}"]
    lock = workspace.path(name)
    texts = {lock: _joined([*read_uv_lock(workspace, name, flags), *_own_line(package, ())])}
    declared = [line for line in _as_uv_sees(package, choices) if not line.raw.startswith(NEEDS)]
    local = {Package(package.files, line.local.path).name for line in lines(texts) if line.local}
    remedy = f"uv lock --script {package.manifest}" if isinstance(package, Script) else "uv lock"
    refuse_stale_lock(
        (line for line in declared if line.package not in local), list(lines(texts)), lock, remedy
    )
    return texts


def _read_poetry(package: Package, name: str, names: Sequence[str]) -> dict[str, str]:
    main, groups = package.path(name), poetry.poetry_groups(package)
    choices = _split(main, names, {*package.extras, *poetry.poetry_extras(package)}, set(groups))
    usual = {name for name, table in groups.items() if not table.get("optional")} - {"dev"}
    extras, chosen = choices.extras, sorted({*usual, *choices.groups})
    declared = list(poetry.dependencies(package, extras, chosen))
    common = [*package.python_range(), *poetry.python_range(package), *_own_line(package, ())]
    unlocked = [*poetry.index_options(package), *(line.raw for line in declared), *common]
    if name != "poetry.lock" and package.path("poetry.lock") not in package.files:
        return {main: _joined(unlocked)}
    lock = LockFile(package, "poetry.lock")
    if poetry.has_markers(lock):
        texts = {lock.path: _joined([*poetry.locked(lock, extras, chosen), *common])}
        pins = list(lines(texts))
    else:
        own = [Package(package.files, line.local.path).name for line in declared if line.local]
        wanted = [*own, *(line.package for line in declared if line.package)]
        limits = {f"{lock.path}.limits": _joined(list(poetry.locked_limits(lock, wanted)))}
        texts = {lock.path: _joined(["-c poetry.lock.limits", *unlocked]), **limits}
        pins = list(lines(limits))
    refuse_stale_lock(declared, pins, lock.path, "poetry lock")
    return texts


def _pinned_python(files: ProjectFiles, folder: str) -> Iterator[str]:
    """As uv does, this passes over a name that is no version, such as that of one of pyenv's environments."""
    path = next((p for p in (posixpath.join(folder, PYTHON_VERSION), PYTHON_VERSION) if p in files), None)
    pattern = r"(?m)^\s*(?:c?python[-@]?)?(\d\.\d+)"
    if path and (found := re.search(pattern, files.read(path))):
        yield f"{directive('python', f'=={found[1]}.*')}{PLACE}{path}:1"


def _own_index(package: Package) -> Iterator[str]:
    """A mirror stands for PyPI, and not for an index that the project has put in PyPI's place."""
    settings = package.uv_settings
    urls = [index["url"] for index in settings.get("index", ()) if index.get("default")]
    urls += filter(None, (settings.get("index-url"), settings.get("pip", {}).get("index-url")))
    if urls and not is_pypi(urls[0]):
        yield directive("own-index")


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
