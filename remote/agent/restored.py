"""A run's `restored` folder, where a snapshot waits until the next attempt starts.

It holds `output/`, `work/` and a note of what is no file: deletions, links that lead elsewhere, and the paths
that the run's folder had on earlier machines.
"""

from __future__ import annotations

import json
import os

from . import paths
from .files import link_or_copy, make_room, remove_path, remove_with_empty_folders, size_of, walk
from .journal import Journal
from .records import read_record, write_atomically
from .store import object_file, store_folder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from .wire import Json

NOTES = "notes.json"


def notes_for(files: dict[str, Json], head: Json) -> Json:
    return {
        "deleted": [path for path, entry in files.items() if entry.get("deleted")],
        "links": {path: entry["outside"] for path, entry in files.items() if "outside" in entry},
        "folders": head.get("folders", []),
    }


def set_attributes(file: str, entry: Json) -> None:
    mtime_ns = int(entry["token"].split(":")[1])
    os.chmod(file, entry["mode"] & 0o777)
    os.utime(file, ns=(mtime_ns, mtime_ns))


def from_attempt(run: str, attempt: int) -> bool:
    """Fill the folder from the last snapshot of an attempt on this host, if that is complete."""
    store = store_folder(paths.attempt_folder(run, attempt))
    journal, root = Journal(f"{store}/journal"), f"{paths.RUNS}/{run}/restored"
    journal.refresh()
    if not journal.head.get("ended"):
        return False
    remove_path(root)
    files = journal.restorable()
    write_atomically(f"{root}/{NOTES}", json.dumps(notes_for(files, journal.head)).encode())
    for path, entry in files.items():
        if "link" in entry:
            os.symlink(entry["link"], make_room(root, path))
        elif "object" in entry:
            link_or_copy(
                os.path.realpath(object_file(store, entry["object"])), place := make_room(root, path)
            )
            if os.path.getsize(place) > (size := size_of(entry["token"])):
                os.truncate(place, size)
            set_attributes(place, entry)
    return True


def put_back(run: str, note: Callable[[str], None]) -> list[str] | None:
    """Move the snapshot into place, over a fresh copy of the project. Returns the run's earlier paths."""
    if not os.path.isdir(root := f"{run}/restored"):
        return None
    notes = read_record(f"{root}/{NOTES}") or notes_for({}, {})
    remove_path(f"{root}/{NOTES}")
    remove_path(f"{run}/output")
    for path in notes["deleted"]:
        if os.path.lexists(f"{run}/{path}"):
            remove_path(make_room(run, path))
            remove_with_empty_folders(f"{run}/work", path.partition("/")[2])
    os.makedirs(f"{run}/output")
    for path, _ in walk(root):
        os.replace(f"{root}/{path}", make_room(run, path))
    for path, target in notes["links"].items():
        remove_path(place := make_room(run, path))
        os.symlink(target, place)
    remove_path(root)
    folders: list[str] = notes["folders"]
    for folder in folders:
        _redirect(folder, run, note)
    return folders


def _redirect(earlier: str, run: str, note: Callable[[str], None]) -> None:
    """Checkpoints record absolute paths, and a run's folder is named after its machine."""
    if os.path.basename(earlier) != os.path.basename(run) or os.path.exists(earlier):
        return
    try:
        os.makedirs(os.path.dirname(earlier), exist_ok=True)
        remove_path(earlier)
        os.symlink(run, earlier)
    except OSError as error:
        note(f"warning: paths that the job recorded below {earlier} are not valid here: {error.strerror}")
