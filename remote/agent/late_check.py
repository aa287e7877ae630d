"""A stack that could not be verified in set-up, because others had the cards, is verified on a job's own."""

from __future__ import annotations

import os
import subprocess
import time

from . import paths, processes
from .facts import installed_stack, record_stack
from .records import write_atomically
from .turn import NeverStarted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .protocol import InstalledStack, StackSpec
    from .turn import Turn


def run(project: str, stack: InstalledStack, folder: str, turn: Turn) -> None:
    """Its output goes to the job's log."""
    if _is_verified(project, stack.spec):
        return  # A job before this one has passed it.
    write_atomically(script := f"{folder}/verify.sh", os.fsencode(stack.check))
    env = {**os.environ, **turn.devices(), "TRAINRIG_CACHE": paths.CACHE, "TRAINRIG_CHANGED": os.devnull}
    copy = f"{paths.locate(project)}/copy"
    check = subprocess.Popen(["bash", script], env=env, cwd=copy, stdout=2, start_new_session=True)
    try:
        while check.poll() is None:
            turn.raise_if_stopped()
            time.sleep(0.1)
    finally:
        processes.kill_process_tree(f"step-{check.pid}", check.pid, grace=0)
    if check.returncode:
        raise NeverStarted(None, processes.exit_code(check.returncode))
    if (installed := installed_stack(project)) and installed.spec == stack.spec:
        record_stack(project, stack.spec)


def _is_verified(project: str, spec: StackSpec) -> bool:
    installed = installed_stack(project)
    return bool(installed and installed.verified and installed.spec == spec)
