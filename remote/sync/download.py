"""Bringing this computer's copy of a run up to what an attempt's hosts have recorded."""

from __future__ import annotations

import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from trainrig.remote.errors import RemoteError
from trainrig.remote.parallel import gather, raise_failures
from trainrig.remote.progress import Progress, no_progress
from trainrig.remote.snapshots import offers
from trainrig.remote.snapshots.model import File, Part, Save
from trainrig.remote.sync.flushing import Flusher
from trainrig.remote.sync.mirror import FINAL_ROUNDS
from trainrig.remote.sync.snapshots import SnapshotCopy

if TYPE_CHECKING:
    from trainrig.remote.agent.protocol import Offer
    from trainrig.remote.session import Frame, Session
    from trainrig.remote.snapshots.store import Range

_RATE_FROM_BYTES = 1 << 20
_METRICS, _METRICS_BYTES = re.compile(r"\.(jsonl?|[ct]sv|txt|log)$|\.tfevents\."), 1 << 20
_MANY_FILES = 32


class TooLarge(RemoteError):
    def __init__(self, host: str, size: int, limit: int) -> None:
        super().__init__(
            f"{host}: the job wrote {size / 1e9:.3g} GB to its working folder, over the limit of "
            f"{limit / 1e9:g} GB, so those files are not fetched.",
            "Raise TRAINRIG_RESULTS_GB to fetch them. Name caches and data sets in `job.scratch`.",
        )


class Unreadable(RemoteError):
    def __init__(self, host: str, paths: list[str]) -> None:
        more = f" and {len(paths) - 3} more" if len(paths) > 3 else ""
        super().__init__(
            f"{host}: all is fetched but {', '.join(paths[:3])}{more}, which cannot be read.",
            "Change the permissions in the run's folder on that host, then `trainrig pull`.",
        )


@dataclass(frozen=True)
class Backlog:
    """What an attempt has recorded and this computer has not taken."""

    size: int = 0
    save: Save | None = None
    """The newest that is proven."""
    host_time: float = 0


