"""The pins in requirements.lock, against the package index."""

import subprocess
import sys
from configparser import ConfigParser
from pathlib import Path

import pytest

from tests.support.rig import BIN

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("platform", ["x86_64-apple-darwin", "aarch64-apple-darwin"])
def test_the_demo_needs_no_compiler_on_a_mac(platform):
    (config := ConfigParser()).read(ROOT / "setup.cfg")
    command = [BIN / "uv", "pip", "compile", "-", "--constraints", "requirements.lock", "--system-certs"]
    command += ["--python", sys.executable, "--python-platform", platform, "--only-binary", ":all:"]
    needs = config["options"]["install_requires"]
    done = subprocess.run(command, input=needs, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "\nbcrypt==" in done.stdout and "\ncryptography==" in done.stdout
