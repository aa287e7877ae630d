"""Reads requirements far enough to choose a stack that fits them. Resolving them is left to uv.

Lines that start with `#:` are directives, which carry what the project's other files say:

- `needs REQUIREMENT`: a dependency that uv will find by itself, in a package or a `source`.
- `source FILE`, `uv FLAG...`: a file of the project for uv to read, and how.
- `project JSON`: the tables of a pyproject.toml to install.
- `from REQUIREMENT MARKER INDEX`: only this index may serve the requirement.
- `override LINE`: replaces what packages declare for the same package.
- `strategy NAME`, `own-index`: how indexes are searched, and that no mirror replaces the default one.
- `python RANGE`, `only MARKER`: the Pythons and machines that the project allows.
- `build PACKAGE NAME VALUE`: a variable for the build of one package.
- `digest HEX`: stands for the files whose change needs a new install.

A line that was taken from such a file ends in `#: at FILE:LINE`.
"""

from __future__ import annotations

import re
import shlex
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property

from trainrig.images.errors import StackError
from trainrig.images.target import Target

TENSORFLOW_PACKAGES = ("tensorflow", "tensorflow-cpu", "tensorflow-tpu")
"""They all install the same files."""
FRAMEWORKS = {
    "jax": ("jax", "jaxlib", "flax", "optax", "equinox", "dm-haiku"),
    "torch": ("torch", "torchvision", "torchaudio", "torch-xla", "lightning", "pytorch-lightning", "timm"),
}
"""Each with well-known packages that bring it along."""

PLACE = "  #: at "
NEEDS = "#: needs "
PYPI_VARIABLE = "TRAINRIG_PYPI"
"""Holds the address of PyPI or its mirror, for a line that ranks it among other indexes."""
LOCK_FILE = re.compile(r"uv\.lock|poetry\.lock|pylock\.([^./]+\.)?toml|.+\.py\.lock")
_LOGICAL_LINE = re.compile(r"^(?:[^#\n]*\\\n)*.*\n?", re.M)
_NAMED = re.compile(r"([A-Za-z0-9][\w.-]*)\s*(?:\[[^\]]*\])?\s*(?:\(?([<>=!~][\w\s.,*+<>=!~-]*)\)?$|@|$)")
_PATH = re.compile(
    r"(?P<editable>(?:-e|--editable)[\s=]*)?(?:[\w.-]+(?P<named_extras>\[[^\]]*\])?\s*@\s*)?"
    r"(?P<path>(?:\.|/|file:|[\w.-]+/|(?(editable)[\w-]+(?=\[|$)|[\w.+-]+\.whl$)).*?)(?P<extras>\[[^\]]*\])?"
)


def canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def is_pypi(url: str) -> bool:
    return bool(re.fullmatch(r"https://pypi\.(python\.)?org/simple/?", url))


@dataclass(frozen=True)
class LocalPath:
    path: str
    extras: str
    editable: bool


@dataclass(frozen=True)
class Line:
    """One line of a requirements file, with its continuations."""

    raw: str
    place: str

    @cached_property
    def text(self) -> str:
        """Without comment and hashes."""
        text = self.raw.removeprefix(NEEDS).partition(" --hash")[0].replace("\\\n", " ")
        return re.sub(r"(^|\s)#.*", "", text).strip()

    @property
    def is_note(self) -> bool:
        """Whether the line only tells of a dependency that uv finds by itself."""
        return self.raw.startswith(NEEDS)

    @property
    def is_locked(self) -> bool:
        return bool(LOCK_FILE.fullmatch(self.place.rpartition(":")[0].rpartition("/")[2]))

    @property
    def marker(self) -> str:
        return "" if self.text.startswith("--") else self._parts[1].strip()

    @cached_property
    def local(self) -> LocalPath | None:
        if not (match := _PATH.fullmatch(self._parts[0].replace('"', "").replace("'", ""))):
            return None
        extras = match["extras"] or match["named_extras"] or ""
        return LocalPath(match["path"].partition("#")[0], extras, bool(match["editable"]))

    @cached_property
    def package(self) -> str | None:
        match = None if self.local else _NAMED.match(self._parts[0])
        return canonical(match[1]) if match else None

    @property
    def specifier(self) -> str:
        match = _NAMED.match(self._parts[0])
        return (match and match[2]) or ""

    @cached_property
    def _parts(self) -> list[str]:
        return [*re.split(r"\s+;|;\s+" if "://" in self.text else r"\s*;", self.text, maxsplit=1), ""]

    def applies(self, target: Target, python: str) -> bool:
        if not self.marker:
            return True
        environment = {
            "os_name": "posix",
            "sys_platform": target.facts.system.lower(),
            "platform_system": target.facts.system,
            "platform_machine": target.facts.arch,
            "implementation_name": "cpython",
            "platform_python_implementation": "CPython",
            "python_version": python,
            "python_full_version": f"{python}.99",
        }
        try:
            return _holds(self.marker, **environment)
        except ValueError:
            raise StackError(
                f"{self.place}: '{self.marker}' is not an environment marker.",
                'Write it like python_version >= "3.10"',
            ) from None


