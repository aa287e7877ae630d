"""Running the trainer in real processes, forked from one that has imported TensorFlow already."""

import json
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from trainer import checkpoints, cli
from trainrig.remote.agent.facts import choose_ports

ROOT = Path(__file__).resolve().parents[2]
SAMPLES = Path(__file__).with_name("samples.py")
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["tests.trainer.preload", "tensorflow"])


def sample(name):
    return f"{SAMPLES}:{name}"


def job(model="plain", data="arrays", *more):
    """Arguments for a tiny job of 11 steps an epoch. Later flags override earlier ones."""
    return [
        "--model",
        sample(model),
        "--data",
        sample(data),
        "--batch-size=20",
        "--epochs=2",
        "--no-xla",
        *more,
    ]


def signalled(name, batch):
    """The environment in which `signalling_loss` sends that signal."""
    return {"SIGNAL": name, "SIGNAL_AT": str(batch)}


class Output:
    def __init__(self, folder):
        self.folder = Path(folder)

    @property
    def result(self):
        return json.loads((self.folder / "result.json").read_text())

    @property
    def metrics(self):
        return [json.loads(line) for line in (self.folder / "metrics.jsonl").read_text().splitlines()]

    @property
    def checkpoint(self):
        return checkpoints.load_newest(self.folder)

    def assert_close_to(self, other):
        ours, theirs = self.checkpoint.arrays, other.checkpoint.arrays
        assert ours.keys() == theirs.keys()
        for name in ours:
            np.testing.assert_allclose(ours[name], theirs[name], atol=2e-6, err_msg=name)
        for row, expected in zip(self.metrics, other.metrics, strict=True):
            assert (row["examples"], row["val_examples"]) == (expected["examples"], expected["val_examples"])
            for name in ("loss", "accuracy", "val_loss", "val_accuracy"):
                np.testing.assert_allclose(row[name], expected[name], rtol=1e-5, err_msg=name)


class Run(Output):
    def __init__(self, folder, arguments, env=None, before=None):
        """`before` is a module-level function that the new process calls first."""
        super().__init__(folder)
        self._log = self.folder.with_name(self.folder.name + ".log")
        command = [*map(str, arguments), "--output", str(folder)]
        self.process = FORKS.Process(
            target=_main, args=(command, os.environ | (env or {}), self._log, before), daemon=True
        )
        self.process.start()

    @property
    def log(self):
        return self._log.read_text()

    def wait(self, code=0):
        self.process.join(240)
        self.process.kill()
        assert self.process.exitcode == code, self.log
        assert "Traceback" not in self.log, self.log
        return self


def train(folder, arguments, env=None, code=0, before=None):
    return Run(folder, arguments, env, before).wait(code)


def idx_bytes(array):
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()


def start_workers(folder, arguments, envs, before=None):
    """One rank for each environment, each with a folder of its own, as on hosts that share no disk."""
    cluster = {"worker": [f"127.0.0.1:{port}" for port in choose_ports(len(envs))]}
    configs = [
        json.dumps({"cluster": cluster, "task": {"type": "worker", "index": i}}) for i in range(len(envs))
    ]
    return [
        Run(folder / f"rank{i}", arguments, env | {"TF_CONFIG": configs[i]}, before)
        for i, env in enumerate(envs)
    ]


def with_tensorflow(function, *arguments):
    """Call a module-level function where it may use TensorFlow, which stays out of pytest's process."""
    with ProcessPoolExecutor(1, FORKS) as pool:
        return pool.submit(function, *arguments).result()


def _main(arguments, env, log, before):
    os.environ.clear()
    os.environ.update(env)
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    if before:
        before()
    sys.exit(cli.main(arguments))
