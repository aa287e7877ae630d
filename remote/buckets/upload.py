"""Copies a rank's parts and log to the run's bucket, from its host, until a later attempt has begun."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from ..agent.protocol import RESUMED_ELSEWHERE, UploadOutput
from ..agent.records import is_locked, read_record, read_text, write_record
from ..agent.wire import BLOCK
from ..snapshots import offers
from ..snapshots.choice import KEPT_SAVES, retained
from ..snapshots.model import File, Part
from ..snapshots.store import Store
from .bucket import Bucket, BucketError
from .ranges import Piece
from .snapshots import MANIFEST_FORMAT, BucketSnapshots, in_parallel

if TYPE_CHECKING:
    from ..agent.wire import Json

_RETRY_SECONDS = 2.0
_DRAFT_SECONDS = 10.0
_LOG_SECONDS = 30.0
_FINAL_TRIES = 4
_LONGEST_PATH = 700
_COPIED_FROM_BYTES = 1 << 20


class Fenced(BucketError):
    """Another attempt has the run now."""


def mirror(bucket: Bucket, task: UploadOutput) -> int:
    """Runs until the job's outcome is written. Returns 0 once everything is in the bucket."""
    uploads, last_error, failures = Uploads(bucket, task), "", 0
    while failures < _FINAL_TRIES and is_locked(f"{task.attempt_folder}/alive"):
        outcome, pause = read_record(f"{task.attempt_folder}/outcome.json"), 0.1
        try:
            uploads.round(outcome)
            if outcome:
                return int(uploads.is_incomplete)
        except (BucketError, OSError) as error:
            failures, pause = failures + bool(outcome), _RETRY_SECONDS
            if str(error) != last_error:
                print(f"results are not reaching the bucket: {(last_error := str(error))}", flush=True)
            if isinstance(error, Fenced):
                break
        time.sleep(pause)
    return 1