@dataclass(frozen=True)
class Constraint:
    """One line that limits a package's version."""

    package: str
    specifier: str
    place: str

    def allows(self, version: str) -> bool:
        from packaging.specifiers import InvalidSpecifier, SpecifierSet

        try:
            return SpecifierSet(self.specifier).contains(version, prereleases=True)
        except InvalidSpecifier:
            raise StackError(
                f"{self.place}: '{self.specifier}' is not a version range.",
                f"Write it like {self.package}>={version}",
            ) from None


@cache
def _holds(marker: str, **environment: str) -> bool:
    """An export repeats a few markers on hundreds of lines."""
    from packaging.markers import Marker

    return Marker(marker).evaluate(environment)


@cache
def split_lines(path: str, text: str) -> tuple[Line, ...]:
    found, number = [], 1
    for raw in filter(None, _LOGICAL_LINE.findall(text)):
        found.append(Line(raw, raw.partition(PLACE)[2].strip() or f"{path}:{number}"))
        number += raw.count("\n")
    return tuple(found)


def lines(requirements: Mapping[str, str]) -> Iterator[Line]:
    return (line for path, text in requirements.items() for line in split_lines(path, text))


def rewrite(requirements: Mapping[str, str], change: Callable[[Line], str | None]) -> dict[str, str]:
    """Replaces each line for which `change` returns a text. The others keep their numbers."""

    def changed(line: Line) -> str:
        text = change(line)
        return line.raw if text is None else text + "\n" * line.raw.count("\n")

    return {path: "".join(map(changed, split_lines(path, text))) for path, text in requirements.items()}


def directive(*words: str) -> str:
    return f"#: {shlex.join(words)}"


def directives(requirements: Mapping[str, str], kind: str) -> Iterator[tuple[list[str], str]]:
    """The words and the place of each."""
    for line in lines(requirements):
        if line.raw.startswith("#: ") and line.raw.split()[1:2] == [kind]:
            yield shlex.split(line.raw.partition(PLACE)[0])[2:], line.place


def without_places(text: str) -> str:
    return re.sub(f"{PLACE}.*", "", text)


def constraints(
    requirements: Mapping[str, str], target: Target | None = None, python: str = ""
) -> Iterator[Constraint]:
    """Without a machine to judge them for, lines with an environment marker are passed over."""
    for line in lines(requirements):
        if line.package and line.specifier and (line.applies(target, python) if target else not line.marker):
            yield Constraint(line.package, line.specifier, line.place)


def refuse_conflicts(
    requirements: Mapping[str, str], pins: Mapping[str, str], target: Target | None = None, python: str = ""
) -> None:
    for line in constraints(requirements, target, python):
        if not (pin := pins.get(line.package)) or line.allows(pin):
            continue
        remedy = "Remove that line: the stack installs it."
        if line.package in TENSORFLOW_PACKAGES:
            remedy = (
                "Ask for that release, or remove the line and choose one with `stack.tensorflow`. "
                "With `tensorflow: none`, yours is installed as it is, and no device is checked."
            )
        raise StackError(
            f"{line.place} asks for {line.package}{line.specifier}, but this stack pins {pin}.", remedy
        )


def refuse_other_platforms(requirements: Mapping[str, str], target: Target, python: str) -> None:
    """Every line of a lock for other machines has a marker, so nothing would be installed."""
    for (marker,), place in directives(requirements, "only"):
        if not Line(f"all ; {marker}", place).applies(target, python):
            host = f"{' '.join(target.platform)} with Python {python}"
            raise StackError(
                f"{place} is only for {marker}, and the host is {host}.",
                "Add that to the lock's `environments`, and lock again.",
            )


def python_objection(requirements: Mapping[str, str], target: Target, python: str) -> str | None:
    """Why the project cannot use this Python, if it cannot."""
    for (wanted,), place in directives(requirements, "python"):
        limit = Constraint("python", wanted, place)
        if not any(limit.allows(f"{python}.{patch}") for patch in range(30)):
            return f"{place} asks for Python {wanted}"
    # Poetry puts the project's range of Pythons on every line. Any other Python would install nothing.
    exported = [line for line in lines(requirements) if line.package and PLACE not in line.raw]
    is_export = exported and all("python_" in line.marker and "==" in line.specifier for line in exported)
    if is_export and not any(line.applies(target, python) for line in exported):
        return f"{exported[0].place} and all other pins are only for {exported[0].marker}"
    return None


def frameworks(requirements: Mapping[str, str]) -> tuple[str, ...]:
    packages = {line.package for line in lines(requirements)}
    return tuple(name for name, signs in FRAMEWORKS.items() if packages.intersection(signs))


def uses_project_files(requirements: Mapping[str, str], editable: bool = True) -> bool:
    """Whether a line installs from the project's own folder. Lines with `-e` count only if `editable`."""
    return any(line.local and (editable or not line.local.editable) for line in lines(requirements))
