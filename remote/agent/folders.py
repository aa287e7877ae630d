"""A host's copies of the `job.data` folders that come from the user's computer.

A folder's contents are kept by their SHA-256 in `files/`. Each version is a tree of hard links to those,
so a new version takes only what has changed, and leaves the one that a running job reads as it is.
"""

from __future__ import annotations

import os
import shutil
import time
from contextlib import suppress

from . import facts, paths, trees
from .files import file_digest, link_or_copy, make_room, remove_path, walk
from .records import list_folder, read_record, write_record
from .wire import AgentError

TYPE_CHECKING = False
if TYPE_CHECKING:
    Listing = dict[str, tuple[str, int]]
    """The digest and size of each file. An empty folder has no digest, and a single file has no name."""

HEADROOM = 1 << 30
SINGLE_FILE = "file"
_UNTOUCHED = 946_684_800
"""The time that each content is given. One that has another was written to by a job."""
_PREPARED_SECONDS = 600
"""A version may be for a job that has yet to start, for this long."""


class FolderCopy:
    """One version of one folder on one disk. `version` is the folder's name and its listing's digest."""

    def __init__(self, disk: str, version: str, listing: Listing) -> None:
        self._tree, self._listing = f"{disk}/data/{version}", listing
        self._root = os.path.dirname(self._tree)
        self.incoming = f"{self._root}/incoming"
        self.target = f"{self._tree}/{SINGLE_FILE}" if "" in listing else self._tree
        self._sizes = {digest: size for digest, size in listing.values() if digest}
        self._remove_unused()  # That goes first, so that its space counts as free.
        for digest in self._sizes.keys() & set(list_folder(self.incoming)):
            self.adopt(f"{self.incoming}/{digest}", digest)
        self.missing = [digest for digest in self._sizes if not self._holds(digest)]
        self.missing_bytes = sum(self._sizes[digest] for digest in self.missing)

    def adopt(self, file: str, digest: str) -> bool:
        """Takes in a file that has arrived, or deletes it if its content is another."""
        if file_digest(file) != digest:
            os.unlink(file)
            return False
        os.chmod(file, 0o444)  # Versions share it.
        os.utime(file, (_UNTOUCHED, _UNTOUCHED))
        os.makedirs(f"{self._root}/files", exist_ok=True)
        os.replace(file, self._content(digest))
        return True

    def assemble(self) -> None:
        """Makes the tree hold exactly the listing's files. Their contents must all be here."""
        os.makedirs(self._tree, exist_ok=True)
        wanted, held = {name or SINGLE_FILE: entry[0] for name, entry in self._listing.items()}, set()
        for name, status in list(walk(self._tree)):
            if (
                wanted.get(name)
                and status.st_mtime == _UNTOUCHED
                and status.st_size == self._sizes[wanted[name]]
            ):
                held.add(name)
            else:
                os.unlink(f"{self._tree}/{name}")
        for name in wanted.keys() - held:
            if wanted[name]:
                link_or_copy(self._content(wanted[name]), make_room(self._tree, name))
            else:
                make_room(self._tree, f"{name}/any")
        os.utime(self._tree)

    def _content(self, digest: str) -> str:
        return f"{self._root}/files/{digest}"

    def _holds(self, digest: str) -> bool:
        with suppress(FileNotFoundError):
            status = os.stat(self._content(digest))
            return (status.st_mtime, status.st_size) == (_UNTOUCHED, self._sizes[digest])
        return False

    def _remove_unused(self) -> None:
        links = (
            read_record(f"{paths.RUNS}/{job.run}/data.json") or {} for job in facts.jobs() if job.running
        )
        in_use = [self._tree, *(target for each in links for target in each.values())]
        for name in set(list_folder(self._root)) - {"files", "incoming"}:
            tree = f"{self._root}/{name}"
            is_new = time.time() - os.path.getmtime(tree) < _PREPARED_SECONDS
            if not (is_new or any(target.startswith(tree) for target in in_use)):
                remove_path(tree)
        for name, status in list(walk(f"{self._root}/files")):
            if name not in self._sizes and status.st_nlink == 1:
                os.unlink(self._content(name))


def listing_key(version: str) -> str:
    """Returns the name of a version's listing in a bucket, where it lies beside `files/`."""
    return f"{version.partition('/')[2]}.json"


def incoming(version: str) -> str:
    """Returns the name of the tree that the contents are pushed to. All versions of a folder share it."""
    return f"data/{version.partition('/')[0]}/incoming"


def lacking(version: str, listing: Listing) -> list[str]:
    """Returns the digests of the contents that are to be pushed."""
    with trees.locked(incoming(version)):
        copy = FolderCopy(paths.HOST, version, listing)
    if copy.missing and copy.missing_bytes + HEADROOM > (free := shutil.disk_usage(paths.HOST).free):
        raise AgentError(
            f"`job.data` needs {copy.missing_bytes / 1e9:.1f} GB and 1 GB to spare, but {paths.HOST} has "
            f"{free / 1e9:.1f} GB free. Make room there, or raise `machines.disk_gb`."
        )
    return copy.missing


def link(run: str, path: str, version: str, listing: Listing) -> bool:
    """Takes in what was pushed, and gives the run this version at `path`. False if contents are missing."""
    with trees.locked(incoming(version)):
        copy = FolderCopy(paths.HOST, version, listing)
        if copy.missing:
            return False
        trees.remove(incoming(version))
        copy.assemble()
    record = f"{paths.RUNS}/{run}/data.json"
    write_record(record, {**(read_record(record) or {}), path: copy.target})
    return True
