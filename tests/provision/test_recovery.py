"""Telling a reclaim from other ends, and relaunching."""

from dataclasses import replace

import pytest

from tests.provision.steps import TWO_HOSTS, assert_nothing_left, ids, on_clouds, quiet, up
from tests.support.rehearsal import eventually
from trainrig.images.boot import render_boot
from trainrig.provision import ledger
from trainrig.provision.client import connect_to
from trainrig.provision.errors import GoingDown, OutOfCapacity, OverLimit, ProvisionError
from trainrig.provision.failover import take_first_available
from trainrig.provision.recovery import (
    begin_replacement,
    clear_retired,
    current_offers,
    machine_states,
    relaunch,
    retire_machines,
)
from trainrig.provision.teardown import teardown


def states(cluster, **options):
    return [machine.state for machine in machine_states(cluster, **options).values()]


def reclaim(cloud, cluster):
    cloud.reclaim(cluster.hosts[0].machine_id)
    return cluster


@pytest.mark.parametrize(
    ("provider", "extra"), [("aws", {}), ("alibaba", {}), ("tpu", {}), ("tpu", {"queued": True})]
)
def test_a_reclaim_replaces_every_machine_in_another_zone(cloud, provider, extra):
    lost = up(provider, **TWO_HOSTS[provider], **extra)
    victim = lost.hosts[-1].machine_id
    cloud.reclaim(victim)
    # Only the direct TPU stays listed. The others must be recognised after they are gone.
    eventually(lambda: victim not in ids(cloud.machines()) or (provider, extra) == ("tpu", {}))
    assert states(lost) == ["reclaimed" if provider == "tpu" else "running", "reclaimed"]

    found = relaunch(lost, render_boot, quiet)

    assert states(found) == ["running", "running"]
    assert found.offer.zone != lost.offer.zone
    assert ids(cloud.machines()) == sorted({host.machine_id for host in found.hosts})
    assert len([held for held in cloud.resources() if held.kind == "queue"]) == len(extra)
    assert {machine.details["deadline"] for machine in cloud.machines()} == {lost.deadline}
    assert [rental.why_ended for rental in found.rentals] == ["reclaimed", None]
    teardown(found, quiet)
    assert_nothing_left(cloud)


@on_clouds
def test_a_machine_that_someone_deleted_is_not_relaunched(cloud, provider):
    cluster = up(provider)
    client = connect_to(cluster)
    client.provider.delete(*client.machines_of(cluster).values())
    eventually(lambda: not cloud.machines())
    assert states(cluster) == ["gone"]
    with pytest.raises(ProvisionError, match="none is replaced"):
        relaunch(cluster, render_boot, quiet)
    assert cloud.machines() == []


def test_a_notice_that_a_host_saw_is_evidence(cloud):
    cluster = up("tpu")
    assert states(cluster, noticed=["host-0"]) == states(cluster) == ["reclaimed"]


def test_down_outranks_a_reclaim(cloud):
    cluster = reclaim(cloud, up("tpu"))
    teardown(cluster, quiet)
    with pytest.raises(GoingDown):
        relaunch(cluster, render_boot, quiet)
    assert_nothing_left(cloud)


def test_relaunches_are_bounded(cloud):
    cluster = relaunch(reclaim(cloud, up("tpu", limits={"relaunches": 1})), render_boot, quiet)
    with pytest.raises(OverLimit, match=r"limits\.relaunches"):
        relaunch(reclaim(cloud, cluster), render_boot, quiet)


def test_a_relaunch_without_capacity_can_be_tried_again(cloud):
    cluster = reclaim(cloud, up("aws"))
    cloud.fail("no_capacity")
    with pytest.raises(OutOfCapacity):
        relaunch(cluster, render_boot, quiet)
    cloud.heal()
    found = relaunch(ledger.reload(cluster), render_boot, quiet)
    assert (found.phase, found.relaunches, found.deadline) == ("up", 1, cluster.deadline)


def test_the_budget_is_carried_across_a_relaunch_on_a_dearer_type(cloud):
    cluster = up("aws", type=["g4dn.xlarge", "g5.xlarge"], limits={"budget": 2})
    cloud.configure(clock_ahead=3600)
    cloud.fail("no_capacity", where="g4dn")
    found = relaunch(reclaim(cloud, cluster), render_boot, quiet)
    assert found.offer.instance_type == "g5.xlarge"
    to_come = found.seconds_left() / 3600 * (found.offer.ceiling + found.offer.disk_price)
    assert found.cost_at_ceiling() > 0.5
    assert found.cost_at_ceiling() + to_come == pytest.approx(2, abs=0.01)


def rent_beside(cluster):
    new = begin_replacement(cluster, old_end=None).as_replacement()
    client = connect_to(cluster)
    return take_first_available(client, new, current_offers(client, new, quiet), render_boot, quiet, None)


@on_clouds
def test_a_replacement_is_rented_beside_the_old_machines_and_takes_their_place(cloud, provider):
    old = up(provider, **TWO_HOSTS[provider])
    new = rent_beside(old)
    assert ledger.reload(old).hosts == old.hosts and states(old) == ["running", "running"]
    cloud.configure(termination_seconds=5)

    found = retire_machines(old, quiet, by_choice=True)

    assert (found.hosts, found.deadline, found.relaunches) == (new.hosts, old.deadline, 0)
    assert [rental.why_ended for rental in found.rentals] == ["moved", None]
    assert clear_retired(found, quiet).retired, "it waited for the old machines to go"
    cloud.configure(clock_ahead=10, termination_seconds=0.3)
    assert not clear_retired(found, quiet, wait=True).retired
    assert ids(cloud.machines()) == sorted({host.machine_id for host in new.hosts})
    teardown(found, quiet)
    assert_nothing_left(cloud)


def test_a_replacement_that_was_itself_reclaimed_is_dropped(cloud):
    old = up("tpu")
    reclaim(cloud, rent_beside(old))
    found = relaunch(reclaim(cloud, old), render_boot, quiet)
    assert ids(cloud.machines()) == [found.hosts[0].machine_id] and states(found) == ["running"]
    assert [rental.why_ended for rental in found.rentals] == ["reclaimed", "failed", None]


def test_the_default_limit_counts_only_relaunches_in_a_row_without_progress(cloud):
    cluster = ledger.update(up("tpu"), lambda c: replace(c, relaunches=50, fruitless_relaunches=10))
    with pytest.raises(OverLimit, match="10 times in a row"):
        retire_machines(reclaim(cloud, cluster), quiet)
    assert retire_machines(cluster, quiet, progressed=True).fruitless_relaunches == 0


def test_a_wait_for_capacity_takes_nothing_from_the_budget(cloud):
    cluster = up("tpu", price=1, limits={"budget": 1})
    retire_machines(reclaim(cloud, cluster), quiet)
    cloud.configure(clock_ahead=2 * 3600)
    cluster = ledger.update(cluster, lambda current: replace(current, clock_offset=2 * 3600))
    assert relaunch(cluster, render_boot, quiet).seconds_left() == pytest.approx(3600, abs=60)
