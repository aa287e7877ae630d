"""From bare Ubuntu to a verified stack, through the command line."""

import json
import re

import pytest

from tests.images.stacks import stack_for
from tests.system.clusters import NAMES, STACK, Cluster
from tests.system.machines import cache_of, forget_stacks, ubuntu_machine
from trainrig.images.stack import expected_target

pytestmark = pytest.mark.system


def test_a_cluster_compiles_horovod_once(installation):
    for name in NAMES:
        for step in ("openmpi", "python", "tensorflow", "horovod"):
            assert f"[{name}] {step}: changed" in installation.said
        assert f"[{name}] verify: running Horovod on 2 ranks" in installation.said
    compilers = re.findall(r"\[(\w+)\] horovod: compiling", installation.said)
    assert compilers == ([] if installation.had_wheel else ["node0"])
    (built,), (received,) = (list(cache_of(name).glob("horovod/*/*.whl")) for name in NAMES)
    assert received.read_bytes() == built.read_bytes()


def test_every_step_finds_its_work_done(cluster):
    second = cluster.machines[1]
    assert second.run("command -v g++ || ip route show default") == ""
    steps = stack_for(expected_target(None, "24.04"), **STACK).steps
    assert set(second.set_up(steps).values()) == {"ok"}


def test_the_older_ubuntu_is_set_up_and_trains(rig):
    forget_stacks("jammy")
    rig.write("requirements.txt", "iniconfig\n")
    stack = {"requirements": "requirements.txt", "setup": ["python -c 'import iniconfig'"]}
    rig.inventory("ssh", stack=stack, job={"launcher": "mpi"})
    with ubuntu_machine("22.04", "jammy") as machine:
        hosts = Cluster((machine,)).options(rig)
        said = rig.start("setup", *hosts).ends(seconds=1200).text
        for step in ("openmpi", "python", "tensorflow", "requirements", "setup"):
            assert f"[jammy] {step}: changed" in said
        assert "nothing to do" in rig("setup", *hosts).text
        settings = ["--model=mlp", "--data=mnist-sample", "--epochs=5", "--layout=one"]
        rig("train", *hosts, "--", "trainrig-trainer", *settings)
    assert json.loads((rig.latest / "output/result.json").read_text())["test_accuracy"] > 0.85
