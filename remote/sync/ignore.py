"""Which files are not sent: what Git ignores, plus `.trainrigignore`, which takes precedence."""

from __future__ import annotations

import os
import shutil
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path

from trainrig.inventories.encoding import decode_text
from trainrig.remote.agent.files import PARTIAL_COPY
from trainrig.remote.sync.patterns import Rules

_NEVER_NAMED = {b".git", b".venv"}
_PARTIAL_COPY = PARTIAL_COPY.encode()
_UTF16_MARKS = (b"\xff\xfe", b"\xfe\xff")
_IGNORED = ("--ignored", "--exclude-standard")

Layer = tuple[int, Rules]
"""Rules, and how many leading bytes of a path name the folder that they sit in."""


@dataclass(frozen=True)
class Ignore:
    """The rules in force in one folder. Paths are relative to the project."""

    never: frozenset[bytes]
    prefix: bytes = b""
    """The project's own path inside its repository."""
    own: tuple[Layer, ...] = ()
    git: tuple[Layer, ...] = ()
    tracked: frozenset[bytes] = frozenset()
    """What the repository tracks although rules match it, and the folders above that."""
    ignore_case: bool = False
    only_tracked: bool = False

    def inside(self, folder: str, path: bytes, names: set[str]) -> Ignore:
        """The rules for the entries, `names`, of the folder at `path`."""
        here = self
        if path in self.tracked and not self.only_tracked:
            here = replace(self, only_tracked=bool(_verdict(self.git, self.prefix + path, True)))
        start = len(self.prefix + path) + bool(path)
        if path and ".git" in names and shutil.which("git"):
            here = here._in_repository(Path(folder), path, start)
        if ".gitignore" in names and not os.path.islink(f"{folder}/.gitignore"):
            here = replace(here, git=((start, self.read(Path(folder, ".gitignore"))), *here.git))
        if ".trainrigignore" in names:
            here = replace(here, own=((start, self.read(Path(folder, ".trainrigignore"))), *here.own))
        return here

    def excludes(self, path: bytes, is_folder: bool) -> bool:
        name = path.rpartition(b"/")[2]
        if path in self.never or name in _NEVER_NAMED or name.startswith(_PARTIAL_COPY):
            return True
        if (verdict := _verdict(self.own, self.prefix + path, is_folder)) is not None:
            return verdict
        if path in self.tracked:
            return False
        return self.only_tracked or bool(_verdict(self.git, self.prefix + path, is_folder))

    def is_git_ignored(self, path: bytes, is_folder: bool) -> bool:
        """For a path that is excluded: whether a line in `.trainrigignore` could bring it back."""
        is_never = path in self.never or path.rpartition(b"/")[2] in _NEVER_NAMED
        return not is_never and _verdict(self.own, self.prefix + path, is_folder) is None

    def _in_repository(self, folder: Path, path: bytes, start: int) -> Ignore:
        """A submodule has only its own rules. In any other clone, the outer ones hold for untracked files."""
        if not _git(folder, "rev-parse", "--show-superproject-working-tree"):
            return replace(self, tracked=self.tracked | _tracked(folder, path + b"/"))
        layers = tuple((start, rules) for rules in _repository_rules(self, folder, _settings(folder)))
        return replace(self, git=layers, tracked=_tracked(folder, path + b"/", *_IGNORED), only_tracked=False)

    def read(self, path: Path) -> Rules:
        data = path.read_bytes() if path.is_file() else b""
        return Rules(decode_text(data).encode() if data.startswith(_UTF16_MARKS) else data, self.ignore_case)


def project_rules(project: Path, never: tuple[str, ...]) -> Ignore:
    """The rules that reach the project's top folder from outside it."""
    rules = Ignore(frozenset(map(os.fsencode, never)))
    top = next((folder for folder in (project, *project.parents) if (folder / ".git").exists()), None)
    if top is None or not shutil.which("git"):
        return rules
    settings = _settings(project)
    rules = replace(rules, ignore_case=settings.get(b"core.ignorecase") == b"true")
    layers = [(0, each) for each in _repository_rules(rules, project, settings)]
    prefix = b""
    for name in project.relative_to(top).parts:
        layers.insert(0, (len(prefix), rules.read(top / os.fsdecode(prefix) / ".gitignore")))
        prefix += os.fsencode(name) + b"/"
        if _verdict(tuple(layers), prefix[:-1], True):
            # The repository around the project ignores it whole, so the project is no part of it.
            return rules
    return replace(rules, prefix=prefix, git=tuple(layers), tracked=_tracked(project, b"", *_IGNORED))


def missing_submodules(project: Path) -> list[str]:
    if not (project / ".gitmodules").is_file() or not shutil.which("git"):
        return []
    entries = _git(project, "ls-files", "-z", "--stage").split(b"\0")
    paths = (os.fsdecode(entry.partition(b"\t")[2]) for entry in entries if entry.startswith(b"160000"))
    return [path for path in paths if not any((project / path).glob("*"))]


def _settings(folder: Path) -> dict[bytes, bytes]:
    return dict(entry.partition(b"\n")[::2] for entry in _git(folder, "config", "-z", "--list").split(b"\0"))


def _repository_rules(reader: Ignore, folder: Path, settings: dict[bytes, bytes]) -> list[Rules]:
    """Those that are in no .gitignore."""
    config_home = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    personal = Path(os.fsdecode(settings.get(b"core.excludesfile", b"")) or config_home / "git/ignore")
    local = os.fsdecode(_git(folder, "rev-parse", "--git-path", "info/exclude").rstrip(b"\n"))
    return [reader.read(folder / local), reader.read(personal.expanduser())]


def _tracked(folder: Path, prefix: bytes, *flags: str) -> frozenset[bytes]:
    """Tracked paths, and the folders above them."""
    tracked: set[bytes] = set()
    for path in _git(folder, "ls-files", "-z", "--cached", *flags).split(b"\0"):
        while path and prefix + path not in tracked:
            tracked.add(prefix + path)
            path = path.rpartition(b"/")[0]
    return frozenset(tracked)


def _verdict(layers: tuple[Layer, ...], path: bytes, is_folder: bool) -> bool | None:
    for start, rules in layers:
        if (verdict := rules.ignores(path[start:], is_folder)) is not None:
            return verdict
    return None


def _git(project: Path, *arguments: str) -> bytes:
    return subprocess.run(["git", *arguments], cwd=project, capture_output=True, timeout=120).stdout
