"""Copying a running job's output to this computer."""

from __future__ import annotations

import os
import re
import threading
import time

from inventories.errors import TrainrigError
from provision.cluster import Cluster
from remote.agent.protocol import SIZE_LIMIT
from remote.session import Session
from trainrig.cluster.connect import LOGIN_ERRORS
from trainrig.context import Context
from trainrig.formats import printable
from trainrig.results.runs import RunFolder

COPY_SECONDS, URGENT_COPY_SECONDS = 1.5, 0.2
"""The pause between two rounds."""
_SLOW_COPY_SECONDS = 120


def size_limit() -> int:
    """Of what is copied from a job's working folder, in bytes."""
    if not (given := os.environ.get("TRAINRIG_RESULTS_GB")):
        return SIZE_LIMIT
    if not re.fullmatch(r"\d*\.?\d+", given):
        raise TrainrigError(f"TRAINRIG_RESULTS_GB is '{given}'.", "Give a number of gigabytes, like 200.")
    return int(float(given) * 1e9)


class OutputCopier:
    """For one attempt of one run. It holds no thread and no connection."""

    def __init__(self, context: Context, run: RunFolder, task: str, cluster: Cluster | None) -> None:
        self._context, self._run, self._task, self._cluster = context, run, task, cluster
        self._reported, self._is_slow = "", False
        self.is_quiet = False
        """Set once the final fetch takes over, which reports its own errors."""

    def copy_due(self, session: Session, urgent: bool = False) -> None:
        """One round, from rank 0. It warns and does not raise. `urgent`: the job has been asked to stop."""
        try:
            began = time.monotonic()
            self._run.output.update(session, self._task, size_limit())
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


class BackgroundCopier:
    """Makes rounds on a channel of its own, beside the thread that reads the job's log."""

    def __init__(self, copier: OutputCopier, session: Session) -> None:
        self._copier, self._session = copier, session.sibling()
        self.urgent = False
        self._stopped = threading.Event()

    def start(self, finished: threading.Event) -> None:
        threading.Thread(target=self._copy_until_stopped, args=[finished], daemon=True).start()

    def stop(self) -> None:
        """A round in progress goes on, and holds the copy's lock against the final one."""
        self._copier.is_quiet = True
        self._stopped.set()

    def _copy_until_stopped(self, finished: threading.Event) -> None:
        while not (
            self._stopped.wait(URGENT_COPY_SECONDS if self.urgent else COPY_SECONDS) or finished.is_set()
        ):
            self._copier.copy_due(self._session, self.urgent)
        self._session.close_channel()
