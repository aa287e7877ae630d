"""`run --grid` on the stand-in clouds."""

import json
import signal
import time

import pytest

from tests.support.rehearsal import eventually
from trainrig.cluster.workspace import Workspace
from trainrig.control.forecast import Forecaster
from trainrig.control.model import Status
from trainrig.inventories.schema import Inventory
from trainrig.jobs.grid import Trial
from trainrig.jobs.spec import JobSpec
from trainrig.remote.sync.tree import Tree
from trainrig.results import state
from trainrig.results.record import Attempt, RunRecord
from trainrig.results.runs import create_run, run_folder

TRIAL = """
import os, sys, time
notes, name = sys.argv[1:]
out = os.environ["TRAINRIG_OUTPUT"]
def note(word):
    with open(f"{notes}/{word}", "a") as file:
        file.write(name + "\\n")
if os.path.exists(f"{out}/half"):
    note("resumed")
else:
    open(f"{out}/half", "w").write(name)
note("started")
while not os.path.exists(f"{notes}/gate-{name}"):
    time.sleep(0.02)
open(f"{out}/metrics.jsonl", "w").write('{"loss": %s}' % name)
note("ended")
sys.exit(3 if name == "2" else 0)
"""


class Sweep:
    def __init__(self, spot):
        self.spot, self.rig = spot, spot.rig
        self.rig.write("trial.py", TRIAL)

    def start(self, count, *flags):
        values = ",".join(map(str, range(1, count + 1)))
        command = "python", "trial.py", self.rig.folder, "{n}"
        return self.rig.start("run", "--rehearse", *flags, "--grid", f"n={values}", "--", *command)

    def noted(self, word):
        path = self.rig.folder / word
        return path.read_text().split() if path.exists() else []

    def open(self, *names):
        for name in names:
            (self.rig.folder / f"gate-{name}").touch()

    def trials(self):
        return [json.loads(path.read_text()) for path in sorted(self.rig.project.glob("runs/2*/run.json"))]

    def running(self, count, not_on=()):
        """Once that many run, and each has its first save off its machine."""

        def found():
            going = [t for t in self.trials() if t["status"] == "running"]
            going = [t for t in going if t["attempts"][-1]["machines"][0] not in not_on]
            saved = [t for t in going if self._has_saved(t)]
            return len(saved) == count and [t["params"]["n"] for t in saved]

        return eventually(found, 180)

    def _has_saved(self, trial):
        if not trial["storage"]:
            return run_folder(self.rig.project, trial["id"]).output.safe_checkpoint()
        if trial["params"]["n"] in self.noted("resumed"):
            return True  # From the bucket, and it has saved nothing new since.
        homes = self.spot.cloud.homes(trial["attempts"][-1]["machines"][0])
        return any(any(home.glob(f".trainrig/hosts/*/runs/{trial['id']}/bucket.json")) for home in homes)


@pytest.fixture
def sweep(spot):
    return Sweep(spot)


@pytest.mark.parametrize("provider", ["aws", pytest.param("alibaba", marks=pytest.mark.chaos)])
@pytest.mark.parametrize("storage", [False, pytest.param(True, marks=pytest.mark.chaos)])
def test_two_reclaims_and_a_killed_controller_end_every_trial_once(rig, spot, sweep, provider, storage):
    spot.inventory(provider, {"count": 2}, storage=storage)
    running = sweep.start(7)
    sweep.open(*sweep.running(2))
    running.shows("[2/7]")
    going, lost = sweep.running(2), [spot.machine(1)]
    spot.reclaim(notice=20, rank=1)

    assert sweep.running(2, not_on=lost) == going and len(eventually(lambda: sweep.noted("resumed"))) == 1
    running.kill()
    sweep.open(*going)
    eventually(lambda: len(sweep.noted("ended")) == 4)  # The queues go on without it.
    assert "another command" in sweep.start(6).ends(1).text
    running = sweep.start(7).shows("Taking up grid").shows("[4/7]")
    last, lost = sweep.running(2), [*lost, spot.machine(0)]
    spot.reclaim(rank=0)

    assert sweep.running(2, not_on=lost) == last
    sweep.open(*range(1, 8))
    assert "1 of 7 trials failed" in running.ends(3).text
    assert sorted(sweep.noted("ended")) == list("1234567")
    # Each reclaim stopped only the trial on its own machine.
    assert len(sweep.noted("resumed")) == 2 and len(sweep.noted("started")) == 9
    trials = sweep.trials()
    assert [t["status"] for t in trials] == ["succeeded", "failed", *["succeeded"] * 5]
    assert all(t["fetched"] and not t["managed"] for t in trials)
    spot.assert_empty()
    months = rig("costs", "--json").json["costs"]
    assert len({cluster for month in months for cluster in month["clusters"]}) == 1
    assert 0 < sum(t["cost"]["amount"] for t in trials) < sum(month["amount"] for month in months)


