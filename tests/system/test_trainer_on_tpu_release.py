"""The trainer's own tests, on the CPU build of the older TensorFlow that TPUs get."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.system.ubuntu import CACHE
from tests.trainer.runs import ROOT
from trainrig.images import matrix

pytestmark = pytest.mark.system

TOOLS = (
    "pytest",
    "pytest-timeout",
    "hypothesis",
    "psutil",
    "certifi",
    "cryptography",
    "optuna",
    "keras-tuner",
)


def uv(*arguments):
    subprocess.run(
        [Path(sys.executable).with_name("uv"), "--quiet", "--system-certs", *arguments], check=True
    )


@pytest.mark.parametrize("release", matrix.TPU_RELEASES, ids=lambda release: release.version)
def test_the_trainers_tests_pass(release):
    environment = CACHE / f"trainer-{release.version}"
    python = environment / "bin/python"
    own = "{}.{}".format(*sys.version_info)
    interpreter = sys.executable if own in release.pythons else release.pythons[-1]
    uv("venv", "--allow-existing", "--python", interpreter, environment)
    lock = ROOT / f"images/locks/tensorflow-{release.series}.txt"
    uv("pip", "install", "--python", python, f"tensorflow-cpu=={release.version}", "-r", lock, *TOOLS)
    # Profiles are read on the laptop, by a package that hosts do not have.
    tests = ["tests/trainer", "--ignore=tests/trainer/test_profile.py"]
    chosen = "not system or as_on_a_tpu_slice"
    command = [python, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", "not live", "-k", chosen, *tests]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-2000:]
