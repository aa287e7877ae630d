"""One generated market, played to the real `run` in real time, and to the replay."""

import time
from pathlib import Path

import pytest

from benchmarks.spot_market import Job, generate
from benchmarks.spot_run import replay
from tests.control.cloud import START
from tests.support import worker
from tests.support.rehearsal import eventually
from tests.support.spot import MACHINES

WORK, WITHIN = 180, 270
ZONES = dict(zip(("zone-0", "zone-1"), MACHINES["tpu"]["zones"], strict=True))


def play(market, rig, spot, running):
    """Returns the cluster's last record, and the changeover that `run` knew of while it waited."""
    (cluster,), before, reclaimed = eventually(rig.clusters, 120), None, set()
    changeover = None
    while running.process.poll() is None:
        cluster, second = next(iter(rig.clusters()), cluster), int(time.time() - cluster.launched_at)
        dry = [ZONES[zone] for zone, row in market.zones.items() if not row[second]]
        if dry != before:
            before = set_capacity(spot, dry)
        offer, changeover = cluster.offer, changeover or cluster.changeover
        for machine in {host.machine_id for host in cluster.hosts} - reclaimed:
            if offer.market == "spot" and offer.zone in dry:
                spot.cloud.reclaim(machine, notice=30)
                reclaimed.add(machine)
        time.sleep(0.2)
    return cluster, changeover


def set_capacity(spot, dry):
    spot.cloud.heal()
    for zone in dry:
        spot.cloud.fail("no_capacity", where=f"{zone} {MACHINES['tpu']['type']} spot")
    return dry


@pytest.mark.chaos
@pytest.mark.timeout(600)
def test_run_decides_as_the_replay_does(rig, spot):
    # This market has a reclaim, a shortage that outlasts the slack, and a return of spot.
    market = generate(223, zones=2, up=60, down=120, spread=0.5, days=400 / 86400, step=1)
    # A TPU's on-demand price is unknown, and so is taken to be three times spot, as in the replay.
    # The replay has one length of changeover, so a fixed set-up is made to outweigh the rest.
    spot.inventory(
        "tpu",
        stack={"tensorflow": "none", "setup": ["sleep 6"]},
        limits={"finish_within": f"{WITHIN}s"},
        job={"duration": f"{WORK}s", "resumes": True},
    )
    rig.write("worker.py", Path(worker.__file__).read_text())
    set_capacity(spot, [ZONES[zone] for zone, row in market.zones.items() if not row[0]])
    running = rig.start("run", "--rehearse", "--", "python", "worker.py", WORK)
    cluster, changeover = play(market, rig, spot, running)
    running.ends()

    began = cluster.launched_at
    replayed = replay(market, Job(WORK, WITHIN, changeover, on_demand_price=3, budget=100, is_ideal=True))
    rentals = [rental for rental in cluster.rentals if rental.why_ended != "failed"]
    places = [r.offer.zone if r.offer.market == "spot" else None for r in rentals]
    starts = [rental.start - began for rental in rentals]
    expected = [machine.start - START for machine in replayed.machines]
    print(f"changeover {changeover:.1f}s, run {starts}, replay {expected}")
    assert places == [ZONES.get(machine.offer.zone) for machine in replayed.machines], running.text
    # The replay's refusals take no time, and its changeovers whole seconds.
    assert starts == pytest.approx(expected, abs=15)
    assert spot.statuses() == ["reclaimed", "moved", "succeeded"] and "Waiting for spot" in running.text
    assert replayed.finished and rig.record["ended_at"] - began <= WITHIN
    assert spot.steps_taken() == list(range(1, WORK * worker.STEPS_A_SECOND + 1))
    spot.assert_empty()