@pytest.mark.chaos
@pytest.mark.parametrize("provider", ["aws", "alibaba"])
def test_a_machine_goes_when_no_trial_is_left_for_it(rig, spot, sweep, provider):
    spot.inventory(provider, {"count": 3})
    running = sweep.start(3)
    sweep.running(3)
    last = sweep.trials()[2]["attempts"][-1]["machines"][0]
    sweep.open(1, 2)
    running.shows("no trial is left", times=2)
    eventually(lambda: [machine.id for machine in spot.cloud.machines()] == [last])
    assert [trial["fetched"] for trial in sweep.trials()] == [True, True, False]
    (cluster,) = rig.clusters()
    time.sleep(3)
    sweep.open(3)
    running.ends(3)
    spot.assert_empty()
    trial, offer = sweep.trials()[2], cluster.offer
    hours = (trial["ended_at"] - trial["attempts"][-1]["started_at"]) / 3600
    assert trial["cost"]["on_demand"] == pytest.approx(
        hours * (offer.on_demand_price + offer.disk_price), 0.02
    )


@pytest.mark.chaos
def test_a_cluster_that_is_kept_after_a_failure_is_whole_and_takes_the_next_grid(rig, spot, sweep):
    spot.inventory("aws", {"count": 2})
    sweep.open(1)
    running = sweep.start(2, "--keep").shows("[1/2]")
    time.sleep(2)
    sweep.open(2)
    assert "no trial is left" not in running.ends(3).text and len(spot.cloud.machines()) == 2
    sweep.start(1).ends()
    rig("down", "--yes")
    spot.assert_empty()


@pytest.mark.chaos
def test_a_grid_that_is_taken_down_resumes_on_new_machines(rig, spot, sweep):
    spot.inventory("tpu")
    sweep.open(1)
    running = sweep.start(4).shows("[1/4]")
    sweep.running(1)
    assert "Repeat this `run` command" in running.signal(signal.SIGINT).ends(130).text
    rig("down", "--yes")
    assert [t["status"] for t in sweep.trials()] == ["succeeded", *["stopped"] * 3]
    sweep.open(2, 3, 4)
    ended = rig("run", "--rehearse", "--resume", sweep.trials()[0]["grid"], "--json", code=3)
    assert [run["params"]["n"] for run in ended.json["runs"]] == ["1", "3", "4", "2"]
    assert (sweep.noted("ended"), sweep.noted("resumed")) == (list("1234"), ["2"])
    spot.assert_empty()


@pytest.mark.chaos
def test_each_trial_takes_a_whole_slice_and_a_stopped_grid_resumes_on_it(rig, spot, sweep):
    spot.inventory("tpu", {"type": "v5litepod-16"})
    sweep.start(3, "--detach").ends()
    hosts = len(rig.clusters()[0].hosts)
    eventually(lambda: len(sweep.noted("started")) == hosts)
    assert "run --provider tpu --rehearse --resume" in rig("stop").text and hosts > 1
    sweep.open(1, 2, 3)
    rig("run", "--rehearse", "--resume", sweep.trials()[0]["grid"], code=3)
    assert [(t["status"], len(t["hosts"])) for t in sweep.trials()][::2] == [("succeeded", hosts)] * 2
    assert [name for name in sweep.noted("ended") if name != "2"] == ["1"] * hosts + ["3"] * hosts
    spot.assert_empty()


def test_the_deadline_ends_the_whole_grid_and_starts_no_further_trial(rig, spot, sweep):
    spot.inventory(limits={"lifetime": "1h"})
    running = sweep.start(3)
    sweep.running(1)
    (home,) = spot.cloud.homes(spot.machine())
    deadline = home / ".trainrig/deadline"
    deadline.write_text(str(int(deadline.read_text()) - 3400))
    assert "Unfinished: 3 trials" in running.ends(143).text
    assert f"run --provider aws --rehearse --resume {sweep.trials()[0]['grid']}\n" in running.text
    assert [t["status"] for t in sweep.trials()] == ["deadline"] * 3 and sweep.noted("started") == ["1"]
    spot.assert_empty()


def test_a_grids_work_left_falls_while_its_trials_run(tmp_path):
    runs = [create_run(tmp_path, RunRecord(f"grid-{n}", ["true"], grid="grid")) for n in range(4)]
    inventory = Inventory(provider="local", job={"duration": "10h"})
    spec = JobSpec(Workspace(inventory, Tree({})), ("true",))
    forecaster = Forecaster([Trial(run, spec) for run in runs], is_grid=True)

    def work_left():
        return forecaster.forecast(Status(runs={run.id: run.read() for run in runs}), False).work_left

    assert work_left() == 10 * 3600
    for run in runs[:2]:
        with run.edit() as record:
            state.start(record, Attempt(1, ["a"], [None], time.time() - 3 * 3600, {}))
    forecaster._at_once = 2
    assert work_left() == pytest.approx(7 * 3600, abs=60)
