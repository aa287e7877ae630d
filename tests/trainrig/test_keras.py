"""Keras scripts that know nothing of trainrig, from the command line."""

import csv
import json
import re
import time
from pathlib import Path

import pytest

from tests.support.rehearsal import eventually
from tests.trainrig.test_examples import take
from trainrig.cluster.keras import keras_suggestion
from trainrig.inventories.loader import parse_inventory
from trainrig.remote.sync.tree import scan_folder
from trainrig.results.runs import RunFolder

SLOW_INPUT = """
import time, keras, tensorflow as tf
def load(i):
    time.sleep(0.03)
    return tf.ones([4, 1])
data = tf.data.Dataset.range(50).map(lambda i: tf.py_function(load, [i], "float32"))
data = data.map(lambda x: (tf.ensure_shape(x, [4, 1]),) * 2)
model = keras.Sequential([keras.layers.Dense(1)])
model.compile("sgd", "mse")
model.fit(data, verbose=0)
"""
SHORT_STEPS = """
import keras, numpy
x = numpy.random.default_rng(0).normal(size=(8000, 4))
model = keras.Sequential([keras.layers.Dense(1)])
model.compile("sgd", "mse", jit_compile=False)
model.fit(x, x.sum(axis=1), batch_size=4, verbose=0)
print("ended with", model.steps_per_execution, model.jit_compile)
"""
# Its labels are noise, so a validation accuracy far above 0.1 can come only from rows that it trained on.
UNSEEDED_SPLIT = """
import os, time, keras, numpy as np
data = np.random.default_rng(0)
x, y = data.normal(size=(300, 64)), data.integers(0, 10, 300)
order = np.random.permutation(len(x))
print("validates on", order[-5:], flush=True)

def pace(batch, logs):
    if int(model.optimizer.iterations) > 80 and not os.path.exists(os.environ["GATE"]):
        time.sleep(0.5)

model = keras.Sequential([keras.layers.Dense(128, "relu"), keras.layers.Dense(10, "softmax")])
model.compile(keras.optimizers.Adam(0.02), "sparse_categorical_crossentropy", metrics=["accuracy"])
paced = keras.callbacks.LambdaCallback(on_train_batch_end=pace)
model.fit(x[order], y[order], 50, 60, 2, [paced], validation_split=1 / 3)
"""


def result(rig, name):
    return rig.latest / "hosts/host-0/work" / name


def epochs_logged(rig):
    with result(rig, "log.csv").open() as file:
        return [int(row["epoch"]) for row in csv.DictReader(file)]


@pytest.mark.parametrize(
    ("script", "job", "suggested"),
    [
        ("from tensorflow import keras\nmodel.fit(x)", "", True),
        ("import tensorflow as tf\ntf.keras.Sequential().fit(x)", "", True),
        ("import keras\nmodel.fit(x)", ", keras: false", False),
        ("import sklearn\nmodel.fit(x)", "", False),
        ("import keras\nmodel.predict(x)", "", False),
    ],
)
def test_the_setting_is_suggested_to_projects_that_call_fit(tmp_path, script, job, suggested):
    (tmp_path / "train.py").write_text(script)
    inventory = parse_inventory(f"provider: aws\njob: {{command: python train.py{job}}}")
    assert bool(keras_suggestion(inventory, scan_folder(tmp_path))) == suggested


def test_init_writes_the_setting_and_plan_suggests_it_for_spot(rig, spot):
    rig.write("train.py", "import keras\nmodel.fit(x)")
    rig("init", "--provider", "aws")
    assert parse_inventory((rig.project / "inventories/aws.yaml").read_text()).job.keras
    spot.inventory(job={"command": "python train.py"})
    assert "job.keras: true" in rig("plan", "--rehearse").text
    assert "job.keras" not in rig("plan", "--rehearse", "--set", "machines.spot=false").text


@pytest.mark.chaos
def test_an_unseeded_split_comes_through_a_reclaim_with_honest_validation_scores(rig, spot):
    rig.share_installed_stacks()
    spot.inventory(
        stack={}, job={"command": "python train.py", "keras": True, "env": {"GATE": str(rig.gate)}}
    )
    rig.write("train.py", UNSEEDED_SPLIT)
    running = rig.start("run", "--rehearse").shows("Epoch 21/", seconds=240)
    spot.reclaim(notice=60)
    running.shows("Fit 1 resumes in epoch", seconds=240)
    rig.gate.touch()
    running.ends()
    before, after = re.findall(r"validates on (.*)", rig.log())
    rows = list(map(json.loads, (rig.latest / "output/keras-fit/metrics.jsonl").read_text().splitlines()))
    rows = [row for row in rows if "val_accuracy" in row]
    assert before == after and [row["step"] for row in rows] == list(range(4, 241, 4))
    assert min(row["accuracy"] for row in rows[19:]) > 0.95 > 0.3 > max(row["val_accuracy"] for row in rows)
    spot.assert_empty()


