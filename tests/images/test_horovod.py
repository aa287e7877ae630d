"""How Horovod's step finds a CUDA compiler, against stand-in commands. System tests run the build itself."""

import shutil
import sys
from pathlib import Path

import pytest

from tests.images.stacks import own_machine, stack_for
from tests.images.stand_in_machine import StandInMachine
from trainrig.images import matrix
from trainrig.inventories.vocabulary import Gpu

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="these steps run only on Linux"),
    pytest.mark.skipif(
        any(Path("/usr/local").glob("cuda-12*")), reason="this machine's toolkit would be found"
    ),
]


def command(path, line):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/bash\n{line}\n")
    path.chmod(0o755)


@pytest.fixture
def host(tmp_path):
    """It has no sudo, and CUDA 13 in CUDA_HOME. Its uv stops the step just before the build."""
    host = StandInMachine(tmp_path, own_machine(Gpu("1eb8")), {"no_sudo": ""})
    host.stack = stack_for(own_machine(Gpu("1eb8")), horovod=True)
    for name in ("ln", "mktemp", "readlink"):
        (tmp_path / "bin" / name).symlink_to(shutil.which(name))
    for name in ("make", "mpicxx"):
        command(tmp_path / "bin" / name, "true")
    command(tmp_path / f"cache/uv/{matrix.UV_VERSION}/uv", '[[ "$*" != *--target* ]]')
    command(tmp_path / "cuda-13/bin/nvcc", "echo Cuda compilation tools, release 13.0, V13.0.48")
    host.sandbox.env["CUDA_HOME"] = tmp_path / "cuda-13"
    return host


def test_any_cuda_12_compiler_serves_without_sudo(host, tmp_path):
    command(tmp_path / "toolkit/bin/nvcc", "echo Cuda compilation tools, release 12.2, V12.2.140")
    (tmp_path / "bin/nvcc").symlink_to(tmp_path / "toolkit/bin/nvcc")
    assert f":: using the CUDA toolkit in {tmp_path}/toolkit\n:: compiling" in host.run("horovod").output
    assert host.calls("apt") == []


def test_without_one_the_error_says_where_to_put_it(host):
    outcome = host.run("horovod")
    assert outcome.status == "failed"
    assert "Put any CUDA 12 toolkit on the PATH or in CUDA_HOME" in outcome.output
