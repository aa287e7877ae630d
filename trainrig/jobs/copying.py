"""Copying a running job's output to this computer, as often as its traffic is worth."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Sequence
from contextlib import suppress

from trainrig.cluster.connect import LOGIN_ERRORS
from trainrig.context import Context
from trainrig.formats import printable, size
from trainrig.inventories.durations import format_duration
from trainrig.inventories.errors import TrainrigError
from trainrig.jobs.bucket_costs import count_bucket_traffic
from trainrig.jobs.from_bucket import fetch_from_bucket
from trainrig.provision.cluster import Cluster
from trainrig.provision.traffic import copy_interval
from trainrig.remote.agent.protocol import RESUMED_ELSEWHERE, SIZE_LIMIT
from trainrig.remote.progress import Progress
from trainrig.remote.session import Session
from trainrig.remote.snapshots import offers
from trainrig.remote.sync.download import Backlog, Download
from trainrig.results.outcome import HostOutcome
from trainrig.results.runs import RunFolder

_SLOW_COPY_SECONDS, _COUNT_SECONDS = 120, 5
_BUCKET_LAG_SECONDS, _URGENT_BUCKET_LAG_SECONDS = 300, 15
"""An attempt does not end while its upload hangs, so after a notice no last copy would come in time."""


def size_limit() -> int:
    """Returns the most bytes that are copied from a job's working folder."""
    if not (given := os.environ.get("TRAINRIG_RESULTS_GB")):
        return SIZE_LIMIT
    if not re.fullmatch(r"\d*\.?\d+", given):
        raise TrainrigError(f"TRAINRIG_RESULTS_GB is '{given}'.", "Give a number of gigabytes, like 200.")
    return int(float(given) * 1e9)


def fetch_last_snapshot(
    context: Context,
    run: RunFolder,
    download: Download,
    session: Session,
    rank: int,
    outcome: HostOutcome,
    progress: Progress,
) -> list[str]:
    """Fetches one host's files once the attempt has ended. Returns what is left out."""
    record, copy, attempt = run.read(), download.copy, download.attempt
    may_fall_back = outcome.exit_code and not outcome.reason and attempt > 1
    # A controller's disk is not the results' home, so it takes them only to fall back.
    stays = outcome.reason in RESUMED_ELSEWHERE or (context.is_controller and not may_fall_back)
    if record.storage and record.managed and stays and session.call(offers.is_all_in_bucket, run.id, attempt):
        session.retry(lambda: download.update_logs({rank: session}, final=True))
        copy.mark_behind(attempt)
        return []
    left_out = download.complete(session, rank, progress)
    if outcome.exit_code and not outcome.reason and copy.has_made_no_save(attempt):
        download.complete(session, rank, progress, older=True)
        if record.storage and not rank:
            with suppress(TrainrigError):
                fetch_from_bucket(context, run, machine_gone=False, older=True)
    return left_out


class OutputCopier:
    """Copies one attempt's output while it runs. The caller supplies the thread and the connection."""

    def __init__(self, context: Context, run: RunFolder, attempt: int, cluster: Cluster | None) -> None:
        self._context, self._run, self._cluster = context, run, cluster
        self._reported, self._is_slow = "", False
        self._has_bucket = bool((record := run.try_read()) and record.storage)
        self._uploads, self._count_at = self._has_bucket, 0.0
        self._copy, self._backlog, self._copied = run.output, Backlog(), 0
        self._download = Download(self._copy, run.id, attempt, size_limit())
        self._began = self._copied_at = time.monotonic()
        self._is_due = self._has_explained = False
        self._unconfirmed: float | None = None
        """When the oldest save was made that is not known to be in the bucket."""
        self.is_quiet = False
        """Set once the final fetch takes over, which reports its own errors."""

    def copy_due(self, sessions: Sequence[Session], urgent: bool = False) -> None:
        """Makes one round of the hosts, and warns of trouble. It is `urgent` once the job must stop."""
        try:
            began = time.monotonic()
            self._round(dict(enumerate(sessions)), urgent)
            if self._uploads and began >= self._count_at:
                self._count_at = began + _COUNT_SECONDS
                for session in sessions:
                    count_bucket_traffic(self._context, self._cluster, session, self._run.id)
            if not self._is_slow and (took := time.monotonic() - began) > _SLOW_COPY_SECONDS:
                self._is_slow = True
                self._context.warn(
                    f"A snapshot took {took:.0f} s to fetch, and any taken meanwhile are skipped. "
                    "`job.storage` copies them to a bucket instead."
                )
        except LOGIN_ERRORS:
            return  # The log's reader finds out why.
        except TrainrigError as error:
            if error.message != self._reported and not self.is_quiet:
                self._reported = error.message
                self._context.warn(
                    f"{printable(error.message)} The job goes on, but this copy is falling behind."
                )

    def _round(self, sessions: dict[int, Session], urgent: bool) -> None:
        # A copy that was cut off stays due, so that it goes on from what it has staged.
        if not self._is_due and (self._has_bucket or (self._is_priced() and not urgent)):
            self._backlog = self._download.update_logs(sessions)
            if self._has_bucket and self._bucket_keeps_up(sessions[0], urgent):
                return
            if not (urgent or self._is_worth_it()):
                return
        self._is_due = True
        self._download.update(sessions)
        self._copied += self._backlog.size
        self._backlog, self._copied_at, self._is_due = Backlog(), time.monotonic(), False

    def _is_priced(self) -> bool:
        return bool(self._cluster and self._cluster.offer and self._cluster.offer.traffic_price)

    def _is_worth_it(self) -> bool:
        if not self._backlog.size:
            return False
        if self._cluster is None or (self._backlog.save and not self._copy.safe_checkpoint()):
            return True
        waiting, now = self._backlog.size, time.monotonic()
        interval = copy_interval(self._cluster, waiting, self._copied, now - self._began)
        if interval > 60 and not self._has_explained:
            self._has_explained = True
            self._context.note(
                f"Traffic is billed, so checkpoints of {size(waiting)} are copied about every "
                f"{format_duration(interval)}, and on a notice or a stop. `job.storage` keeps each one."
            )
        return now - self._copied_at >= interval

    def _bucket_keeps_up(self, session: Session, urgent: bool) -> bool:
        if not (save := self._backlog.save):
            return True
        self._unconfirmed = self._unconfirmed or save.at
        allowed = _URGENT_BUCKET_LAG_SECONDS if urgent else _BUCKET_LAG_SECONDS
        if self._backlog.host_time - self._unconfirmed < allowed:
            return True
        if (newest := session.call_once(offers.newest_in_bucket, self._run.id)) >= self._unconfirmed:
            self._unconfirmed = None if newest >= save.at else save.at
            return True
        self._has_bucket = False
        self._context.warn("Checkpoints are slow to reach the bucket, so they are copied here as well.")
        return False
