"""Starting and stopping the host's jobs."""

from __future__ import annotations

import json
import os
import time

from . import cards, limits, paths, processes, queue, tasks
from .facts import installed_stack
from .protocol import JobRecord
from .records import read_record, take_lock, write_atomically, write_record
from .run_code import RunCode
from .supervisor import Supervisor
from .trees import last_pushed, locked
from .turn import Turn, take_now
from .wire import AgentError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .protocol import CardRequest, HostJob, Outcome, StopReason


def reserve(request: CardRequest, may_wait: bool) -> str:
    """Keeps other submitters out until this agent's next `start`. Returns why the job cannot begin now."""
    queue.lock()
    try:
        take_now(request).release()
    except cards.Busy as busy:
        if not may_wait:
            queue.unlock()
        return str(busy)
    return ""


def room(request: CardRequest) -> int:
    """How many such jobs could start now."""
    queue.lock()
    try:
        return cards.room(request) if queue.is_empty() else 0
    finally:
        queue.unlock()


def start(job: HostJob, code_version: str) -> bool:
    """Starts or queues the job. False, with neither done, when the last push was of other code."""
    run, folder = f"{paths.RUNS}/{job.run}", paths.attempt_folder(job.run, job.attempt)
    # The same request may still be at work, sent over a connection that has since been lost.
    locks, code = cards.Held(), RunCode(job.project, run)
    locks.add(take_lock(f"{run}/start.lock", wait=True))
    try:
        if not tasks.exists(folder):
            if not _take_code(job, run, code, code_version):
                return False
            queue.lock()
            _supervise(job, run, folder, locks, code)
    finally:
        locks.release()
        code.release()
    queue.unlock()
    if job.notify and job.rank == 0:
        from .unattended import watch

        watch(job, job.notify)
    return True


def supervise_again(job: HostJob, code: RunCode, locks: list[int]) -> None:
    """Queues a job whose supervisor died while it waited. The new one does not keep the caller's `locks`."""
    queue.lock()
    inherited, folder = cards.Held(), paths.attempt_folder(job.run, job.attempt)
    for lock in locks:
        inherited.add(lock)
    _supervise(job, f"{paths.RUNS}/{job.run}", folder, inherited, code, again=True)


def _supervise(
    job: HostJob, run: str, folder: str, start_lock: cards.Held, code: RunCode, again: bool = False
) -> None:
    stack = job.stack or installed_stack(job.project)
    try:
        if job.rented:
            limits.refuse_if_ending()
        turn = Turn(job, folder, needs_check=bool(stack and stack.check))
    except AgentError:
        queue.unlock()
        code.remove_unchanged()
        raise

    def work() -> Outcome:
        queue.unlock()
        start_lock.release()
        outcome = Supervisor(job, run, folder, stack, turn, code).run()
        if job.release:
            limits.release_after(job)
        return outcome

    try:
        record = JobRecord(
            job.run, job.attempt, job.project, job.command, job.rank, time.time(), job.submitted_from
        ).to_record()
        if job.fingerprints:
            stored = json.dumps([each.to_record() for each in job.fingerprints])
            write_atomically(f"{run}/fingerprints.json", stored.encode(), 0o600)
        write_record(paths.LATEST_JOB, record)
        write_record(f"{folder}/job.json", record)
        turn.announce()
        tasks.start(folder, work, again)
    finally:
        turn.close()
        queue.unlock()


def _take_code(job: HostJob, run: str, code: RunCode, code_version: str) -> bool:
    with locked(f"{job.project}/copy", is_patient=True):
        if last_pushed(f"{job.project}/copy") != code_version:
            return False
        os.makedirs(f"{run}/output", exist_ok=True)
        if job.queue or job.restarts:
            code.freeze()
        else:
            code.copy()
    if job.data_of and (data := read_record(f"{paths.RUNS}/{job.data_of}/data.json")):
        write_record(f"{run}/data.json", data)
    return True


def stop(run: str, attempt: int, reason: StopReason, grace: float) -> None:
    folder = paths.attempt_folder(run, attempt)
    state = tasks.state_of(folder)
    if state.state == "running":
        tasks.request_stop(folder, reason, grace)
    elif state.reason == "lost":
        processes.kill_process_tree(folder, None, grace=0)


def stop_all(attempts: dict[str, int], reason: StopReason, grace: float) -> None:
    """The last in line first, so that none begins in the place of one that has stopped."""
    places = queue.places()
    for run in sorted(attempts, key=lambda run: -places.get(run, 0)):
        stop(run, attempts[run], reason, grace)


def withdraw(run: str, attempt: int) -> bool:
    """Takes a job out of the queue, unless it has begun. It leaves nothing to fetch."""
    folder = paths.attempt_folder(run, attempt)
    if not tasks.stop_request(folder) and queue.withdraw(run, attempt):
        tasks.request_stop(folder, "withdrawn", 0)
    if (request := tasks.stop_request(folder)) is None or request.reason != "withdrawn":
        return False
    write_record(f"{folder}/saved.json", {"at": time.time()})
    return True
