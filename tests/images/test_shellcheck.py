"""shellcheck reads every template, in every variant."""

import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from tests.images.stacks import own_machine, rented, stack_for
from trainrig import images
from trainrig.images import rendering
from trainrig.images.boot import boot_script
from trainrig.images.generalise import generalise_script
from trainrig.images.steps import render_py_spy
from trainrig.inventories.boot import BootRequest
from trainrig.inventories.schema import Mirrors
from trainrig.inventories.vocabulary import Gpu

TEMPLATES = Path(images.__file__).parent / "templates"
MIRRORS = {name: f"https://mirror.example/{name}" for name in ("apt", "pypi", "nvidia", "python")}
JOB = {"storage": "s3://runs", "data": {"data": "gs://data"}, "secrets": ["TOKEN"], "launcher": "mpi"}
REQUIREMENTS = {
    "requirements.txt": "-r more/it's.txt\n-e .\n",
    "more/it's.txt": "private @ git+https://${TOKEN}@git.example/private\n",
}
T4 = Gpu("1eb8")
POWERS_OFF = BootRequest("aws", "machine", "ubuntu", "ssh-ed25519 AAAA", deadline=5)
DELETES_ITSELF = replace(
    POWERS_OFF, cloud="tpu", delete_url="https://tpu.example/a", ignore_power_button=True
)
RELEASES_ITSELF = replace(POWERS_OFF, cloud="alibaba", release_url="https://ecs.example")


def variants():
    laptop = replace(own_machine(python="3.9"), user_space=True)
    yield stack_for(laptop)
    yield stack_for(laptop, REQUIREMENTS, job=JOB, horovod=True, setup=["echo 'a b' $HOME"])
    yield stack_for(laptop, tensorflow="none", setup=["true"])
    yield stack_for(own_machine(), "six", tensorflow="none", setup=["true"])
    yield stack_for(rented("T4"), "jax", tensorflow="none")
    yield stack_for(rented("T4"), "six", horovod=True)
    yield stack_for(rented("P100", ubuntu="22.04"), horovod=True, cuda="apt", mirrors=MIRRORS)
    yield stack_for(replace(rented("B200", 8), has_deadline=True))
    yield stack_for(rented("v5litepod-8", 8, ubuntu="22.04"))
    yield stack_for(rented("v5litepod-16", 4, ubuntu="22.04"))
    yield stack_for(own_machine(T4), job={"env": {"CUDA_VISIBLE_DEVICES": "0"}})
    yield stack_for(own_machine(T4, os_id="rocky", os_version="9"), horovod=True)


@pytest.fixture
def rendered(monkeypatch):
    """The distinct scripts, and the names of the templates that they came from."""
    environment, used = rendering._environment(), set()
    load = environment.get_template
    monkeypatch.setattr(environment, "get_template", lambda name, *rest: used.add(name) or load(name, *rest))
    scripts = {generalise_script(): "generalise.sh", render_py_spy.__wrapped__(Mirrors()): "py-spy.sh"}
    for request in (POWERS_OFF, RELEASES_ITSELF, DELETES_ITSELF):
        scripts[boot := boot_script(request)] = f"{request.cloud}-boot.sh"
        # To shellcheck, the scripts that it installs are only text.
        for name, script in re.findall(r"/([\w-]+) <<'SCRIPT'\n(.*?)^SCRIPT$", boot, re.S | re.M):
            scripts[script] = f"{request.cloud}-{name}.sh"
    for number, stack in enumerate(variants()):
        scripts.setdefault(stack.activate, f"{number}-activate.sh")
        for step in stack.steps:
            scripts.setdefault(step.script, f"{number}-{step.name}.sh")
    return scripts, used


def test_the_variants_reach_every_template(rendered):
    names = {str(path.relative_to(TEMPLATES)) for path in TEMPLATES.rglob("*.j2")}
    assert rendered[1] == names
    assert {"tpu-trainrig-deadline.sh", "aws-trainrig-deadline.sh", "tpu-trainrig-host-key.sh"} <= set(
        rendered[0].values()
    )


def test_shellcheck_finds_nothing(rendered, tmp_path):
    for script, name in rendered[0].items():
        (tmp_path / name).write_text(script)
    shellcheck = shutil.which("shellcheck", path=Path(sys.executable).parent) or "shellcheck"
    command = [shellcheck, "--format=gcc", *rendered[0].values()]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
