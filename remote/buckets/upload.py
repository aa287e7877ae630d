"""Copies a running job's snapshots and log to its bucket, from the host."""

from __future__ import annotations

import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TYPE_CHECKING

from ..agent import snapshots
from ..agent.files import file_digest, size_of, walk
from ..agent.journal import PREVIOUS, has_content, is_same
from ..agent.protocol import BucketCheckpoint, UploadOutput
from ..agent.records import is_locked, read_record, write_record
from ..agent.wire import BLOCK
from .bucket import Bucket, BucketError
from .manifest import Manifest, read_manifest

if TYPE_CHECKING:
    from ..agent.journal import Changes
    from ..agent.wire import Json

_ROUND_SECONDS = 2.0
_LOG_SECONDS = 30.0
# An object cannot grow in place, so a log goes up whole, and the less often the longer it is.
_LOG_BYTES_A_SECOND = 20_000
_FINAL_TRIES = 4
_LONGEST_PATH = 700


def mirror(bucket: Bucket, task: UploadOutput) -> int:
    """Until the job's outcome is written. Returns 0 once everything is in the bucket."""
    uploads, last_error, failures = _Uploads(bucket, task), "", 0
    while failures < _FINAL_TRIES and is_locked(f"{task.attempt_folder}/alive"):
        outcome = read_record(f"{task.attempt_folder}/outcome.json")
        try:
            uploads.round(outcome)
            if outcome:
                return int(uploads.is_incomplete)
        except (BucketError, OSError) as error:
            failures += bool(outcome)
            if str(error) != last_error:
                print(f"results are not reaching the bucket: {(last_error := str(error))}", flush=True)
        resume_at = time.monotonic() + _ROUND_SECONDS
        while time.monotonic() < resume_at and read_record(f"{task.attempt_folder}/outcome.json") == outcome:
            time.sleep(0.05)
    return 1


