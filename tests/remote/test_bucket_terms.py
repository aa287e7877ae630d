"""What buckets keep, where they are, and how their clients get over a lost login."""

import json
import math
import os
import subprocess
import sys

import pytest

from tests.support.buckets import KEY, ROLE_KEY, SCHEMES, USER_KEY
from trainrig.inventories.loader import parse_inventory
from trainrig.provision.offers import Offer
from trainrig.provision.rehearsal.vocabulary import BucketSettings
from trainrig.provision.rehearsal.wire import Reply
from trainrig.provision.traffic import bucket_price
from trainrig.remote.agent import bucket_traffic
from trainrig.remote.agent.protocol import Storage
from trainrig.remote.buckets.bucket import AccessDenied, BucketError, Terms
from trainrig.remote.buckets.clients import connect
from trainrig.remote.buckets.metering import metered
from trainrig.remote.errors import RemoteError
from trainrig.remote.storage import check_buckets, open_storage

WRITE_TWICE = """
from trainrig.remote.buckets.worker import *

bucket = connect(Storage("gs://b-1"), on_host=True)
try:
    bucket.write("a", b"a")
except BucketError:
    input("failed\\n")
    bucket.write("a", b"a")
"""


def as_role(service, url, *lacks):
    service.buckets.policies.allow_bucket(url, is_storage=True)
    service.buckets.policies.withheld = {"machine": lacks}
    return connect(Storage(f"{url}/run"), endpoint=service.endpoint._replace(key=ROLE_KEY))


def versions(service):
    """The contents that the bucket bills for."""
    keys = service.buckets._backend.buckets["b-1"].keys
    return sorted(v.value for key in keys for v in keys.getlist(key) if hasattr(v, "value"))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_role_reaches_only_the_folders_of_its_policy(service, scheme):
    bucket = as_role(service, f"{scheme}://b-1/runs")
    bucket.write("a", b"a")
    service.buckets.create_bucket("b-2")
    service.buckets.policies.allow_bucket(f"{scheme}://b-2/set", is_storage=False)
    data = connect(Storage(f"{scheme}://b-2/set"), endpoint=service.endpoint._replace(key=ROLE_KEY))
    assert data.sizes() == {}
    with pytest.raises(AccessDenied):
        data.write("a", b"a")
    with pytest.raises(AccessDenied):
        connect(Storage(bucket.url), endpoint=service.endpoint._replace(key=USER_KEY)).delete("a")
    assert bucket.read("a") == b"a"


def test_a_login_that_is_refused_is_told_its_policy(service):
    service.buckets.policies.withheld = {"user": ["s3:GetObject"]}
    storage, endpoint = Storage("s3://b-1/runs", "cn-north-1"), (service.endpoint.url, USER_KEY)
    with pytest.raises(RemoteError) as raised, open_storage(storage, endpoint) as bucket:
        bucket.read("manifest.json")
    statement = json.loads(raised.value.remedy.splitlines()[1])["Statement"][1]
    assert "s3:GetObject" in statement["Action"] and statement["Resource"] == ["arn:aws-cn:s3:::b-1/runs*"]


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_versioned_bucket_keeps_nothing_that_we_replaced(service, scheme):
    service.buckets.create_bucket("b-1", BucketSettings(versioned=True, soft_delete_days=0))
    service.fill({"runs/theirs": b"old"})
    service.fill({"runs/theirs": b"new"})
    bucket = as_role(service, f"{scheme}://b-1/runs")
    bucket.write("model", b"1")
    bucket.write("spare", b"2")
    bucket.write("model", b"3")
    bucket.delete("spare")
    assert versions(service) == [b"3", b"new", b"old"] and bucket.sizes() == {"model": 1}
    assert bucket.terms().kept_days == 0 and not service.buckets.policies.refusals


def test_versions_that_cannot_be_removed_stop_no_upload_and_are_reported(service):
    service.buckets.create_bucket("b-1", BucketSettings(versioned=True))
    bucket = as_role(service, "s3://b-1/runs", "s3:DeleteObjectVersion")
    for content in (b"1", b"2", b"3"):
        bucket.write("model", content)
    assert (bucket.read("model"), bucket.terms().kept_days) == (b"3", math.inf)
    assert len(service.buckets.policies.refusals) == 1


def test_a_bucket_whose_versioning_is_suspended_loses_nothing(service):
    service.buckets.create_bucket("b-1", BucketSettings(versioned=True))
    service.buckets._backend.put_bucket_versioning("b-1", "Suspended")
    bucket = service.open("s3://b-1")
    for content in (b"1", b"2"):
        bucket.write("model", content)
    assert bucket.read("model") == b"2" and all(r.method != "DELETE" for r, _ in service.seen)


def test_a_bucket_without_versions_is_asked_about_them_only_until_that_is_known(service):
    bucket = service.open("s3://b-1")
    for _ in range(5):
        bucket.write("model", b"1")
    assert sum(request.method == "HEAD" for request, _ in service.seen) == 2


@pytest.mark.parametrize("scheme", ["s3", "oss"])
@pytest.mark.parametrize("versioned", [False, True])
def test_an_attempts_first_object_tells_whether_the_bucket_has_versions(service, scheme, versioned):
    service.buckets.create_bucket("b-1", BucketSettings(versioned=versioned))
    bucket = service.open(f"{scheme}://b-1")
    assert bucket.create("start", b"0")
    service.seen.clear()
    for content in (b"1", b"2"):
        bucket.write("model", content)
    assert versions(service) == [b"0", b"2"]
    assert any(request.method == "HEAD" for request, _ in service.seen) == versioned


