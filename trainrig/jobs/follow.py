"""Following a job on each of its hosts: logs and output as they come, then a verified copy of the results."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from trainrig.cluster.connect import ConnectionGroup, MachineLost
from trainrig.context import Context
from trainrig.events import JobStarted, Output, ReclaimNoticed
from trainrig.formats import printable
from trainrig.inventories.errors import TrainrigError
from trainrig.inventories.retry import Backoff, retry
from trainrig.jobs.bucket_costs import count_bucket_traffic
from trainrig.jobs.copying import BackgroundCopier, OutputCopier, fetch_last_snapshot, size_limit
from trainrig.provision.cluster import Cluster
from trainrig.remote.agent import extra_files, jobs, outputs
from trainrig.remote.agent.protocol import TaskState
from trainrig.remote.errors import HostKeyRefused, LoginRefused, Unreachable
from trainrig.remote.session import Session
from trainrig.remote.ssh.connection import stall_seconds
from trainrig.remote.sync.snapshots import TooLarge, Unreadable
from trainrig.remote.tasks import LogReader
from trainrig.results import state
from trainrig.results.outcome import HostOutcome
from trainrig.results.runs import RunFolder

if TYPE_CHECKING:
    from trainrig.remote.agent.protocol import StopReason

STOP_GRACE_SECONDS = 60
PEER_GRACE_SECONDS = 10
"""How long the other hosts have between SIGTERM and SIGKILL, once one has failed."""
_GIVE_UP_AFTER_STALLS = 30


@dataclass(frozen=True)
class FollowOptions:
    wait: bool = True
    """Until the job ends. Otherwise take what there is now."""
    stream: bool = True
    """Report its log as `Output` events."""
    only: tuple[str, ...] = ()
    """The hosts to stream, if not all."""
    replay: bool = False
    """Also stream what was saved before."""
    stop_within: float | None = None
    """Ask the job to stop, and kill it after this many seconds."""
    copy: bool = True
    """Without `wait`: also fetch the output of a job that is still running."""


FETCH_NOW = FollowOptions(wait=False, stream=False)
FETCH_IF_ENDED = FollowOptions(wait=False, stream=False, copy=False)


def follow(group: ConnectionGroup, run: RunFolder, options: FollowOptions) -> list[HostOutcome]:
    """One outcome for each host of the last attempt, in order of rank."""
    with run.locked("start"):
        shared = _SharedState(group, run, options)
    if group.target.rented and options.wait:
        threading.Thread(target=shared.poll_cloud, daemon=True).start()
    try:
        found = {outcome.host: outcome for outcome in group.each(lambda s: _HostFollower(shared, s).run())}
    finally:
        shared.finished.set()
    return [found.get(name) or HostOutcome(name, machine="gone") for name in shared.attempt.hosts]


def note_begun(group: ConnectionGroup, run: RunFolder, number: int, host: str, task: TaskState) -> None:
    """Records that a queued attempt has begun, if it has, and on which of this host's cards."""
    if task.waiting or task.state == "absent":
        return
    with run.edit() as record:
        if (attempt := record.attempts[-1]).number != number:
            return
        if task.cards is not None:
            attempt.devices[host] = task.cards
        if not attempt.waiting:
            return
        state.begin(record, time.time() - task.started_ago)
    group.context.emit(JobStarted(run.id, number, tuple(attempt.hosts), tuple(record.command), task.cards))


def is_worth_waiting(cluster: Cluster | None, silent_since: float) -> bool:
    """A rented machine answers or ends by its deadline. Another may never do either."""
    silence = time.monotonic() - silent_since
    return silence < _GIVE_UP_AFTER_STALLS * stall_seconds() or bool(cluster and cluster.seconds_left())


def replay_log(context: Context, run: RunFolder, host: str, hosts: tuple[str, ...], end: int) -> None:
    if run.log(host).exists():
        with run.log(host).open("rb") as file:
            while data := file.read(min(1 << 20, end - file.tell())):
                context.emit(Output(host, data, hosts))


class _SharedState:
    def __init__(self, group: ConnectionGroup, run: RunFolder, options: FollowOptions) -> None:
        record = run.read()
        self.group, self.run, self.options, self.attempt = group, run, options, record.attempts[-1]
        self.under_mpi = record.inventory.get("job", {}).get("launcher") == "mpi"
        self.finished = threading.Event()
        self.stop: tuple[StopReason, float] | None = None
        if options.stop_within is not None:
            self.stop = ("user", options.stop_within)
        if len(group.sessions) < len(self.attempt.hosts):
            self.stop_the_others()

    def stop_the_others(self) -> None:
        self.stop = self.stop or ("peer", PEER_GRACE_SECONDS)

    def poll_cloud(self) -> None:
        """So that an expired login is reported before a relaunch needs it."""
        while not self.finished.wait(2 * stall_seconds()):
            self.group.monitor.poll()


