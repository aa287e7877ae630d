"""This computer's copy of a run's snapshots.

The run's folders show the best snapshot that is here, with the logs and new files that followed it.
"""

from __future__ import annotations

import json
import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from trainrig.inventories.files import write_atomically
from trainrig.remote.agent.files import file_stat, host_name, link_or_copy, make_room, mtime_of, walk
from trainrig.remote.agent.records import read_record
from trainrig.remote.agent.wire import AgentError
from trainrig.remote.errors import RemoteError
from trainrig.remote.snapshots import legacy
from trainrig.remote.snapshots.choice import KEPT_SAVES, best_snapshots, newest_parts, retained
from trainrig.remote.snapshots.model import File, Part, Plan, Save, empty_part
from trainrig.remote.snapshots.restore import files_by_rank
from trainrig.remote.sync.folders import Folders, Place
from trainrig.remote.sync.mirror import locked_copy

if TYPE_CHECKING:
    from trainrig.remote.session import Json
    from trainrig.remote.snapshots.model import SaveId, Snapshot

FORMAT = 2
"""Of `state.json`. Beside the first, which had no number, lay a journal."""


@dataclass(frozen=True)
class SafeCheckpoint:
    name: str
    size: int
    written_at: float
    """By this computer's clock."""
    copy_seconds: float | None
    evidence: str | None


