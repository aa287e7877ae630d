"""Snapshots in a bucket, from the real uploader to the real clients."""

import hashlib
import json
import os
from contextlib import closing

import boto3
import pytest

from benchmarks.relay import Relay
from tests.support.buckets import KEY, SCHEMES
from tests.support.rehearsal import eventually
from tests.support.sampling import sampled
from trainrig.remote.agent.records import read_record
from trainrig.remote.buckets import ranges, upload
from trainrig.remote.buckets.bucket import BucketError, Endpoint
from trainrig.remote.buckets.snapshots import BucketSnapshots
from trainrig.remote.progress import no_progress
from trainrig.remote.snapshots.model import File
from trainrig.remote.snapshots.store import Store
from trainrig.remote.sync.from_bucket import take_parts

SAVES = (
    "cd $TRAINRIG_OUTPUT; for n in {}; do printf %9000s $n >model$RANK; echo $n >>rows; touch done\n"
    "await $n; done"
)
FINISHED = {"exit_code": 0, "reason": None}


def start(run, bucket, numbers):
    run.start(SAVES.format(" ".join(numbers)), marker="done", storage=run.storage(bucket))
    return run.uploaders(bucket)


def upload_save(run, uploaders, name):
    """Lets the uploaders work until the save at which the job waits is whole in the bucket."""
    run.reaches(name)
    written = (run.there / "output/done").stat().st_mtime

    def is_there():
        for uploader in uploaders:
            uploader.round(None)
        return (read_record(f"{run.there}/bucket.json") or {}).get("written_at", 0) > written

    eventually(is_there)


def finish(run, uploaders, name):
    run.allow(name)
    run.wait()
    for uploader in uploaders:
        uploader.round(FINISHED)


def pull(run, bucket, older=False):
    snapshots = BucketSnapshots(bucket)
    take_parts(run.copy, snapshots, snapshots.parts(snapshots.attempts()), no_progress, older)
    return {path.removeprefix("output/"): data.decode().strip() for path, data in run.files().items()}


@sampled("scheme", SCHEMES, quick="s3")
@pytest.mark.parametrize("sees_the_fence", [True, False])
def test_an_earlier_attempt_that_runs_on_replaces_and_prunes_nothing(runs, service, scheme, sees_the_fence):
    bucket, cut_off, resumed = service.open(f"{scheme}://b-1/run"), runs("cut-off"), runs("resumed")
    old = start(cut_off, bucket, "1234")
    upload_save(cut_off, old, "1")
    resumed.attempt = 1
    assert resumed.restore(bucket)[0]["output/model0"].strip() == b"1"
    finish(resumed, start(resumed, bucket, "9"), "9")
    later = {key: bucket.read(key) for key in bucket.sizes() if not key.startswith(("attempts/1/", "logs/"))}
    assert later["output/model0"].strip() == b"9" and json.loads(later["manifest.json"])["format"] == 3
    cut_off.allow("1")
    if sees_the_fence:
        with pytest.raises(upload.Fenced, match="attempt 2"):
            upload_save(cut_off, old, "2")
    else:  # As if it had been frozen just after each of its checks.
        old[0]._check_fence = lambda: None
        for name in "23":
            upload_save(cut_off, old, name)
            cut_off.allow(name)
    assert {key: bucket.read(key) for key in later} == later
    assert pull(runs("elsewhere"), bucket) == {"model0": "9", "rows": "1\n9", "done": ""}


def test_two_computers_cannot_both_start_the_next_attempt(runs, service):
    bucket, first, second = service.open("oss://b-1/run"), runs("first"), runs("second")
    start(first, bucket, "1")[0].round(None)
    with pytest.raises(BucketError, match="another computer, as attempt 1"):
        second.restore(bucket)
    with pytest.raises(upload.Fenced, match="another job"):
        start(second, bucket, "1")[0].round(None)


def test_a_save_counts_once_every_ranks_part_is_there(runs, service):
    bucket, run = service.open("s3://b-1/run"), runs(ranks=2)
    uploaders = start(run, bucket, "12")
    upload_save(run, uploaders, "1")
    run.allow("1")
    run.reaches("2")
    eventually(lambda: uploaders[0].round(None) or "2" in pull(runs(os.urandom(4).hex()), bucket)["rows"])
    assert pull(run, bucket).items() >= {"model0": "1", "model1": "1"}.items()
    finish(run, uploaders, "2")
    assert pull(run, bucket).items() >= {"model0": "2", "model1": "2"}.items()
    assert (run.here / "hosts/h1/output/model1").read_text().strip() == "2"
    assert bucket.read("hosts/h1/output/model1").strip() == b"2"


