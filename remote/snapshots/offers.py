"""Handing an attempt's parts to a reader: the user's computer, or the bucket's uploader."""

from __future__ import annotations

import os
import sys
import time

from ..agent import overflow, paths, processes, tasks
from ..agent.protocol import Offer
from ..agent.records import read_record, take_lock, write_record
from .changes import Scope
from .choice import retained
from .model import decode_part, empty_part
from .store import Store, store_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..agent.channel import Channel
    from ..agent.protocol import TaskState
    from .model import Part
    from .store import Range


def offer(run: str, attempt: int, cut: int | None, known: list[str], final: bool) -> Offer:
    """Offers the newest part, and that of `cut` or else of the best snapshot."""
    folder = paths.attempt_folder(run, attempt)
    _take_over(folder, attempt, final)
    parts = pin(folder, "laptop", cut)
    return Offer([part.key if part.key in known else part for part in parts], time.time())


def follow(channel: Channel, task: str, offset: int, wait: float) -> tuple[TaskState, Offer | None]:
    """Like `tasks.poll`. Once all that the job left is on record, it adds the final offer."""
    state, folder = tasks.poll(channel, task, offset, wait), paths.locate(task)
    parts = pin(folder, "laptop", None) if state.state == "ended" else []
    is_final = parts and parts[-1].ended and not parts[-1].unreadable
    return state, Offer(list(parts), time.time()) if is_final else None


def offer_older(run: str) -> list[Part]:
    """Returns all that is left to fall back to, once the job has ended."""
    return retained(store_of(run).parts(), alone=True)


def pin(folder: str, reader: str, cut: int | None) -> list[Part]:
    """Keeps these parts until the reader's next call, so that a slow link can finish what it starts."""
    attempt, notes = int(folder.rpartition("-")[2]), f"{folder}/snapshots"
    if not os.path.isdir(notes):
        return []
    lock = take_lock(f"{notes}/pins.lock", wait=True)
    try:
        own = [
            part for part in Store(f"{os.path.dirname(folder)}/snapshots").parts() if part.attempt == attempt
        ]
        own.sort(key=lambda part: part.sequence)
        graded = [part for part in own if (part.reason if cut is None else part.cut and part.cut == cut)]
        proven = [part for part in graded if part.cut]
        parts = list({part.key: part for part in proven[-1:] + graded[-1:] + own[-1:]}.values())
        if (keys := [part.key for part in parts]) != read_record(f"{notes}/{reader}.pins"):
            write_record(f"{notes}/{reader}.pins", keys)
        return parts
    finally:
        os.close(lock or -1)


def send(channel: Channel, run: str, wanted: list[Range]) -> None:
    for header, block in store_of(run).frames(wanted):
        channel.send(header, block)


def newest_in_bucket(run: str) -> float:
    """Returns when the newest save that is whole in the bucket was made."""
    return float((read_record(f"{paths.RUNS}/{run}/bucket.json") or {}).get("written_at", 0))


def is_all_in_bucket(run: str, attempt: int) -> bool:
    return overflow.exists(f"{paths.attempt_folder(run, attempt)}/in-bucket.json")


def _take_over(folder: str, attempt: int, final: bool) -> None:
    """Records a job whose supervisor does not, because it was killed or is of an earlier release."""
    notes, store = f"{folder}/snapshots", Store(f"{os.path.dirname(folder)}/snapshots")
    if overflow.exists(f"{notes}/journal"):
        from .legacy import convert_journal

        convert_journal(folder, attempt, store)
    has_scope = overflow.exists(f"{notes}/scope.json")
    if not final and (has_scope or _is_starting(folder)):
        return
    last = max((p for p in store.parts() if p.attempt == attempt), key=lambda p: p.sequence, default=None)
    if (last and last.ended and not last.unreadable) or (
        lock := take_lock(f"{notes}/lock", wait=final)
    ) is None:
        return
    try:
        if not final:
            tasks.detach(lambda: _record(folder, attempt, None), errors=f"{notes}/errors")
            return
        last = max((p for p in store.parts() if p.attempt == attempt), key=lambda p: p.sequence, default=None)
        if not (last and last.ended):
            _record(folder, attempt, last)
        elif last.unreadable:
            _retry_unreadable(store, last)
    finally:
        os.close(lock)


def _is_starting(folder: str) -> bool:
    """Its supervisor has not got as far as starting the job."""
    return not processes.process_tree(folder, None) or overflow.exists(f"{folder}/snapshots/scope.json")


def _record(folder: str, attempt: int, last: Part | None) -> None:
    from .record import Recorder

    run, known = os.path.dirname(folder), read_record(f"{folder}/snapshots/scope.json")
    if not known and (read_record(f"{folder}/job.json") or {}).get("rank"):
        return  # The releases kept the files of other ranks in `extra`.
    # The first release gathers the working folder by itself, and has no scope.
    scope = Scope(run, ("output", "work") if known else ("output",), known["left_out"] if known else ())
    first = (
        decode_part(known["part"].encode()) if known and "part" in known else empty_part(attempt, 0, 1, "")
    )
    part = (last or first).updated(folders=(last or first).folders or [run])
    project = known["project"] if known else {}
    recorder = Recorder(
        scope,
        folder,
        project,
        part,
        lambda: processes.process_tree(folder, None),
        lambda _: None,
        sys.maxsize,
    )

    def is_over(wait: float) -> bool:
        time.sleep(wait)
        return tasks.state_of(folder).state != "running"

    if not is_over(0):
        recorder.watch(is_over)
    state = tasks.state_of(folder)
    # The first release resumed from whatever its job left.
    has_finished = not known or (state.exit_code, state.reason) == (0, None)
    recorder.finish("finished" if has_finished else "", reason="" if known else "legacy")


def _retry_unreadable(store: Store, last: Part) -> None:
    """Takes in what has been made readable since the job's end."""
    from .staging import Staging

    scope = Scope(run := os.path.dirname(store.root), ())
    staging = Staging(run, store, {}, last)
    for path, status in scope.find(last.unreadable):
        staging.stage(path, status, "file", final=True)
    unreadable = sorted(scope.unreadable | staging.unreadable)
    store.add(staging.listed_in(last.updated(sequence=last.sequence + 1, unreadable=unreadable)))
