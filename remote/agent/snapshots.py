"""Handing an attempt's snapshots to a reader: this computer, or the bucket's uploader."""

from __future__ import annotations

import os
import sys
import time

from . import overflow, paths, processes, tasks
from .files import file_digest, remove_path, size_of
from .journal import read_from
from .protocol import Offer
from .records import read_record, take_lock
from .store import Store, object_file, store_folder
from .wire import BLOCK, AgentError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .channel import Channel

_PARTS_A_FRAME = 3000
_TRIES = 20


def offer(task: str, cursor: int, final: bool) -> Offer:
    """What has changed since `cursor`. With `final`, the job has ended and the offer is its last."""
    folder = paths.locate(task)
    take_over(folder, final)
    return pin(folder, "laptop", cursor)


def pin(folder: str, reader: str, cursor: int) -> Offer:
    """Link what is offered into the reader's folder, so that a slow link can finish what it starts."""
    store = store_folder(folder)
    if cursor and not _starts_line(f"{store}/journal", cursor):
        cursor = 0  # A reboot took the part of the journal that had overflowed.
    for _ in range(_TRIES):
        remove_path(pins := f"{store}/{reader}")
        files, head, end = read_from(f"{store}/journal", cursor)
        names = {entry["object"] for entry in files.values() if entry and "object" in entry}
        try:
            if names and not head.get("ended"):
                os.mkdir(pins)
                for name in names:
                    os.link(f"{store}/objects/{name}", f"{pins}/{name}")
        except FileNotFoundError:
            continue  # A newer snapshot has just replaced it.
        except OSError as error:
            # On a disk that has no links or no room, the reader takes its chance.
            if not (isinstance(error, PermissionError) or overflow.is_full(error)):
                raise
        return Offer(files, head, end, time.time())
    return Offer({}, {}, cursor, time.time())


def _starts_line(journal: str, offset: int) -> bool:
    if not overflow.exists(journal):
        return True
    with open(overflow.located(journal), "rb") as file:
        return os.pread(file.fileno(), 1, offset - 1) == b"\n"


def pinned(folder: str, reader: str, name: str) -> str:
    place = f"{store_folder(folder)}/{reader}/{name}"
    return place if os.path.exists(place) else object_file(store_folder(folder), name)


def send(channel: Channel, task: str, wanted: list[tuple[str, int, int]]) -> None:
    """Stream parts of offered objects, each given by name, start and end."""
    parts: list[tuple[str, int]] = []
    block = bytearray()
    for name, start, end in wanted:
        with open(pinned(paths.locate(task), "laptop", name), "rb", buffering=0) as file:
            left = end - file.seek(start)
            while left:
                if not (data := file.read(min(left, BLOCK - len(block)))):
                    raise AgentError(f"{file.name} has been cut short")
                parts.append((name, len(data)))
                block += data
                left -= len(data)
                if len(block) == BLOCK or len(parts) == _PARTS_A_FRAME:
                    channel.send({"parts": parts}, bytes(block))
                    parts, block = [], bytearray()
    channel.send({"parts": parts}, bytes(block))


def digests(task: str) -> dict[str, str]:
    store = store_folder(paths.locate(task))
    return {
        path: file_digest(object_file(store, entry["object"]), end=size_of(entry["token"]))
        for path, entry in read_from(f"{store}/journal", 0)[0].items()
        if entry and "object" in entry
    }


def newest_in_bucket(task: str) -> float:
    """When the newest save that has reached the bucket was made."""
    record = read_record(f"{os.path.dirname(paths.locate(task))}/bucket.json") or {}
    return float(record.get("written_at", 0))


def is_all_in_bucket(task: str) -> bool:
    return overflow.exists(f"{paths.locate(task)}/in-bucket.json")


def take_over(folder: str, final: bool) -> None:
    """Record a job whose supervisor does not: it was killed, or is of a release that took no snapshots."""
    store = store_folder(folder)
    scope = overflow.exists(f"{store}/scope.json")
    if not final and (scope or _is_starting(folder)):
        return
    if (lock := take_lock(f"{store}/lock", wait=final)) is None:
        return
    try:
        if not final:
            tasks.detach(lambda: _record(folder), errors=f"{store}/errors")
        elif not (head := read_from(f"{store}/journal", _last_line(f"{store}/journal"))[1]).get("ended"):
            _record(folder)
        elif head.get("unreadable"):
            Store(os.path.dirname(folder), folder).retry_unreadable()
    finally:
        os.close(lock)


def _is_starting(folder: str) -> bool:
    """Its supervisor has not got as far as starting the job."""
    return not processes.process_tree(folder, None) or overflow.exists(f"{store_folder(folder)}/scope.json")


def _last_line(journal: str) -> int:
    """Where it starts, if it is as short as the one that ends a journal."""
    if not os.path.exists(journal := overflow.located(journal)):
        return 0
    with open(journal, "rb") as file:
        start = file.seek(max(0, os.path.getsize(journal) - (1 << 16)))
        before = file.read()[:-1].rfind(b"\n")
    return start + before + 1 if before >= 0 else 0


def _record(folder: str) -> None:
    from .changes import Scope
    from .recorder import Recorder

    known = read_record(f"{store_folder(folder)}/scope.json")
    # The earlier release gathers the working folder by itself.
    roots = ("output", "work") if known else ("output",)
    scope = Scope(os.path.dirname(folder), roots, known["left_out"] if known else ())
    project = known["project"] if known else {}
    recorder = Recorder(
        scope, folder, project, lambda: processes.process_tree(folder, None), _ignore, sys.maxsize
    )

    def is_over(wait: float) -> bool:
        time.sleep(wait)
        return tasks.state_of(folder).state != "running"

    if not is_over(0):
        recorder.watch(is_over)
    # The earlier release resumed from whatever its job left, and no one has watched that job save.
    state = tasks.state_of(folder)
    recorder.finish((state.exit_code or 0) if known else 0, killed=bool(known) and state.reason == "lost")


def _ignore(_: str) -> None:
    return
