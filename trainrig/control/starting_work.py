"""Carrying out the actions that make hosts ready and hand attempts to them."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import replace

from trainrig.cluster.connect import ConnectionGroup
from trainrig.control import actions as do
from trainrig.control.actions import HostId, Lane
from trainrig.control.connections import Connections
from trainrig.control.model import Spec
from trainrig.errors import Busy
from trainrig.images.stack import Stack
from trainrig.jobs.grid import Trial
from trainrig.jobs.host_jobs import card_requests
from trainrig.jobs.prepare import prepare_hosts
from trainrig.jobs.restore import restore_output
from trainrig.jobs.spec import JobSpec
from trainrig.jobs.submit import refuse_if_busy, submit
from trainrig.remote.agent import facts, jobs
from trainrig.remote.errors import RemoteError
from trainrig.remote.parallel import on_each
from trainrig.remote.session import Session
from trainrig.results import state
from trainrig.results.record import Status
from trainrig.results.runs import RunFolder
from trainrig.results.stops import requested_stop


class StartingWork:
    def __init__(
        self, connections: Connections, spec: Spec, trials: Mapping[str, Trial], setup: bool
    ) -> None:
        self._connections, self._spec, self._trials, self._setup = connections, spec, trials, setup
        self._stacks: dict[HostId, Stack] = {}
        self._prepared_for: dict[Lane, str] = {}
        """The run whose data each lane has downloaded."""
        self._just_prepared: dict[Lane, float] = {}
        """Lanes that already hold their single run's snapshot and ports, with the time that set-up began."""

    def prepare(self, action: do.Prepare) -> list[int]:
        began, hosts = time.time(), [host for lane in action.subject for host in lane]
        is_grid, room = self._spec.is_grid, [1]
        with self._connections.borrow(hosts) as group:
            trial = self._trial(action.run, group)
            if len(group.info) < len(hosts) or self._spec.rents:
                group.gather_all_facts()
            if is_grid:
                free = dict(zip(hosts, _room(group, trial.spec), strict=True))
                room = [min(free[host] for host in lane) for lane in action.subject]
                if not (any(room) or action.may_be_busy or trial.spec.queue):
                    raise Busy("No host has room for a trial.", "Wait, or use `train --queue`.")
            elif self._spec.rents:
                refuse_if_busy(group)
            stacks = prepare_hosts(group, trial.spec, trial.run, self._setup, restores=not is_grid)
            if group.target.cluster and group.target.cluster.bucket:
                from trainrig.jobs.bucket_code import store_code

                runs = [trial.run, *(each.run for each in self._trials.values() if each.run != trial.run)]
                store_code(group, trial.spec.workspace, runs, is_grid)
            self._stacks |= {
                host: stacks[s] for host, s in zip(hosts, group.sessions, strict=True) if s in stacks
            }
        self._prepared_for |= dict.fromkeys(action.subject, action.run)
        self._just_prepared |= {} if is_grid else dict.fromkeys(action.subject, began)
        return room

    def set_up(self, action: do.SetUp) -> None:
        with self._connections.borrow(action.subject) as group:
            trial = self._trial(action.run, group)
            group.context.note("Setting the new machines up while the job goes on")
            group.gather_all_facts()
            prepare_hosts(group, trial.spec, trial.run, self._setup, restores=False)

    def start(self, action: do.Start) -> int | None:
        """Returns the attempt's number, or None if it was not sent after all."""
        with self._connections.borrow(lane := action.subject) as group:
            run, spec = (trial := self._trial(action.run, group)).run, trial.spec
            if action.taken_from and not all(_room(group, spec)):
                return None
            if (began := self._just_prepared.pop(lane, None)) is None:
                _make_ready(group, spec, run)
            stacks = {
                s: self._stacks[host]
                for host, s in zip(lane, group.sessions, strict=True)
                if host in self._stacks
            }
            data_of = self._prepared_for[lane] if self._spec.is_grid else ""
            # Another terminal that follows or stops this run waits here, so it misses no job.
            with run.locked("start"):
                if group.is_closed or requested_stop(run) is not None:
                    return None
                if action.taken_from and not self._withdraw(action.taken_from, run):
                    return None
                return submit(group, spec, run, stacks, began or time.time(), data_of).number

    def _trial(self, run_id: str, group: ConnectionGroup) -> Trial:
        """Returns it with the cluster's bucket, which is known only once machines have been rented."""
        trial = self._trials[run_id]
        return Trial(trial.run, replace(trial.spec, workspace=trial.spec.workspace.on(group.target.cluster)))

    def _withdraw(self, host: HostId, run: RunFolder) -> bool:
        """Takes a trial out of a host's queue. If that host cannot be asked, its own watch deals with it."""
        with self._connections.borrow([host]) as group, run.edit() as record:
            session = group.sessions[0]
            if record.status is not Status.QUEUED or not _try_to_withdraw(
                session, run.id, record.attempts[-1].number
            ):
                return False
            state.abort(record)
        return True


def _try_to_withdraw(session: Session, run: str, attempt: int) -> bool:
    try:
        return session.call(jobs.withdraw, run, attempt)
    except RemoteError:
        return False


def _room(group: ConnectionGroup, spec: JobSpec) -> list[int]:
    requests = card_requests(group, spec)
    return on_each(lambda session: session.call(jobs.room, requests[session]), group.sessions)


def _make_ready(group: ConnectionGroup, spec: JobSpec, run: RunFolder) -> None:
    """Gives an attempt on prepared hosts its own ports, and its run's snapshot."""
    for session in group.sessions if len(group.sessions) > 1 else ():
        group.info[session] = replace(group.info[session], free_ports=session.call(facts.choose_ports, 2))
    if run.read().has_begun:
        with run.timed("restore"):
            restore_output(group, spec.workspace, run)
