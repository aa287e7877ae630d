"""`status --all`, `costs` and `offers`."""

import time
from dataclasses import replace
from datetime import datetime
from pathlib import Path

import pytest

import trainrig
from tests.provision.steps import inventory, quiet, up
from trainrig.inventories.schema import Inventory
from trainrig.provision import ledger
from trainrig.provision.cleanup import delete_orphans, survey
from trainrig.provision.cluster import Cluster, Rental
from trainrig.provision.errors import LoginExpired
from trainrig.provision.facts import TeardownBegan
from trainrig.provision.offers import Offer
from trainrig.provision.teardown import teardown
from trainrig.results.spending import hourly_rate, monthly_costs
from trainrig.terminal.money import show_costs, show_offers
from trainrig.workflows import offers

HOUR = 3600
NEW_YEAR = datetime(2025, 1, 1).timestamp()


def rented(name, start, hours, project="/a", price=0.9, currency="USD", rehearsal=False, ended=True):
    offer = Offer("type", "region", "zone", "spot", price=price, disk_price=0.1, currency=currency)
    end = start + hours * HOUR
    rentals = (Rental(str(n), n, offer, start, "up", end, end=end if ended else None) for n in range(2))
    inventory = Inventory(provider="aws")
    return Cluster(name, name, Path(project), inventory, "me", "1", rehearsal, start, rentals=tuple(rentals))


def test_costs_split_at_month_ends_and_keep_currencies_and_rehearsals_apart(capsys):
    costs = monthly_costs(
        [
            rented("spans", NEW_YEAR - 3 * HOUR, 3 + 31 * 24 + 1),
            rented("past its deadline", NEW_YEAR, 5, ended=False),
            rented("unpriced", NEW_YEAR, 1, price=None),
            rented("yuan", NEW_YEAR, 7, currency="CNY"),
            rented("other", NEW_YEAR, 1, project="/b"),
            rented("rehearsed", NEW_YEAR, 9, rehearsal=True),
            replace(rented("never launched", NEW_YEAR, 1), rentals=()),
        ]
    )
    assert [(c.month, c.project.name, c.currency, c.rehearsal, c.amount, c.unpriced) for c in costs] == [
        ("2024-12", "a", "USD", False, 6, ()),
        ("2025-01", "a", "CNY", False, 14, ()),
        ("2025-01", "a", "USD", False, 2 * 31 * 24 + 10, ("unpriced",)),
        ("2025-01", "b", "USD", False, 2, ()),
        ("2025-02", "a", "USD", False, 2, ()),
        ("2025-01", "a", "USD", True, 18, ()),
    ]
    show_costs(costs)
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    unknown = "+ 1 cluster of unknown price"
    assert {f"2025-01 All 4 1500.00 USD {unknown}", f"All /a 3 1506.00 USD {unknown}"} < set(lines)
    assert {f"All All 4 1508.00 USD {unknown}", "All All 1 14.00 CNY", "All All 1 18.00 USD"} < set(lines)


def test_the_hourly_rate_is_that_of_the_machines_that_bill_now():
    now = time.time()
    assert hourly_rate(rented("up", now, 1, ended=False)) == 2
    assert hourly_rate(rented("up", now, 1, ended=False, price=None)) is None
    assert (
        hourly_rate(rented("reclaimed", now - HOUR, 1)) == hourly_rate(rented("late", 1, 1, ended=False)) == 0
    )


def test_any_folder_shows_every_projects_clusters(rig, monkeypatch):
    monkeypatch.setenv("TRAINRIG_HOME", str(rig.state))
    for name in ("one", "two"):
        ledger.add(rented(name, time.time() - HOUR, 3, project=f"/{name}", ended=False))
    elsewhere = {"program": "trainrig", "cwd": rig.home}
    reports = rig("status", "--all", "--json", **elsewhere).json["clusters"]
    assert [(r["project"], r["hourly_rate"], round(r["cost"]["amount"])) for r in reports] == [
        ("/one", 2, 2),
        ("/two", 2, 2),
    ]
    assert "Together: 4.00 USD an hour" in rig("status", "--all", **elsewhere).stdout
    assert {cost["project"] for cost in rig("costs", "--json", **elsewhere).json["costs"]} == {"/one", "/two"}


def test_costs_keep_clusters_that_down_or_cleanup_removed(cloud, tmp_path):
    removed = teardown(up("alibaba", name="removed"), quiet)
    left = ledger.record(up("alibaba", name="left"), TeardownBegan())
    delete_orphans(survey(inventory("alibaba"), rehearse=True), quiet)
    (damaged := ledger.home() / "history/damaged").mkdir()
    (damaged / "cluster.json").write_text("{")
    project = trainrig.Project(project=tmp_path)
    assert ledger.clusters() == [] and (costs := project.costs()) == project.costs()
    assert {each for cost in costs for each in cost.clusters} == {removed.id, left.id}
    assert sum(cost.amount for cost in costs) > 0


def test_offers_span_the_clouds_cheapest_first(rig, cloud):
    rig.inventory("aws", file="mine", machines={"regions": ["us-west-2"], "max_price": 0.001})
    found = rig("offers", "--gpu", "t4", "--rehearse", "--json").json
    assert {offer["provider"] for offer in found["offers"]} == {"aws", "alibaba"} and not found["problems"]
    assert {offer["accelerator"]["model"] for offer in found["offers"]} == {"T4"}
    assert {offer["region"] for offer in found["offers"] if offer["provider"] == "aws"} == {"us-west-2"}
    for currency in {offer["currency"] for offer in found["offers"]}:
        prices = [o["price"] + o["disk_price"] for o in found["offers"] if o["currency"] == currency]
        assert prices == sorted(prices)
    assert cloud.resources() == []


@pytest.mark.parametrize(
    ("error", "listed"),
    [(LoginExpired("No login.", "aws login"), "skipped"), (KeyError("Price"), "problems")],
)
def test_one_clouds_failure_hides_no_other(cloud, tmp_path, monkeypatch, capsys, error, listed):
    def connect(inventory, rehearse, real=offers.connect):
        if inventory.provider == "aws":
            raise error
        return real(inventory, rehearse)

    monkeypatch.setattr(offers, "connect", connect)
    found = trainrig.Project(project=tmp_path, rehearse=True).offers()
    assert list(getattr(found, listed)) == ["aws"]
    show_offers(found)
    assert {"alibaba", "tpu", "AWS:"} < set("".join(capsys.readouterr()).split())