class _HostFollower:
    def __init__(self, shared: _SharedState, session: Session) -> None:
        self._shared, self._session, self._run = shared, session, shared.run
        self._context, options, attempt = shared.group.context, shared.options, shared.attempt
        self._name, self._hosts = session.host.name, tuple(attempt.hosts)
        self._is_first = self._name == attempt.hosts[0]
        self._streams = options.stream and self._name in (options.only or attempt.hosts)
        self._position = max(self._run.log_size(self._name), attempt.log_offsets[self._name])
        if self._streams and options.replay:
            replay_log(self._context, self._run, self._name, self._hosts, self._position)
        offset = self._position - attempt.log_offsets[self._name]
        self._reader = LogReader(session, attempt.task(self._run.id), self._save_log, offset)
        copier = OutputCopier(
            self._context, self._run, attempt.task(self._run.id), shared.group.target.cluster
        )
        self._copier = BackgroundCopier(copier, session)
        self._outcome = HostOutcome(self._name, waiting=attempt.waiting)
        self._silent_since: float | None = None
        self._write_error = ""

    def run(self) -> HostOutcome:
        outcome = self._outcome
        if not outcome.waiting:
            self._start_copying()
        try:
            try:
                self._retry_outages(self._read_log)
            finally:
                self._stream(b"")
                self._copier.stop()
            self._retry_outages(self._fetch)
        except MachineLost as error:
            outcome.machine = error.state
            self._shared.stop_the_others()
            self._context.note(error.message)
        except TrainrigError as error:
            outcome.problem, outcome.unreachable = (
                printable(str(error), keep="\n"),
                isinstance(error, Unreachable),
            )
        return outcome

    def _start_copying(self) -> None:
        if self._is_first and self._shared.options.wait:
            self._copier.start(self._shared.finished)

    def _retry_outages(self, work: Callable[[], None]) -> None:
        group = self._shared.group

        def attempt() -> None:
            try:
                group.log_in(self._session)
                work()
            except (HostKeyRefused, LoginRefused):
                group.raise_if_lost(self._session)
                raise

        pause = min(2, stall_seconds())
        retry(attempt, Unreachable, Backoff(pause, pause), should_retry=self._is_worth_waiting)

    def _is_worth_waiting(self, error: BaseException) -> bool:
        options, cluster = self._shared.options, self._shared.group.target.cluster
        if not options.wait or options.stop_within is not None:
            return False
        if self._silent_since is None:
            self._silent_since = time.monotonic()
            self._context.warn(f"{error}\nThe job does not depend on it. Trying again; Ctrl-C detaches.")
        return is_worth_waiting(cluster, self._silent_since)

    def _read_log(self) -> None:
        shared, asked_to_stop = self._shared, False
        while True:
            if shared.stop and not asked_to_stop:
                self._session.call(jobs.stop, self._run.id, shared.attempt.number, *shared.stop)
                asked_to_stop = True
            task = self._reader.poll(1.0 if shared.options.wait else 0)
            self._update(task)
            if task.state != "running" or not shared.options.wait:
                return

    def _update(self, task: TaskState) -> None:
        outcome, shared, self._silent_since = self._outcome, self._shared, None
        if outcome.waiting:
            note_begun(shared.group, self._run, shared.attempt.number, self._name, task)
            if not task.waiting and task.state == "running":
                self._start_copying()
        outcome.waiting = outcome.waiting if task.state == "absent" else task.waiting
        if task.reason != outcome.reason and task.reason in ("notice", "deadline") and shared.options.copy:
            cause = "the cloud is reclaiming a machine" if task.reason == "notice" else "the deadline is near"
            self._context.note(f"[{self._name}] trainrig: {cause}, so the job was asked to checkpoint")
            if task.reason == "notice":
                self._context.emit(ReclaimNoticed(self._name))
            self._copier.urgent = True
        outcome.state, outcome.reason, outcome.exit_code = task.state, task.reason, task.exit_code
        outcome.ended_at, outcome.has_extra = time.time() - task.ended_ago, task.has_extra
        if task.state != "running" and (task.exit_code != 0 or (self._is_first and shared.under_mpi)):
            shared.stop_the_others()
        if task.reason == "lost":
            self._session.call(jobs.stop, self._run.id, shared.attempt.number, "peer", grace=0)

    def _fetch(self) -> None:
        run, session, outcome = self._run, self._session, self._outcome
        if outcome.state == "ended" and outcome.waiting:
            self._mark_fetched()
        if outcome.waiting or (outcome.state == "running" and not self._shared.options.copy):
            return
        with self._context.progress("Fetching the results") as progress:
            task, extra, limit = self._shared.attempt.task(run.id), f"runs/{run.id}/extra", size_limit()
            if outcome.state == "running" and self._is_first:
                session.retry(partial(run.output.update, session, task, limit, progress.part()))
            if run.read().storage:
                count_bucket_traffic(self._context, self._shared.group.target.cluster, session, run.id)
            if outcome.state != "ended":
                return
            if self._is_first:
                for name in fetch_last_snapshot(self._context, run, session, task, outcome, progress.part()):
                    self._context.warn(f"Not fetched: {printable(name)}")
            unreadable = run.output.unreadable() if self._is_first else []
            if outcome.has_extra or outcome.reason == "lost":
                if not self._is_first:
                    unreadable = session.call(extra_files.retry_unreadable, run.id)
                if (size := session.call(outputs.total_size, f"{extra}/work")) > limit:
                    raise TooLarge(self._name, size, limit)
                run.extras(self._name).complete(session, extra, progress.part("extra"))
        if unreadable:
            raise Unreadable(self._name, unreadable)
        if self._write_error:
            raise TrainrigError(f"Cannot write {run.log(self._name)}: {self._write_error}.")
        self._mark_fetched()

    def _mark_fetched(self) -> None:
        self._run.read()  # If its folder was deleted meanwhile, the host still holds the only whole copy.
        self._outcome.fetched = True
        self._session.call(outputs.mark_saved, self._run.id, self._shared.attempt.number)

    def _save_log(self, data: bytes) -> None:
        """Each byte has its place in the file, so two terminals can follow one run."""
        try:
            if not self._write_error:
                with open(os.open(self._run.log(self._name), os.O_WRONLY | os.O_CREAT, 0o666), "wb") as log:
                    log.seek(self._position)
                    log.write(data)
        except OSError as error:
            self._write_error = error.strerror or str(error)
        self._position += len(data)
        self._stream(data)

    def _stream(self, data: bytes) -> None:
        if self._streams:
            self._context.emit(Output(self._name, data, self._hosts))
