"""The work left, and whether a job resumes, from what it leaves in its run's folder."""

import json
import os
import time

import pytest

from trainrig.cluster.workspace import Workspace
from trainrig.inventories.schema import Inventory
from trainrig.jobs.pace import Pace
from trainrig.jobs.spec import JobSpec
from trainrig.remote.sync.tree import Tree
from trainrig.results import state
from trainrig.results.outcome import RunOutcome
from trainrig.results.record import Attempt, RunRecord, Status
from trainrig.results.runs import create_run

HOST_CLOCK_AHEAD = 5000


class Job:
    def __init__(self, folder, monkeypatch, command=("python", "train.py"), **job):
        self.now, self.run = 1e9, create_run(folder, RunRecord("run", list(command)))
        monkeypatch.setattr(time, "time", lambda: self.now)
        (self.run.folder / "output").mkdir()
        self.spec = JobSpec(Workspace(Inventory(provider="aws", job=job), Tree({})), command)
        self.pace = Pace(self.run, self.spec)

    def start(self):
        self.pace.begin_attempt()
        with self.run.edit() as record:
            state.start(record, Attempt(len(record.attempts) + 1, ["host-0"], ["machine"], self.now, {}))

    def report(self, after, step, **more):
        self.now += after
        path = self.run.folder / "output/progress.json"
        path.write_text(json.dumps({"step": step, "total_steps": 1000, **more}))
        os.utime(path, (self.now + HOST_CLOCK_AHEAD,) * 2)
        self.pace.observe()

    def save(self, name="ckpt"):
        (notes := self.run.private / "snapshots").mkdir(exist_ok=True)
        (notes / "state.json").write_text(json.dumps({"save": {"name": name, "size": 1, "at": self.now}}))
        self.pace.observe()

    def reclaim(self):
        with self.run.edit() as record:
            state.end(record, RunOutcome(Status.RECLAIMED, 143, True), time.time())
        self.pace.observe(final=True)

    @property
    def left(self):
        return self.pace.forecast().work_left


@pytest.fixture
def job_with(tmp_path, monkeypatch):
    return lambda **settings: Job(tmp_path, monkeypatch, **settings)


def test_a_duration_counts_down_and_unsaved_work_comes_back(job_with):
    job = job_with(duration="1000s")
    job.start()
    job.now += 300
    job.save()
    job.now += 100
    assert job.left == 600
    job.reclaim()
    assert job.left == Pace(job.run, job.spec).forecast().work_left == 700
    assert job.pace.made_progress()
    job.start()
    job.now += 50
    job.reclaim()
    assert job.left == 700 and not job.pace.made_progress()


def test_measured_progress_outranks_a_wrong_duration_and_is_remembered(job_with):
    job = job_with(duration="1000s")
    job.start()
    job.report(after=30, step=1)
    job.report(after=20, step=11)
    assert job.left == pytest.approx(989)
    job.report(after=178, step=100)
    assert job.left == pytest.approx(1800)
    job.save()
    job.report(after=100, step=150)
    job.reclaim()
    assert Pace(job.run, job.spec).forecast().work_left == pytest.approx(1800)


@pytest.mark.parametrize(("first_step", "resumes"), [(401, True), (1, False), (250, False)])
def test_a_job_is_seen_to_resume_only_if_a_new_start_cannot_explain_it(job_with, first_step, resumes):
    """The last case is a job that started over, and was not seen until it had caught up."""
    job = job_with()
    job.start()
    assert job.left is None
    job.report(after=1, step=1)
    job.report(after=399, step=400)
    job.save()
    job.reclaim()
    job.start()
    job.report(after=20 if resumes else first_step, step=first_step)
    job.report(after=10, step=first_step + 10)
    assert job.pace.forecast().resumes == resumes
    job.save()
    job.reclaim()
    assert job.pace.made_progress() == resumes


@pytest.mark.parametrize(("save_to_end", "at_risk"), [(1, 0), (100, 50)])
def test_work_is_at_risk_until_a_stop_has_produced_a_save(job_with, save_to_end, at_risk):
    job = job_with()
    job.start()
    job.now += 300
    job.save()
    job.now += save_to_end
    job.reclaim()
    job.start()
    job.now += 50
    assert job.pace.forecast().at_risk == at_risk


def test_the_work_before_a_late_first_report_is_no_part_of_a_changeover(job_with):
    job = job_with()
    job.start()
    job.report(after=100, step=100)
    job.report(after=100, step=200)
    job.reclaim()
    job.start()
    started = job.now
    job.report(after=130, step=300)
    assert job.pace.first_step_at() == pytest.approx(started + 30, abs=0.1)


@pytest.mark.parametrize(
    ("settings", "save", "resumes"),
    [
        ({"command": ("trainrig-trainer",)}, "checkpoints/1", True),
        ({"keras": True}, "keras-fit/fit-1.npz", True),
        ({"keras": True}, "model.keras", False),
        ({}, "keras-fit/fit-1.npz", False),
    ],
)
def test_our_own_loops_resume_once_they_have_saved(job_with, settings, save, resumes):
    job = job_with(**settings)
    job.start()
    assert not job.pace.forecast().resumes
    job.save(f"output/{save}")
    assert job.pace.forecast().resumes == resumes


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[1]",
        '{"step": "1", "total_steps": 2}',
        '{"step": 0, "total_steps": 0}',
        '{"step": NaN}',
        "[" * 9999,
    ],
)
def test_a_report_that_makes_no_sense_is_passed_over(job_with, text):
    job = job_with(duration="1h")
    job.start()
    (job.run.folder / "output/progress.json").write_text(text)
    job.pace.observe()
    assert job.left == 3600


def test_the_time_between_saves_outlasts_early_saves_on_sigterm_but_not_a_gap_in_watching(job_with):
    def interval_after(*gaps):
        for gap in gaps:
            job.now += gap
            job.save()
        return job.pace.forecast().save_interval

    job = job_with(duration="10h")
    job.start()
    assert (interval_after(), interval_after(600, 600, 40)) == (0, 600)
    for _ in range(2):
        job.reclaim()
        job.pace = Pace(job.run, job.spec)
        job.start()
        assert interval_after(30) == 600
    assert (interval_after(9000), interval_after(600, 600)) == (9000, 600)


def test_what_an_earlier_release_measured_is_kept(job_with):
    job = job_with(duration="1000s")
    known = {"rate": None, "span": 0, "resumes": True, "saves_on_stop": True, "furthest": 0}
    stored = {"format": 1, "known": known | {"saved_seconds": {"1": 300}}}
    (job.run.private / "pace.json").write_text(json.dumps(stored))
    assert Pace(job.run, job.spec).forecast()[:2] == (700, True)
