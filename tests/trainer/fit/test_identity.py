import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.trainer.runs import with_tensorflow
from trainer.fit.arrays import digest_of_rows

SCRIPT = """
import random, sys
from trainer.fit.identity import name_of_call, place_of_call

def fit():
    print(name_of_call(place_of_call(sys._getframe(1)), {}))

def train(rows):
    fit()

for fold, rows in enumerate([random.random()] for _ in range(3)):
    if fold >= int(input()):
        train(rows)
"""


def names(tmp_path, machine, skipped):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    output = f"/home/{machine}/runs/id/output"
    env = {**os.environ, "TRAINRIG_OUTPUT": output, "PYTHONPATH": str(Path(__file__).parents[3])}
    command = [sys.executable, script, "--out", output]
    return subprocess.check_output(command, env=env, input=f"{skipped}\n" * 3, text=True).split()


def test_a_fit_keeps_its_name_on_another_machine_and_after_skipped_folds(tmp_path):
    first = names(tmp_path, "one", skipped=0)
    assert len(set(first)) == 3
    assert names(tmp_path, "two", skipped=2) == first[2:]


def _differences(folder):
    os.environ["TRAINRIG_OUTPUT"] = f"{folder}/output"
    from tests.trainer.fit import trainings

    return trainings.differences(folder)


def test_each_change_to_a_training_is_noticed_and_nothing_else_is(tmp_path):
    found, expected = with_tensorflow(_differences, tmp_path)
    assert found == expected


@pytest.mark.parametrize("dtype", ["float64", "float32", "uint8", "U4", object])
def test_rows_may_change_places_only_on_their_side_of_the_split(monkeypatch, dtype):
    monkeypatch.setenv("TRAINRIG_OUTPUT", "/run/output")
    x = np.random.default_rng(0).integers(1, 99, (100_000 if dtype == "uint8" else 100, 6))
    x, y, rows = x.astype(dtype), np.arange(len(x)), np.arange(len(x))
    within, across, changed = rows.copy(), rows[::-1], x.copy()
    within[:50] = within[49::-1]
    changed[-7, 3] = 0
    digest = digest_of_rows([x, y], 0.2)
    assert digest == digest_of_rows([np.asfortranarray(x[within]), y[within]], 0.2)
    assert digest != digest_of_rows([x[across], y[across]], 0.2)
    assert digest != digest_of_rows([x[within], y], 0.2)
    assert digest != digest_of_rows([changed, y], 0.2)
    if "float" in str(dtype):
        assert digest != digest_of_rows([-x, y], 0.2)
