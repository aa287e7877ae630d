"""Syncs a folder on a host with a local listing."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from trainrig.remote.agent import trees
from trainrig.remote.agent.files import size_of
from trainrig.remote.agent.transfer import RESUMED_FROM_BYTES, Outgoing, pack, resume
from trainrig.remote.errors import RemoteError, SourceChanged
from trainrig.remote.progress import Progress, no_progress
from trainrig.remote.session import Frame, Session
from trainrig.remote.sync.tree import Tree

UNKNOWN = "unknown"
_SHARED_BYTES = 8 << 20


@dataclass(frozen=True)
class Difference:
    send: list[Outgoing]
    delete: list[str]

    @property
    def size(self) -> int:
        return total_size(self.send)

    def followed_by(self, later: Difference, tree: Tree) -> Difference:
        """Returns what this push and a `later` one, of a new listing, have changed between them."""
        sent = dict.fromkeys(file.path for file in (*self.send, *later.send))
        deleted = dict.fromkeys(path for path in (*self.delete, *later.delete) if path not in sent)
        return Difference([tree.files[path] for path in sent if path in tree.files], list(deleted))


def total_size(files: Iterable[Outgoing]) -> int:
    return sum(size_of(file.stat) for file in files)


class SharedFrames:
    """Small files are read once for all the hosts that lack the same ones."""

    def __init__(self) -> None:
        self._packed: dict[tuple[Outgoing, ...], list[Frame]] = {}
        self._room, self._lock = _SHARED_BYTES, threading.Lock()

    def frames(self, send: list[Outgoing]) -> Iterable[Frame]:
        files, size = tuple(send), total_size(send) + 256 * len(send)
        with self._lock:
            if files not in self._packed and size <= self._room:
                self._packed[files] = list(pack(files))
                self._room -= size
        return self._packed.get(files) or pack(files)


def compare(session: Session, name: str, tree: Tree, version: str | None = UNKNOWN) -> Difference | None:
    """What the host's folder `name` lacks, or None. Knowing its `version` usually saves asking."""
    if version == tree.version:
        return None
    return _difference(tree, {} if version is None else session.call(trees.file_stats, name))


def _difference(tree: Tree, held: dict[str, str]) -> Difference:
    send = [file for path, file in tree.files.items() if held.get(path) != file.stat]
    return Difference(send, [path for path in held if path not in tree.files])


def push(
    session: Session,
    name: str,
    tree: Tree,
    difference: Difference | None,
    progress: Progress = no_progress,
    shared: SharedFrames | None = None,
) -> list[str]:
    """Apply a difference, and say what of the host's own was in its way.

    After a lost connection, only what had not arrived is sent again, even within a file.
    """
    if difference is None:
        return []
    is_retry = False

    def attempt() -> dict[str, list[str]]:
        nonlocal is_retry
        was_cut, is_retry = is_retry, True
        asks = was_cut or any(size_of(file.stat) >= RESUMED_FROM_BYTES for file in difference.send)
        unfinished = session.call_once(trees.unfinished, name) if asks else None
        todo = _difference(tree, session.call_once(trees.file_stats, name)) if was_cut else difference
        frames = _frames(*resume(todo.send, unfinished), progress, shared)
        return session.upload(frames, trees.receive, name, tree.version, todo.delete)

    reply = session.retry(attempt)
    if changed := reply["changed"]:
        raise SourceChanged(
            f"{tree.files[changed[0]].source} changed while it was being sent.",
            "Try again once it is complete, or name it in .trainrigignore.",
        )
    return reply["kept"]


def _frames(
    files: list[Outgoing], skip: int, progress: Progress, shared: SharedFrames | None
) -> Iterator[Frame]:
    done, total = skip, total_size(files)
    progress(done, total)
    try:
        for header, block in shared.frames(files) if shared and not skip else pack(files, skip):
            yield header, block
            progress(done := done + len(block), total)
    except OSError as error:
        remedy = "Make it readable, or name it in .trainrigignore."
        raise RemoteError(f"Cannot read {error.filename}: {error.strerror}.", remedy) from None
