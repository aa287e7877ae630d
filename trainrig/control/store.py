"""The loop's view of the disk: the cluster's record, the runs' records, and requests to stop them."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from trainrig.control import actions as do
from trainrig.control.model import Done, Fact, Failed, Spec, Status
from trainrig.provision import ledger
from trainrig.provision.errors import ProvisionError
from trainrig.results.runs import run_folder
from trainrig.results.stops import requested_stop

_SWEEP_SECONDS_A_RUN = 0.002
"""Other terminals' changes are looked for less often in a large grid."""


class DiskStore:
    """A record that can no longer be read keeps its last value, so that the loop can go on."""

    def __init__(self, project: Path, spec: Spec) -> None:
        self._project, self._spec = project, spec
        self._stops = dict(spec.stops)
        self._versions: dict[Path, object] = {}
        self._sweep_at = 0.0

    def read(self, status: Status, facts: Sequence[Fact]) -> Spec:
        actions = [fact.action for fact in facts if isinstance(fact, Done | Failed)]
        written = {run for action in actions for run in _runs_written_by(action)}
        runs = [*self._spec.runs, *status.surveyed]
        is_sweep = time.monotonic() >= self._sweep_at or any(isinstance(a, do.Survey) for a in actions)
        if is_sweep:
            self._sweep_at = time.monotonic() + _SWEEP_SECONDS_A_RUN * len(runs)
        watched = (
            record.id for action in actions if isinstance(action, do.Watch) for record, _ in action.attempts
        )
        for run_id in runs if is_sweep else {*written, *watched}:
            run = run_folder(self._project, run_id)
            if graces := [g for g in (requested_stop(run), self._spec.stops.get(run_id)) if g is not None]:
                self._stops[run_id] = min(graces)
            else:  # A resume withdraws the request.
                self._stops.pop(run_id, None)
            if (self._has_changed(run.folder / "run.json") or run_id in written) and (
                record := run.try_read()
            ):
                status.runs[run_id] = record
        if cluster := status.cluster:
            has_acted = any(not isinstance(action, do.Watch | do.Copy) for action in actions)
            if self._has_changed(ledger.folder(cluster) / "cluster.json") or has_acted:
                with suppress(ProvisionError):
                    status.cluster = ledger.reload(cluster) or replace(cluster, is_going_down=True)
        return replace(self._spec, stops=self._stops)

    def _has_changed(self, path: Path) -> bool:
        try:
            stat = os.stat(path)
            version: object = stat.st_mtime_ns, stat.st_size, stat.st_ino
        except OSError:
            version = None
        before, self._versions[path] = self._versions.get(path, ""), version
        return version != before


def _runs_written_by(action: do.Action) -> Iterator[str]:
    match action:
        case do.Start(_, run) | do.Cancel(run) | do.Finish((run, _)) | do.FallBack((run, _)):
            yield run