class _Uploads:
    def __init__(self, bucket: Bucket, task: UploadOutput) -> None:
        self._bucket, self._task = bucket, task
        self._job = read_record(f"{task.attempt_folder}/job.json")
        self._job.pop("submitted_from", None)
        self._manifest = Manifest()
        self._cursor: int | None = None
        self._head: Json = {}
        self._logs: Changes = {}
        self._log_due: dict[str, float] = {}
        self._job_log_due = 0.0
        self._unpublished = self.is_incomplete = False
        self._obsolete: set[str] = set()

    def round(self, outcome: Json | None) -> None:
        task = self._task
        if task.rank == 0:
            self._take_offer(final=bool(outcome))
        if outcome or time.monotonic() >= self._job_log_due:
            log = f"{task.attempt_folder}/log"
            key = f"logs/{task.host}/attempt-{self._job['attempt']}.log"
            self._upload_start(log, os.path.getsize(log), key)
            self._job_log_due = time.monotonic() + _LOG_SECONDS
        if outcome:
            self._upload_extras()
        if outcome and task.rank == 0 and not self.is_incomplete:
            # A reclaim leaves no time. The resume, or one that failed before a save, may need the earlier
            # snapshot.
            failed_early = outcome.get("exit_code") and not self._head.get("saves")
            if outcome.get("reason") not in ("notice", "shutdown", "peer", "move") and not failed_early:
                self._tidy()
            self._manifest.outcome, self._unpublished = outcome, True
            self._publish()

    def _take_offer(self, final: bool) -> None:
        if self._cursor is None:
            self._manifest, self._cursor = read_manifest(self._bucket) or Manifest(), 0
            self._manifest.job, self._manifest.outcome = self._job, None
            # A preempted attempt may have left half an upload. An older policy may not allow this.
            with suppress(BucketError):
                for folder in ("output", "spare", f"hosts/{self._task.host}"):
                    self._bucket.abort_uploads(folder)
        # Which objects may be overwritten depends on the manifest, so each pass starts from a current one.
        self._publish()
        offer = snapshots.pin(self._task.attempt_folder, "bucket", self._cursor)
        files, self._head = offer.files, offer.head or self._head
        if final and not self._head.get("ended"):
            raise BucketError("the last snapshot is missing")
        if not self._head:
            return
        if self._cursor == 0 and self._head["at"]:
            files = self._manifest.replacing_all(files)
        if self._head["work_bytes"] > self._task.size_limit:
            files, self.is_incomplete = {p: e for p, e in files.items() if not p.startswith("work/")}, True
        self.is_incomplete = self.is_incomplete or bool(self._head.get("unreadable"))
        logs, snapshot, loose = self._manifest.by_urgency(files, self._head)
        self._logs = {**{path: entry for path, entry in self._logs.items() if path not in files}, **logs}
        self._take_snapshot(snapshot, final)
        self._change(self._uploaded(loose))
        self._publish()
        self._cursor = offer.cursor

    def _take_snapshot(self, snapshot: Changes, final: bool) -> None:
        began, before = time.monotonic(), self._manifest.head.get("save")
        changes, head = self._manifest.accept(self._uploaded(snapshot), self._head)
        head["hosts"] = sorted({*head.get("hosts", []), self._task.host})  # Whose work/ is in snapshots.
        due: Changes = {p: e for p, e in self._logs.items() if final or began >= self._log_due.get(p, 0)}
        for path, entry in due.items():
            with suppress(FileNotFoundError):  # It was rewritten, and the next offer has that.
                changes.update(self._uploaded({path: entry}))
                self._log_due[path] = began + size_of((entry or {})["token"]) / _LOG_BYTES_A_SECOND
        self._change(changes, head)
        self._logs = {path: entry for path, entry in self._logs.items() if path not in due}
        if (save := head["save"]) != before:
            self._publish()
            safe = BucketCheckpoint(save["at"], save["size"], time.monotonic() - began)
            write_record(f"{self._task.run_folder}/bucket.json", safe.to_record())

    def _uploaded(self, files: Changes) -> Changes:
        with ThreadPoolExecutor(8) as pool:
            return dict(zip(files, pool.map(self._upload, files, files.values())))  # noqa: B905

    def _upload(self, path: str, entry: Json | None) -> Json | None:
        """Never over an object that the manifest names."""
        if not entry or not has_content(entry):
            return entry
        held = [self._manifest.files.get(name, {}) for name in (path, PREVIOUS + path)]
        if held[0] and is_same(held[0], entry) and not held[0].get("alone"):
            return {**entry, "key": held[0]["key"], "sha256": held[0]["sha256"]}
        key = self._proper_key(path)
        if not key or key in self._obsolete or any(key == other.get("key") for other in held):
            key = f"spare/{os.urandom(8).hex()}"
        return self._put(entry, key)

    def _put(self, entry: Json, key: str) -> Json:
        source = snapshots.pinned(self._task.attempt_folder, "bucket", entry["object"])
        size = size_of(entry["token"])
        if entry.get("log") or os.path.getsize(source) != size:
            self._upload_start(source, size, key)
        else:
            self._bucket.upload(source, key)
        return {**entry, "key": key, "sha256": file_digest(source, end=size)}

    def _upload_start(self, source: str, size: int, key: str) -> None:
        """Of a file that may be growing."""
        copy = f"{self._task.attempt_folder}/uploading-{os.urandom(4).hex()}"
        with open(source, "rb") as old:
            try:
                with open(copy, "wb") as new:
                    while data := old.read(min(BLOCK, size - old.tell())):
                        new.write(data)
                self._bucket.upload(copy, key)
            finally:
                os.unlink(copy)

    def _proper_key(self, path: str) -> str | None:
        """Where the file lands in a run's folder, if that can be a key."""
        if not _can_be_key(path):
            return None
        return path if path.startswith("output/") else f"hosts/{self._task.host}/{path}"

    def _upload_extras(self) -> None:
        files = dict(walk(extra := f"{self._task.run_folder}/extra"))
        if sum(s.st_size for path, s in files.items() if path.startswith("work/")) > self._task.size_limit:
            self.is_incomplete = True
            return
        for path in files:
            if _can_be_key(path):
                self._bucket.upload(f"{extra}/{path}", f"hosts/{self._task.host}/{path}")
            else:
                self.is_incomplete = True

    def _tidy(self) -> None:
        """The job is over, so the earlier snapshot goes, and what waits under spare/ gets its proper name."""
        manifest = self._manifest
        self._change({path: None for path in manifest.files if path.startswith(PREVIOUS)})
        self._publish()
        for path, entry in manifest.current().items():
            if (
                entry.get("key", "").startswith("spare/")
                and "object" in entry
                and (key := self._proper_key(path))
            ):
                self._change({path: self._put(entry, key)})
        self._obsolete.update(self._bucket.sizes("spare"))

    def _change(self, files: Changes, head: Json | None = None) -> None:
        """Objects that it displaces are deleted once the manifest no longer names them."""
        manifest = self._manifest
        self._obsolete.update(key for path in files if (key := manifest.files.get(path, {}).get("key")))
        self._obsolete -= {entry.get("key") for entry in files.values() if entry}
        self._unpublished = self._unpublished or bool(files) or head not in (None, manifest.head)
        manifest.change(files, head or {})

    def _publish(self) -> None:
        if self._unpublished:
            self._manifest.write(self._bucket)
            self._unpublished = False
        if self._obsolete:
            for key in self._obsolete - {entry.get("key") for entry in self._manifest.files.values()}:
                self._bucket.delete(key)
            self._obsolete.clear()


def _can_be_key(path: str) -> bool:
    return path.isprintable() and len(path.encode()) < _LONGEST_PATH
