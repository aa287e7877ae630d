"""Keeps every test, and all that it starts, on loopback and away from the user's own state."""

import gc
import os
import runpy
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

GUARD = Path(__file__).parent / "support" / "guard"
NOWHERE = "http://127.0.0.1:9"
OFFLINE = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ENDPOINT_URL": NOWHERE,
    "ALIBABA_CLOUD_ECS_METADATA_DISABLED": "true",
    "ALIBABA_CLOUD_CLI_PROFILE_DISABLED": "true",
    "NO_GCE_CHECK": "true",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "OMPI_MCA_btl_tcp_if_include": "lo",
    "TRAINRIG_CALLER_URL": NOWHERE,
    "TRAINRIG_NOTICE_URL": NOWHERE,
}

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    selected = config.getoption("markexpr")
    if selected == "live":
        return
    scratch = Path(tempfile.mkdtemp(prefix="trainrig-tests-"))
    config.add_cleanup(lambda: shutil.rmtree(scratch, ignore_errors=True))
    guarded = {"PYTHONPATH": str(GUARD), "TRAINRIG_GUARD_LOG": str(scratch / "refused")}
    # System tests run apt and chroots, where a preloaded library has no place.
    if sys.platform == "linux" and shutil.which("cc") and selected != "system":
        library = scratch / "guard.so"
        subprocess.run(["cc", "-shared", "-fPIC", "-o", library, GUARD / "native.c", "-ldl"], check=True)
        guarded["LD_PRELOAD"] = str(library)
    os.environ.update(OFFLINE | guarded)
    os.environ["TRAINRIG_HOME"] = str(scratch / "state")
    os.environ["TRAINRIG_HOST_ENV"] = ",".join(OFFLINE | guarded)
    os.environ.pop("SSH_AUTH_SOCK", None)
    os.environ.pop("TRAINRIG_NOTIFY", None)
    # Without bytecode, each of the thousands of processes would compile all that it imports.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    sys.dont_write_bytecode = False
    # A full collection walks all of the SDKs' objects, so frequent ones would slow the tests.
    gc.set_threshold(50_000)
    runpy.run_path(str(GUARD / "sitecustomize.py"))


@pytest.fixture(autouse=True)
def stays_on_loopback():
    yield
    log = Path(os.environ.get("TRAINRIG_GUARD_LOG", ""))
    if log.is_file():
        attempts = log.read_text()
        log.unlink()
        pytest.fail(f"aimed outside loopback:\n{attempts}")
