"""Deadlines, budgets and who may reach SSH."""

import time
from datetime import datetime

import pytest

from tests.provision.steps import (
    context_of,
    extend,
    launch,
    on_clouds,
    planned,
    quiet,
    relaunch,
    ssh_sources,
    states,
    up,
)
from tests.support.rehearsal import eventually
from trainrig.cluster.connect import InstanceMonitor, MachineLost
from trainrig.images.boot import render_boot
from trainrig.provision import ledger
from trainrig.provision.client import connect_to
from trainrig.provision.cluster import Rental
from trainrig.provision.errors import NoCapacity, OverLimit, ProvisionError
from trainrig.provision.facts import Replanned
from trainrig.provision.ingress import refresh_ingress
from trainrig.provision.rentals import Launcher


def release_time(cloud):
    return datetime.strptime(cloud.machines()[0].details["release_time"], "%Y-%m-%dT%H:%M%z").timestamp()


@on_clouds
def test_a_machine_is_born_with_its_deadline_and_ends_by_itself(cloud, provider):
    cluster = up(provider, limits={"lifetime": "1h"})
    assert (
        cloud.machines()[0].details["deadline"]
        == cluster.deadline
        == pytest.approx(time.time() + 3570, abs=60)
    )
    cloud.configure(clock_ahead=3400)
    assert states(cluster) == ["running"]
    cloud.configure(clock_ahead=3610)
    eventually(lambda: not cloud.machines() and states(cluster) == ["gone"])
    with pytest.raises(MachineLost, match="its deadline has passed"):
        InstanceMonitor(context_of(cluster.project), cluster).raise_if_lost(cluster.hosts[0])
    with pytest.raises(OverLimit, match=r"lifetime of .* is over"):
        relaunch(cluster)


@on_clouds
def test_a_wrong_laptop_clock_does_not_shift_the_deadline(cloud, provider):
    cloud.configure(clock_ahead=-7200)
    assert up(provider, limits={"lifetime": "1h"}).deadline == pytest.approx(time.time() - 3630, abs=60)


@on_clouds
def test_a_budget_becomes_a_deadline_that_extend_cannot_pass(cloud, provider):
    settings = {"limits": {"budget": 1.5}} | ({"price": 1} if provider == "tpu" else {})
    assert planned(provider, **settings).worst_case() == pytest.approx(1.5)
    cluster = up(provider, **settings)
    hours = (cloud.machines()[0].details["deadline"] - cluster.launched_at) / 3600
    assert 1.45 < hours * (cluster.offer.ceiling + cluster.offer.disk_price) < 1.51
    with pytest.raises(OverLimit, match="allows at most"):
        extend(cluster, 600)
    assert ledger.reload(cluster).deadline == cluster.deadline


def test_alibaba_refuses_a_budget_that_it_would_bill_through(cloud):
    with pytest.raises(OverLimit, match="no deadline sooner than 30m"):
        planned("alibaba", limits={"budget": 0.2})


def test_alibaba_bills_a_short_lifetime_until_its_soonest_release(cloud):
    up("alibaba", limits={"lifetime": "5m"})
    assert 30 * 60 < release_time(cloud) - time.time() <= 34 * 60
    cloud.configure(clock_ahead=400)
    assert cloud.machines()[0].details["state"] == "stopped"
    cloud.configure(clock_ahead=34 * 60)
    eventually(lambda: not cloud.machines())


@on_clouds
def test_extend_moves_the_deadline(cloud, provider):
    cloud.configure(boots_hosts=True)
    cluster = up(provider)
    assert extend(cluster, 3600).deadline == ledger.reload(cluster).deadline == cluster.deadline + 3600
    if provider == "alibaba":
        assert release_time(cloud) == cluster.deadline + 3600
    with pytest.raises(ProvisionError, match="already passed"):
        extend(cluster, -6 * 3600)


@on_clouds
def test_ssh_is_open_to_the_caller_alone_and_follows_them(cloud, provider):
    cluster = up(provider)
    assert ssh_sources(cloud) == ["203.0.113.7/32"]
    assert not refresh_ingress(connect_to(cluster), cluster)
    cloud.configure(caller_address="198.51.100.9")
    assert refresh_ingress(connect_to(cluster), cluster)
    assert ssh_sources(cloud) == ["198.51.100.9/32"]


@on_clouds
def test_named_networks_stay_as_they_are(cloud, provider):
    networks = ["192.0.2.0/24", "198.51.100.0/24"]
    cluster = up(provider, ssh={"allow_from": networks})
    assert not refresh_ingress(connect_to(cluster), cluster)
    assert ssh_sources(cloud) == networks


@pytest.mark.parametrize(
    ("provider", "regions"),
    [("aws", ["us-east-2", "us-west-2"]), ("alibaba", ["ap-southeast-1", "ap-northeast-1"])],
)
def test_a_new_address_reaches_the_firewall_after_a_try_in_another_region(cloud, provider, regions):
    plan = planned(provider, regions=regions)
    cluster = launch(plan)
    (machine,), client = cluster.serving, connect_to(cluster)
    elsewhere = next(offer for offer in plan.offers if offer.region != machine.offer.region)
    cloud.configure(caller_address="198.51.100.9")
    cloud.fail("no_capacity")
    ledger.record(cluster, Replanned(plan.inventory, False, worst_case=None))
    spare = Rental("spare", 0, elsewhere, cluster.now(), deadline=machine.deadline)
    with pytest.raises(NoCapacity):
        Launcher(client, cluster, render_boot, quiet).launch([spare])
    assert "203.0.113.7/32" in ssh_sources(cloud) and refresh_ingress(client, ledger.reload(cluster))
    assert ssh_sources(cloud) == ["198.51.100.9/32"]
