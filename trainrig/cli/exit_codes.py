"""The command line's exit codes."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from trainrig.results.outcome import RunOutcome

FAILED = 1
MISUSE = 2
INTERRUPTED = 130
BROKEN_PIPE = 141
UNKNOWN = 255


def of_run(outcome: RunOutcome) -> int:
    """The job's, unless that would pass an unfinished or unfetched run off as a success."""
    if outcome.status.is_active:
        return UNKNOWN if outcome.problems else 0
    is_complete = outcome.fetched and outcome.status in ("succeeded", "stopped")
    return outcome.exit_code or (0 if is_complete else FAILED)