class Uploads:
    def __init__(self, bucket: Bucket, task: UploadOutput) -> None:
        self._bucket, self._task, self._snapshots = bucket, task, BucketSnapshots(bucket)
        self._job = {**read_record(f"{task.attempt_folder}/job.json"), "host": task.host}
        self._job.pop("submitted_from", None)
        self._attempt, self._notes = self._job["attempt"], f"{task.attempt_folder}/snapshots"
        self._store = Store(f"{task.run_folder}/snapshots")
        self._folder = f"attempts/{self._attempt}/contents/{task.rank}"
        self._earlier: list[Part] | None = None
        self._inherited: dict[str, list[Piece]] = {}
        """The contents of the attempt before, which are copied within the bucket."""
        self._held: dict[str, list[Piece]] = {}
        self._parts: dict[str, Part] = {}
        self._doubtful: set[str] = set()
        """Contents that may be in no part, because its upload failed."""
        self._cut, self._draft_at, self._log_at, self._log_size = 0, 0.0, 0.0, -1
        self.is_incomplete = False

    def round(self, outcome: Json | None) -> None:
        """Uploads the cut that rank 0 has ordered, and drafts between those."""
        task, now = self._task, time.monotonic()
        if self._earlier is None:
            self._claim()
        cut = read_record(f"{self._notes}/upload.json") or 0
        if outcome:
            self._finish(outcome)
            return
        if cut > self._cut:
            self._send([part for part in offers.pin(task.attempt_folder, "bucket", cut) if part.cut == cut])
            self._cut = cut
            write_record(f"{self._notes}/uploaded.json", cut)
        elif now >= self._draft_at:
            # A draft that follows a newer save waits for that, which has to go first.
            saves = {part.save.id for part in self._parts.values()} | {(0, 0)}
            parts = offers.pin(task.attempt_folder, "bucket", None)
            self._send([part for part in parts if not part.cut and (part.reason or part.save.id in saves)])
            self._draft_at = now + (_DRAFT_SECONDS if self._parts else 1)
        if now >= self._log_at:
            self._upload_log()

    def _claim(self) -> None:
        self._check_fence()
        self._snapshots.fence(self._attempt)
        key, job = f"attempts/{self._attempt}/jobs/{self._task.rank}.json", json.dumps(self._job).encode()
        if not self._bucket.create(key, job) and self._bucket.read(key) != job:
            raise Fenced(f"another job is attempt {self._attempt} of this run")
        before = [number for number in self._snapshots.attempts() if number < self._attempt]
        earlier = self._snapshots.parts(before)
        for number in sorted({part.attempt for part in retained(earlier)}):
            self._inherited.update(self._snapshots.contents(number))
        # A lost machine may have left half an upload. An older policy may not allow this.
        with suppress(BucketError):
            for number in () if self._task.rank else before[-1:]:
                self._bucket.abort_uploads(f"attempts/{number}")
        self._earlier = earlier

    def _check_fence(self) -> None:
        if (latest := max(self._snapshots.attempts(), default=0)) > self._attempt:
            raise Fenced(f"attempt {latest} has taken this run over")

    def _send(self, parts: list[Part], saves: int = KEPT_SAVES) -> None:
        if not (parts := [part for part in parts if part.key not in self._parts]):
            return
        self._check_fence()
        for part in parts:
            if part.work_bytes > self._task.size_limit:
                part, self.is_incomplete = (
                    self._store.keeping(part, lambda path, _: path.startswith("output/")),
                    True,
                )
            sizes = {file.content: file.size for file in part.growing.values()}
            if not any(part.layers == other.layers for other in self._parts.values()):
                sizes |= {
                    file.sha256: file.size
                    for file in self._store.listing(part.layers).values()
                    if file.sha256
                }
                sizes |= {name: self._store.size(name) for name in part.layers}
            streams = {file.stream for file in part.growing.values()}
            due = [name for name in sizes if name not in self._held or name in streams]
            self._doubtful.update(due)
            in_parallel(lambda name: self._put(name, sizes[name], name in streams), due)  # noqa: B023
            self._parts[part.key] = part  # The write below may succeed without our hearing of it.
            try:
                self._bucket.write(part.key, part.encode())
            except BucketError:
                self._parts[f"unsure {part.key}"] = self._parts.pop(part.key)
                raise
        self._prune(saves)

    def _put(self, name: str, size: int, is_stream: bool) -> None:
        key, pieces = f"{self._folder}/{name}", self._held.get(name, [])
        if not is_stream:
            if name in self._inherited and size >= _COPIED_FROM_BYTES:
                with suppress(BucketError):  # Its attempt may have pruned it since.
                    self._bucket.copy(self._inherited[name][0].key, key)
                    self._held[name] = [Piece(0, size, key)]
                    return
            self._bucket.upload(self._store.place(name), key)
            self._held[name] = [Piece(0, size, key)]
        elif not pieces or pieces[-1].end < size:
            # Pieces of like size are merged, so that a log is a few objects and is seldom sent again.
            kept, start = list(pieces), pieces[-1].end if pieces else 0
            while kept and 1.5 * (size - start) >= kept[-1].end - kept[-1].start:
                start = kept.pop().start
            with self._slice(self._store.place(name), start, size) as copy:
                self._bucket.upload(copy, key := f"{key}.{start}-{size}")
            self._held[name] = [*kept, Piece(start, size, key)]
            for piece in pieces[len(kept) :]:
                self._bucket.delete(piece.key)

    def _prune(self, saves: int) -> None:
        """Removes this rank's outdated parts and their contents. Rank 0 also removes outdated attempts."""
        own, earlier = list(self._parts.values()), self._earlier or []
        others = self._snapshots.parts([self._attempt]) if own[0].ranks > 1 else []
        sure = [part for key, part in self._parts.items() if key == part.key]
        kept = retained([*earlier, *sure, *(part for part in others if part.rank != self._task.rank)], saves)
        keys = {part.key for part in kept}
        staying, going = ([part for part in own if (part.key in keys) == stays] for stays in (True, False))
        in_parallel(self._bucket.delete, {part.key for part in going})
        self._parts = {part.key: part for part in staying}
        unused = self._store.unused(going, staying, self._doubtful) & self._held.keys()
        in_parallel(self._bucket.delete, [piece.key for name in unused for piece in self._held.pop(name)])
        self._doubtful = set()
        for number in () if self._task.rank else {p.attempt for p in earlier} - {p.attempt for p in kept}:
            for folder in ("parts", "contents"):
                in_parallel(self._bucket.delete, self._bucket.sizes(f"attempts/{number}/{folder}"))
            self._earlier = [part for part in self._earlier or () if part.attempt != number]

    def _finish(self, outcome: Json) -> None:
        parts = offers.pin(self._task.attempt_folder, "bucket", None)
        if not (parts and (last := parts[-1]).ended):
            raise BucketError("the last snapshot is missing")
        self._send(
            parts[-1:] if last.has_finished and last.ranks == 1 else parts,
            1 if last.has_finished else KEPT_SAVES,
        )
        self._upload_log()
        self.is_incomplete = self.is_incomplete or bool(last.unreadable)
        if self.is_incomplete:
            return
        history = {"history": read_record(f"{self._task.attempt_folder}/events.json") or []}
        end = {
            **outcome,
            **history,
            "usage": read_text(f"{self._task.attempt_folder}/usage.jsonl"),
            "writers": last.writers,
        }
        self._bucket.write(f"attempts/{self._attempt}/ends/{self._task.rank}.json", json.dumps(end).encode())
        if outcome.get("reason") not in RESUMED_ELSEWHERE:  # A reclaim leaves no time, and the run goes on.
            saved = next((part for part in reversed(parts) if part.reason or part.has_finished), last)
            self._publish(self._store.shown(saved, last), outcome)

    def _publish(self, files: dict[str, File], outcome: Json) -> None:
        """Copies the last files to the keys under which people look for them. No restore reads those."""
        task = self._task
        own = f"hosts/{task.host}/"
        keys = {
            path: path if path.startswith("output/") and not task.rank else own + path
            for path, file in files.items()
            if file.content and path.isprintable() and len(path.encode()) < _LONGEST_PATH
        }

        def copy(path: str) -> None:
            if len(pieces := self._held[(file := files[path]).content]) == 1 and pieces[0].end == file.size:
                self._bucket.copy(pieces[0].key, keys[path])
            else:
                with self._slice(self._store.place(file.content), 0, file.size) as whole:
                    self._bucket.upload(whole, keys[path])

        paths = list(keys)
        for first in range(0, len(paths), 64):
            self._check_fence()
            in_parallel(copy, paths[first : first + 64])
        folders = (
            [own + "work", own + "output"] if task.rank else [own + "work", "output", "spare", "manifest"]
        )
        outdated = {key for folder in folders for key in self._bucket.sizes(folder)} - set(keys.values())
        self._check_fence()
        if not task.rank:
            listed = {
                path: {
                    "key": key,
                    "sha256": files[path].sha256,
                    "token": files[path].token,
                    "mode": files[path].mode,
                }
                for path, key in keys.items()
            }
            manifest = {"format": MANIFEST_FORMAT, "job": self._job, "outcome": outcome, "files": listed}
            self._bucket.write("manifest.json", json.dumps(manifest).encode())
        in_parallel(self._bucket.delete, outdated)

    def _upload_log(self) -> None:
        if (size := os.path.getsize(log := f"{self._task.attempt_folder}/log")) != self._log_size:
            with self._slice(log, 0, size) as copy:
                self._bucket.upload(copy, f"logs/{self._task.host}/attempt-{self._attempt}.log")
        self._log_at, self._log_size = time.monotonic() + _LOG_SECONDS, size

    @contextmanager
    def _slice(self, source: str, start: int, end: int) -> Iterator[str]:
        """Yields a file that holds those bytes of one that may be growing."""
        copy = f"{self._task.attempt_folder}/uploading-{os.urandom(4).hex()}"
        with open(source, "rb") as old, open(copy, "wb") as new:
            try:
                old.seek(start)
                while data := old.read(min(BLOCK, end - old.tell())):
                    new.write(data)
                new.flush()
                yield copy
            finally:
                os.unlink(copy)
