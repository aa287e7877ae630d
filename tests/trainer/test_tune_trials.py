import json
import time

import psutil
import pytest

from tests.trainer.runs import job, train
from trainer.speed import Speed
from trainer.tune import trial
from trainer.tune.trial import OutOfTime, Trial, TrialFailed

READY = f"print({trial.MARK!r} + '{{}}', flush=True)"


@pytest.fixture
def trial_of(monkeypatch, tmp_path):
    """A trial whose process runs these lines in place of the trainer."""

    def make(*lines, seconds=200):
        script = tmp_path / "worker.py"
        script.write_text("\n".join(["import os, sys, time", *lines]))
        monkeypatch.setattr(trial, "LAUNCH", script)
        return Trial([], Speed(), time.monotonic() + seconds)

    yield make
    assert not [child for child in psutil.Process().children() if str(tmp_path) in str(child.cmdline())]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("sys.exit('error: Out of memory.')", "crashed: Out of memory."),
        ("os.kill(os.getpid(), 9)", "crashed: signal 9"),
    ],
)
def test_a_crash_is_reported_with_its_cause(trial_of, line, message):
    crashing = trial_of(READY, line)
    crashing.start(100)
    with pytest.raises(TrialFailed, match=message):
        crashing.measure(0.1, 100)


def test_a_crawling_trial_is_cut_off(trial_of):
    crawling = trial_of(READY, "time.sleep(1000)")
    crawling.start(100)
    with pytest.raises(TrialFailed, match="cut off"):
        crawling.measure(0.1, 0.1)


def test_the_time_limit_ends_a_trial_that_is_still_starting(trial_of):
    with pytest.raises(OutOfTime):
        trial_of("time.sleep(1000)", seconds=0.1).start(100)


@pytest.mark.system
def test_a_real_search_saves_settings_that_training_then_uses(tmp_path):
    # Pinning all but the steps per call keeps the ladder short.
    pins = ["--input=resident", "--no-onednn", "--no-fused-update", "--precision=float32"]
    tuning = train(tmp_path / "tune", job("plain", "arrays", "--tune", *pins))
    saved = json.loads((tuning.folder / "tuned.json").read_text())
    baseline, many_steps = saved["trials"][:2]
    assert many_steps["variant"] == "+ many steps per call" and many_steps["variant"] in tuning.log
    assert many_steps["loss"] == pytest.approx(baseline["loss"], rel=1e-5)
    kept = any(row["verdict"] == "kept" for row in saved["trials"])
    assert saved["settings"]["steps_per_call"] == (1000 if kept else 1)
    assert [path.name for path in tuning.folder.iterdir()] == ["tuned.json"]

    run = train(tmp_path / "out", job(), {"TRAINRIG_TUNED": json.dumps([saved])})
    assert run.result["speed"] == saved["settings"]
    assert run.result["speed"]["onednn"] is False
