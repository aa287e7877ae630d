"""Sending a folder that no longer changes to the laptop, and remembering which runs exist nowhere else."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from stat import S_ISLNK

from ..snapshots.changes import Scope
from . import overflow, paths, trees
from .files import file_digest, file_stat, inner_link, remove_path, size_of
from .protocol import OutputListing
from .records import write_record
from .transfer import Outgoing, pack, resume

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .channel import Channel
    from .transfer import Unfinished


def send(channel: Channel, tree: str, held: dict[str, str], unfinished: Unfinished | None) -> OutputListing:
    """Stream what differs from the laptop's copy, and give a digest of every file."""
    files = overflow.files_in(root := paths.locate(tree))
    links = {
        path: inner_link(root, path) if file == f"{root}/{path}" else None
        for path, (file, status) in files.items()
        if S_ISLNK(status.st_mode)
    }
    foreign = [path for path, target in links.items() if target is None]
    changed = [
        Outgoing(path, file, file_stat(status), links.get(path))
        for path, (file, status) in files.items()
        if held.get(path) != file_stat(status) and path not in foreign
    ]
    changed, skip = resume(changed, unfinished)
    total = sum(size_of(file.stat) for file in changed if not file.link) - skip
    channel.send({"records": [], "total": total})
    for header, block in pack(changed, skip):
        channel.send(header, block)
    return OutputListing(
        {path: file_digest(file) for path, (file, _) in files.items() if path not in links}, foreign
    )


def total_size(tree: str) -> int:
    return sum(status.st_size for _, status in overflow.files_in(paths.locate(tree)).values())


def gather_made_in_logins(project: str, since: float) -> dict[str, int]:
    """Link what was made or changed in the project's copy into its `made` folder. Returns the sizes."""
    root, pushed, sizes = paths.locate(project), trees.file_stats(f"{project}/copy"), {}
    remove_path(f"{root}/made")
    overflow.discard(f"{root}/made")
    scope = Scope(root, ("copy", "kept"))  # A push moves what is in its way to `kept`.
    for path, status in scope.walk():
        name = path[len("copy/") :] if path.startswith("copy/") else path
        if status.st_ctime >= since and not pushed.get(name) and not path.endswith(".pyc"):
            with suppress(FileNotFoundError):  # What a login left running may have deleted it.
                overflow.keep(f"{root}/{path}", f"{root}/made", name)
                sizes[name] = status.st_size
    return sizes


def mark_saved(run: str, attempt: int) -> None:
    """The results of this attempt now exist off this machine as well."""
    if os.path.isdir(folder := paths.attempt_folder(run, attempt)):
        write_record(f"{folder}/saved.json", {"at": time.time()})
