"""Uploads and verified downloads of a snapshot's contents, against each cloud's own transfer manager."""

from __future__ import annotations

import argparse
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from statistics import median

import boto3
from boto3.s3.transfer import TransferConfig, create_transfer_manager
from google.cloud import storage as gcs
from google.cloud.storage import transfer_manager
from google.oauth2.credentials import Credentials

from benchmarks.launcher_bench import print_table
from benchmarks.relay import Relay
from benchmarks.transfers import DELAY, LARGE_MB, RATE, check_same, write_large, write_small
from trainrig.provision.rehearsal.client import StandIn, stand_in
from trainrig.remote.agent.files import file_digest
from trainrig.remote.agent.protocol import Storage
from trainrig.remote.buckets.bucket import Endpoint
from trainrig.remote.buckets.clients import connect
from trainrig.remote.buckets.snapshots import BucketSnapshots, in_parallel
from trainrig.remote.snapshots.store import Store

_SMALL_FILES = 1000
_BUCKET, _CONTENTS = "bench", "attempts/1/contents/0"
Tool = Callable[[Endpoint, Path, Path], Iterator[None]]
"""Yields once it has a client, once it has uploaded the first folder, and once it has filled the second."""


def with_trainrig(scheme: str) -> Tool:
    def transfer(endpoint: Endpoint, source: Path, target: Path) -> Iterator[None]:
        bucket, names = connect(Storage(f"{scheme}://{_BUCKET}"), endpoint=endpoint), os.listdir(source)
        BucketSnapshots(bucket).fence(1)  # An uploader has connected and written before its first content.
        yield
        in_parallel(lambda name: bucket.upload(str(source / name), f"{_CONTENTS}/{name}"), names)
        yield
        store = Store(str(target.parent))
        BucketSnapshots(bucket).download(store, [1], lambda: [(n, 0, 0) for n in names if store.size(n) < 0])
        yield

    return transfer


def with_boto3(endpoint: Endpoint, source: Path, target: Path) -> Iterator[None]:
    url, key = endpoint
    client = boto3.client(
        "s3", "us-east-1", endpoint_url=url, aws_access_key_id=key, aws_secret_access_key=key
    )
    client.list_objects_v2(Bucket=_BUCKET)
    yield
    with create_transfer_manager(client, TransferConfig()) as manager:
        for path in source.iterdir():
            manager.upload(str(path), _BUCKET, path.name)
    yield
    with create_transfer_manager(client, TransferConfig()) as manager:
        for item in client.list_objects_v2(Bucket=_BUCKET)["Contents"]:
            manager.download(_BUCKET, item["Key"], str(target / item["Key"]))
    yield


def with_google(endpoint: Endpoint, source: Path, target: Path) -> Iterator[None]:
    options = {"api_endpoint": endpoint.url}
    bucket = gcs.Client(None, Credentials(endpoint.key), client_options=options).bucket(_BUCKET)
    in_threads = {"worker_type": transfer_manager.THREAD, "raise_exception": True}
    list(bucket.list_blobs())
    yield
    transfer_manager.upload_many_from_filenames(bucket, os.listdir(source), str(source), **in_threads)
    yield
    if len(blobs := list(bucket.list_blobs())) == 1:
        file = str(target / blobs[0].name)
        unchecked = {
            "worker_type": transfer_manager.THREAD,
            "crc32c_checksum": False,
        }  # The stand-in has none.
        transfer_manager.download_chunks_concurrently(blobs[0], file, **unchecked)
    else:
        names = [blob.name for blob in blobs]
        transfer_manager.download_many_to_path(bucket, names, str(target), **in_threads)
    yield


def measure(tool: Tool, cloud: StandIn, source: Path) -> list[float]:
    """Returns the seconds of the upload and of the download, which each tool makes with an empty bucket."""
    cloud.reset()
    cloud.create_bucket(_BUCKET)
    (target := source.parent / "store/contents").mkdir(parents=True)
    url, key = cloud.storage_endpoint()
    with closing(Relay(int(url.rpartition(":")[2]), DELAY, RATE)) as relay:
        endpoint = Endpoint(f"http://127.0.0.1:{relay.port}", key)
        began, uploaded, ended = (time.perf_counter() for _ in tool(endpoint, source, target))
    check_same(source, target)
    shutil.rmtree(target)
    return [uploaded - began, ended - uploaded]


def _named_by_digest(write: Callable[[Path], None], folder: Path) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    write(written := folder.with_name("written"))
    folder.mkdir()
    for path in [path for path in written.rglob("*") if path.is_file()]:
        path.rename(folder / file_digest(str(path)))
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds, rows = parser.parse_args().rounds, []
    s3, gs = (with_trainrig("s3"), with_boto3), (with_trainrig("gs"), with_google)
    cases: list[tuple[str, Callable[[Path], None], tuple[Tool, Tool]]] = [
        (f"S3, {LARGE_MB} MB", write_large, s3),
        (f"S3, {_SMALL_FILES:,} files", lambda folder: write_small(folder, _SMALL_FILES), s3),
        (f"GCS, {LARGE_MB} MB", write_large, gs),
        (f"GCS, {_SMALL_FILES:,} files", lambda folder: write_small(folder, _SMALL_FILES), gs),
    ]
    with tempfile.TemporaryDirectory(prefix="trainrig-bench-") as folder:
        os.environ["TRAINRIG_HOME"] = f"{folder}/state"
        cloud = stand_in()
        try:
            for name, write, tools in cases:
                source = _named_by_digest(write, Path(folder, "source"))
                times = [[measure(tool, cloud, source) for tool in tools] for _ in range(rounds)]
                for way, label in enumerate(("up", "down")):
                    ours, theirs = (median(each[side][way] for each in times) for side in (0, 1))
                    rows.append([f"{name}, {label}", f"{ours:.1f}", f"{theirs:.1f}", f"{theirs / ours:.2f}x"])
        finally:
            cloud.stop()
    print_table(f"Seconds; median of {rounds}", ["Work", "trainrig", "Transfer manager", "Speed"], rows)


if __name__ == "__main__":
    main()
