"""What the clouds tell of a machine's end: one that never came up, and one that ended long ago."""

import time

import pytest

from tests.provision.steps import assert_nothing_left, launches, on_clouds, up
from trainrig.provision.client import connect_to
from trainrig.provision.errors import NoOffers, OutOfCapacity
from trainrig.provision.provider import MachineEnd
from trainrig.provision.resources import Resource
from trainrig.provision.tpu.errors import failed_request

HOUR = 3600


def end_of(cluster):
    provider, now = connect_to(cluster).provider, time.time() + connect_to(cluster).account.clock_offset
    return provider.machine_end(cluster.offer, cluster.hosts[0].machine_id, cluster.launched_at, now)


@pytest.mark.parametrize(
    ("provider", "reason", "kind", "tries", "advice"),
    [
        ("aws", "Server.InsufficientInstanceCapacity", OutOfCapacity, 2, "Try again later"),
        ("aws", "Client.InternalError", NoOffers, 1, "disk key"),
        ("aws", "Client.VolumeLimitExceeded", NoOffers, 1, "EBS storage quota"),
        ("aws", "Client.InvalidSnapshot.NotFound", NoOffers, 2, "machines.image"),
        ("alibaba", "financial", NoOffers, 1, "Add funds"),
    ],
)
def test_an_early_end_is_waited_out_only_if_it_is_for_capacity(cloud, provider, reason, kind, tries, advice):
    cloud.configure(launches_end_with=reason)
    with pytest.raises(NoOffers, match=advice) as raised:
        up(provider)
    assert (type(raised.value), len(launches(cloud))) == (kind, tries) and reason in raised.value.message
    assert_nothing_left(cloud)


@pytest.mark.parametrize(
    ("code", "message", "kind"),
    [
        ("8", "There is no more capacity in the zone.", "NoCapacity"),
        ("8", "Quota limit 'TPUV6EPerProjectPerZoneForTPUAPI' has been exceeded.", "NoQuota"),
        ("7", "Permission 'iam.serviceAccounts.actAs' denied", "Denied"),
        ("3", "The runtime version is not valid.", "Refused"),
        ("13", "An internal error has occurred.", "NoCapacity"),
        ("", "SUSPENDED", "NoCapacity"),
    ],
)
def test_a_failed_queued_request_keeps_its_cause(code, message, kind):
    assert type(failed_request(code, message)).__name__ == kind


@on_clouds
def test_a_running_machine_has_no_end(cloud, provider):
    assert end_of(up(provider)) is None


@pytest.mark.parametrize(
    ("provider", "hours", "lacks"),
    [
        ("aws", 0.5, ["ec2:DescribeSpotInstanceRequests", "cloudtrail:LookupEvents"]),
        ("aws", 2, ["cloudtrail:LookupEvents"]),
        ("aws", 9, []),
        ("alibaba", 9, []),
        ("tpu", 9, []),
    ],
)
def test_a_reclaim_is_dated_by_the_cloud_and_not_by_our_look(cloud, provider, hours, lacks):
    cluster = up(provider, limits={"lifetime": "20h"})
    due = time.time() + 100
    cloud.reclaim(cluster.hosts[0].machine_id, notice=100)
    cloud.configure(clock_ahead=hours * HOUR, user_lacks=lacks)
    assert end_of(cluster) == MachineEnd(True, pytest.approx(due, abs=10))


def test_of_a_forgotten_machine_only_the_latest_possible_end_is_known(cloud):
    cluster = up("aws", limits={"lifetime": "20h"})
    cloud.reclaim(cluster.hosts[0].machine_id)
    cloud.configure(clock_ahead=9 * HOUR, user_lacks=["cloudtrail:LookupEvents"])
    assert end_of(cluster) == MachineEnd(None, pytest.approx(time.time() + 5 * HOUR, abs=60))


@pytest.mark.parametrize("provider", ["aws", "alibaba"])
def test_a_deletion_is_no_reclaim(cloud, provider):
    cluster = up(provider)
    connect_to(cluster).provider.delete(
        Resource("machine", cluster.hosts[0].machine_id, cluster.offer.region)
    )
    deleted_at = time.time()
    cloud.configure(clock_ahead=2 * HOUR)
    assert end_of(cluster) == MachineEnd(False, pytest.approx(deleted_at, abs=10))


def test_a_spot_machine_that_ended_long_ago_is_no_reclaim_where_on_demand_was_allowed_too(cloud):
    cluster = up("aws", on_demand_fallback=True, limits={"lifetime": "20h"})
    connect_to(cluster).provider.delete(
        Resource("machine", cluster.hosts[0].machine_id, cluster.offer.region)
    )
    cloud.configure(clock_ahead=9 * HOUR)
    assert end_of(cluster) == MachineEnd(False, pytest.approx(time.time() + 5 * HOUR, abs=60))


@pytest.mark.parametrize("queued", [False, True])
def test_only_the_audit_log_dates_a_preempted_tpu(cloud, queued):
    cluster = up("tpu", queued=queued)
    cloud.reclaim(cluster.hosts[0].machine_id)
    assert end_of(cluster) == MachineEnd(True, pytest.approx(time.time(), abs=30))
    cloud.configure(user_lacks=["logging.logEntries.list"])
    assert end_of(cluster) == MachineEnd(True, None)
