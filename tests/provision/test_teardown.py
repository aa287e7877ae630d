"""`down` against a launch in progress, the wrong account, and deletions that are refused."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from tests.provision.steps import (
    CLOUDS,
    assert_nothing_left,
    before_each_create,
    ids,
    launch,
    launches,
    on_clouds,
    planned,
    quiet,
    up,
)
from tests.support.rehearsal import eventually
from tests.support.sampling import sampled
from trainrig.provision import client, ledger
from trainrig.provision.errors import (
    GoingDown,
    LoginExpired,
    ProvisionError,
    Remains,
    Unreachable,
    WrongAccount,
)
from trainrig.provision.teardown import teardown
from trainrig.provision.tpu.api import Api


@on_clouds
def test_down_during_up_stops_it_and_leaves_nothing(cloud, provider):
    cloud.configure(visibility_delay=0.3)
    cloud.fail("lost_reply", "launch")
    plan = planned(provider)
    with ThreadPoolExecutor() as pool:
        launching = pool.submit(launch, plan)
        eventually(lambda: launches(cloud))
        teardown(ledger.clusters()[0], quiet)
        assert cloud.resources() == []
        assert isinstance(launching.exception(), GoingDown)
    assert_nothing_left(cloud)


def test_a_launch_that_slept_through_down_removes_its_late_machine(cloud, monkeypatch):
    monkeypatch.setattr(
        client, "LOOPBACK_TIMEOUTS", replace(client.LOOPBACK_TIMEOUTS, retry_for=2, visibility=0.3)
    )
    send = Api.send

    def oversleep_before_creating(api, method, url, *arguments, **query):
        if "nodeId" in query:
            with ThreadPoolExecutor() as pool:
                pool.submit(teardown, ledger.clusters()[0], quiet).result()
        return send(api, method, url, *arguments, **query)

    monkeypatch.setattr(Api, "send", oversleep_before_creating)
    with pytest.raises(GoingDown):
        up("tpu")
    assert [call.status for call in launches(cloud)] == [200]
    assert_nothing_left(cloud)


def test_a_machine_that_is_not_listed_yet_keeps_its_firewall(cloud):
    def hide_the_machine():
        cloud.configure(visibility_delay=1)
        cloud.fail("login_expired", "GetOperation", times=1)

    with before_each_create(hide_the_machine), pytest.raises(LoginExpired):
        up("tpu")
    deletions = [call.action for call in cloud.calls() if call.action.startswith("Delete")]
    assert deletions[0] == "DeleteNode"
    assert_nothing_left(cloud)


def test_a_second_up_does_not_disturb_the_first(cloud):
    cloud.fail("no_capacity")
    plan = planned("tpu", queued=True)
    with ThreadPoolExecutor() as pool:
        first = pool.submit(launch, plan)
        eventually(lambda: launches(cloud))
        try:
            with pytest.raises(ProvisionError, match="Another process is launching"):
                launch(plan)
        finally:
            cloud.heal()
        assert first.result().phase == "up"
    assert len(cloud.machines()) == 1


@on_clouds
def test_down_under_another_account_refuses(cloud, provider):
    cluster = up(provider)
    before = ids(cloud.resources())
    cloud.configure(account="210987654321")
    with pytest.raises(WrongAccount, match="210987654321"):
        teardown(cluster, quiet)
    assert ids(cloud.resources()) == before
    assert ledger.reload(cluster).phase == "up"


@on_clouds
def test_a_refused_deletion_lists_what_remains_and_keeps_the_record(cloud, provider):
    cluster = up(provider)
    before = ids(cloud.resources())
    cloud.fail("denied")
    with pytest.raises(Remains, match="may still be billing") as raised:
        teardown(cluster, quiet)
    assert cluster.hosts[0].machine_id in raised.value.message
    assert ids(cloud.resources()) == before
    cloud.heal()
    teardown(ledger.clusters()[0], quiet)
    assert_nothing_left(cloud)


@pytest.mark.parametrize(
    ("provider", "listing"),
    [("aws", "DescribeInstances"), ("alibaba", "DescribeInstances"), ("tpu", "ListNodes")],
)
def test_without_permission_to_list_machines_nothing_is_called_gone(cloud, provider, listing):
    """Alibaba answers such a listing with an empty list, and not with an error."""
    cluster = up(provider, subnet="subnet-0abc1234", security_groups=["sg-0abc1234"])
    cloud.fail("denied", listing)
    with pytest.raises(Remains, match="Cannot confirm"):
        teardown(cluster, quiet)
    assert ledger.reload(cluster)


@sampled("provider", CLOUDS, quick="tpu")
@pytest.mark.parametrize(("fault", "kind"), [("unreachable", Unreachable), ("login_expired", LoginExpired)])
def test_without_the_api_down_says_what_still_bills_and_until_when(cloud, provider, fault, kind):
    cluster = up(provider, limits={"lifetime": "2h30m"})
    cloud.fail(fault)
    with pytest.raises(kind, match="The deadline ends that in about 2h") as raised:
        teardown(cluster, quiet)
    assert f"May still be billing: {cluster.hosts[0].machine_id} ({cluster.offer}" in raised.value.message
    cloud.heal()
    teardown(cluster, quiet)
    assert_nothing_left(cloud)
