"""What every provider that creates machines must do alike."""

import os
import stat

import pytest

from tests.provision.steps import (
    MACHINES,
    TWO_HOSTS,
    assert_nothing_left,
    inventory,
    launching_with,
    planned,
    quiet,
    run_on,
    states,
    up,
)
from tests.support.processes import has_ended
from trainrig.images.boot import render_boot
from trainrig.inventories.providers import REGISTRY
from trainrig.provision import ledger, ownership
from trainrig.provision.client import connect, connect_to
from trainrig.provision.errors import AlreadyGone, ProvisionError
from trainrig.provision.ingress import allowed_networks
from trainrig.provision.provider import Baker, Cloud
from trainrig.provision.rentals import Launcher
from trainrig.provision.resources import CLUSTER_TAG, OPTIONAL, OWNER_TAG
from trainrig.provision.teardown import teardown

pytestmark = pytest.mark.parametrize("provider", MACHINES)


@pytest.fixture(autouse=True)
def no_local_host_survives(cloud):
    yield
    for cluster in ledger.clusters():
        if cluster.inventory.provider == "local":
            teardown(cluster, quiet)


def listing(client, cluster, tags):
    return [r for r in client.provider.resources(cluster.offer.region, tags) if not r.deleted]


def test_a_plan_offers_machines_and_creates_nothing(cloud, provider):
    plan = planned(provider)
    assert plan.offers and plan.creates
    assert not any(call.mutating for call in cloud.calls())
    assert_nothing_left(cloud)


def test_hosts_take_the_clusters_key_show_their_pinned_key_and_die_with_it(cloud, provider):
    cloud.configure(boots_hosts=True)
    cluster = up(provider, **TWO_HOSTS[provider])
    assert [host.name for host in cluster.hosts] == ["host-0", "host-1"]
    assert len({host.host_keys for host in cluster.hosts}) == 2
    assert stat.S_IMODE(os.stat(cluster.hosts[0].key_file).st_mode) == 0o600
    assert all(host.user_space and host.address == "127.0.0.1" for host in cluster.hosts)
    answers = [run_on(h, "nohup sleep 600 >/dev/null 2>&1 & echo $! $HOME").split() for h in cluster.hosts]
    assert len({home for _, home in answers}) == 2

    teardown(cluster, quiet)

    assert all(has_ended(int(pid)) and not os.path.exists(home) for pid, home in answers)
    assert_nothing_left(cloud)


def test_listing_starting_and_deleting_are_exact_and_repeatable(cloud, provider):
    boot_scripts = []

    def remembered(request):
        boot_scripts.append(render_boot(request))
        return boot_scripts[-1]

    with launching_with(render_boot=remembered):
        cluster = up(provider)
    client, selector = connect_to(cluster), ownership.selector(cluster)
    ours = listing(client, cluster, selector)
    assert all(ownership.tags(cluster).items() <= r.tags.items() for r in ours)
    optional = client.optional_resources(OPTIONAL, cluster.regions, selector)
    assert {i.id for i in cluster.intents} == {r.id for r in (*ours, *optional)}
    assert listing(client, cluster, {OWNER_TAG: None, CLUSTER_TAG: None}) == ours
    assert listing(client, cluster, selector | {OWNER_TAG: "someone-else"}) == []
    assert listing(client, cluster, selector | {CLUSTER_TAG: cluster.id[:-1]}) == []

    request = Launcher(client, cluster, render_boot, quiet).request(
        cluster.serving, networks=allowed_networks(client, cluster.inventory)
    )
    client.provider.start(
        request, client.provider.prepare(request), cluster.serving[0].name, "".join(boot_scripts)
    )
    assert listing(client, cluster, selector) == ours

    teardown(cluster, quiet)
    assert listing(client, cluster, selector) == []
    for resource in ours:
        try:
            client.provider.delete(resource)
        except ProvisionError as error:
            assert isinstance(error, AlreadyGone)


def test_up_converges_and_down_can_be_repeated(cloud, provider):
    cluster = up(provider)
    cloud.calls(forget=True)
    assert up(provider).hosts == cluster.hosts
    assert not any(call.mutating for call in cloud.calls())
    assert states(cluster) == ["running"]
    with pytest.raises(ProvisionError, match="other `limits` settings"):
        up(provider, limits={"lifetime": "2h"})

    teardown(cluster, quiet)
    teardown(cluster, quiet)

    assert not any(m.state == "running" for m in connect_to(cluster).machines_of(cluster).values())
    assert_nothing_left(cloud)


def test_down_leaves_a_sibling_cluster_alone(cloud, provider):
    kept, dropped = up(provider, name="kept"), up(provider, name="dropped")
    client = connect_to(kept)
    before = listing(client, kept, ownership.selector(kept))
    teardown(dropped, quiet)
    assert listing(client, kept, {OWNER_TAG: None}) == before
    assert [cluster.name for cluster in ledger.clusters()] == ["kept"]


def test_the_registry_describes_the_class(cloud, provider):
    info, built = REGISTRY[provider], connect(inventory(provider), rehearse=True).provider
    assert (info.rents, info.bakes_images) == (isinstance(built, Cloud), isinstance(built, Baker))
    if info.rents:
        assert info.deletes_itself == bool(built.delete_url(planned(provider).offers[0], "name"))