class SnapshotCopy:
    def __init__(self, output: Path, work: Path, notes: Path) -> None:
        """`work` is rank 0's. It lies in the run's folder, like `output` and the private `notes`."""
        self.folder, self.work, self._notes = output, work, notes
        self._tops = {"output": output.name, "work": str(work.relative_to(output.parent))}
        self.store = Folders(notes, output.parent)

    @contextmanager
    def open(self) -> Iterator[None]:
        """Locks the copy, and finishes showing what an interrupted command had taken in."""
        with locked_copy(self._notes, self.folder), self.store.held():
            try:
                if self._state().get("format") != FORMAT:
                    self._convert()
                self.show()
                yield
            except AgentError as error:
                raise RemoteError(f"{self.folder.parent}: {error}.") from None

    def show(self, saves: int = KEPT_SAVES, spared: Iterable[str] | None = None) -> None:
        """Brings the folders up to the store. With `spared` contents given, it also prunes."""
        store, parts = self.store, self.store.parts()
        best, newest = next(iter(best_snapshots(parts, self.rejected())), []), newest_parts(parts)
        base, last = ({part.rank: part for part in each} for each in (best, newest))
        pairs = [
            (base.get(rank), last.get(rank) or base[rank]) for rank in sorted({*base, *last}, reverse=True)
        ]
        signature = [
            [new.host, old and old.layers, new.layers, sorted(store.shown(old, new, only_streams=True))]
            for old, new in pairs
        ]
        wanted: dict[Place, File] = {}
        for old, new in pairs:
            for path, file in store.shown(old, new, only_streams=signature == store.signature).items():
                if file.kind not in ("outside", "deleted"):
                    wanted.update(dict.fromkeys(self._places(new, path), file))
        store.show(wanted, signature)
        proven = next(
            (each for each in best_snapshots(parts, self.rejected()) if each[0].evidence != "unproven"), None
        )
        if proven and (save := _summary(proven)) != self._state().get("save"):
            self.note(save=save)
        if spared is not None:
            store.sweep([*retained(parts, saves), *best], set(spared))

    def expect(self, part: Part) -> None:
        """Tells the store where the files of a part that is about to be fetched would be shown."""
        if not part.rank:  # A later rank's files may have two places.
            files = self.store.listing(part.layers).items()
            self.store.expect({self._places(part, path)[0]: file for path, file in files if file.sha256})

    def rejected(self) -> list[SaveId]:
        """Returns the saves from which a resumed job has failed."""
        return [(attempt, number) for attempt, number in self._state().get("rejected", ())]

    def mark_behind(self, attempt: int) -> None:
        """That attempt may have left a newer snapshot, which is not here. With 0, there is none to get."""
        with self.open():
            self.note(behind=attempt)

    def is_behind(self) -> bool:
        if (self._notes / "journal").exists():
            with self.open():
                pass  # Opening converts the journal, which holds the answer.
        return bool(self._state().get("behind"))

    def bytes_to_come(self) -> int:
        """Returns about what the last copy will take, if the job is stopped now."""
        return int(self._state().get("to_come", 0))

    def safe_checkpoint(self, or_in_bucket: bool = False) -> SafeCheckpoint | None:
        """Returns the newest proven save that is here, or that a host with a bucket has reported."""
        state = self._state()
        saves = filter(None, [state.get("save"), state.get("seen") if or_in_bucket else None])
        if not (save := max(saves, key=lambda save: save["at"], default=None)):
            return None
        seconds = save["size"] / state["bytes_a_second"] if state.get("bytes_a_second") else None
        name, written_at = save["name"].removeprefix("output/"), save["at"] - state.get("clock_ahead", 0)
        return SafeCheckpoint(name, save["size"], written_at, seconds, save.get("evidence"))

    def places_of(self, path: str, host: str) -> list[str]:
        """Returns where the copy of a host's file may be."""
        top, _, rest = path.partition("/")
        tops = [self._top(top), f"hosts/{host}/{top}"]
        tops += [f"{os.path.dirname(self._top('work'))}/unfinished/{top}", f"hosts/{host}/unfinished/{top}"]
        return [self.store.file_at(Place(each, rest)) for each in tops if rest]

    def plans(self, elsewhere: list[Part]) -> list[Plan]:
        """Returns what could be restored from here and from these parts, best first."""
        with self.open():
            if not elsewhere:
                self._take_edits()
            parts = [*self.store.parts(), *elsewhere]
        snapshots, newest = best_snapshots(parts, self.rejected()), newest_parts(parts)
        horizon = next((each[0].save for each in best_snapshots(parts)), Save())
        snapshots = [
            each for each in snapshots if any(part.layers or part.growing or part.stages for part in each)
        ]
        return [Plan(snapshot, newest, horizon) for snapshot in snapshots or [[]]]

    def keep_unfinished(self, restored: Plan | None = None) -> None:
        """Sets aside the last files that are not shown, or that are not `restored` and so are about to go."""
        with self.open():
            store, parts = self.store, self.store.parts()
            if store.lacking_layers(restored.snapshot) if restored else self._state().get("behind"):
                return
            kept = files_by_rank(store, restored) if restored else {}
            for part in (part for part in newest_parts(parts) if not part.cut or part.reason == "first"):
                aside = (
                    self.folder.parent / os.path.dirname(self._places(part, "work/any")[0].top) / "unfinished"
                )
                for path, file in store.files(part).items():
                    same = (
                        kept.get(part.rank, {}).get(path)
                        if restored
                        else store.shown_at(self._places(part, path)[0])
                    )
                    if file.content and store.has(file) and file.content != (same and same.content):
                        aside.mkdir(parents=True, exist_ok=True)
                        link_or_copy(store.place(file.content), make_room(str(aside), path))

    def has_made_no_save(self, attempt: int) -> bool:
        """Tells whether that attempt began from a snapshot, and has added none of its own."""
        with self.open():
            return any(p.attempt == attempt and p.parent and p.save.id == p.parent.id for p in self._lead())

    def reject_restored(self) -> Snapshot | None:
        """Turns from the snapshot that the last attempt began with to the next older one, and returns that.

        It is empty if the job is to start from nothing. If nothing is left to try, the newest counts again.
        """
        with self.open():
            (lead,) = self._lead()
            rejected, snapshots = [*self.rejected(), lead.save.id], best_snapshots(self.store.parts())
            older = [each for each in snapshots if each[0].save.id < lead.save.id]
            is_unproven = [each[0].reason for each in snapshots] == ["first"]
            found = older[0] if older else [] if is_unproven else None
            self.note(rejected=[] if found is None else rejected)
            self.show()
            return found

    def forget_older(self) -> None:
        """The run has succeeded, so only what is shown is kept."""
        with self.open():
            self.show(saves=1, spared=())
            self.store.drop_streams()

    def adopt(
        self, attempt: int, entries: dict[str, Json], head: Json, locate: Callable[[str], str | None]
    ) -> None:
        """Takes in what an earlier release listed, as the newest of that attempt."""
        last = max(self.store.parts(), key=lambda part: (part.attempt, part.sequence), default=None)
        legacy.add_parts(
            self.store,
            last if last and last.attempt == attempt else empty_part(attempt, 0, 1, ""),
            entries,
            head,
            locate,
        )
        self.show(spared=())

    def note(self, **facts: object) -> None:
        """Keeps what `status` needs, so that it does not have to read the store."""
        write_atomically(self._notes / "state.json", json.dumps({**self._state(), **facts}))

    def _state(self) -> Json:
        return read_record(f"{self._notes}/state.json") or {}

    def _lead(self) -> list[Part]:
        return [part for part in newest_parts(self.store.parts()) if not part.rank]

    def _top(self, top: str) -> str:
        if top not in self._tops:
            raise RemoteError(f"Refusing to write to {top!r}.")
        return self._tops[top]

    def _places(self, part: Part, path: str) -> list[Place]:
        """A later rank's output is shown under its host, and in `output/` unless a lower rank has it."""
        top, _, rest = path.partition("/")
        shared = Place(self._top(top), rest)
        if not part.rank:
            return [shared]
        return [Place(f"hosts/{part.host}/{top}", rest), *([shared] if top == "output" else [])]

    def _found(self) -> dict[str, Json]:
        """Lists rank 0's folders as they are, in the entries of a journal."""
        found = {}
        for top, root in (("output", self.folder), ("work", self.work)):
            for path, status in walk(str(root)):
                link = {"link": host_name(os.readlink(root / path))} if (root / path).is_symlink() else {}
                found[f"{top}/{host_name(path)}"] = {
                    "token": file_stat(status),
                    "mode": status.st_mode,
                    **link,
                }
        return found

    def _locate(self, path: str) -> str | None:
        top, _, rest = path.removeprefix(legacy.PREVIOUS).partition("/")
        file = self.store.file_at(
            Place(self._top(top) + ".previous" * path.startswith(legacy.PREVIOUS), rest)
        )
        return file if os.path.isfile(file) else None

    def _convert(self) -> None:
        """Takes in a run folder of an earlier release. That of the first has nothing but the files."""
        found, journal = self._found(), self._notes / "journal"
        entries, head = legacy.read_journal(str(journal)) if journal.exists() else ({}, {})
        if found or entries:
            at = max((mtime_of(entry["token"]) for entry in found.values()), default=0)
            listed = {
                path: {**entry, **found.get(path, {}), "object": None} for path, entry in entries.items()
            }
            self.adopt(0, {**found, **listed}, {"at": at, **head, "ended": False}, self._locate)
        self.note(format=FORMAT, behind=head.get("behind", 0))
        for outdated in (f"{self.folder}.previous", f"{self.work}.previous", self._notes / "incoming"):
            shutil.rmtree(outdated, ignore_errors=True)
        for name in ("journal", "commit.json", "notes.json"):
            (self._notes / name).unlink(missing_ok=True)

    def _take_edits(self) -> None:
        """What the user has changed in rank 0's folders is restored as they left it."""
        store, parts = self.store, self.store.parts()
        plan = Plan(next(iter(best_snapshots(parts, self.rejected())), []), newest_parts(parts), Save())
        tops, found = {self._top(top): top for top in ("output", "work")}, self._found()
        changed = {
            f"{tops[place.top]}/{place.path}" for place in store.changed_by_user() if place.top in tops
        }
        added = {path for path in found if not store.shown_at(self._places(empty_part(0, 0, 1, ""), path)[0])}
        if not (changed or added):
            return
        taken = (
            (path, legacy.ingest(store, found[path], self._locate(path)))
            for path in found.keys() & (changed | added)
        )
        edits = {path: file for path, file in taken if file}
        lead = plan.snapshot[0] if plan.snapshot else None
        by_rank, after = (
            files_by_rank(store, plan),
            max((part.sequence for part in plan.newest), default=0) + 1,
        )
        for part in plan.snapshot or plan.newest[:1] or [empty_part(0, 0, 1, "")]:
            files = {path: file for path, file in by_rank.get(part.rank, {}).items() if path not in changed}
            listed = store.with_files(part, {**files, **edits} if not part.rank else files)
            reason = lead.reason if lead and not changed else "edited"
            attempt, save = (plan.newest or [part])[0].attempt, (lead or part).save.updated(at=time.time())
            store.add(
                listed.updated(
                    attempt=attempt,
                    ranks=len(plan.snapshot) or 1,
                    sequence=after,
                    cut=after,
                    apart=[],
                    reason=reason,
                    save=save,
                )
            )
        store.signature = None
        self.show()


def _summary(snapshot: Snapshot) -> Json:
    save = snapshot[0].save
    name = next((part.save.name for part in snapshot if part.save.name), "")
    return {"name": name, "size": save.size, "at": save.at, "evidence": snapshot[0].evidence}
