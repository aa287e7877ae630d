"""A budget buys what it says, and checkpoints cross to this computer only when that is worth its price."""

import json
from dataclasses import replace
from datetime import datetime
from unittest.mock import Mock

import pytest

from provision import ledger
from remote.errors import RemoteError
from tests.support.rehearsal import eventually
from trainrig.cluster import budget
from trainrig.context import Context
from trainrig.results.runs import RunFolder

HOUR = 3600
SAVER = """
    import os, pathlib, sys, time
    out = pathlib.Path(os.environ["TRAINRIG_OUTPUT"])
    size, orders = int(sys.argv[1]), pathlib.Path(sys.argv[2])
    saved = out / "ckpt"
    step = saved.read_bytes()[0] if saved.exists() else 0
    print("from", step, flush=True)
    if orders.read_text() == f"fail from {step}":
        sys.exit(3)
    while (order := orders.read_text()).isdigit() or not order:
        if int(order or 0) > step:
            step += 1
            (out / "partial").write_bytes(bytes([step]) * size)
            (out / "partial").replace(saved)
            time.sleep(2.5)  # For a snapshot of each.
            with open(out / "metrics.jsonl", "a") as log:
                print('{"step": %d}' % step, file=log)
        time.sleep(0.05)
"""


def keep(rig):
    """One look, as `run` takes them. Returns the cluster after it."""
    (cluster,) = ledger.clusters()
    budget.BudgetKeeper(Context(rig.project), cluster).look(cluster)
    return ledger.reload(cluster)


def skip_ahead(cloud, seconds):
    cloud.configure(clock_ahead=seconds)
    ledger.update(ledger.clusters()[0], lambda c: replace(c, clock_offset=seconds))


def most_at_deadline(cluster):
    hourly = len(cluster.hosts) * (cluster.offer.ceiling + cluster.offer.disk_price)
    return cluster.cost_at_ceiling() + hourly * cluster.seconds_left() / HOUR


def held(cloud):
    return {machine.details["deadline"] for machine in cloud.machines()}


@pytest.mark.parametrize(("provider", "amount"), [("aws", 6), ("alibaba", 12)])
def test_the_deadline_follows_what_was_charged_and_the_cap_holds(rig, spot, monkeypatch, provider, amount):
    spot.inventory(provider, {"count": 2}, limits={"budget": amount, "lifetime": "100h"})
    rig("up", "--rehearse")
    first = keep(rig)
    assert held(spot.cloud) == {first.deadline} and not first.rentals[0].settled_to
    skip_ahead(spot.cloud, 3 * HOUR)
    with monkeypatch.context() as patch, pytest.raises(RemoteError):
        patch.setattr(budget, "tell_hosts", Mock(side_effect=RemoteError("cut off")))
        keep(rig)
    assert held(spot.cloud) == {first.deadline}
    later = keep(rig)
    assert held(spot.cloud) == {later.deadline} and later.deadline > first.deadline + 1.5 * HOUR
    assert 0.98 * amount < most_at_deadline(later) <= amount
    ledger.update(later, lambda c: c.with_traffic("a copy", 10**10))
    sooner = keep(rig)
    assert held(spot.cloud) == {sooner.deadline} and 0.98 * amount < most_at_deadline(sooner) <= amount
    for machine in spot.cloud.machines() if provider == "alibaba" else ():
        release = datetime.strptime(machine.details["release_time"], "%Y-%m-%dT%H:%M%z").timestamp()
        assert 0 <= release - sooner.deadline < 60
    ledger.update(later, lambda c: c.with_traffic("too much", 10**12))
    assert keep(rig).seconds_left() == pytest.approx(600, abs=20)


def test_the_lifetime_outranks_what_is_left_of_the_budget(rig, spot):
    spot.inventory(limits={"budget": 2, "lifetime": "4h"})
    rig("up", "--rehearse")
    skip_ahead(spot.cloud, 3 * HOUR)
    assert keep(rig).seconds_left() == pytest.approx(HOUR, abs=60)


