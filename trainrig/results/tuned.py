"""`runs/tuned.json` and `runs/tuned-keras.json`: the fastest settings for each hardware and workload."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from trainrig.inventories.files import write_atomically
from trainrig.remote.agent.records import read_record

_KEPT = 50
Json = dict[str, Any]


def tuned_path(project: Path, keras: bool = False) -> Path:
    """The trainer's settings, or with `keras` those of the project's own scripts."""
    return project / "runs" / ("tuned-keras.json" if keras else "tuned.json")


def tuned_records(project: Path, keras: bool = False) -> list[Json]:
    records = read_record(str(tuned_path(project, keras)))
    return records if isinstance(records, list) else []


def save_tuned(project: Path, record: Json, keras: bool = False) -> None:
    """Only what is matched and applied is kept, because it travels in a variable."""
    new = {part: record[part] for part in ("format", "hardware", "workload", "settings")}
    others = [
        r for r in tuned_records(project, keras) if any(r.get(p) != new[p] for p in ("hardware", "workload"))
    ]
    write_atomically(tuned_path(project, keras), json.dumps([*others, new][-_KEPT:]))