def test_a_computer_that_was_away_gets_the_last_three_saves_and_a_failed_write_spoils_none(run, service):
    bucket = service.open("s3://b-1/run")
    uploaders = start(run, bucket, "12345")
    for name in "1234":
        upload_save(run, uploaders, name)
        run.allow(name)
    service.fails = lambda request: request.method == "PUT" and "/parts/" in request.path
    with pytest.raises(BucketError):
        upload_save(run, uploaders, "5")
    assert pull(run, bucket, older=True)["model0"] == "4"
    assert sorted({part.save.number for part in run.copy.store.parts()}) == [2, 3, 4]
    service.fails = lambda request: False
    finish(run, uploaders, "5")
    assert pull(run, bucket)["model0"] == "5"
    assert [size for size in bucket.sizes("attempts").values() if size == 9000] == [9000]


def test_a_listing_that_grows_is_seldom_written_again(tmp_path):
    store, layers = Store(str(tmp_path)), []
    for batch in range(200):
        layers = store.with_changes(
            layers, {f"output/{batch}-{n}": File(1, 1, 0, "a" * 64) for n in range(5)}
        )
    whole, written = sum(map(store.size, layers)), sum(f.stat().st_size for f in tmp_path.glob("contents/*"))
    assert len(store.listing(layers)) == 1000 and len(layers) < 9 and written < 7 * whole


def test_a_log_is_a_few_objects_and_gcs_never_refuses_a_write(run, service):
    bucket = service.open("gs://b-1/run")
    uploaders = start(run, bucket, names := [str(number) for number in range(10, 22)])
    for name in names:
        upload_save(run, uploaders, name)
        run.allow(name)
    assert 429 not in {status for _, status in service.seen}
    assert len([key for key in bucket.sizes("attempts/1/contents") if "." in key]) <= 4
    assert len(pull(run, bucket)["rows"].split()) == 12


@pytest.mark.parametrize("scheme", ["s3", "oss"])
def test_the_next_attempt_removes_only_its_runs_unfinished_uploads(run, service, scheme):
    login = {"aws_access_key_id": KEY, "aws_secret_access_key": KEY}
    s3 = boto3.client("s3", "us-east-1", endpoint_url=service.endpoint.url, **login)
    for name in ("run", "run-2"):
        s3.create_multipart_upload(Bucket="b-1", Key=f"{name}/attempts/1/contents/0/ab")
    BucketSnapshots(bucket := service.open(f"{scheme}://b-1/run")).fence(1)
    run.attempt = 1
    start(run, bucket, "1")[0].round(None)
    assert [u["Key"][:6] for u in s3.list_multipart_uploads(Bucket="b-1")["Uploads"]] == ["run-2/"]


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("is_spoilt", [False, True])
def test_an_interrupted_download_goes_on_within_its_file(service, scheme, tmp_path, monkeypatch, is_spoilt):
    monkeypatch.setattr(ranges, "SPAN_BYTES", 1000)
    bucket, content = service.open(f"{scheme}://b-1"), os.urandom(9500)
    bucket.write(f"attempts/1/contents/0/{(name := hashlib.sha256(content).hexdigest())}", content)

    def download():
        store = Store(str(tmp_path))
        return BucketSnapshots(bucket).download(store, [1], lambda: store.lacking([File(9500, 0, 0, name)]))

    service.fails = lambda request: request.headers.get("range") == "bytes=6000-6999"
    with pytest.raises(BucketError):
        download()
    service.fails = lambda request: False
    if is_spoilt:
        (tmp_path / f"contents/{name}.partial").write_bytes(bytes(6000))
    assert download() == 3500 + 9500 * is_spoilt
    assert [path.read_bytes() for path in (tmp_path / "contents").iterdir()] == [content]


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_range_whose_body_breaks_off_is_completed(service, scheme):
    service.fill({"a": (content := os.urandom(3_000_000))})
    url, key = service.endpoint
    with closing(Relay(int(url.rpartition(":")[2]))) as relay:
        service.endpoint, relay.cut_at = Endpoint(f"http://127.0.0.1:{relay.port}", key), 1_500_000
        assert service.open(f"{scheme}://b-1").read_range("a", 7, 2_999_000) == content[7:2_999_000]
        assert relay.cut_at is None
