"""The code and the versions of the data that a run started with, kept so that a recovery runs the same."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from trainrig.inventories.errors import TrainrigError
from trainrig.inventories.files import write_atomically
from trainrig.remote.agent.files import file_stat, size_of
from trainrig.remote.agent.records import read_record
from trainrig.remote.agent.transfer import Outgoing
from trainrig.remote.errors import SourceChanged
from trainrig.remote.sync.tree import FOLDER, Tree
from trainrig.results.runs import RunFolder

FORMAT = 1
# Larger files are data. They are not copied, and a recovery checks that they have not changed.
COPY_LIMIT = 64 << 20


def save_code(run: RunFolder, tree: Tree, earlier: RunFolder | None) -> Tree:
    """Files that an `earlier` run holds unchanged are linked to its copy.

    The code that the run had stays until the new copy is whole.
    """
    folder, staging = run.private / "code", run.private / "code.partial"
    try:
        tree = tree.use(lambda listed: _copy_all(listed, staging, earlier if earlier != run else None))
        files = {
            path: Outgoing(path, f"{folder}/{path}", file.stat) if _is_copied(file.stat, file.link) else file
            for path, file in tree.files.items()
        }
        listing = {path: [file.stat, file.link] for path, file in files.items()}
        with suppress(FileNotFoundError):
            folder.rename(staging / "old")
        (staging / "new").rename(folder)
        write_atomically(run.private / "code.json", json.dumps({"format": FORMAT, "files": listing}))
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    return Tree(files, tree.left_out, tree.ignored)


def load_code(run: RunFolder, project: Path) -> Tree | None:
    if not (run.private / "code.json").exists():
        return None
    files = {}
    for path, (stat, link) in _listing(run).items():
        assert stat
        source = (run.private / "code" if _is_copied(stat, link) else project) / path
        if stat == FOLDER:
            source = run.private
        elif link is None and not (source.is_file() and stat.startswith(f"{file_stat(source.stat())}:")):
            raise TrainrigError(
                f"{source} has changed since run {run.id} began.",
                f"To go on with the project as it is now, use --resume {run.id} --new-code.",
            )
        files[path] = Outgoing(path, str(source), stat, link)
    return Tree(files)


def save_data_versions(run: RunFolder, versions: Mapping[str, str]) -> None:
    """Notes which version of each of this computer's `job.data` folders the run has."""
    if versions:
        write_atomically(run.private / "data.json", json.dumps({"format": FORMAT, "versions": versions}))


def data_versions(run: RunFolder) -> dict[str, str]:
    return dict((read_record(str(run.private / "data.json")) or {}).get("versions", {}))


def code_stats(run: RunFolder) -> dict[str, str]:
    """The size and time of each file, as a host would give them."""
    return {path: ":".join((stat or "").split(":")[:2]) for path, (stat, _) in _listing(run).items()}


def _is_copied(stat: str, link: str | None) -> bool:
    return link is None and stat != FOLDER and size_of(stat) <= COPY_LIMIT


def _listing(run: RunFolder) -> dict[str, list[str | None]]:
    files: dict[str, list[str | None]] = (read_record(str(run.private / "code.json")) or {}).get("files", {})
    return files


def _copy_all(tree: Tree, staging: Path, earlier: RunFolder | None) -> Tree:
    shutil.rmtree(staging, ignore_errors=True)
    (folder := staging / "new").mkdir(parents=True)
    shared, parents = _listing(earlier) if earlier else {}, set()
    for path, file in tree.files.items():
        if _is_copied(file.stat, file.link):
            if (parent := os.path.dirname(copy := f"{folder}/{path}")) not in parents:
                os.makedirs(parent, exist_ok=True)
                parents.add(parent)
            same = earlier and shared.get(path, [None])[0] == file.stat
            _copy(file, copy, f"{earlier.private}/code/{path}" if earlier and same else None)
    return tree


def _copy(file: Outgoing, copy: str, same_as: str | None) -> None:
    try:
        if same_as and file.stat.startswith(f"{file_stat(os.stat(same_as))}:"):
            return os.link(same_as, copy)
    except OSError:
        pass
    try:
        shutil.copyfile(file.source, copy)
        status = os.stat(file.source)
        os.chmod(copy, status.st_mode & 0o777)
        os.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns))
    except OSError as error:
        kind = SourceChanged if isinstance(error, FileNotFoundError) else TrainrigError
        raise kind(f"Cannot keep a copy of {file.source}: {error.strerror}.") from None
    # A file may have been saved again since the listing, and the copy is what gets sent.
    if not file.stat.startswith(f"{file_stat(kept := os.stat(copy))}:"):
        file.stat = f"{file_stat(kept)}:{status.st_ctime_ns}"
    return None