@pytest.mark.parametrize(
    ("scheme", "settings", "lacks", "terms"),
    [
        ("s3", BucketSettings("eu-west-1"), [], Terms("eu-west-1", 0)),
        ("oss", BucketSettings("us-west-1"), [], Terms("us-west-1", 0)),
        ("gs", BucketSettings("us-east5", soft_delete_days=30), [], Terms("us-east5", 30)),
        ("gs", BucketSettings("us-east5"), ["storage.buckets.get"], Terms(None, 7)),
        ("gs", BucketSettings(soft_delete_days=0), ["storage.buckets.get"], Terms(None, 0)),
    ],
)
def test_a_role_learns_where_a_bucket_is_and_what_it_keeps(service, scheme, settings, lacks, terms):
    service.buckets.create_bucket("b-1", settings)
    assert as_role(service, f"{scheme}://b-1/runs", *lacks).terms() == terms


@pytest.mark.parametrize(
    ("provider", "machine", "cloud", "bucket", "price"),
    [
        ("aws", "us-east-1", "aws", "us-east-1", 0),
        ("aws", "us-east-1", "aws", "eu-west-1", 0.02),
        ("aws", "sa-east-1", "aws", "us-east-1", 0.1),
        ("aws", "us-east-1", "alibaba", "us-east-1", 0.1),
        ("alibaba", "us-east-1", "alibaba", "us-west-1", 0.1),
        ("tpu", "us-central1", "tpu", "us", 0.02),
        ("tpu", "us-central1", "tpu", None, 0.02),
        ("tpu", "us-central1", "tpu", "europe-west4", 0.1),
    ],
)
def test_only_a_bucket_in_the_machines_region_is_free(provider, machine, cloud, bucket, price):
    assert bucket_price(provider, Offer("t", machine, "z", "spot", traffic_price=0.1), cloud, bucket) == price


def test_a_host_counts_what_passes_in_both_directions(service, tmp_path, monkeypatch):
    monkeypatch.setattr("trainrig.remote.agent.paths.RUNS", str(tmp_path))
    (tmp_path / "file").write_bytes(bytes(1000))
    with metered(service.open("s3://b-1"), f"{tmp_path}/run") as bucket:
        bucket.upload(f"{tmp_path}/file", "a")
        bucket.write("b", bytes(20))
        bucket.download("a", f"{tmp_path}/copy")
        bucket.read("b"), bucket.read("b")
    (total,) = bucket_traffic.totals("run")
    assert (total.sent, total.received, total.region) == (1020, 1040, "us-east-1")


@pytest.mark.parametrize("scheme", ["s3", "oss"])
def test_a_host_gets_over_a_metadata_service_that_was_silent(service, scheme, monkeypatch, tmp_path):
    url, silences = service.endpoint.url, [99]
    variables = {"AWS_ENDPOINT_URL": url, "AWS_EC2_METADATA_SERVICE_ENDPOINT": url, "HOME": str(tmp_path)}
    variables |= {
        "AWS_EC2_METADATA_DISABLED": "false",
        "TRAINRIG_OSS_STAND_IN": url,
        "TRAINRIG_NOTICE_URL": url,
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)

    def metadata(request, answer=service.metadata):
        silences[0] -= 1
        if silences[0] >= 0:
            return "hang up"
        if "/iam/" in request.path and request.path.endswith("/role"):
            keys = {
                "AccessKeyId": KEY,
                "SecretAccessKey": KEY,
                "Token": "t",
                "Expiration": "2099-01-01T00:00:00Z",
            }
            return Reply(200, json.dumps(keys).encode())
        return Reply(200, b"role") if "/iam/" in request.path else answer(request)

    service.metadata = metadata
    bucket = connect(Storage(f"{scheme}://b-1", "ap-southeast-1"), on_host=True)
    with pytest.raises(BucketError):
        bucket.write("a", b"a")
    silences[0] = 2
    bucket.write("a", b"a")
    assert bucket.read("a") == b"a"


def test_a_tpu_gets_over_a_metadata_service_that_was_silent(service, tmp_path):
    # In a process of its own, since google-auth reads its variables as it is imported.
    address = service.endpoint.url.removeprefix("http://")
    env = {name: value for name, value in os.environ.items() if not name.startswith(("GOOGLE_", "CLOUDSDK_"))}
    env |= {"GCE_METADATA_HOST": address, "GCE_METADATA_IP": address, "NO_GCE_CHECK": "false"}
    env |= {"API_ENDPOINT_OVERRIDE": service.endpoint.url, "HOME": str(tmp_path)}
    service.is_silent = True
    command, pipe = [sys.executable, "-c", WRITE_TWICE], subprocess.PIPE
    with subprocess.Popen(command, env=env, stdin=pipe, stdout=pipe, text=True) as host:
        assert host.stdout.readline() == "failed\n"
        service.is_silent = False
        host.communicate("\n")
    assert service.open("gs://b-1").read("a") == b"a"


def test_an_oss_account_without_the_v2_signature_is_refused_before_renting(service):
    service.buckets.create_bucket("b-1", BucketSettings(takes_v2_signatures=False))
    with pytest.raises(RemoteError, match=r"V2 signature.*support"):
        check_buckets(
            parse_inventory("provider: alibaba\njob: {storage: 'oss://b-1'}"), None, service.endpoint
        )
