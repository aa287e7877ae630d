"""A budget buys what it says, and checkpoints cross to this computer only when that is worth its price."""

import json
from datetime import datetime
from functools import partial

import psutil
import pytest

from tests.provision.steps import spent
from tests.support.rehearsal import eventually
from tests.support.sampling import sampled
from trainrig.cluster.connect import ConnectionGroup
from trainrig.cluster.select import run_hosts
from trainrig.context import Context
from trainrig.jobs import copying
from trainrig.provision import ledger
from trainrig.provision.facts import Transferred
from trainrig.results.record import Status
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


def most_at_deadline(cluster):
    hourly = len(cluster.hosts) * (cluster.offer.ceiling + cluster.offer.disk_price)
    return spent(cluster) + hourly * cluster.seconds_left() / HOUR


def release_time(machine):
    return datetime.strptime(machine.details["release_time"], "%Y-%m-%dT%H:%M%z").timestamp()


def held(cloud):
    return {machine.details["deadline"] for machine in cloud.machines()}


@sampled(("provider", "amount"), [("aws", 6), ("alibaba", 12)], quick=("alibaba", 12))
def test_the_deadline_follows_what_was_charged_and_the_cap_holds(rig, spot, provider, amount):
    spot.inventory(provider, {"count": 2}, limits={"budget": amount, "lifetime": "100h"})
    rig.env["TRAINRIG_STALL_SECONDS"] = "3"
    rig.start("run", "--rehearse", *rig.waiting_job()).shows("started", times=2)

    def once(condition):
        """Returns the cluster once its machines hold a deadline that meets the condition."""
        clusters = partial(filter, lambda c: held(spot.cloud) == {c.deadline} and condition(c))
        return eventually(lambda: next(clusters(rig.clusters()), None), 60)

    first = once(bool)
    spot.cloud.configure(clock_ahead=3 * HOUR)
    later = once(lambda cluster: cluster.deadline > first.deadline + 1.5 * HOUR)
    assert 0.98 * amount < most_at_deadline(later) <= amount
    ledger.record(later, Transferred("a copy", 10**10, later.now()))
    sooner = once(lambda cluster: cluster.deadline < later.deadline - 60)
    assert 0.98 * amount < most_at_deadline(sooner) <= amount
    for machine in spot.cloud.machines() if provider == "alibaba" else ():
        assert 0 <= release_time(machine) - sooner.deadline < 60
    ledger.record(later, Transferred("too much", 10**12, later.now()))
    last = once(lambda cluster: cluster.deadline < sooner.deadline - 60)
    assert last.seconds_left() == pytest.approx(600, abs=20)


def start_saver(rig, size, saves):
    rig.write("saver.py", SAVER)
    rig.gate.write_text(str(saves))
    running = rig.start("run", "--rehearse", "--", "python", "saver.py", size, rig.gate)
    running.shows("] from ", seconds=240)  # Set-up may wait for another test, which fills the shared cache.
    metrics = rig.latest / "output/metrics.jsonl"
    eventually(lambda: metrics.exists() and f'"step": {saves}' in metrics.read_text(), 60)
    return running


def saved_step(rig):
    return (rig.latest / "output/ckpt").read_bytes()[0]


@pytest.mark.chaos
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


@pytest.mark.chaos
def test_nothing_is_held_back_where_traffic_is_free(rig, spot):
    spot.inventory(machines={"traffic_price": 0})
    start_saver(rig, 60_000_000, 2)
    eventually(lambda: saved_step(rig) == 2)


def await_bucket(spot):
    (home,) = spot.cloud.homes(spot.machine())
    (run,) = home.glob(".trainrig/hosts/*/runs/*/output")
    record, saved = run.with_name("bucket.json"), (run / "ckpt").stat().st_mtime
    eventually(lambda: record.exists() and json.loads(record.read_text())["written_at"] >= saved)


@pytest.mark.chaos
@pytest.mark.parametrize("notice", [60, None])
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


@pytest.mark.chaos
def test_a_run_that_gives_up_fetches_its_newest_checkpoint_from_the_bucket(rig, spot):
    spot.inventory(storage=True, limits={"relaunches": 0})
    running = start_saver(rig, 1000, 1)
    spot.reclaim(notice=60)
    running.ends(None)
    assert saved_step(rig) == 1
    spot.assert_empty()


@pytest.mark.chaos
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


@pytest.mark.parametrize("urgent", [True, pytest.param(False, marks=pytest.mark.chaos)])
def test_a_save_that_does_not_reach_the_bucket_is_copied_here(rig, spot, monkeypatch, urgent):
    spot.inventory(storage=True)
    start_saver(rig, 10_000, 1).kill()
    await_bucket(spot)
    run, said = RunFolder(rig.latest.resolve()), []
    context, record = Context(rig.project, emit=said.append), run.read()
    monkeypatch.setattr(copying, "_URGENT_BUCKET_LAG_SECONDS" if urgent else "_BUCKET_LAG_SECONDS", 0)
    copier = copying.OutputCopier(context, run, record.attempts[-1].number, ledger.clusters()[0])
    with ConnectionGroup(context, run_hosts(context, record)) as group:
        group.log_in(session := group.sessions[0])
        copier.copy_due([session], urgent)
        assert not (rig.latest / "output/ckpt").exists()
        uploader(run).suspend()
        rig.gate.write_text("2")
        eventually(lambda: copier.copy_due([session], urgent) or run.output.safe_checkpoint())
    assert saved_step(rig) == 2 and "slow to reach the bucket" in str(said)
    if not urgent:
        spot.reclaim()
        rig.gate.write_text("end")
        resumed = rig("run", "--rehearse", "--", "python", "saver.py", 10_000, rig.gate).text
        assert "from this computer's copy" in resumed and "from 2" in resumed


def uploader(run):
    commands = ((process, process.info["cmdline"] or []) for process in psutil.process_iter(["cmdline"]))
    (found,) = [process for process, words in commands if "buckets.worker" in words and run.id in words[-1]]
    return found


@pytest.mark.chaos
def test_a_resume_without_the_bucket_gets_its_newest_checkpoint(rig, spot):
    spot.inventory(storage=True)
    start_saver(rig, 10_000, 1).kill()
    await_bucket(spot)
    spot.reclaim()
    rig("down", "--yes", "--discard")
    rig.gate.write_text("end")
    rig.inventory()
    RunFolder(rig.latest).output.mark_behind(1)
    with RunFolder(rig.latest).edit() as record:
        # As after a notice, when the bucket could not be read before the machines went.
        record.status, record.fetched = Status.RECLAIMED, True
    assert "from 1" in rig("run", "--provider", "local", "--resume", "latest", "--new-code").text