@pytest.mark.chaos
def test_the_example_is_reclaimed_twice_and_trains_each_epoch_once(rig, spot):
    take(rig, "keras-script")
    assert "trainrig" not in (rig.project / "train.py").read_text().lower()
    running = rig.start("run", "--inventory", "spot.yaml", "--rehearse", program="trainrig")
    running.shows("Epoch 30/", seconds=600)
    assert re.search(
        r"step [\d,]+ of 4,000, loss \S+, [\d,]+ examples/s", rig("status", program="trainrig").text
    )
    spot.reclaim(notice=60)
    running.shows("Fit 1 resumes in epoch", seconds=600).shows("Epoch 200/", seconds=300)
    spot.reclaim(notice=60)
    running.ends(seconds=600)
    assert spot.statuses() == ["reclaimed", "reclaimed", "succeeded"]
    assert rig.log().count("Fit 1 resumes") == 2 and rig.log().count("val_loss") == 400
    assert epochs_logged(rig) == list(range(400)) and result(rig, "model.keras").stat().st_size
    rows = (rig.latest / "output/keras-fit/metrics.jsonl").read_text().splitlines()
    assert [json.loads(row)["step"] for row in rows] == list(range(10, 4001, 10))
    spot.assert_empty()


@pytest.mark.chaos
def test_keras_and_tensorflows_own_saves_come_through_reclaims(rig, spot):
    rig.share_installed_stacks()
    spot.inventory(stack={})
    rig.write("train.py", Path(__file__).with_name("savers.py").read_text())
    running = rig.start("run", "--rehearse", "--", "python", "train.py")
    running.shows("waiting in attempt 1", seconds=600)
    work, waiting_since = rig.latest / "hosts/host-0/work", time.time()
    # SIGTERM kills this script, and its save counts as under way until it has been still for a while.
    eventually(
        lambda: RunFolder(rig.latest).output.safe_checkpoint() and time.time() > waiting_since + 3, 120
    )
    spot.reclaim(notice=60)
    running.shows("waiting in attempt 2", seconds=600)
    eventually(lambda: (work / "managed/ckpt-4.index").exists() and not list(work.glob("backup/*")), 120)
    spot.reclaim()
    running.ends(seconds=600)
    agreeing = {"kernels_agree": True, "exports_agree": True}
    assert [json.loads(text) for text in re.findall(r"found (\{.*)", rig.log())] == [
        {"done": 2, "has_backup": True, **agreeing},
        {"done": 4, "has_backup": False, **agreeing},
    ]
    assert re.findall(r"trained epoch (\d)", rig.log()) == list("12345678")
    assert epochs_logged(rig) == [0, 1, 2, 3] * 2
    assert not list(work.glob("backup/*"))
    spot.assert_empty()


@pytest.mark.chaos
def test_a_script_is_profiled_and_tuned(rig):
    rig.share_installed_stacks()
    rig.inventory(
        stack={},
        job={"command": "sh -c 'python short.py; exit $?'", "keras": True, "env": {"PYTHONPATH": "src"}},
    )
    rig.write("slow.py", SLOW_INPUT)
    rig.write("short.py", SHORT_STEPS)
    rig("up")
    assert "job.keras: true" in rig("train", "--profile", "--set", "job.keras=false", code=1).text
    profiled = rig("train", "--profile", "--", "python", "slow.py").text
    assert "(input-bound)" in profiled and "Python in the pipeline" in profiled
    assert "No module named" in rig("tune", "--", "python", "-m", "missing", code=1).text
    tuned = rig.start("tune", "--minutes", "3").ends(seconds=400).text
    assert re.search(r"many steps per execution .* kept", tuned) and "XLA" not in tuned
    assert "ended with" not in tuned and not (rig.project / "runs/tuned.json").exists()
    trained = rig("train").text
    assert "steps_per_call=32" in trained and "ended with 32 False" in trained
