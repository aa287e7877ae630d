"""State that lives outside the model: random generators, callbacks and data sources."""

import json
import math
from pathlib import Path

import numpy as np
import pytest

from tests.trainer.fit.scripts import Job, Pair
from trainer.fit import checkpoint
from trainrig.remote.agent.metrics import find_sources, last_values

CASES = Path(__file__).with_name("cases.py")
#: Where each is stopped: the fit, the epoch and the batch.
DATA = {
    "unseeded_splits": "1 1 2",
    "fine_tuning_on_a_pipeline": "2 1 2",
    "python_dataset": "1 2 1",
    "repeated_dataset": "1 2 1",
    "generator": "1 2 1",
}
STATE = {
    "folds_that_are_skipped": "2 1 1",
    "annealing_callbacks": "1 1 3",
    "gan_with_generators": "1 0 3",
    "cached_pipeline_and_records": "1 2 1",
    "own_backup": "1 3 1",
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return Pair(tmp_path_factory.mktemp("data"), CASES, DATA)


@pytest.fixture(scope="module")
def state(tmp_path_factory):
    return Pair(tmp_path_factory.mktemp("state"), CASES, STATE | {"gan_with_seeded_operations": "1 1 1"})


@pytest.mark.chaos
@pytest.mark.parametrize("name", [*DATA, *STATE])
def test_it_ends_as_an_unbroken_run_does(request, name):
    pair = request.getfixturevalue("data" if name in DATA else "state")
    assert pair.broken.result(name) == pair.unbroken.result(name)


@pytest.mark.chaos
def test_no_step_is_trained_twice(data, state):
    data.assert_no_step_repeated()
    state.assert_no_step_repeated()


@pytest.mark.chaos
def test_seeded_operations_repeat_no_draw(state):
    noise = state.broken.result("gan_with_seeded_operations")["noise"]
    assert len(set(noise)) == 18
    assert noise[:8] == state.unbroken.result("gan_with_seeded_operations")["noise"][:8]


@pytest.mark.chaos
def test_the_best_epoch_before_the_stop_stays_the_best(state):
    last, best, has_backup = state.broken.result("own_backup")
    assert last["history"]["val_loss"] == [5, 1, 4, 6, 7, 8] and best != last["weights"] and not has_backup


@pytest.mark.chaos
def test_runs_and_ranks_draw_apart_and_the_logged_seed_repeats_a_run(tmp_path):
    def split(folder, run_id, **env):
        job = Job(tmp_path / folder, "unseeded_splits", run=run_id).run(0, CASES, **env)
        return job.result("unseeded_splits")[1], job.log.partition("TRAINRIG_SEED=")[2].partition(".")[0]

    order, seed = split("first", "one")
    assert split("other-run", "two")[0] != order != split("other-rank", "one", TRAINRIG_RANK="1")[0]
    assert split("repeated", "three", TRAINRIG_SEED=seed)[0] == order


@pytest.mark.chaos
def test_a_callback_that_made_an_object_which_cannot_be_saved_has_the_fit_trained_again(tmp_path):
    job = Job(tmp_path, "unsaved_object").run(0, CASES, STOP_unsaved_object="1 1 0").run(0, CASES)
    assert "Fit 1 keeps objects that cannot be saved in `copy`, so it starts from the beginning" in job.log
    assert len(job.result("unsaved_object")) == 4 and [row["step"] for row in job.rows] == [2, 4, 6]


def last_metrics(output):
    """As a host reads them. These tests also run where only the trainer's packages are installed."""
    return last_values(find_sources(output, None))


def test_a_training_that_diverged_does_not_keep_its_earlier_score(tmp_path):
    assert math.isnan(last_metrics(Job(tmp_path, "diverges").run(0, CASES).output)["loss"])


def test_weights_that_diverged_never_replace_the_last_good_checkpoint(tmp_path):
    job, every = Job(tmp_path, "meets_nan"), {"TRAINRIG_KERAS_EVERY": "0"}
    job.run(0, CASES, STOP_meets_nan="1 1 1", **every)
    assert "The loss has become nan" in job.log and "SIGTERM: saved" not in job.log
    assert "resumes in epoch 1 after batch 2" in job.run(0, CASES, **every).log
    progress = json.loads((job.output / "progress.json").read_text())
    assert (progress["loss"], progress["diverged"], job.rows[-1]["loss"]) == ("nan", True, "nan")
    (good,) = map(checkpoint.load, job.output.glob("keras-fit/*.npz"))
    assert good.position.batch == 2 and all(np.isfinite(each).all() for each in good.variables)
    assert "Fit 1 had finished" in job.run(0, CASES).log


def test_without_seeds_another_split_is_trained_from_the_beginning(tmp_path):
    job = Job(tmp_path, "unseeded_splits").run(0, CASES, TRAINRIG_SEED="none", STOP_unseeded_splits="1 1 2")
    job.run(0, CASES, TRAINRIG_SEED="none")
    assert "in its data, so it starts from the beginning" in job.log and job.trained[0] == (1, 0, 0)
    assert [row["step"] for row in job.rows] == [5, 10, 15]


def test_the_metrics_are_those_of_the_weights_that_were_restored(tmp_path):
    job = Job(tmp_path, "best_weights").run(0, CASES)
    history, metrics = job.result("best_weights")["history"], last_metrics(job.output)
    assert [row["val_loss"] for row in job.rows] == [5, 1, 4, 6]
    assert (metrics["val_loss"], metrics["loss"], metrics["epoch"]) == (1, history["loss"][1], 4)


@pytest.mark.system
def test_scripts_in_the_styles_of_keras_examples_end_as_unbroken_runs_do(tmp_path):
    names = ["images_from_folders", "text_from_folders", "windows_of_a_time_series", "columns_by_name"]
    stops = dict.fromkeys([*names, "variational_autoencoder"], "1 1 1") | {"distillation": "2 1 1"}
    pair = Pair(tmp_path, CASES.with_name("published.py"), stops)
    assert [name for name in stops if pair.broken.result(name) != pair.unbroken.result(name)] == []
    pair.assert_no_step_repeated()
