"""A project that rents from the stand-in clouds."""

import json
from pathlib import Path

import psutil
import pytest

from tests.support import chain
from tests.support.rehearsal import eventually
from trainrig.results.runs import RunFolder

CLOUDS = ["aws", "alibaba", "tpu"]
MACHINES = {
    "aws": {"type": ["g4dn.xlarge", "g5.xlarge"], "regions": ["us-east-1"]},
    "alibaba": {"type": ["ecs.gn5-c4g1.xlarge", "ecs.gn6i-c4g1.xlarge"], "regions": ["ap-southeast-1"]},
    "tpu": {"type": "v5litepod-8", "zones": ["us-central1-a", "us-west4-a"], "price": 4},
}
STORAGE = {"aws": "s3://results/runs", "alibaba": "oss://results/runs", "tpu": "gs://results/runs"}


class Spot:
    def __init__(self, rig, cloud):
        self.rig, self.cloud, self.hold = rig, cloud, rig.folder / "hold"
        rig.write("chain.py", Path(chain.__file__).read_text())

    def inventory(self, provider="aws", machines=None, storage=False, job=None, **sections):
        """`storage` is True for a bucket of the user's, "own" for the default, and False for none."""
        if storage is True:
            # Installs the bucket client, once for all tests.
            self.rig.share_installed_stacks()
        job = {
            **{True: {"storage": STORAGE[provider]}, "own": {}, False: {"storage": "none"}}[storage],
            **(job or {}),
        }
        self.rig.inventory(provider, machines={**MACHINES[provider], **(machines or {})}, job=job, **sections)

    def chain(self, steps, attempts=None):
        """Returns the job's command. With `attempts`, no earlier attempt finishes while `hold` exists."""
        if attempts and not self.hold.exists():
            self.hold.write_text(str(attempts))
        return "python", "chain.py", steps, *([self.hold] if attempts else [])

    def start_run(self, steps, *flags, attempts=None):
        return self.rig.start("run", "--rehearse", *flags, "--", *self.chain(steps, attempts))

    def machine(self, rank=0):
        (cluster,) = self.rig.clusters()
        return cluster.hosts[rank].machine_id

    def server(self, rank=0):
        """The process that answers SSH for a host."""
        (home,) = self.cloud.homes(self.machine(rank))
        return psutil.Process(json.loads((home.parent / "server.json").read_text())["pid"])

    def reclaim(self, notice=None, rank=0):
        self.cloud.reclaim(self.machine(rank), notice)

    def await_checkpoint_at_home(self):
        """A new file arrives at once, but counts only with its snapshot."""
        eventually(lambda: RunFolder(self.rig.latest).output.safe_checkpoint(), 60)
        assert list(self.rig.latest.glob("output/ckpt-*.check"))

    def steps_taken(self):
        return [int(line.split()[1]) for line in self.rig.log().splitlines() if line.startswith("step ")]

    def statuses(self):
        return [attempt["status"] for attempt in self.rig.record["attempts"]]

    def assert_finished(self, steps):
        assert (self.rig.latest / "output/digest").read_text() == chain.expected(steps)
        assert (self.rig.record["status"], self.rig.record["managed"]) == ("succeeded", None)
        self.assert_empty()

    def assert_empty(self):
        assert self.cloud.resources() == [] and self.rig.clusters() == []


@pytest.fixture
def spot(rig, cloud):
    return Spot(rig, cloud)
