"""A verified local copy of a folder on a host that no longer changes."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING

from trainrig.inventories.files import file_lock, write_atomically
from trainrig.remote.agent import outputs
from trainrig.remote.agent.files import file_digest, local_name, make_room
from trainrig.remote.agent.records import read_record
from trainrig.remote.agent.transfer import Receiver, find_unfinished
from trainrig.remote.agent.wire import BLOCK
from trainrig.remote.errors import RemoteError
from trainrig.remote.progress import Progress, no_progress

if TYPE_CHECKING:
    from trainrig.remote.agent.protocol import OutputListing
    from trainrig.remote.session import Frame, Session

FORMAT = 1
FINAL_ROUNDS = 3


def holds(file: str | Path, digest: str, size: int = BLOCK) -> bool:
    """A file whose `size` is known to be small is checked with a single read."""
    try:
        if size >= BLOCK:
            return file_digest(str(file)) == digest
        descriptor = os.open(file, os.O_RDONLY | os.O_NONBLOCK)
        try:
            return sha256(os.read(descriptor, size + 1)).hexdigest() == digest
        finally:
            os.close(descriptor)
    except OSError:
        return False


@contextmanager
def locked_copy(notes: Path, folder: Path) -> Iterator[None]:
    try:
        notes.mkdir(parents=True, exist_ok=True)
        with file_lock(notes / "lock"):
            yield
    except OSError as error:
        raise RemoteError(f"Cannot write the results to {folder}: {error.strerror}.") from None


def _counted(frames: Iterator[Frame], progress: Progress) -> Iterator[Frame]:
    done = total = 0
    for header, block in frames:
        yield header, block
        done, total = done + len(block), header.get("total", total)
        progress(done, total)


class Mirror:
    def __init__(self, folder: Path, notes: Path) -> None:
        """`notes` is a private folder on the same disk, for staging and for what is known about the copy."""
        self.folder, self._notes = folder, notes
        self._held: dict[str, str] = {}

    def complete(self, session: Session, tree: str, progress: Progress = no_progress) -> list[str]:
        """Copy all of it, and check each file as read back from disk. Returns links that were left out."""
        with locked_copy(self._notes, self.folder):
            known = (read_record(f"{self._notes}/state.json") or {}).get("files", {})
            self._held = {path: stat for path, stat in known.items() if os.path.lexists(self.place(path))}
            try:
                for _ in range(FINAL_ROUNDS):
                    reply = session.retry(lambda: self._round(session, tree, progress))
                    wrong = [
                        path for path, digest in reply.digests.items() if not holds(self.place(path), digest)
                    ]
                    if not wrong:
                        return reply.foreign_links
                    self._held = {path: stat for path, stat in self._held.items() if path not in wrong}
            finally:
                write_atomically(
                    self._notes / "state.json", json.dumps({"format": FORMAT, "files": self._held})
                )
        raise RemoteError(f"{session.host.name}: {wrong[0]} keeps differing from its copy in {self.folder}.")

    def place(self, path: str) -> Path:
        return self.folder / local_name(path)

    def _round(self, session: Session, tree: str, progress: Progress) -> OutputListing:
        staging = f"{self._notes}/incoming"
        receiver = Receiver(str(self.folder), staging, self._commit, durable=True)

        def receive(frames: Iterator[Frame]) -> None:
            receiver.receive(_counted(frames, progress))

        return session.download(receive, outputs.send, tree, dict(self._held), find_unfinished(staging))

    def _commit(self, path: str, stat: str, partial: str) -> None:
        if partial:
            os.replace(partial, make_room(str(self.folder), path))
        self._held[path] = stat
