"""Keeping a run to the data that it began with, and getting that data to the bucket or to the hosts."""

from __future__ import annotations

import json
import os
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress

from trainrig.cluster.connect import ConnectionGroup
from trainrig.cluster.local_data import DataFolder, read_folder, sources_of
from trainrig.cluster.plan import storage_endpoint
from trainrig.cluster.workspace import Workspace
from trainrig.context import Context
from trainrig.formats import counted, size
from trainrig.inventories.errors import TrainrigError
from trainrig.inventories.permissions import upload_access
from trainrig.inventories.schema import Inventory
from trainrig.remote.agent import folders
from trainrig.remote.agent.files import size_of
from trainrig.remote.agent.protocol import Storage
from trainrig.remote.agent.transfer import Outgoing
from trainrig.remote.buckets.bucket import PARALLEL_TRANSFERS, AccessDenied, Bucket, BucketError, ByteCounter
from trainrig.remote.buckets.datasets import PIECE_BYTES, pieces_of
from trainrig.remote.buckets.ranges import Piece
from trainrig.remote.errors import RemoteError
from trainrig.remote.session import Session
from trainrig.remote.storage import open_storage, storage_for
from trainrig.remote.sync.push import Difference, push
from trainrig.remote.sync.tree import Tree, source_stat
from trainrig.results.code import data_versions
from trainrig.results.runs import RunFolder

_PUSH_TRIES = 3
_uploading = threading.Lock()
"""An upload outlives a machine that is reclaimed, and the replacement waits for it."""


def read_data(context: Context, inventory: Inventory, run: RunFolder | None) -> dict[str, DataFolder]:
    """Reads the folders as they are, or for a run that goes on, finds the versions that it began with.

    A version that the run's bucket holds need not be on this computer, and a controller never has it.
    """
    found, versions = {}, data_versions(run) if run else {}
    for path, source in sources_of(context.project, inventory).items():
        if run is None or (version := versions.get(path)) is None:
            if run:
                context.warn(f"Run {run.id} goes on with {source} as it is now, which may have changed.")
            found[path] = read_folder(context, path, source)
            continue
        found[path] = DataFolder(version)
        with suppress(TrainrigError):
            if (folder := read_folder(context, path, source, version.partition("/")[0])).version == version:
                found[path] = folder
        # A run that is taken up may need no other host, so it fails only if it does.
        if not (found[path].listing or run.read().managed or _is_in_bucket(run, version)):
            raise _changed(path, run.id)
    return found


def data_storage(inventory: Inventory, region: str | None, folder: DataFolder) -> Storage:
    top = (inventory.job.storage or "").rstrip("/")
    return storage_for(inventory, f"{top}/data/{folder.version.partition('/')[0]}", region)


def upload_data(
    context: Context,
    workspace: Workspace,
    region: str | None,
    rehearsal: bool,
    is_unwanted: Callable[[], bool] = bool,
) -> None:
    """Uploads the contents that the bucket lacks, and then the listing, which says that all are there."""
    for path, folder in workspace.data.items():
        storage, key = data_storage(workspace.inventory, region, folder), folders.listing_key(folder.version)
        with _uploading, open_storage(storage, storage_endpoint(rehearsal)) as bucket:
            try:
                if bucket.sizes(key):
                    continue
                if not folder.listing:
                    raise _changed(path, "latest")
                held = bucket.sizes("files")
                lacking = [
                    (file, piece)
                    for file in folder.contents.values()
                    for piece in pieces_of(file.path, size_of(file.stat), PIECE_BYTES)
                    if piece.key not in held
                ]
                _upload(context, bucket, path, lacking, is_unwanted)
                record = {"format": 2, "piece_bytes": PIECE_BYTES, "files": folder.listing}
                bucket.write(key, json.dumps(record).encode())
            except (BucketError, OSError) as error:
                policy = upload_access(workspace.inventory.job.storage or "", region)
                remedy = f"Your login needs:\n{policy}" if isinstance(error, AccessDenied) else "Try again."
                raise RemoteError(f"Cannot upload `job.data.{path}`. {error}", remedy) from None


def push_data(group: ConnectionGroup, data: Mapping[str, DataFolder], run: RunFolder) -> None:
    """Sends each host the contents that it lacks over SSH, for a job that has no bucket."""

    def send_folder(session: Session, path: str, folder: DataFolder) -> None:
        # A command that sends another version of the folder at the same time may clear away what we sent.
        for _ in range(_PUSH_TRIES):
            digests = session.call(folders.lacking, folder.version, folder.listing)
            if lacking := [folder.contents[digest] for digest in digests]:
                name, tree = folders.incoming(folder.version), Tree({file.path: file for file in lacking})
                push(session, name, tree, Difference(lacking, []), progress.part((session, path)))
            if session.call(folders.link, run.id, path, folder.version, folder.listing):
                return
        raise RemoteError(
            f"{session.host.name}: the files for {path} changed while they were being sent.", "Try again."
        )

    def send(session: Session) -> None:
        for path, folder in data.items():
            send_folder(session, path, folder)

    if gone := [path for path, folder in data.items() if not folder.listing]:
        raise _changed(gone[0], run.id)
    with group.context.progress("Sending the data") as progress:
        group.each(send)


def _upload(
    context: Context,
    bucket: Bucket,
    path: str,
    pieces: list[tuple[Outgoing, Piece]],
    is_unwanted: Callable[[], bool],
) -> None:
    from concurrent.futures import ThreadPoolExecutor

    def count(sent: int) -> None:
        counter.add(sent)
        if is_over.is_set() or is_unwanted():
            raise TrainrigError("The upload was called off.")

    def upload(lacking: tuple[Outgoing, Piece]) -> None:
        count(0)
        file, piece = lacking
        with open(file.source, "rb") as source:
            data = source.read(piece.end - source.seek(piece.start))
            if source_stat(os.fstat(source.fileno())) != file.stat:
                raise TrainrigError(
                    f"{file.source} has changed since it was read.", "Try again once it is complete."
                )
        bucket.upload(data, piece.key, count)

    total, is_over = sum(piece.end - piece.start for _, piece in pieces), threading.Event()
    with context.progress(f"Uploading {path}") as progress, ThreadPoolExecutor(PARALLEL_TRANSFERS) as pool:
        counter = ByteCounter(total, progress.part())
        try:
            list(pool.map(upload, pieces))
        finally:
            is_over.set()
    context.note(
        f"Uploaded {counted(len({file.path for file, _ in pieces}), 'file')} of {path}, {size(total)}"
    )


def _is_in_bucket(run: RunFolder, version: str) -> bool:
    if not (record := run.read()).storage:
        return False
    url = f"{record.storage['url'].rpartition('/')[0]}/data/{version.partition('/')[0]}"
    storage = Storage.from_record({**record.storage, "url": url})
    with open_storage(storage, storage_endpoint(record.rehearsal)) as bucket:
        return bool(bucket.sizes(folders.listing_key(version)))


def _changed(path: str, run_id: str) -> TrainrigError:
    return TrainrigError(
        f"`job.data.{path}` has changed or gone since the run began, and no bucket has it as it was.",
        f"To go on with the project and its data as they are now, use --resume {run_id} --new-code.",
    )
