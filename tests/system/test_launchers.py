"""Jobs across two hosts that share nothing but a private network."""

import json
import re
import shutil
import time
from pathlib import Path

import pytest

from tests.images.stacks import stack_for
from tests.system.clusters import STACK
from trainrig.images.stack import expected_target

pytestmark = pytest.mark.system

EXAMPLE = Path(__file__).parents[2] / "examples/horovod"
TRAINER = ("--", "trainrig-trainer", "--model=mlp", "--data=mnist-sample")
ENDLESS = (*TRAINER, "--epochs=100000")


@pytest.fixture
def hosts(rig, cluster):
    rig.inventory("ssh", stack=STACK, job={"launcher": "mpi"})
    options = cluster.options(rig)
    yield options
    rig("stop", *options, code=None)


def result_of(rig):
    return json.loads((rig.latest / "output/result.json").read_text())


def assert_one_model(result):
    first, second = result["rank_weights_sha256"]
    assert first == second
    assert result["test_accuracy"] > 0.85


@pytest.mark.parametrize(("launcher", "layout"), [("direct", "multi-worker"), ("mpi", "horovod")])
def test_the_trainer_runs_on_both_hosts(rig, hosts, launcher, layout):
    rig.inventory("ssh", stack=STACK, job={"launcher": launcher})
    rig("train", *hosts, *TRAINER, "--epochs=8")
    assert result_of(rig)["layout"] == layout
    assert_one_model(result_of(rig))


def test_an_ordinary_horovod_script_keeps_its_ranks_equal(rig, hosts):
    shutil.copy(EXAMPLE / "train.py", rig.project)
    rig("train", *hosts, "--", "python", "train.py")
    assert_one_model(result_of(rig))


def test_horovod_refuses_an_optimizer_from_keras_3(cluster):
    program = "import keras, horovod.keras as hvd; hvd.DistributedOptimizer(keras.optimizers.SGD())"
    activate = stack_for(expected_target(None, "24.04"), **STACK).activate
    assert "is from Keras 3" in cluster.machines[0].run(f"{activate}! python -c '{program}'")


def test_the_cluster_key_works_only_from_the_first_host_while_the_job_runs(rig, hosts, cluster):
    first, second = cluster.machines
    script = "hostname; until [ -e /tmp/gate ]; do sleep 0.1; done"
    job = rig.start("train", *hosts, "--", "sh", "-c", script).shows("] node0\n").shows("] node1\n")
    key = first.run("cat .trainrig/hosts/*/runs/*/attempt-*/key")
    second_key = second.run("cat /etc/ssh/machine_key.pub")
    for machine in cluster.machines:
        machine.run(f"umask 077; echo '{key}' >/tmp/key; echo '{second.address} {second_key}' >/tmp/known")
    login = f"ssh -i /tmp/key -oBatchMode=yes -oUserKnownHostsFile=/tmp/known {second.address} hostname"

    assert first.run(login) == "node1"
    assert "Permission denied" in second.run(f"! {login}")
    for machine in cluster.machines:
        machine.run("touch /tmp/gate")
    job.ends()
    assert "Permission denied" in first.run(f"! {login}")
    assert first.run("find .trainrig/hosts -name key") == ""


def test_stop_saves_a_checkpoint_and_a_killed_rank_ends_the_resumed_job(rig, hosts, cluster):
    job = rig.start("train", *hosts, *ENDLESS).shows("epoch 2/")
    rig("stop", *hosts)
    job.ends(143)
    step = re.search(r"Stopped at step (\d+) and saved", job.text)[1]

    resumed = rig.start("train", *hosts, "--resume", rig.latest.resolve().name).shows("] epoch ")
    assert f"Resuming from step {step} " in resumed.text
    cluster.machines[1].run("kill -KILL $(grep -lz ^TRAINRIG_MPI_RANK= /proc/*/environ -s | cut -d/ -f3)")
    killed = time.monotonic()
    resumed.ends(137)
    assert time.monotonic() - killed < 30
    for machine in cluster.machines:
        assert machine.run("grep -lzs ^TRAINRIG_RUN= /proc/*/environ || true") == ""
