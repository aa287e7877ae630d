"""Transfers of large files to and from a bucket, which go on where they were cut off."""

import gzip
import json
import os
from pathlib import Path

import pytest

from tests.support.buckets import SCHEMES
from trainrig.cluster.workspace import Workspace
from trainrig.context import Context
from trainrig.inventories.errors import TrainrigError
from trainrig.inventories.schema import Inventory
from trainrig.jobs import data
from trainrig.provision.rehearsal.wire import Reply
from trainrig.remote.agent import folders
from trainrig.remote.buckets import datasets, ranges, s3
from trainrig.remote.buckets.bucket import AccessDenied, BucketError

CONTENT = os.urandom(9500)


@pytest.fixture(autouse=True)
def small_ranges(monkeypatch, tmp_path):
    monkeypatch.setenv("TRAINRIG_HOME", str(tmp_path / "state"))
    monkeypatch.setattr(ranges, "SPAN_BYTES", 1000)
    monkeypatch.setattr(data, "PIECE_BYTES", 3000)
    monkeypatch.setattr(folders.facts, "jobs", list)


def download(bucket, disk, version=None):
    """Returns the content of the file `a`, and the number of bytes that were said to be missing."""
    totals = []
    disk.mkdir(exist_ok=True)
    links, _ = datasets.download({"x": bucket}, [str(disk)], lambda _, n: totals.append(n), {"x": version})
    return Path(links["x"], "a").read_bytes(), totals[0]


def cut_off(service, is_failing, transfer):
    service.fails = is_failing
    with pytest.raises((BucketError, TrainrigError)):
        transfer()
    service.fails = lambda request: False
    service.seen.clear()


def is_seventh_range(request):
    return request.headers.get("range") == "bytes=6000-6999"


def begun(disk):
    (path,) = [path for path in disk.glob("data/**/*") if path.is_file() and path.stat().st_size == 6000]
    return path


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_download_of_data_goes_on_unless_the_object_has_changed(service, scheme, tmp_path):
    service.fill({"set/a": CONTENT})
    bucket = service.open(f"{scheme}://b-1/set")
    for disk in ("same", "changed"):
        cut_off(service, is_seventh_range, lambda disk=disk: download(bucket, tmp_path / disk))
    assert download(bucket, tmp_path / "same") == (CONTENT, 3500)
    assert (
        min(filter(None, (request.headers.get("range") for request, _ in service.seen))) == "bytes=6000-6999"
    )
    service.fill({"set/a": CONTENT[::-1]})
    assert download(bucket, tmp_path / "changed") == (CONTENT[::-1], 9500)
    assert not list(tmp_path.glob("*/data/*.partial/*"))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_ranges_of_two_versions_are_never_joined(service, scheme, tmp_path):
    service.fill({"set/a": CONTENT})
    service.fails = lambda request: is_seventh_range(request) and service.fill({"set/a": CONTENT[::-1]})
    with pytest.raises(BucketError, match="set/a was replaced or deleted"):
        download(service.open(f"{scheme}://b-1/set"), tmp_path)


def test_ranges_from_gcs_are_held_to_the_objects_checksum(service, tmp_path):
    service.fill({"set/a": CONTENT})
    bucket = service.open("gs://b-1/set")
    cut_off(service, is_seventh_range, lambda: download(bucket, tmp_path))
    begun(tmp_path).write_bytes(bytes(6000))
    assert download(bucket, tmp_path)[0] == CONTENT
    service.buckets._backend.get_object("b-1", "set/a").crc32c = "AAAAAA=="
    with pytest.raises(BucketError, match="set/a arrived damaged"):
        download(bucket, tmp_path / "other")


def test_an_object_that_gcs_keeps_compressed_arrives_as_its_content(service, tmp_path):
    stored = service.buckets._backend.put_object("b-1", "set/a", gzip.compress(CONTENT))
    stored.set_metadata({"content-encoding": "gzip"})
    assert download(service.open("gs://b-1/set"), tmp_path)[0] == CONTENT


@pytest.fixture
def folder(service, tmp_path, monkeypatch):
    """Returns what uploads a folder with one large file, its place in the bucket, and its version."""

    def make(scheme):
        (tmp_path / "project/big").mkdir(parents=True)
        (tmp_path / "project/big/a").write_bytes(CONTENT)
        inventory = Inventory(provider="aws", job={"storage": f"{scheme}://b-1", "data": {"set": "big"}})
        context = Context(tmp_path / "project")
        workspace = Workspace(inventory, None, data=data.read_data(context, inventory, None))
        monkeypatch.setattr(data, "storage_endpoint", lambda _: service.endpoint)
        bucket = service.open(data.data_storage(inventory, None, workspace.data["set"]).url)
        return lambda: data.upload_data(context, workspace, None, True), bucket, workspace.data["set"].version

    return make


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_folders_large_file_goes_on_up_and_down(service, scheme, folder, tmp_path):
    upload, bucket, version = folder(scheme)
    cut_off(service, lambda request: CONTENT[9000:] in request.body, upload)
    upload()
    sent = b"".join(request.body for request, _ in service.seen)
    assert [CONTENT[start : start + 500] in sent for start in (0, 3000, 6000, 9000)] == [0, 0, 0, 1]
    for disk in (tmp_path / "sound", tmp_path / "spoilt"):
        cut_off(service, lambda r: r.path.endswith(".6000"), lambda d=disk: download(bucket, d, version))
    begun(tmp_path / "spoilt").write_bytes(bytes(6000))
    assert [download(bucket, tmp_path / disk, version) for disk in ("sound", "spoilt")] == [
        (CONTENT, 3500)
    ] * 2
    service.fill({f"{bucket.url.partition('b-1/')[2]}/{min(bucket.sizes('files'))}": bytes(3000)})
    with pytest.raises(BucketError, match="is damaged"):
        download(bucket, tmp_path / "third", version)


def test_a_listing_of_format_1_has_each_file_whole(folder, tmp_path):
    upload, bucket, version = folder("s3")
    upload()
    files = json.loads(bucket.read(key := folders.listing_key(version)))["files"]
    for piece in bucket.sizes("files"):
        bucket.delete(piece)
    bucket.write(f"files/{files['a'][0]}", CONTENT)
    bucket.write(key, json.dumps({"format": 1, "files": files}).encode())
    assert download(bucket, tmp_path, version) == (CONTENT, 9500)


@pytest.mark.parametrize("scheme", ["s3", "oss"])
def test_a_hosts_upload_waits_out_an_outage_and_sends_no_part_twice(service, scheme, monkeypatch):
    """The client itself gives up after three tries."""
    failures, answer = ["hang up", Reply(503), "hang up", Reply(500)], service.buckets.answer
    monkeypatch.setattr("botocore.endpoint.time.sleep", lambda seconds: None)
    service.buckets.answer = lambda request: (
        failures.pop() if failures and request.query.get("partNumber") == "2" else answer(request)
    )
    bucket, content = service.open(f"{scheme}://b-1"), os.urandom(9 << 20)
    bucket.upload(content, "a")
    assert not failures and bucket.read("a") == content
    assert sum(request.query.get("partNumber") == "1" for request, _ in service.seen) == 1
    failures += [Reply(503)] * s3._PART_TRIES
    with pytest.raises(BucketError, match="503"):
        bucket.upload(content, "b")
    failures += [Reply(403)] * 2
    with pytest.raises(AccessDenied):
        bucket.upload(content, "c")
    assert len(failures) == 1, "a refusal is not tried again"
    assert not service.buckets._backend.buckets["b-1"].multiparts