def test_run_moves_the_deadline_by_itself(rig, spot):
    spot.inventory(limits={"budget": 0.01})
    running = rig.start("run", "--rehearse", *rig.waiting_job()).shows("started")
    (first,) = held(spot.cloud)
    eventually(lambda: max(held(spot.cloud)) > first, 60)
    running.kill()
    assert most_at_deadline(ledger.clusters()[0]) <= 0.01


def start_saver(rig, size, saves):
    rig.write("saver.py", SAVER)
    rig.gate.write_text(str(saves))
    running = rig.start("run", "--rehearse", "--", "python", "saver.py", size, rig.gate)
    metrics = rig.latest / "output/metrics.jsonl"
    eventually(lambda: metrics.exists() and f'"step": {saves}' in metrics.read_text(), 60)
    return running


def saved_step(rig):
    return (rig.latest / "output/ckpt").read_bytes()[0]


def test_large_checkpoints_are_spaced_but_a_notice_gets_the_newest(rig, spot):
    spot.inventory()
    running = start_saver(rig, 60_000_000, 3).shows("are copied about every")
    assert saved_step(rig) < 3
    assert "of traffic" in rig("status").text
    spot.reclaim(notice=60)
    running.shows("from 3")
    rig.gate.write_text("end")
    running.ends()
    assert rig.record["cost"]["traffic"] == pytest.approx(2 * 0.06 * 0.09, rel=0.05)
    assert "of traffic" in (rig.latest / "report.html").read_text()


def test_nothing_is_held_back_where_traffic_is_free(rig, spot):
    spot.inventory(machines={"traffic_price": 0})
    start_saver(rig, 60_000_000, 2)
    eventually(lambda: saved_step(rig) == 2)


def await_bucket(spot):
    (home,) = spot.cloud.homes(spot.machine())
    (run,) = home.glob(".trainrig/hosts/*/runs/*/output")
    record, saved = run.with_name("bucket.json"), (run / "ckpt").stat().st_mtime
    eventually(lambda: record.exists() and json.loads(record.read_text())["written_at"] >= saved)


@pytest.mark.parametrize("notice", [60, pytest.param(None, marks=pytest.mark.chaos)])
def test_with_a_bucket_only_logs_and_final_results_cross(rig, spot, notice):
    spot.inventory(storage=True)
    running = start_saver(rig, 3_000_000, 2)
    await_bucket(spot)
    copy = RunFolder(rig.latest).output
    assert copy.safe_checkpoint(or_in_bucket=True) and not copy.safe_checkpoint()
    spot.reclaim(notice)
    running.shows("from 2")
    assert "from its bucket" in running.text and not (rig.latest / "output/ckpt").exists()
    rig.gate.write_text("end")
    running.ends()
    assert saved_step(rig) == 2 and len((rig.latest / "output/metrics.jsonl").read_text().splitlines()) == 2
    assert rig.record["cost"]["traffic"] == pytest.approx(0.003 * 0.09, rel=0.1)
    assert not RunFolder(rig.latest).output.is_behind()


def test_a_run_that_gives_up_fetches_its_newest_checkpoint_from_the_bucket(rig, spot):
    spot.inventory(storage=True, limits={"relaunches": 0})
    running = start_saver(rig, 1000, 1)
    spot.reclaim(notice=60)
    running.ends(None)
    assert saved_step(rig) == 1
    spot.assert_empty()


def test_the_snapshot_to_fall_back_to_comes_from_the_bucket(rig, spot):
    spot.inventory(storage=True)
    running = start_saver(rig, 10_000, 1)
    await_bucket(spot)
    rig.gate.write_text("2")
    eventually(lambda: '"step": 2' in (rig.latest / "output/metrics.jsonl").read_text())
    spot.reclaim(notice=60)
    running.shows("asked to checkpoint")
    eventually(lambda: spot.statuses()[0] == "reclaimed")
    rig.gate.write_text("fail from 2")
    running.ends()
    assert [line for line in rig.log().splitlines() if line.startswith("from")] == [
        "from 0",
        "from 2",
        "from 1",
    ]
