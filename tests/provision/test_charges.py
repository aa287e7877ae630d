"""What was really charged, for machines and for traffic."""

from dataclasses import replace

import pytest

from tests.provision.steps import extend, on_clouds, planned, spent, up
from trainrig.provision import ledger
from trainrig.provision.charges import average_price, settle
from trainrig.provision.cluster import Rental
from trainrig.provision.errors import OverLimit
from trainrig.provision.facts import Transferred
from trainrig.provision.offers import Offer
from trainrig.provision.traffic import copy_interval, list_price

HOUR = 3600
SPOT = Offer("type", "region", "zone", "spot", price=1, ceiling=3)


@pytest.mark.parametrize(
    ("history", "hours", "price"),
    [
        ([(-50, 2), (-5, 1)], 2.5, 1),
        ([(HOUR / 2, 2), (-5, 1), (HOUR * 0.6, 0.5)], 2, 1.25),
        ([(HOUR / 2, 1)], 2, 2),
        ([(0, 9)], 1, 3),
    ],
    ids=["the last before the start", "an hour's highest", "unknown at first", "never above the bid"],
)
def test_the_history_is_read_against_us(history, hours, price):
    assert average_price(history, Rental("one", 0, SPOT, 0), hours * HOUR) == pytest.approx(price)


@pytest.mark.parametrize("provider", ["aws", "alibaba"])
def test_past_hours_count_at_their_price_and_free_the_budget(cloud, provider):
    cloud.configure(boots_hosts=True)
    cluster = up(provider, limits={"budget": 10, "lifetime": "100h"})
    with pytest.raises(OverLimit):
        extend(cluster, HOUR)
    cloud.configure(clock_ahead=3 * HOUR)
    offer, settled = cluster.offer, settle(cluster)
    assert spent(settled) == pytest.approx(3 * (offer.price + offer.disk_price), rel=0.01)
    assert settled.on_demand_cost() == pytest.approx(3 * (offer.on_demand_price + offer.disk_price), rel=0.01)
    assert extend(cluster, HOUR).deadline == cluster.deadline + HOUR
    with pytest.raises(OverLimit):
        extend(cluster, 2 * HOUR)


@on_clouds
def test_each_cloud_has_a_price_for_traffic_unless_the_user_states_one(cloud, provider):
    assert 0.07 < planned(provider).offers[0].traffic_price < 0.2
    assert planned(provider, traffic_price=0).offers[0].traffic_price == 0
    assert list_price("aws", replace(SPOT, region="ap-northeast-2")) > list_price("aws", SPOT) == 0.09


def test_traffic_is_part_of_the_cost_and_spaces_large_copies(cloud):
    cluster = up("aws")
    cluster = ledger.record(cluster, *[Transferred("one", 10**9, cluster.now())] * 2)
    assert len(cluster.transfers) == 1 and cluster.traffic_cost() == pytest.approx(0.18)
    assert cluster.cost() == pytest.approx(0.18, abs=0.01) == spent(cluster)
    assert cluster.cost(since=cluster.now() + 1) == 0
    copy_seconds = 0.05 * 0.09 / (cluster.offer.price + cluster.offer.disk_price) * HOUR
    assert copy_interval(cluster, 50e6) == 0
    assert copy_interval(cluster, 50e6, 1e9) == pytest.approx((2 * copy_seconds * 4 * HOUR) ** 0.5, rel=0.01)
    assert copy_interval(cluster, 50e9) == HOUR
    assert copy_interval(up("aws", name="free", traffic_price=0), 50e9) == 0
