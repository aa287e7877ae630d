"""The supervisor's part in keeping results. A job that is over at once starts no watcher."""

from __future__ import annotations

import os
import threading

from . import overflow, paths
from .changes import Scope
from .files import remove_path
from .records import take_lock, write_record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from .protocol import HostJob
    from .recorder import Recorder

_WATCH_AFTER_SECONDS = 0.2


class Results:
    """Create it just before the job starts. It puts back what was restored for this attempt."""

    def __init__(self, job: HostJob, pids: Callable[[], set[int]], note: Callable[[str], None]) -> None:
        run, self._folder = f"{paths.RUNS}/{job.run}", paths.attempt_folder(job.run, job.attempt)
        self._job, self._pids, self._note = job, pids, note
        self._scope = Scope(run, ("output", "work"), (f"work/{path}" for path in job.left_out or ()))
        self._project = Scope(run, ["work"], self._scope.left_out).tokens()
        self._recorder: Recorder | None = None
        self._over, self._creating = threading.Event(), threading.Lock()
        earlier_folders = None
        if job.attempt > 1:
            from .restored import put_back

            earlier_folders = put_back(run, note)
            for attempt in range(1, job.attempt):
                remove_path(store := f"{paths.attempt_folder(job.run, attempt)}/snapshots")
                overflow.discard(store)
            overflow.discard(f"{run}/extra")
        if job.rank:
            self._project = self._scope.tokens() if earlier_folders is not None else self._project
            return
        # With these, `snapshots.take_over` can finish the work if this process is killed.
        self._lock = take_lock(f"{self._folder}/snapshots/lock")
        os.makedirs(f"{self._folder}/snapshots/objects", exist_ok=True)  # The job may fill the disk at once.
        scope = {"left_out": list(self._scope.left_out), "project": self._project}
        write_record(f"{self._folder}/snapshots/scope.json", scope)
        if earlier_folders is not None:
            self._get_recorder().begin(earlier_folders)
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    def before_signal(self, pids: set[int], already_sent: float) -> None:
        if not self._job.rank:
            self._get_recorder().before_signal(pids, already_sent)

    def finish(self, exit_code: int, killed: bool) -> bool:
        """Returns whether all results are recorded."""
        if self._job.rank:
            from .extra_files import gather

            gather(self._scope, self._project, self._note)
            return True
        self._over.set()
        self._thread.join()
        try:
            self._get_recorder().finish(exit_code, killed)
        except OSError as error:
            self._note(f"warning: the last snapshot cannot be taken yet: {error.strerror}")
            return False
        finally:
            if self._lock is not None:
                os.close(self._lock)
        return True

    def _watch(self) -> None:
        if not self._over.wait(_WATCH_AFTER_SECONDS):
            self._get_recorder().watch(self._over.wait)

    def _get_recorder(self) -> Recorder:
        from .recorder import Recorder

        with self._creating:
            self._recorder = self._recorder or Recorder(
                self._scope, self._folder, self._project, self._pids, self._note, self._job.size_limit
            )
            return self._recorder
