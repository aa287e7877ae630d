"""A run's code in its bucket: an archive of the pushed project, and a record of what runs in it."""

from __future__ import annotations

import json
import os
import tarfile
import tempfile

from ..agent import paths
from ..agent.files import file_digest, size_of
from ..agent.protocol import UploadCode
from ..agent.records import read_record
from ..agent.trees import file_stats, last_pushed, locked
from .bucket import Bucket

ABOUT = "code/about.json"


def archive_key(version: str) -> str:
    return f"code/{version}.tar.gz"


def upload(bucket: Bucket, task: UploadCode) -> None:
    """The record is written last, so that it never names an archive that is not there."""
    stored = json.loads(bucket.read(ABOUT) or "{}")
    if stored.get("version") != task.version:
        with tempfile.NamedTemporaryFile(dir=paths.HOST) as archive:
            if (large := _pack(task, archive.name)) is None:
                print(":: another push has replaced the code, so the bucket gets no copy of it", flush=True)
                return
            bucket.upload(archive.name, archive_key(task.version))
        stored = {"version": task.version, "large": large}
    bucket.write(ABOUT, json.dumps({**stored, **read_record(paths.about_code(task.run))}).encode())


def _pack(task: UploadCode, target: str) -> dict[str, str] | None:
    """Returns the digests of the files that are left out, or None if the tree is of another version."""
    root, large = paths.locate(task.tree), {}
    with locked(task.tree, is_patient=True):
        if last_pushed(task.tree) != task.version:
            return None
        with tarfile.open(target, "w:gz", compresslevel=1) as archive:
            for path, stat in file_stats(task.tree).items():
                if not os.path.lexists(source := f"{root}/{path}"):
                    continue  # Set-up has removed it.
                if size_of(stat) > task.size_limit:
                    large[path] = file_digest(source)
                else:
                    archive.add(source, path, recursive=False)
    return large