class Download:
    """Copies one attempt. After a lost connection it goes on where it was, even within a file."""

    def __init__(self, copy: SnapshotCopy, run: str, attempt: int, limit: int) -> None:
        self.copy, self._store, self._run, self.attempt, self._limit = copy, copy.store, run, attempt, limit
        self._offered: dict[int, list[Part]] = {}
        self._previews: dict[int, tuple[object, list[str], int]] = {}
        """For each rank: the layers that were last cut down, what was left of them, and the bytes cut."""
        self._host_time = self._clock_ahead = 0.0
        self._done = self._total = 0
        self._has_final_offer = False
        self._taking = threading.Lock()

    def update(self, sessions: Mapping[int, Session], progress: Progress = no_progress) -> None:
        """Copies the best snapshot of a running attempt and what followed it. Sessions are given by rank."""
        with self.copy.open():
            try:
                self._on_each(sessions, partial(self._take, progress=progress))
                if 0 in sessions:
                    self.copy.note(behind=0, to_come=self._last_save().size)
            finally:
                self._previews = {}
                self.copy.show()
            self._prune()

    def update_logs(self, sessions: Mapping[int, Session], final: bool = False) -> Backlog:
        """Copies only logs, and new tables and text."""
        with self.copy.open():
            seen = self._last_save()
            try:
                self._on_each(sessions, self._take_preview, final)
            finally:
                self.copy.show()
            self._prune()
            size, save = sum(preview[2] for preview in self._previews.values()), self._last_save()
            held = self._store.parts()
            size = max(size, int(any(part not in held for parts in self._offered.values() for part in parts)))
            if size and not self.copy.is_behind():
                self.copy.note(behind=self.attempt)
            if save != seen:
                self.copy.note(
                    seen=save.to_record(), to_come=max(size, save.size), clock_ahead=self._clock_ahead
                )
            return Backlog(size, save if save.number else None, self._host_time)

    def note_final_offer(self, rank: int, offer: Offer, received_at: float) -> None:
        """Spares `complete` its first question."""
        self._note_offer(rank, offer, received_at)
        self._has_final_offer = True

    def complete(
        self, session: Session, rank: int, progress: Progress = no_progress, older: bool = False
    ) -> list[str]:
        """Copies all that an ended attempt has on one host, and checks it as read back from disk.

        With `older`, it also takes the snapshots to fall back to. Returns what is left out.
        """
        copy, store = self.copy, self._store
        if not self._has_final_offer:  # Other ranks need not wait for the answer.
            session.retry(lambda: self._ask(session, rank, None, final=True))
        with copy.open():
            copy.folder.mkdir(exist_ok=True)
            if not (parts := self._offered[rank]):
                return []
            parts = [*session.call(offers.offer_older, self._run), *parts] if older else parts
            parts = parts[-1:] if parts[-1].has_finished and parts[-1].ranks == 1 else parts
            for _ in range(FINAL_ROUNDS):
                taken = session.retry(lambda: self._take(session, parts, progress))
                copy.show()
                files = {path: file for part in taken for path, file in store.files(part).items()}
                damaged = store.forget_damaged({file.content for file in files.values() if file.content})
                if not (wrong := [place.path for place in damaged or store.missing]):
                    break
            else:
                raise RemoteError(
                    f"{session.host.name}: {wrong[0]} keeps differing from its copy in {copy.folder.parent}."
                )
            self._prune()
            if not rank:
                copy.note(behind=0)
        if parts[-1].work_bytes > self._limit:
            raise TooLarge(session.host.name, parts[-1].work_bytes, self._limit)
        if parts[-1].unreadable:
            raise Unreadable(session.host.name, parts[-1].unreadable)
        return [
            f"{path} (a link that leaves the run's folders)"
            for path, f in files.items()
            if f.kind == "outside"
        ]

    def _on_each(
        self,
        sessions: Mapping[int, Session],
        take: Callable[[Session, list[Part]], object],
        final: bool = False,
    ) -> None:
        """All ranks pin the cut that rank 0 offers before any is copied. One that fails stops no other."""
        cut, ranks = None, [rank for rank in sessions if rank]
        if 0 in sessions:
            self._ask(sessions[0], 0, None, final)
            cut = max((part.cut for part in self._offered[0]), default=0)

        def ask_and_take(rank: int) -> None:
            if rank:
                self._ask(sessions[rank], rank, cut, final)
            with self._taking:  # Ranks may have the same contents, and they share the link anyway.
                take(sessions[rank], self._offered[rank])

        if not ranks:
            ask_and_take(0)
            return
        raise_failures([each for each in gather(ask_and_take, list(sessions)) if isinstance(each, Exception)])

    def _ask(self, session: Session, rank: int, cut: int | None, final: bool) -> None:
        known = [part.key for part in self._offered.get(rank, ())]
        offer = session.call_once(offers.offer, self._run, self.attempt, cut, known, final)
        self._note_offer(rank, offer, time.time())

    def _note_offer(self, rank: int, offer: Offer, received_at: float) -> None:
        known = {part.key: part for part in self._offered.get(rank, ())}
        self._offered[rank] = [known[each] if isinstance(each, str) else each for each in offer.parts]
        if not rank:
            self._host_time, self._clock_ahead = offer.now, offer.now - received_at

    def _last_save(self) -> Save:
        return next((part.save for part in self._offered.get(0, ()) if part.cut), Save())

    def _take(self, session: Session, parts: list[Part], progress: Progress) -> list[Part]:
        store, held, taken = self._store, self._store.parts(), []
        self._fetch(session, store.lacking_layers(parts), no_progress)
        for part in parts:
            if part.work_bytes > self._limit:
                part = store.keeping(part, lambda path, _: path.startswith("output/"))
            taken.append(part)
            if part in held and not parts[-1].ended:
                continue
            is_listed = not parts[-1].ended and any(part.layers == other.layers for other in held)
            files, began = (part.growing if is_listed else store.files(part)).values(), time.monotonic()
            unverified = self._fetch(session, wanted := store.lacking(files), progress, part)
            size = _bytes_in(wanted)
            if size >= _RATE_FROM_BYTES and not part.rank:
                self.copy.note(
                    bytes_a_second=size / (time.monotonic() - began), clock_ahead=self._clock_ahead
                )
            elif part.cut and not part.rank:
                self.copy.note(clock_ahead=self._clock_ahead)
            # What arrived damaged has been dropped.
            doubtful = [file for file in files if file.content in unverified]
            self._fetch(session, store.lacking(doubtful), progress)
            if store.lacking(doubtful):
                raise RemoteError(f"{session.host.name}: a result keeps differing from its digest.")
            store.add(part)
            held.append(part)
        return taken

    def _take_preview(self, session: Session, parts: list[Part]) -> None:
        store = self._store
        if not parts or any(held.key == parts[-1].key for held in store.parts()):
            return
        part = parts[-1]
        self._fetch(session, store.lacking_layers(parts), no_progress)
        if self._previews.get(part.rank, [None])[0] != (listings := [each.layers for each in parts]):
            preview = store.keeping(part, partial(self._is_previewed, part))
            self._fetch(session, store.lacking(store.listing(preview.layers).values()), no_progress)
            lacking = store.lacking(file for each in parts for file in store.listing(each.layers).values())
            self._previews[part.rank] = (
                listings,
                preview.layers,
                sum(end - start for _, start, end in lacking),
            )
        growing = {path: file for path, file in part.growing.items() if self._is_previewed(part, path, file)}
        self._fetch(session, store.lacking(growing.values()), no_progress)
        if self._previews[part.rank][2] == 0 and part.work_bytes <= self._limit:
            self._take(session, parts, no_progress)
            return
        # As a writer's draft, it stands in for nothing.
        preview = part.updated(layers=self._previews[part.rank][1], growing=growing, cut=0, reason="")
        store.add(preview.updated(has_finished=False, writers=[*part.writers, part.rank]))

    def _is_previewed(self, part: Part, path: str, file: File) -> bool:
        if part.work_bytes > self._limit and path.startswith("work/"):
            return False
        is_table = file.size <= _METRICS_BYTES and bool(_METRICS.search(path))
        return bool(file.stream) or is_table or self._store.has(file)

    def _prune(self) -> None:
        self.copy.show(
            spared=(name for parts in self._offered.values() for part in parts for name in part.layers)
        )

    def _fetch(
        self, session: Session, wanted: list[Range], progress: Progress, part: Part | None = None
    ) -> set[str]:
        """Returns the names of those that no digest has confirmed."""
        if not wanted:
            return set()
        self._total += _bytes_in(wanted)
        verified: set[str] = set()

        flusher = Flusher(self._store.root, many=len(wanted) > _MANY_FILES)

        def count(received: int) -> None:
            self._done += received
            progress(min(self._done, self._total), self._total)
            flusher.begin()

        def receive(frames: Iterator[Frame]) -> None:
            if part and len(wanted) > _MANY_FILES:
                self.copy.expect(part)
            verified.update(self._store.receive(frames, count))

        session.download(receive, offers.send, self._run, wanted)
        flusher.finish(map(self._store.place, verified))
        return {name for name, _, _ in wanted} - verified


def _bytes_in(wanted: list[Range]) -> int:
    return sum(max(0, end - start) for _, start, end in wanted)
