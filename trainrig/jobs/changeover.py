"""The time from a notice, a loss or a move to the job's next step, by phase."""

from __future__ import annotations

import time
from dataclasses import dataclass, field

from trainrig.inventories.durations import format_duration


@dataclass
class Changeover:
    cause: str
    """What it is counted from, such as "the notice"."""
    began: float = field(default_factory=time.time)
    ends: dict[str, float] = field(default_factory=dict)
    """Of each phase so far."""

    def end(self, phase: str, at: float | None = None) -> None:
        """After a loss before the job's first step, a phase comes again, and takes in those since."""
        names = list(self.ends)
        for later in names[names.index(phase) :] if phase in names else ():
            del self.ends[later]
        self.ends[phase] = max(self.ended, at or time.time())

    @property
    def ended(self) -> float:
        return max(self.ends.values(), default=self.began)

    def describe(self) -> str:
        starts = [self.began, *self.ends.values()]
        phases = (
            f"{name} {_seconds(end - start)}"
            for (name, end), start in zip(self.ends.items(), starts, strict=False)
        )
        goal = "the next step" if "first step" in self.ends else "the job's start"
        return f"{_seconds(self.ended - self.began)} from {self.cause} to {goal}: {', '.join(phases)}"


def _seconds(seconds: float) -> str:
    return format_duration(seconds) if seconds >= 10 else f"{seconds:.1f}s"
