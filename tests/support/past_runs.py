"""Run folders as a finished job leaves them."""

import json
import time

from trainrig.results.record import Attempt, RunRecord, Status
from trainrig.results.runs import create_run


def past_run(project, run_id, curves=None, status=Status.SUCCEEDED, **fields):
    attempts = [Attempt(1, ["host-0"], ["gone"], time.time(), {}, status)]
    fields = {"fetched": True, "attempts": attempts, "hosts": ["host-0"], "provider": "local", **fields}
    run = create_run(project, RunRecord(run_id, ["python", "train.py"], status=status, **fields))
    run.output.folder.mkdir()
    if curves:
        rows = enumerate(zip(*curves.values(), strict=True), 1)
        lines = (
            json.dumps({"step": step, **dict(zip(curves, row, strict=True))}) + "\n" for step, row in rows
        )
        (run.output.folder / "metrics.jsonl").write_text("".join(lines))
    return run
