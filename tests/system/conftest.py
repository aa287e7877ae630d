"""System tests need root on Debian or Ubuntu. Delete `~/.cache/trainrig-tests` for a cold run."""

import os
from dataclasses import replace
from pathlib import Path

import pytest

from tests.images.stacks import Sandbox, stack_for, step_of, this_machine
from tests.support.rig import rig  # noqa: F401
from tests.system.clusters import cluster, installation  # noqa: F401
from tests.system.gpu_stacks import gpu_stack
from tests.system.tools import cuda_toolkit, install_missing_packages
from tests.system.ubuntu import CACHE
from trainrig.inventories.files import file_lock

# Groups run side by side. The files of one group share cache folders or a subnet, and so take turns.
GROUPS = {
    "chroots": ("bake", "bare_ubuntu", "cloud_init", "gpu_stack", "launchers"),
    "separate": ("boot", "full_disk", "install", "libtpu"),
}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if Path(__file__).parent not in item.path.parents:
            continue
        file = item.path.stem.removeprefix("test_")
        group = next((name for name, files in GROUPS.items() if file in files), "user-space")
        item.add_marker(pytest.mark.xdist_group(group))
        if not item.get_closest_marker("timeout"):
            item.add_marker(pytest.mark.timeout(3600))  # A cold run compiles Horovod.


@pytest.fixture(scope="session", autouse=True)
def system_tools():
    if os.geteuid() != 0:
        pytest.exit("System tests make namespaces and chroots. Run `sudo make test-system`.", 1)
    CACHE.mkdir(parents=True, exist_ok=True)
    with file_lock(CACHE / "packages.lock"):
        install_missing_packages()


@pytest.fixture(scope="session")
def horovod_python(tmp_path_factory):
    """An interpreter on this machine with TensorFlow, TensorBoard, Pillow, tf-keras and Horovod."""
    sandbox = Sandbox(tmp_path_factory.mktemp("home"), CACHE / "user-space")
    stack = stack_for(this_machine(), horovod=True)
    sandbox.set_up(stack)
    return Path(sandbox.job(stack, "command -v python"))


@pytest.fixture(scope="session")
def nvcc_home():
    """On purpose not the stack's own CUDA 12.9."""
    return cuda_toolkit("12.6")


@pytest.fixture(scope="session")
def nccl_horovod(tmp_path_factory, nvcc_home):
    """A sandbox on this machine, and the stack in it: a P100's, with Horovod."""
    sandbox = Sandbox(tmp_path_factory.mktemp("home"), CACHE / "user-space", {"CUDA_HOME": nvcc_home})
    stack = gpu_stack(horovod=True)
    sandbox.set_up(
        replace(stack, steps=[step_of(stack, n) for n in ("python", "tensorflow", "cuda", "horovod")])
    )
    return sandbox, stack
