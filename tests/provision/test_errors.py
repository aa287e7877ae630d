"""Each cloud's documented errors, and the ledger's own."""

import json
import shutil

import pytest

from tests.provision.steps import assert_nothing_left, inventory, quiet, up
from trainrig.provision import errors, ledger
from trainrig.provision.alibaba.errors import classify_error as alibaba
from trainrig.provision.aws.errors import classify_error as aws
from trainrig.provision.cleanup import delete_orphans, survey
from trainrig.provision.doctor import doctor
from trainrig.provision.teardown import teardown
from trainrig.provision.tpu.errors import classify_error as google
from trainrig.provision.tpu.errors import failed_operation


@pytest.mark.parametrize(
    ("classify", "code", "status", "kind"),
    [
        (aws, "UnfulfillableCapacity", 400, errors.NoCapacity),
        (aws, "SpotMaxPriceTooLow", 400, errors.NoCapacity),
        (aws, "VcpuLimitExceeded", 400, errors.NoQuota),
        (aws, "VpcLimitExceeded", 400, errors.NoQuota),
        (aws, "RequestLimitExceeded", 503, errors.NotYet),
        (aws, "AuthFailure", 401, errors.LoginExpired),
        (aws, "AuthFailure.ServiceLinkedRoleCreationNotPermitted", 400, errors.Denied),
        (aws, "PendingVerification", 400, errors.Denied),
        (aws, "InvalidPermission.Duplicate", 400, errors.AlreadyExists),
        (aws, "InvalidSubnet.Conflict", 400, errors.AlreadyExists),
        (aws, "InvalidInstanceID.NotFound", 400, errors.AlreadyGone),
        (aws, "NeverSeenBefore", 400, errors.Refused),
        (aws, "NeverSeenBefore", 500, errors.TryAgain),
        (alibaba, "Zone.NotOnSale", 403, errors.NoCapacity),
        (alibaba, "QuotaExceed.AfterpayInstance", 403, errors.NoQuota),
        (alibaba, "Account.Arrearage", 403, errors.Denied),
        (alibaba, "RealNameAuthenticationError", 403, errors.Denied),
        (alibaba, "InvalidAccessKeyId.NotFound", 404, errors.LoginExpired),
        (alibaba, "InvalidInstanceId.NotFound", 404, errors.AlreadyGone),
        (alibaba, "DependencyViolation.VSwitch", 400, errors.NotYet),
        (alibaba, "LastTokenProcessing", 400, errors.TryAgain),
        (alibaba, "OperationDenied.ZoneNotAllowed", 403, errors.NoCapacity),
        (alibaba, "CategoryNotSupported", 403, errors.NoCapacity),
        (alibaba, "IdempotentProcessing", 400, errors.TryAgain),
        (alibaba, "TOKEN_PROCESSING", 400, errors.TryAgain),
        (alibaba, "OperationFailed.DistibuteLock", 400, errors.NotYet),
        (alibaba, "IncorrectRouteEntryStatus", 400, errors.NotYet),
        (alibaba, "SystemBusy", 400, errors.NotYet),
        (alibaba, "Forbbiden", 400, errors.Denied),
        (alibaba, "NeverSeenBefore", 403, errors.Refused),
    ],
)
def test_a_code_decides_the_outcome(classify, code, status, kind):
    assert type(classify(code, status, "message", "ec2:RunInstances", "login")) is kind


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (google(403, "Cloud TPU API has not been used in project 1 before or it is disabled"), errors.Denied),
        (google(429, "Quota exceeded for quota metric 'Requests' per minute"), errors.NotYet),
        (google(400, "The resource 'rule' is not ready"), errors.NotYet),
        (failed_operation(8, "There is no more capacity in the zone"), errors.NoCapacity),
        (
            failed_operation(8, "Quota limit 'TPUV5sPreemptibleLitepodPerProjectPerZone' exceeded"),
            errors.NoQuota,
        ),
        (failed_operation(3, "The node was preempted while it was being created"), errors.NoCapacity),
        (failed_operation(13, "An internal error has occurred"), errors.NoCapacity),
    ],
)
def test_googles_status_and_words_decide_the_outcome(error, kind):
    assert type(error) is kind


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ('{"format": 1, "clu', "trainrig cleanup"),
        (json.dumps({"format": ledger.FORMAT + 1}), "Upgrade trainrig"),
    ],
)
def test_a_record_that_cannot_be_read_is_never_taken_for_no_cluster(tmp_path, monkeypatch, text, advice):
    monkeypatch.setenv("TRAINRIG_HOME", str(tmp_path))
    (tmp_path / "clusters/abc").mkdir(parents=True)
    (tmp_path / "clusters/abc/cluster.json").write_text(text)
    with pytest.raises(errors.ProvisionError, match=advice):
        ledger.clusters()


def test_one_damaged_record_is_named_and_stops_nothing_else(cloud):
    broken, whole = up("tpu", name="broken"), up("tpu", name="whole")
    record = ledger.folder(broken) / "cluster.json"
    record.write_bytes(record.read_bytes()[:600])

    listing = ledger.scan(whole.project)
    assert (listing.clusters, [each.name for each in listing.damaged]) == ([whole], ["broken"])
    assert ledger.scan(whole.project / "another").damaged == []
    assert [check.name for check in doctor(inventory("tpu"), rehearse=True) if not check.ok] == [
        "cluster broken"
    ]
    with pytest.raises(errors.ProvisionError, match="Cannot read the cluster record"):
        up("tpu", name="broken")
    teardown(up("tpu", name="third"), quiet)
    teardown(whole, quiet)

    (found,) = survey(inventory("tpu"), rehearse=True).clusters
    assert found.verdict == "in use" and str(record) in found.reason
    shutil.rmtree(record.parent)
    delete_orphans(survey(inventory("tpu"), rehearse=True), quiet)
    assert_nothing_left(cloud)
