"""The machine's deadline, and ending a machine early by bringing that deadline forward.

A timer that the boot script installs reads the deadline file. Nothing here needs root.
"""

from __future__ import annotations

import os
import sys
import time
from contextlib import suppress

from . import overflow, paths, processes, tasks
from .facts import installed_stack, jobs
from .records import is_locked, read_record, read_text, take_lock, write_record
from .wire import AgentError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .protocol import HostJob

_PAST = 1
"""A deadline that has passed on any clock."""


def read_deadline() -> int | None:
    text = read_text(paths.DEADLINE)
    return int(text) if text.isdigit() else None


def set_deadline(deadline: int) -> int | None:
    try:
        write_record(paths.DEADLINE, deadline)
    except OSError as error:
        if not overflow.is_full(error):
            raise
        with open(paths.DEADLINE, "r+") as file:  # Overwriting takes no new block.
            file.truncate(file.write(str(deadline)))
    return read_deadline()


def end_machine() -> None:
    """End this machine without the cloud's API. The deadline timer acts within ten seconds."""
    if not read_text(paths.CLOUD):
        raise AgentError("this machine has no deadline timer, so it cannot end itself")
    set_deadline(_PAST)


def refuse_if_ending() -> None:
    if read_deadline() == _PAST:
        raise AgentError("this machine is ending itself")


def release_after(job: HostJob) -> None:
    """Starts the process that may end the machine, now that this job is over."""
    from .environment import environment_of
    from .notify import start

    with suppress(OSError, AgentError, KeyError):  # The idle timer and the deadline remain.
        env = {**environment_of(job.stack or installed_stack(job.project)), **job.env, **job.secrets}
        command = [env["TRAINRIG_STORAGE_PYTHON"], "-I", "-Xutf8", paths.ENTRY, "buckets.release"]
        with open(f"{paths.HOST}/release.log", "ab") as log:
            start(command, job, log.fileno(), env)


def start_idle_timer(seconds: float) -> None:
    write_record(paths.IDLE, seconds)
    if (lock := take_lock(f"{paths.HOST}/idle.lock")) is not None:
        tasks.detach(_end_when_idle, errors=f"{paths.HOST}/idle.log")
        os.close(lock)


def _end_when_idle() -> None:
    busy_at, heard_at = time.monotonic(), 0.0
    while limit := read_record(paths.IDLE):
        if heard_at != (heard_at := os.path.getmtime(paths.IDLE)) or _in_use():
            busy_at = time.monotonic()
        elif time.monotonic() - busy_at >= limit:
            set_deadline(min(int(time.time()), read_deadline() or sys.maxsize))
            return
        time.sleep(min(5, limit / 10))


def _in_use() -> bool:
    holds_work = any(job.running or not (job.in_bucket or job.task.waiting) for job in jobs())
    return holds_work or any(map(is_locked, (paths.SETUP_LOCK, paths.TRANSFER_LOCK))) or _has_login()


def _has_login() -> bool:
    """Anything that was started through this host's SSH server counts, a forgotten tmux included.

    An agent does not, because its connection outlasts a laptop that sleeps. Its `Channel` reports real use.
    """
    port = f" {paths.SSH_PORT}".encode()
    return any(
        entry.startswith(b"SSH_CONNECTION=") and entry.endswith(port) and not processes.is_ours(pid)
        for pid in processes.other_pids()
        for entry in processes.environment_of(pid)
    )
