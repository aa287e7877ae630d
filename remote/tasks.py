"""Following detached work on a host: set-up steps, and the logs of jobs."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Concatenate, ParamSpec, TypeVar

from trainrig.inventories.vocabulary import Step
from trainrig.remote.agent import steps as agent_steps
from trainrig.remote.agent import tasks
from trainrig.remote.agent.channel import Channel
from trainrig.remote.agent.protocol import BucketStep, ScriptStep, StackSpec, StepEvent, TaskState
from trainrig.remote.session import Frame, Session

P = ParamSpec("P")
T = TypeVar("T")
_POLL_SECONDS = 2.0


class LogReader:
    """Hands each byte of a task's log to `consume` once, however often the connection drops."""

    def __init__(
        self, session: Session, task: str, consume: Callable[[bytes], None], offset: int = 0
    ) -> None:
        self._session, self._task, self._consume, self._offset = session, task, consume, offset

    def poll(self, wait: float = _POLL_SECONDS) -> TaskState:
        """Read what is new, and return the task's state."""
        return self.start(tasks.poll, wait)

    def start(
        self,
        function: Callable[Concatenate[Channel, str, int, P], T],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T:
        """Call a function of the task and a log offset, which answers with the log from there."""
        return self._session.retry(
            lambda: self._session.download(self._read, function, self._task, self._offset, *args, **kwargs)
        )

    def _read(self, frames: Iterator[Frame]) -> None:
        for _, block in frames:
            self._consume(block)
            self._offset += len(block)


def run_steps(
    session: Session,
    project: str,
    steps: Sequence[Step | BucketStep],
    secrets: Mapping[str, str],
    on_event: Callable[[StepEvent], None],
    stack: StackSpec | None = None,
    late_check: str = "",
) -> list[StepEvent]:
    """Run steps to their end, and return their outcomes. If all succeed, `stack` is recorded as installed."""
    pending = bytearray()
    outcomes: list[StepEvent] = []
    other_lines: list[str] = []

    def consume(data: bytes) -> None:
        pending.extend(data)
        *lines, pending[:] = pending.split(b"\n")
        for line in lines:
            if not line.startswith(b'{"step"'):
                other_lines.append(line.decode(errors="replace"))
                continue
            on_event(event := StepEvent.from_record(json.loads(line)))
            if event.outcome:
                outcomes.append(event)

    reader = LogReader(session, f"tasks/{os.urandom(6).hex()}", consume)
    messages = [
        ScriptStep(s.name, s.script, list(s.needs), s.timeout_seconds) if isinstance(s, Step) else s
        for s in steps
    ]
    state = reader.start(agent_steps.start, project, messages, dict(secrets), stack, late_check)
    while state.state == "running":
        state = reader.poll()
    # On a full disk, the log may lack the event of a step that failed.
    is_untold = state.exit_code not in (0, agent_steps.NEEDS_REBOOT) and all(
        e.outcome != "failed" for e in outcomes
    )
    if state.state == "absent" or state.reason == "lost" or is_untold:
        tail = (
            "\n".join(other_lines[-10:])
            or "It was cut off. The machine may have restarted, or run out of memory or disk."
        )
        outcomes.append(StepEvent("set-up", outcome="failed", tail=tail))
    return outcomes
