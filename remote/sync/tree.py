"""A listing of the files to send, made without reading them."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from trainrig.remote.agent.files import inner_link, size_of
from trainrig.remote.agent.transfer import Outgoing
from trainrig.remote.errors import RemoteError, SourceChanged
from trainrig.remote.sync.ignore import Ignore, missing_submodules, project_rules
from trainrig.remote.sync.patterns import Rules

FOLDER = "0:0:folder"
_LISTINGS = 3
T = TypeVar("T")


@dataclass(frozen=True)
class Tree:
    files: dict[str, Outgoing]
    left_out: list[str] = field(default_factory=list)
    """Links that lead out of the tree, and things that are no files, each described."""
    ignored: list[str] = field(default_factory=list)
    """What is left out only because Git ignores it. Folders end in a slash."""
    list_again: Callable[[], Tree] | None = field(default=None, compare=False, repr=False)
    """Set for a folder that the user may still be editing. A run's copy of it must never change."""

    @cached_property
    def version(self) -> str:
        listing = "\0".join(f"{path}\0{self.files[path].stat}" for path in sorted(self.files))
        return hashlib.sha256(listing.encode(errors="surrogateescape")).hexdigest()[:20]

    @cached_property
    def size(self) -> int:
        return sum(size_of(file.stat) for file in self.files.values())

    def use(self, work: Callable[[Tree], T]) -> T:
        """Calls `work` with this listing, and with a new one if it finds that a file has changed since."""
        tree = self
        for _ in range(_LISTINGS - 1):
            if not self.list_again:
                break
            with suppress(SourceChanged):
                return work(tree)
            tree = self.list_again()
        return work(tree)


def scan_project(project: Path, never: tuple[str, ...] = ("runs",)) -> Tree:
    tree = _scan(project, project_rules(project, never))
    advice = "a submodule that is not checked out: run `git submodule update --init --recursive`"
    tree.left_out.extend(f"{path} ({advice})" for path in missing_submodules(project))
    return tree


def scan_folder(folder: Path, prefix: str = "", without: bytes = b"") -> Tree:
    """Everything in a folder of our own, except what the ignore patterns `without` match."""
    tree = _scan(folder, Ignore(frozenset(), own=((0, Rules(without)),)), read_rules=False)
    for file in tree.files.values():
        file.path = prefix + file.path
    return Tree({file.path: file for file in tree.files.values()})


def source_stat(status: os.stat_result) -> str:
    # The change time gives away an edit that kept both size and modification time.
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}:{status.st_mode & 0o777:o}"


def _scan(root: Path, rules: Ignore, read_rules: bool = True) -> Tree:
    left_out: list[str] = []
    ignored: list[str] = []

    def walk(folder: str, path: str, outer: Ignore) -> Iterator[Outgoing]:
        entries = list(os.scandir(folder))
        if path and not entries:
            yield Outgoing(path, folder, FOLDER)
        names = {entry.name for entry in entries} if read_rules else set()
        here = outer.inside(folder, os.fsencode(path), names)
        for entry in entries:
            child = f"{path}/{entry.name}" if path else entry.name
            is_folder = entry.is_dir(follow_symlinks=False)
            if here.excludes(os.fsencode(child), is_folder):
                if here.is_git_ignored(os.fsencode(child), is_folder):
                    ignored.append(child + "/" * is_folder)
                continue
            try:
                if is_folder:
                    yield from walk(entry.path, child, here)
                elif entry.is_file(follow_symlinks=False):
                    yield Outgoing(child, entry.path, source_stat(entry.stat()))
                elif not entry.is_symlink():
                    left_out.append(f"{child} (not a regular file)")
                elif (target := inner_link(str(root), child)) is not None:
                    yield Outgoing(child, entry.path, f"0:0:link:{target}", link=target)
                else:
                    left_out.append(f"{child} -> {os.readlink(entry.path)} (a link that leaves the project)")
            except FileNotFoundError as error:
                if error.filename != entry.path:  # An entry itself may go, like an editor's temporary file.
                    raise

    try:
        return Tree({file.path: file for file in walk(str(root), "", rules)}, left_out, sorted(ignored))
    except OSError as error:
        remedy = "Make it readable, or name it in .trainrigignore."
        raise RemoteError(f"Cannot read {error.filename}: {error.strerror}.", remedy) from None
