"""Putting a snapshot back on a host. It waits in the run's `restored` folder for the next attempt."""

from __future__ import annotations

import os
from contextlib import suppress

from ..agent import paths
from ..agent.files import file_digest, file_stat, make_room, remove_path, remove_with_empty_folders, walk
from ..agent.records import read_text, write_atomically, write_record
from ..agent.wire import dumps, loads
from .store import copy_range, set_attributes, store_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from ..agent.channel import Channel
    from .model import File, Part, Plan
    from .store import Range, Store


def files_by_rank(store: Store, plan: Plan) -> dict[int, dict[str, File]]:
    found = {part.rank: store.files(part) for part in plan.snapshot}
    found = {rank: {p: f for p, f in files.items() if f.kind != "open"} for rank, files in found.items()}
    for part in plan.newest:
        found.setdefault(part.rank, {}).update((p, f) for p, f in part.growing.items() if f.kind == "log")
    return dict(sorted(found.items()))


def held(run: str) -> list[Part]:
    return store_of(run).parts()


def in_bucket(run: str) -> list[Part]:
    """Returns what the bucket's client has just listed."""
    parts: list[Part] = loads(read_text(f"{paths.RUNS}/{run}/in-bucket.json") or "[]")
    return parts


def prepare(run: str, plan: Plan, rank: int, ranks: int) -> list[Range]:
    """Begins a restore, and returns the contents that are lacking."""
    remove_path(root := f"{paths.RUNS}/{run}/restored")
    write_atomically(f"{root}/plan.json", dumps([plan, rank, ranks]).encode())
    store = store_of(run)
    if not store.lacking_layers(plan.snapshot):
        for file in _share(run)[1].values():
            # The last versions of an attempt are links to the job's own files, which may have been changed.
            if (
                file.content
                and store.has(file)
                and file_digest(store.place(file.content), file.size) != file.sha256
            ):
                store.discard(file.content)
    return check_out(run)


def planned(run: str) -> Plan:
    return _read_plan(run)[0]


def lacking(run: str) -> list[Range]:
    """The layers come first, since they name the rest."""
    store = store_of(run)
    return store.lacking_layers(planned(run).snapshot) or store.lacking(_share(run)[1].values())


def receive(channel: Channel, run: str) -> None:
    store_of(run).receive(channel.upload())


def check_out(run: str) -> list[Range]:
    """Copies the files out of the store if they are all there. Otherwise it returns what is lacking."""
    if wanted := lacking(run):
        return wanted
    store, root = store_of(run), f"{paths.RUNS}/{run}/restored"
    for path, file in _share(run)[1].items():
        if file.kind != "deleted":
            remove_path(place := make_room(root, path))
        if file.content:
            copy_range(store.place(file.content), place, 0, file.size)
            set_attributes(place, file)
        elif file.target:
            os.symlink(file.target, place)
            os.utime(place, ns=(file.mtime_ns, file.mtime_ns), follow_symlinks=False)
    return []


def put_back(part: Part, run_id: str, project: dict[str, str], note: Callable[[str], None]) -> Part:
    """Moves the snapshot into place over a fresh copy of the project, and returns this rank's share of it.

    Other ranks' files join the `project`, so that they are this rank's results only if it changes them.
    """
    run = f"{paths.RUNS}/{run_id}"
    if not os.path.isfile(f"{run}/restored/plan.json"):
        return part
    plan, (own, everything), root = planned(run_id), _share(run_id), f"{run}/restored"
    remove_path(f"{root}/plan.json")
    remove_path(f"{run}/output")
    for path in (path for path, file in everything.items() if file.kind == "deleted"):
        if os.path.lexists(f"{run}/{path}"):
            remove_path(make_room(run, path))
            remove_with_empty_folders(f"{run}/work", path.partition("/")[2])
        if path not in own:
            project.pop(path, None)
    os.makedirs(f"{run}/output")
    for path, status in walk(root):
        os.replace(f"{root}/{path}", make_room(run, path))
        project.update({} if path in own else {path: file_stat(status)})
    remove_path(root)
    empty = sorted({folder for each in plan.snapshot for folder in each.empty_folders or ()})
    for folder in (folder for folder in empty if not os.path.lexists(f"{run}/{folder}")):
        make_room(run, f"{folder}/any")
    earlier = [folder for each in (*plan.snapshot, *plan.newest) for folder in each.folders]
    for folder in set(earlier):
        _redirect(folder, run, note)
    part = store_of(run_id).with_files(part, own)
    part = part.updated(
        folders=list(dict.fromkeys([*earlier, run])), horizon=plan.horizon, empty_folders=empty
    )
    if not plan.snapshot:
        return part
    lead = plan.snapshot[0]
    said = {"snapshot": "{}.{}".format(*lead.save.id), "evidence": lead.evidence, "text": lead.describe()}
    write_record(f"{paths.attempt_folder(run_id, part.attempt)}/snapshots/restored.json", said)
    habit = lead.habit if lead.ranks == part.ranks else []
    return part.updated(
        cut=1, reason=lead.reason, save=lead.save, parent=lead.save, habit=habit, stages=lead.stages
    )


def _read_plan(run: str) -> tuple[Plan, int, int]:
    plan, rank, ranks = loads(read_text(f"{paths.RUNS}/{run}/restored/plan.json"))
    return plan, rank, ranks


def _share(run: str) -> tuple[dict[str, File], dict[str, File]]:
    """Returns this rank's own files, and all that it gets. Its own win a clash, then the lowest rank's."""
    plan, rank, ranks = _read_plan(run)
    own: dict[str, File] = {}
    everything: dict[str, File] = {}
    for owner, files in reversed(files_by_rank(store_of(run), plan).items()):
        everything.update(files)
        own.update(files if owner % ranks == rank else {})
    return own, {**everything, **own}


def _redirect(earlier: str, run: str, note: Callable[[str], None]) -> None:
    """Checkpoints record absolute paths, and a run's folder is named after its machine."""
    if os.path.basename(earlier) != os.path.basename(run) or os.path.exists(earlier):
        return
    try:
        os.makedirs(os.path.dirname(earlier), exist_ok=True)
        if os.path.islink(earlier) and not os.path.exists(earlier):
            with suppress(FileNotFoundError):
                os.unlink(earlier)
        os.symlink(run, earlier)
    except FileExistsError:
        return  # Another host that shares this disk has just made it.
    except OSError as error:
        note(f"warning: paths that the job recorded below {earlier} are not valid here: {error.strerror}")
