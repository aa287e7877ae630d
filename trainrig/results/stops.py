"""The stored part of a run's spec: whether the user has asked for it to stop. A resume withdraws that."""

from __future__ import annotations

import json
from collections.abc import Sequence
from contextlib import suppress

from trainrig.inventories.files import write_atomically
from trainrig.remote.agent.records import read_record
from trainrig.results.runs import RunFolder

FORMAT = 1
STOP_GRACE_SECONDS = 60
_SPEC = "spec.json"
_CALLED_OFF = "called-off"
"""Before there was a spec, this empty file marked a trial that was stopped."""


def request_stop(run: RunFolder, grace: float = STOP_GRACE_SECONDS) -> None:
    """Tells every loop that has the run. A full disk must not keep the caller from stopping it itself."""
    with suppress(OSError):
        write_atomically(run.private / _SPEC, json.dumps({"format": FORMAT, "stop_within": grace}))


def ask_to_stop(runs: Sequence[RunFolder], grace: float) -> dict[str, float]:
    """Requests each stop, and waits until no other terminal is still sending one of the runs."""
    for run in reversed(runs):  # The last first, so that none begins in the place of one that has stopped.
        request_stop(run, grace)
    for run in runs:
        with suppress(OSError), run.locked("start"):
            pass
    return {run.id: grace for run in runs}


def requested_stop(run: RunFolder) -> float | None:
    """Returns the grace that the job has in seconds, or None if it is to go on."""
    if spec := read_record(f"{run.private}/{_SPEC}"):
        return float(spec["stop_within"])
    return STOP_GRACE_SECONDS if (run.private / _CALLED_OFF).exists() else None


def withdraw_stop(run: RunFolder) -> None:
    for name in (_SPEC, _CALLED_OFF):
        (run.private / name).unlink(missing_ok=True)
