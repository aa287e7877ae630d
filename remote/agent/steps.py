"""Runs set-up steps, each as soon as those it needs are done. The task's log is one JSON event a line."""

from __future__ import annotations

import json
import os
import re
import signal
import threading
import time

from . import paths, processes, tasks
from .environment import environment_of, next_output, spawn
from .facts import installed_stack, record_stack
from .files import remove_path
from .masking import Mask, reveal
from .protocol import BucketStep, InstalledStack, Outcome, StepEvent
from .records import read_text, take_lock

TYPE_CHECKING = False
if TYPE_CHECKING:
    import subprocess
    from collections.abc import Iterator

    from .channel import Channel
    from .protocol import ScriptStep, StackSpec, StepOutcome, TaskState

    Step = ScriptStep | BucketStep

NEEDS_REBOOT = 194
_TAIL_LINES = 25


def start(
    channel: Channel,
    task: str,
    offset: int,
    project: str,
    steps: list[Step],
    secrets: dict[str, str],
    stack: StackSpec | None,
    late_check: str = "",
) -> TaskState:
    """Replies as `tasks.poll` does.

    With `stack`, success records it as installed, and as verified unless `late_check` is to do that.
    """
    folder = paths.locate(task)
    tasks.start(folder, _Runner(folder, project, steps, secrets, stack, late_check).run)
    return tasks.poll(channel, task, offset, 2)


def _output_of(process: subprocess.Popen[bytes]) -> Iterator[bytes | None]:
    """None for silence, and an empty block last. What the script left in the background lives on."""
    import subprocess

    while True:
        has_ended = process.poll() is not None
        data = next_output(process, 0 if has_ended else 0.2)
        if data == b"":
            break
        if data or not has_ended:
            yield data
        if has_ended:
            # With no reader, a helper's next output would kill it. No log takes it, as nothing would mask it.
            nowhere = subprocess.DEVNULL
            subprocess.Popen(
                ["cat"], stdin=process.stdout, stdout=nowhere, stderr=nowhere, start_new_session=True
            )
            break
    yield b""


class _Runner:
    def __init__(
        self,
        folder: str,
        project: str,
        steps: list[Step],
        secrets: dict[str, str],
        stack: StackSpec | None,
        late_check: str,
    ) -> None:
        self._folder, self._project, self._steps = folder, project, steps
        self._secrets, self._stack, self._late_check = secrets, stack, late_check
        self._outcomes: dict[str, str] = {}
        self._progress = threading.Condition()

    def run(self) -> Outcome:
        # Loopback hosts share a cache, and an earlier set-up may have outlived its terminal.
        only_transfers = self._steps and all(isinstance(step, BucketStep) for step in self._steps)
        if take_lock(lock := paths.TRANSFER_LOCK if only_transfers else paths.SETUP_LOCK) is None:
            self._emit(StepEvent(step="set-up", note="waiting for another set-up on this machine"))
            take_lock(lock, wait=True)
        if self._stack:
            remove_path(f"{paths.locate(self._project)}/stack.json")
        threads = [threading.Thread(target=self._run_when_ready, args=[step]) for step in self._steps]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        outcomes = set(self._outcomes.values())
        code = 1 if "failed" in outcomes else NEEDS_REBOOT if "reboot" in outcomes else 0
        if self._stack and code == 0:
            record_stack(self._project, self._stack, self._late_check)
        return Outcome(code, None, time.time())

    def _run_when_ready(self, step: Step) -> None:
        needs = [] if isinstance(step, BucketStep) else step.needs
        with self._progress:
            self._progress.wait_for(lambda: all(name in self._outcomes for name in needs))
            ready = all(self._outcomes[name] in ("ok", "changed") for name in needs)
        outcome: StepOutcome = "failed" if ready else "skipped"
        try:
            if ready:
                outcome = self._run_step(step)
        except Exception as error:
            self._emit(StepEvent(step=step.name, outcome="failed", tail=str(error)))
        finally:
            with self._progress:
                self._outcomes[step.name] = outcome
                self._progress.notify_all()

    def _run_step(self, step: Step) -> StepOutcome:
        base = f"{self._folder}/step-{self._steps.index(step)}"
        began = time.monotonic()
        self._emit(StepEvent(step=step.name, started=True))
        copy = f"{paths.locate(self._project)}/copy"
        os.makedirs(copy, exist_ok=True)
        command, env = self._command(step, base)
        process = spawn(command, {**env, **self._secrets, "TRAINRIG_CHANGED": f"{base}.changed"}, copy)
        tail = self._record_output(step, process, f"{base}.log", began + step.timeout_seconds)
        code = process.wait()
        success: StepOutcome = "changed" if os.path.exists(f"{base}.changed") else "ok"
        outcome: StepOutcome = success if code == 0 else "reboot" if code == NEEDS_REBOOT else "failed"
        shown = "\n".join(tail) if code else ""
        seconds = time.monotonic() - began
        self._emit(StepEvent(step=step.name, outcome=outcome, seconds=seconds, tail=shown, log=f"{base}.log"))
        return outcome

    def _command(self, step: Step, base: str) -> tuple[list[str], dict[str, str]]:
        if isinstance(step, BucketStep):
            from .storage import bucket_command

            given = {name: reveal(value, self._secrets) for name, value in step.env.items()}
            stack = InstalledStack(step.stack, False) if step.stack else installed_stack(self._project)
            env = {**environment_of(stack), **given}
            return bucket_command(env, step.task), env
        with open(f"{base}.sh", "w") as script:
            script.write(step.script)
        return ["bash", f"{base}.sh"], {**os.environ, "TRAINRIG_CACHE": paths.CACHE}

    def _record_output(
        self, step: Step, process: subprocess.Popen[bytes], path: str, limit: float
    ) -> list[str]:
        """Write the step's log and pass on its notes, until it ends or runs out of time."""
        mask, unfinished = Mask(self._secrets.values()), b""
        tail: list[str] = []
        with open(path, "wb", buffering=0) as log:
            for data in _output_of(process):
                if time.monotonic() > limit:
                    self._end_overdue(process)
                    return [*tail, f"Stopped after {step.timeout_seconds:.0f} seconds."]
                if data is None:
                    continue
                log.write(safe := mask.feed(data))
                *lines, unfinished = (unfinished[-8192:] + safe + (b"" if data else b"\n")).split(b"\n")
                for text in (row.decode(errors="replace").rstrip() for row in lines if row.strip()):
                    if sizes := re.fullmatch(r"::bytes (\d+) (\d+)", text):
                        self._emit(StepEvent(step.name, done_bytes=int(sizes[1]), total_bytes=int(sizes[2])))
                        continue
                    if text.startswith(":: "):
                        self._emit(StepEvent(step=step.name, note=text[3:]))
                    tail = [*tail[1 - _TAIL_LINES :], text[:500]]
        return tail

    @staticmethod
    def _end_overdue(process: subprocess.Popen[bytes]) -> None:
        """End the script and its helpers, but let dpkg finish: killing it would damage the system."""
        pids = processes.process_tree(f"step-{process.pid}", process.pid)
        processes.send(
            {pid for pid in pids if "dpkg" not in read_text(f"/proc/{pid}/cmdline")}, signal.SIGTERM
        )
        process.kill()

    def _emit(self, event: StepEvent) -> None:
        with open(f"{self._folder}/log", "a") as log:
            log.write(json.dumps(event.to_record()) + "\n")
