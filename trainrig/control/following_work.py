"""Carrying out the actions on attempts that hosts have: logs, copies, stops, fetches and verdicts."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from trainrig.cluster.connect import ConnectionGroup
from trainrig.cluster.project_checks import explain_missing_files
from trainrig.context import Context
from trainrig.control import actions as do
from trainrig.control.actions import AttemptId, HostId
from trainrig.control.connections import Connections
from trainrig.control.model import attempt_id, lane_of
from trainrig.events import Output, ReclaimNoticed
from trainrig.formats import printable
from trainrig.inventories.errors import TrainrigError
from trainrig.jobs.bucket_costs import count_bucket_traffic
from trainrig.jobs.copying import OutputCopier, fetch_last_snapshot, size_limit
from trainrig.jobs.from_bucket import fetch_from_bucket
from trainrig.jobs.submit import note_begun
from trainrig.provision import ledger
from trainrig.provision.errors import ProvisionError
from trainrig.provision.facts import Lost
from trainrig.remote.agent import events, jobs, outputs, tasks
from trainrig.remote.agent.protocol import Offer, TaskState
from trainrig.remote.errors import RemoteError
from trainrig.remote.launchers import notice_source
from trainrig.remote.session import Session
from trainrig.remote.snapshots import offers
from trainrig.remote.sync.download import Download, TooLarge
from trainrig.remote.sync.snapshots import SnapshotCopy
from trainrig.remote.tasks import LogReader
from trainrig.results import state
from trainrig.results.costs import record_cost
from trainrig.results.host_events import add_events, add_usage
from trainrig.results.outcome import HostOutcome
from trainrig.results.record import RunRecord, Status
from trainrig.results.report import write_report
from trainrig.results.runs import RunFolder, run_folder

_WATCH_SECONDS = 1.0
_CAUSES: dict[str | None, str] = {
    "notice": "the cloud is reclaiming a machine",
    "deadline": "the deadline is near",
}


@dataclass(frozen=True)
class Streaming:
    """Which log is reported as `Output` events."""

    run: str | None = None
    only: tuple[str, ...] = ()
    """The hosts to stream, if not all."""
    replay: bool = False
    """What was saved before is streamed too."""


class _Log:
    """This computer's copy of one host's log. It is written by offset, so two terminals can share it."""

    def __init__(
        self, context: Context, run: RunFolder, record: RunRecord, host: str, streaming: Streaming
    ) -> None:
        self._context, self._path, self._host = context, run.log(host), host
        self._hosts, self._start = tuple(record.attempts[-1].hosts), record.attempts[-1].log_offsets[host]
        self.streams = streaming.run == run.id and host in (streaming.only or self._hosts)
        self._position, self.error = max(run.log_size(host), self._start), ""
        if self.streams and streaming.replay:
            for data in saved_log(run, host, self._position):
                context.emit(Output(host, data, self._hosts))

    @property
    def offset(self) -> int:
        return self._position - self._start

    def save(self, data: bytes) -> None:
        try:
            if not self.error:
                with open(os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as log:
                    log.seek(self._position)
                    log.write(data)
        except OSError as error:
            self.error = f"Cannot write {self._path}: {error.strerror or error}."
        self._position += len(data)
        if self.streams:
            self._context.emit(Output(self._host, data, self._hosts))

    def end_stream(self) -> None:
        if self.streams:
            self.streams = False
            self._context.emit(Output(self._host, b"", self._hosts))


def saved_log(run: RunFolder, host: str, end: int) -> Iterator[bytes]:
    if run.log(host).exists():
        with run.log(host).open("rb") as file:
            yield from iter(lambda: file.read(min(1 << 20, end - file.tell())), b"")


class FollowingWork:
    def __init__(self, context: Context, connections: Connections, streaming: Streaming) -> None:
        self._context, self._connections, self._streaming = context, connections, streaming
        self._logs: dict[tuple[AttemptId, str], _Log] = {}
        self._copiers: dict[AttemptId, OutputCopier] = {}
        self._events_taken: dict[tuple[AttemptId, str], int] = {}
        self._fetched_into: dict[AttemptId, SnapshotCopy] = {}
        """Kept until the verdict, because reading the listings of many files again is slow."""
        self._final_offers: dict[tuple[AttemptId, str], tuple[Offer, float]] = {}
        self._said: set[tuple[HostId, str | None]] = set()

    def watch(self, action: do.Watch) -> dict[AttemptId, HostOutcome]:
        wait, name = _WATCH_SECONDS if action.wait else 0, action.subject[0]
        logs = [self._log(record, name) for record, _ in action.attempts]
        with self._connections.borrow([action.subject]) as group:
            group.log_in(session := group.sessions[0])
            names = [record.attempts[-1].task(record.id) for record, _ in action.attempts]
            queued: dict[str, TaskState] = {}
            if len(names) > 1:
                before = (
                    TaskState("running", waiting=seen.waiting, reason=seen.reason)
                    for _, seen in action.attempts
                )
                states, wait = (
                    session.call(tasks.await_change, dict(zip(names, before, strict=True)), wait),
                    0,
                )
                queued = {
                    task: each for task, each in states.items() if each.waiting and each.state == "running"
                }
            found = {}
            for (record, seen), log, task in zip(action.attempts, logs, names, strict=True):
                reader = LogReader(session, task, log.save, log.offset)
                now, final = (queued[task], None) if task in queued else reader.start(offers.follow, wait)
                if final:
                    self._final_offers[attempt_id(record), name] = final, time.time()
                if now.state == "absent":
                    with self._run(record.id).locked("start"):  # Another terminal may be sending it.
                        now = reader.poll(0)
                found[attempt_id(record)] = self._take_in(group, record, seen, now)
                if now.state != "running":
                    log.end_stream()
        return found

    def copy(self, action: do.Copy) -> None:
        record, attempt = action.record, attempt_id(action.record)
        with self._connections.borrow(lane_of(record)) as group:
            if attempt not in self._copiers:
                self._copiers[attempt] = OutputCopier(
                    self._context, self._run(record.id), attempt[1], group.target.cluster
                )
            self._copiers[attempt].copy_due(group.sessions, action.is_urgent)

    def stop(self, action: do.Stop) -> None:
        with self._connections.borrow([action.subject]) as group:
            group.log_in(session := group.sessions[0])
            session.call(jobs.stop_all, dict(action.attempts), action.reason, action.grace)

    def fetch(self, action: do.Fetch) -> None:
        (attempt, host), record, seen = action
        run, rank = self._run(record.id), lane_of(record).index(host)
        if copier := self._copiers.get(attempt):
            copier.is_quiet = True
        with self._connections.borrow([host]) as group:
            group.log_in(session := group.sessions[0])
            if seen.reason == "lost":
                session.call(jobs.stop, *attempt, "peer", grace=0)
            if record.storage:
                count_bucket_traffic(self._context, group.target.cluster, session, run.id)
            if seen.state == "running":
                with self._context.progress("Fetching the results") as progress:
                    download = Download(run.output, *attempt, size_limit())
                    session.retry(partial(download.update, {rank: session}, progress.part()))
                return
            if not seen.waiting:
                self._fetch_ended(session, run, attempt, rank, seen)
            if error := self._log(record, host[0]).error:
                raise TrainrigError(error)
            run.read()  # If its folder was deleted meanwhile, the host still holds the only whole copy.
            session.call(outputs.mark_saved, *attempt)

    def read_bucket(self, action: do.ReadBucket) -> dict[tuple[AttemptId, HostId], HostOutcome]:
        run, silent, lane = self._run(action.record.id), dict(action.silent), lane_of(action.record)
        machines = {seen.machine for seen in silent.values()}
        goes_on = "reclaimed" in machines and action.record.managed is not None
        try:
            ends = fetch_from_bucket(self._context, run, any(machines), goes_on)
        except TrainrigError as error:
            self._context.warn(str(error))
            return {}
        return {
            (action.subject, lane[rank]): HostOutcome(
                *(
                    seen.host,
                    "ended",
                    end.exit_code,
                    end.reason,
                    min(time.time(), end.job_ended or 0),
                    seen.machine,
                ),
                writers=tuple(end.writers or ()),
                fetched=True,
                unreachable=seen.unreachable,
            )
            for rank, seen in silent.items()
            if (end := ends.get(rank))
        }

    def finish(self, action: do.Finish) -> None:
        (run_id, number), outcome = action
        run, group = self._run(run_id), self._connections.group
        for host in outcome.hosts:
            if log := self._logs.pop((action.subject, host.host), None):
                log.end_stream()
        self._copiers.pop(action.subject, None)
        output = self._fetched_into.pop(action.subject, run.output)
        group.traffic.record()
        if outcome.status.is_active:
            return
        cluster = group.target.cluster and (ledger.reload(group.target.cluster) or group.target.cluster)
        with run.locked("start"), run.edit() as record:
            # Another terminal may have written this end, and even started the next attempt.
            if record.attempts[-1].number != number or not state.end(record, outcome, time.time()):
                return
            record_cost(record, cluster)
        with suppress(RemoteError):  # Tidying up must not undo the verdict.
            if outcome.status is Status.SUCCEEDED and outcome.fetched:
                output.forget_older()
            elif record.has_begun:
                output.keep_unfinished()
        if outcome.status is Status.FAILED:
            explain_missing_files(self._context, map(run.log, record.attempts[-1].hosts))
        self._write_report(run)

    def cancel(self, action: do.Cancel) -> None:
        run = self._run(action.subject)
        with run.locked("start"), run.edit() as record:
            if record.awaits_attempt:
                state.cancel(record, time.time())
        if record.attempts or not record.grid:
            self._write_report(run)

    def fall_back(self, action: do.FallBack) -> None:
        run_id, number = action.subject
        run, output = self._run(run_id), self._run(run_id).output
        if not output.has_made_no_save(number):
            return
        had_fallen_back = bool(output.rejected())
        if (older := output.reject_restored()) is None:
            if had_fallen_back:
                self._context.warn("It failed from the older snapshots too, so the results keep the newest.")
            return
        to = f"an older {older[0].describe().partition(',')[0]}" if older else "the beginning"
        self._context.warn(
            f"The resumed job failed before it saved. In case its snapshot is damaged, it is tried from {to}."
        )
        run.note("fallback", time.time(), f"to {to}, after the resumed job failed before it saved")

    def close(self) -> None:
        for log in list(self._logs.values()):
            log.end_stream()

    def _run(self, run_id: str) -> RunFolder:
        return run_folder(self._context.project, run_id)

    def _log(self, record: RunRecord, host: str) -> _Log:
        if (key := (attempt_id(record), host)) not in self._logs:
            self._logs[key] = _Log(self._context, self._run(record.id), record, host, self._streaming)
        return self._logs[key]

    def _take_in(
        self, group: ConnectionGroup, record: RunRecord, seen: HostOutcome, task: TaskState
    ) -> HostOutcome:
        run, host, number = self._run(record.id), group.sessions[0].host, record.attempts[-1].number
        if record.status is Status.UNSTARTED and task.state == "running" and not task.reason:
            with run.edit() as current:  # The host got a job whose start had seemed to fail.
                if current.status is Status.UNSTARTED and current.attempts[-1].number == number:
                    state.revive(current)
        if seen.waiting:
            note_begun(group, run, number, host.name, task)
        if task.events > self._events_taken.get(taken := (attempt_id(record), host.name), 0):
            found = group.sessions[0].call(events.read, record.id, number)
            for event in add_events(run, number, host.name, found):
                # A log that is streamed has said the same.
                if event.kind != "stage" and not self._log(record, host.name).streams:
                    self._context.warn(f"Run {run.id} on {host.name}: {printable(event.text)}.")
            self._events_taken[taken] = task.events
        if task.reason in _CAUSES and (key := ((host.name, host.machine_id), task.reason)) not in self._said:
            self._said.add(key)
            self._context.note(
                f"[{host.name}] trainrig: {_CAUSES[task.reason]}, so the job was asked to checkpoint"
            )
            if task.reason == "notice":
                _record_notice(group, record)
                self._context.emit(ReclaimNoticed(host.name))
        return HostOutcome(
            host.name,
            task.state,
            task.exit_code,
            task.reason,
            ended_at=time.time() - task.ended_ago,
            waiting=seen.waiting if task.state == "absent" else task.waiting,
            has_extra=task.has_extra,
            has_usage=task.has_usage,
            writers=tuple(task.writers or ()),
        )

    def _fetch_ended(
        self, session: Session, run: RunFolder, attempt: AttemptId, rank: int, seen: HostOutcome
    ) -> None:
        download = Download(self._fetched_into.setdefault(attempt, run.output), *attempt, size_limit())
        if final := self._final_offers.pop((attempt, seen.host), None):
            download.note_final_offer(rank, *final)
        with self._context.progress("Fetching the results") as progress:
            for name in fetch_last_snapshot(
                self._context, run, download, session, rank, seen, progress.part()
            ):
                self._context.warn(f"Not fetched: {printable(name)}")
            if seen.has_usage:
                add_usage(run, seen.host, session.call(events.usage, *attempt))
            if seen.has_extra:
                extra, limit = f"runs/{run.id}/extra", size_limit()
                if (size := session.call(outputs.total_size, f"{extra}/work")) > limit:
                    raise TooLarge(seen.host, size, limit)
                run.extras(seen.host).complete(session, extra, progress.part("extra"))

    def _write_report(self, run: RunFolder) -> None:
        try:
            write_report(run)
        except OSError as error:
            self._context.warn(f"Cannot write the report: {error.strerror}.")


def _record_notice(group: ConnectionGroup, record: RunRecord) -> None:
    """The hosts of a job pass a notice on, so it tells of this machine only if the job has no other."""
    cluster, machines = group.target.cluster, set(record.attempts[-1].machines)
    if cluster and len(machines) == 1 and (rental := cluster.rental_of(*machines)) and rental.deadline:
        source = notice_source(cluster.inventory.provider)
        end = cluster.now() + source.warning_seconds if source else None
        with suppress(ProvisionError):
            ledger.record(cluster, Lost(rental.name, "reclaimed", end))
