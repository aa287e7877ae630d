"""As much of the TPU stack as can be shown without a TPU. libtpu is loaded only where it has no network."""

import json
import shlex
import subprocess
from pathlib import Path

import pytest

from tests.images.slices import metadata_of
from tests.images.stacks import rented, stack_for, step_of
from tests.support.rig import BIN
from tests.system.machines import cache_of, forget_stacks, ubuntu_machine
from tests.system.network import loopback_only
from tests.system.ubuntu import CACHE
from trainrig.images.onhost import tpu_slice

pytestmark = pytest.mark.system

STACK = stack_for(rented("v5litepod-8", 8, "22.04"))
WITHOUT_METADATA = (
    "export TPU_SKIP_MDS_QUERY=1 ENABLE_RUNTIME_UPTIME_TELEMETRY=0 GCE_METADATA_HOST=127.0.0.1:9 "
    "GCE_METADATA_IP=127.0.0.1:9 TPU_ACCELERATOR_TYPE=v5litepod-8 "
    "TPU_WORKER_ID=0 TPU_WORKER_HOSTNAMES=localhost\n"
)
GOOGLES_VARIABLES = """
import json, sys
from tensorflow.python.tools import grpc_tpu_worker as google

found = []
for metadata in json.loads(sys.argv[1]):
    google.get_metadata = lambda key: metadata[f"attributes/{key}"]
    google.get_host_ip = lambda: metadata["network-interfaces/0/ip"]
    google.os = type("os", (), {"environ": {}})
    google.setup_env_vars()
    found.append(google.os.environ)
print(json.dumps(found))
"""


@pytest.fixture(scope="module")
def site_packages():
    forget_stacks("tpu")
    with ubuntu_machine("22.04", "tpu") as machine:
        machine.set_up([step_of(STACK, "python"), step_of(STACK, "tensorflow")])
    (folder,) = cache_of("tpu").glob("environments/*/lib/*/site-packages")
    return folder


@pytest.fixture
def offline_machine(site_packages):
    with loopback_only(), ubuntu_machine("22.04", "tpu") as machine:
        yield machine


def missing_functions(site_packages):
    """Those of TensorFlow's C API that libtpu calls, and that no library in the wheel exports."""

    def symbols(kind, *libraries):
        listed = subprocess.check_output(["nm", "-D", f"--{kind}-only", *libraries], text=True)
        return {word.partition("@")[0] for word in listed.split() if word.startswith("TF_")}

    called = symbols("undefined", site_packages / "libtpu/libtpu.so")
    assert len(called) > 10
    return called - symbols("defined", *Path(site_packages, "tensorflow").rglob("lib*tensorflow*.so*"))


def test_tensorflow_exports_every_function_that_libtpu_calls(site_packages):
    assert missing_functions(site_packages) == set()


def test_the_refused_release_does_not():
    folder, pair = CACHE / "refused-tpu-release", ["tensorflow-tpu==2.20.0", "libtpu==0.0.14"]
    install = [BIN / "uv", "pip", "install", "-q", "--system-certs", "--no-deps", "--python-version", "3.11"]
    subprocess.run([*install, "--target", folder, *pair], check=True)
    assert missing_functions(folder)


def test_verify_loads_libtpu_and_finds_no_device(offline_machine):
    outcome = offline_machine.bash(WITHOUT_METADATA + step_of(STACK, "verify").script)
    assert outcome.status == "failed"
    assert "device found" in outcome.output, outcome.output
    assert "Segmentation" not in outcome.output and "SIGSEGV" not in outcome.output


def test_a_slices_workers_get_the_variables_that_googles_get(offline_machine, tmp_path, monkeypatch):
    models = ["v2-32", "v2-512", "v3-64", "v3-128", "v3-256", "v3-1024", "v3-2048", "v4-16", "v5litepod-16"]
    slices, ours = [metadata_of(model) for model in models], []
    for metadata in slices:
        monkeypatch.setattr(tpu_slice, "metadata", metadata.__getitem__)
        tpu_slice.main(tmp_path / "peers", tmp_path / "variables")
        ours.append(dict(line.split("=") for line in (tmp_path / "variables").read_text().splitlines()))
    command = shlex.join(["python", "-c", GOOGLES_VARIABLES, json.dumps(slices)])
    said = offline_machine.run(f"{WITHOUT_METADATA}{STACK.activate}{command} 2>/dev/null")
    assert ours == json.loads(said.splitlines()[-1])
