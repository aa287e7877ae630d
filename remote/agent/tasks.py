"""Work that outlives the connection. A task is a folder with a log, a lock, and `end.json`."""

from __future__ import annotations

import os
import signal
import sys
import time
from contextlib import suppress

from . import overflow, paths
from .files import remove_path
from .protocol import StopRequest, TaskState
from .records import is_locked, read_record, take_lock, write_atomically, write_record
from .wire import BLOCK

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from .channel import Channel
    from .protocol import Outcome, StopReason

LOST = 255
_LONGEST_PAUSE = 0.2


def detach(work: Callable[[], None], errors: str) -> None:
    """Run `work` in a process of its own, which inherits our locks and holds secrets only in memory."""
    if child := os.fork():
        os.waitpid(child, 0)
        return
    try:
        os.setsid()
        if os.fork():
            return
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        os.dup2(os.open(os.devnull, os.O_RDWR), 0)
        os.dup2(0, 1)
        os.dup2(os.open(errors, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), 2)
        work()
    except BaseException as error:
        sys.excepthook(type(error), error, error.__traceback__)
        sys.stderr.flush()
    finally:
        os._exit(0)


def exists(folder: str) -> bool:
    return os.path.exists(f"{folder}/log")


def start(folder: str, work: Callable[[], Outcome], again: bool = False) -> None:
    """Start a task, unless a request whose reply was lost already has."""
    alive = take_lock(f"{folder}/alive")
    if alive is None:
        return

    def work_and_record() -> None:
        # Freed at the end, so that the outcome outlasts a reboot even if the job has filled the disk.
        with suppress(OSError):
            write_atomically(f"{folder}/reserve", b" " * 16384)
        outcome = work()
        remove_path(f"{folder}/reserve")
        write_record(f"{folder}/end.json", {**outcome.to_record(), "ended": time.time()})

    try:
        if again or not exists(folder):
            os.close(os.open(f"{folder}/log", os.O_CREAT, 0o600))
            detach(work_and_record, errors=f"{folder}/log")
    finally:
        os.close(alive)


def request_stop(folder: str, reason: StopReason, grace: float) -> None:
    """The first reason stands. A later request can only shorten the wait."""
    stop = StopRequest(reason, time.time() + grace)
    if earlier := stop_request(folder):
        stop = StopRequest(earlier.reason, min(stop.kill_at, earlier.kill_at))
    write_record(f"{folder}/stop.json", stop.to_record())


def stop_request(folder: str) -> StopRequest | None:
    record = read_record(f"{folder}/stop.json")
    return StopRequest.from_record(record) if record else None


def state_of(folder: str) -> TaskState:
    if not exists(folder):
        return TaskState("absent")
    is_alive = is_locked(f"{folder}/alive") or _is_revived(folder)
    turn = read_record(f"{folder}/turn.json") or {}
    turn["started_ago"] = time.time() - turn["started"] if turn.get("started") else 0
    turn["writers"] = read_record(f"{folder}/snapshots/writers.json")
    turn["events"], turn["has_usage"] = (
        len(read_record(f"{folder}/events.json") or ()),
        os.path.exists(f"{folder}/usage.jsonl"),
    )
    if is_alive:
        stop = stop_request(folder)
        return TaskState.from_record({**turn, "state": "running", "reason": stop.reason if stop else None})
    end = read_record(f"{folder}/end.json")
    end = end or {"exit_code": LOST, "reason": "lost", "ended": os.path.getmtime(f"{folder}/log")}
    ago = time.time() - end.get("job_ended", end["ended"])
    return TaskState.from_record({**turn, **end, "state": "ended", "ended_ago": ago})


def _is_revived(folder: str) -> bool:
    """Queues a job again that a reboot has taken out of the queue, in case cron has not."""
    if overflow.exists(f"{folder}/end.json") or not os.path.isdir(f"{paths.HOST}/waiting"):
        return False
    from subprocess import DEVNULL, call

    from . import requeue

    if requeue.is_stored(folder):
        with suppress(OSError):
            call(requeue.REVIVE, stdin=DEVNULL, stdout=DEVNULL, stderr=DEVNULL)
    return is_locked(f"{folder}/alive")


def status(task: str) -> TaskState:
    return state_of(paths.locate(task))


def await_change(known: dict[str, TaskState], wait: float) -> dict[str, TaskState]:
    """These tasks' states, once one has begun, ended or been asked to stop, or after `wait` seconds."""

    def phase(state: TaskState) -> object:
        return state.state, state.waiting, state.reason

    give_up = time.monotonic() + wait
    while True:
        states = {task: status(task) for task in known}
        if time.monotonic() >= give_up or any(phase(states[task]) != phase(known[task]) for task in known):
            return states
        ages = (state.started_ago for state in states.values() if not state.waiting)
        time.sleep(max(0.02, _pause(min(ages, default=1))))


def poll(channel: Channel, task: str, offset: int, wait: float) -> TaskState:
    """Sends the log from `offset` on as it grows, for `wait` seconds or until the task's state changes."""
    folder = paths.locate(task)
    began, age, before = time.monotonic(), _age(folder), _changes(folder)
    while is_locked(f"{folder}/alive") and (waited := time.monotonic() - began) < wait:
        offset = _send_log(channel, folder, offset)
        if _changes(folder) != before:
            break
        time.sleep(_pause(age + waited))
    state = state_of(folder)
    _send_log(channel, folder, offset)
    return state


def _send_log(channel: Channel, folder: str, offset: int) -> int:
    """Returns the new offset."""
    size = os.path.getsize(f"{folder}/log") if exists(folder) else 0
    for start_at in range(offset, size, BLOCK):
        with open(f"{folder}/log", "rb") as log:
            log.seek(start_at)
            channel.send({"log": True}, log.read(min(BLOCK, size - start_at)))
    return max(offset, size)


def _changes(folder: str) -> list[int]:
    """Returns a value that differs once the task has begun, had an event or been asked to stop."""
    places = (f"{folder}/{name}.json" for name in ("turn", "events", "stop"))
    return [os.stat(place).st_mtime_ns if os.path.exists(place) else 0 for place in places]


def _pause(age: float) -> float:
    """A young task may end at any moment. Looking at an old one as often would only cost CPU time."""
    return min(_LONGEST_PAUSE, 0.004 + max(0, age) / 20)


def _age(folder: str) -> float:
    return time.time() - os.path.getmtime(f"{folder}/alive") if os.path.exists(f"{folder}/alive") else 0
