"""Running a script as a host does with `job.keras`, in a process forked from one that has Keras loaded."""

import json
import multiprocessing.process
import os
import runpy
import sys
from pathlib import Path

from tests.trainer.runs import FORKS, ROOT
from trainrig.remote.agent.environment import with_keras, with_trainer

SCRIPT = Path(__file__).with_name("script.py")


class Job:
    def __init__(self, folder, *arguments, keras=True, run="run-1"):
        self.folder, self.output, self._arguments, self._attempt = folder, folder / "output", arguments, 0
        self.output.mkdir(parents=True)
        self._own = {"TRAINRIG_OUTPUT": str(self.output), "TRAINRIG_KERAS": "1" if keras else ""}
        self._own["TRAINRIG_RUN"] = run

    def next_environment(self, **env):
        self._attempt += 1
        own = {
            "TRAINRIG_ATTEMPT": str(self._attempt),
            "TRAINRIG_TASK": f"{self.folder}/attempt-{self._attempt}",
        }
        return with_keras(with_trainer(os.environ | self._own | own | env, str(ROOT), str(self.folder)))

    def run(self, code=0, script=SCRIPT, **env):
        arguments = (self.folder, [str(script), *self._arguments], self.next_environment(**env))
        process = FORKS.Process(target=_main, args=arguments, daemon=True)
        process.start()
        process.join(240)
        process.kill()
        self.log = (self.folder / "log").read_text()
        assert process.exitcode == code, self.log
        return self

    @property
    def trained(self):
        """The fit, epoch and batch of each step of the last attempt."""
        lines = [line.split() for line in self.log.splitlines() if line.startswith("trained ")]
        return [tuple(map(int, words[1:])) for words in lines]

    def results(self, rank=0):
        logs = {path.name: path.read_text() for path in self.folder.glob("*.csv")}
        return json.loads((self.folder / f"stages-{rank}.json").read_text()), logs

    def result(self, case):
        return json.loads((self.folder / f"{case}.json").read_text())

    @property
    def rows(self):
        return [
            json.loads(line) for line in (self.output / "keras-fit/metrics.jsonl").read_text().splitlines()
        ]


class Pair:
    """Two runs of a script's cases. One is stopped in each case, at a fit, epoch and batch, and resumed."""

    def __init__(self, folder, script, stops):
        self.unbroken = Job(folder / "unbroken", *stops).run(0, script)
        self.broken = Job(folder / "broken", *stops)
        self.log = self.broken.run(0, script, **{f"STOP_{name}": place for name, place in stops.items()}).log
        assert self.log.count("SIGTERM: saved") == len(stops), self.log
        self.log += self.broken.run(0, script).log

    def assert_no_step_repeated(self):
        assert [line for line in self.log.splitlines() if "from the beginning" in line] == []
        assert self.log.count("\ntrained ") == self.unbroken.log.count("\ntrained ")


def _main(folder, argv, env):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    with open("log", "w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    multiprocessing.process._parent_process = None  # It stands for a process of its own.
    sys.argv, sys.path[:0] = argv, [entry for entry in env["PYTHONPATH"].split(":") if "/fit/" in entry]
    if env["TRAINRIG_KERAS"]:
        runpy.run_path(f"{sys.path[0]}/sitecustomize.py")
    runpy.run_path(argv[0], run_name="__main__")
