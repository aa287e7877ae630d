"""What keeps a command quick, checked without a clock."""

import subprocess
import sys

from trainrig.remote import bundle
from trainrig.remote.agent.wire import BANNER
from trainrig.remote.parallel import on_each


def test_a_train_imports_nothing_slow_that_it_does_not_use(rig, servers):
    servers.add("a")
    rig.inventory("ssh", hosts=["a"])
    done = rig("train", "--", "true", program="trainrig", env={"PYTHONPROFILEIMPORTTIME": "1"})
    loaded = {line.rpartition("|")[2].strip() for line in done.text.splitlines() if "import time:" in line}
    assert "trainrig.jobs.submit" in loaded
    assert not loaded & {
        "rich",
        "numpy",
        "boto3",
        "trainrig.provision.planning",
    }


def test_the_agent_is_packed_once_for_all_hosts():
    bundle._pack.cache_clear()
    assert len(set(on_each(lambda _: bundle.agent_payload(), range(16)))) == 1
    assert bundle._pack.cache_info().misses == 1


def test_the_agent_is_sent_once_and_another_python_compiles_it_once(tmp_path):
    command, payload = bundle.agent_command(), bundle.agent_payload(b"308")
    assert len(payload) < len(bundle.agent_payload()) / 2
    command = command.replace("python3", f"{sys.executable} -O -v", 1)  # -O has bytecode files of its own.

    def compiled(sent):
        done = subprocess.run(command, shell=True, input=sent, env={"HOME": tmp_path}, capture_output=True)
        assert (done.returncode, done.stdout) == (
            0,
            (bundle.WANTED + b"%d%02d" % sys.version_info[:2]) * bool(sent) + BANNER,
        )
        return [line for line in done.stderr.splitlines() if b"created" in line and bytes(tmp_path) in line]

    assert compiled(payload) and not compiled(b"")
