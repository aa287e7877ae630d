"""Finds the files in which a project declares its dependencies, also those that no host can install."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator

from trainrig.cluster.project_files import ProjectFiles
from trainrig.cluster.pyproject import Package
from trainrig.images.requirements import LOCK_FILE, split_lines
from trainrig.inventories.errors import TrainrigError

_PIPENV = "Run `pipenv requirements > requirements.txt`"
_PDM = "Run `pdm export --prod --output requirements.txt`"
_CONDA = "List the packages in a requirements.txt, under their names on PyPI"
_OTHER_TOOLS = {
    r"pdm\.lock": ("PDM", _PDM),
    r"Pipfile(\.lock)?": ("Pipenv", _PIPENV),
    r"(environment|env|conda)([._-].*)?\.ya?ml": ("conda", _CONDA),
    r"pixi\.(toml|lock)": ("pixi", _CONDA),
}
_REQUIREMENTS = re.compile(
    r"(requirements/[^/]+|requirement[^/]*|[^/]+[-_]requirements|reqs)\.(txt|in|lock)", re.I
)
# The first is the lock of Rye and of some users of pip-tools.
_USUAL = ("requirements.lock", "requirements.txt")
_FOR_DEVELOPERS = re.compile(r"(?<![a-z])(dev|develop|tests?|testing|docs?|lint|ci|build)(?![a-z])")


def other_tool(files: ProjectFiles, path: str) -> tuple[str, str] | None:
    """Returns the tool that alone can install the file, and how to get a requirements file instead."""
    folder, name = posixpath.split(path)
    if name == "pyproject.toml":
        package = Package(files, folder or ".")
        if set(package.named("tool", "pixi", "dependencies")) - {"python"} or set(
            package.named("tool", "pixi", "pypi-dependencies")
        ) - {package.name}:
            return "pixi", _CONDA
        has_settings = package.get("tool", "pdm", "source") or package.get("tool", "pdm", "resolution")
        if package.path("uv.lock") not in files and (has_settings or package.path("pdm.lock") in files):
            return "PDM", _PDM
    if name.endswith((".yml", ".yaml")):
        return ("conda", _CONDA) if re.search(r"(?m)^(dependencies|package):", files.read(path)) else None
    return next((tool for pattern, tool in _OTHER_TOOLS.items() if re.fullmatch(pattern, name)), None)


def refuse_other_tools(files: ProjectFiles, path: str) -> None:
    if found := other_tool(files, path):
        raise TrainrigError(
            f"Only {found[0]} can install what {path} declares, and hosts install with uv.",
            f"{found[1]}, and name that file in `stack.requirements`.",
        )


def find_declarations(files: ProjectFiles, folder: str = ".") -> Iterator[str]:
    """Yields the files in a folder of the project that declare dependencies, the most exact first."""
    package = Package(files, folder)
    # trainrig's own dependencies are for the computer that launches.
    if package.name != "trainrig":
        yield from map(package.path, _declaring_names(package))


def _declaring_names(package: Package) -> Iterator[str]:
    files = package.files
    names = sorted(name for name in package.contents() if "/" not in name or name.startswith("requirements/"))
    yield from sorted(filter(LOCK_FILE.fullmatch, names), key=lambda name: name != "uv.lock")
    listed = [name for name in names if _REQUIREMENTS.fullmatch(name) and not _FOR_DEVELOPERS.search(name)]
    listed = [name for name in listed if _lists_packages(files, package.path(name))]
    yield from (name for name in _USUAL if name in listed)
    manifest = next((name for name in ("pyproject.toml", "setup.py", "setup.cfg") if name in names), None)
    if manifest and _has_dependencies(package):
        is_in_setup = "setup.py" in names and not (package.get("project") or package.uses_poetry)
        yield "setup.py" if is_in_setup else manifest
    yield from (name for name in listed if name not in _USUAL)
    for name in names:
        is_known = any(re.fullmatch(pattern, name) for pattern in _OTHER_TOOLS)
        if is_known and other_tool(files, package.path(name)):
            yield name


def _lists_packages(files: ProjectFiles, path: str) -> bool:
    return any(line.text and line.package != "trainrig" for line in split_lines(path, files.read(path)))


def _has_dependencies(package: Package) -> bool:
    names = {line.package for line in package.dependencies()}
    names |= set(package.named("tool", "poetry", "dependencies"))
    is_computed = "dependencies" in (package.get("project", "dynamic") or ())
    return bool(
        names - {"python", "trainrig"}
        or is_computed
        or "install_requires" in package.text("setup.py")
        or other_tool(package.files, package.path("pyproject.toml"))
    )
