"""What `job.keras` and `train --profile` add to a job. The work itself is in `trainer/fit/`."""

from __future__ import annotations

import json
from dataclasses import replace
from pathlib import Path

from trainrig.inventories.errors import TrainrigError
from trainrig.jobs.spec import JobSpec, is_trainer
from trainrig.results.tuned import tuned_records


def keras_variables(spec: JobSpec, project: Path) -> dict[str, str]:
    if not spec.inventory.job.keras or is_trainer(spec.command, spec.workspace):
        return {}
    workload = {"command": list(spec.command)}
    tuned = [record for record in tuned_records(project, keras=True) if record.get("workload") == workload]
    # Without a fixed hash seed, `list(set(labels))` would number the classes anew in each attempt.
    env = {"TRAINRIG_KERAS": "1", "TRAINRIG_KERAS_TUNED": json.dumps(tuned), "PYTHONHASHSEED": "0"}
    return env | ({"TRAINRIG_KERAS_PROFILE": "1"} if spec.profile else {})


def with_profile(spec: JobSpec) -> JobSpec:
    if is_trainer(spec.command, spec.workspace):
        return spec if "--profile" in spec.command else replace(spec, command=(*spec.command, "--profile"))
    if not spec.inventory.job.keras:
        raise TrainrigError(
            "--profile works on the built-in trainer, or on a Keras script's `fit`.",
            "For a Keras script, set `job.keras: true`.",
        )
    return replace(spec, profile=True)
