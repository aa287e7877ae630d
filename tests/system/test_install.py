"""trainrig as a user installs it: outside the checkout, with nothing but its base dependencies."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.rig import BIN, rig  # noqa: F401
from tests.system.tools import python_of

pytestmark = pytest.mark.system
ROOT = Path(__file__).parents[2]


def uv(*words):
    return subprocess.run([BIN / "uv", *words], check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("built")
    subprocess.run(["git", "clone", "-q", ROOT, folder / "clone"], check=True)
    uv("build", "-q", "--out-dir", folder, folder / "clone")
    clone = folder / "clone"
    return {"wheel": [*folder.glob("*.whl")], "git": [f"git+{clone.as_uri()}"], "editable": ["-e", clone]}


def install(environment, python, source):
    uv("venv", "-q", "--no-project", "--no-python-downloads", "--python", python_of(python), environment)
    uv("pip", "install", "-q", "--python", environment, *source)
    return environment


@pytest.mark.parametrize("python", ["3.10", "3.13"])
def test_a_base_install_has_few_packages(tmp_path, sources, python):
    environment = install(tmp_path / "environment", python, sources["wheel"])
    assert len(json.loads(uv("pip", "list", "--python", environment, "--format", "json"))) < 35


@pytest.mark.parametrize("python", ["3.10", "3.13"])
@pytest.mark.parametrize("source", ["wheel", "git", "editable"])
def test_a_project_with_its_own_trainer_and_images_trains(rig, sources, source, python):  # noqa: F811
    environment = install(rig.folder / "environment", python, sources[source])
    documented = (
        "from importlib.util import find_spec; from provision.rehearsal.client import stand_in\n"
        "assert find_spec('trainrig_large') and find_spec('trainrig_keras')"
    )
    rig("-c", documented, program=environment / "bin/python")
    trainrig, fab = environment / "bin/trainrig", environment / "bin/fab"
    rig.share_installed_stacks()
    (rig.project / "fabfile.py").unlink()
    for name in ("trainer", "images"):
        rig.write(f"{name}/__init__.py", "WHOSE = 'mine'\n")

    rig("init", program=trainrig)
    rig("run", "--provider", "local", program=trainrig)
    assert json.loads((rig.latest / "output/result.json").read_text())["test_accuracy"] > 0.9
    rig("up", program=fab)
    mine = rig("train", "--hosts", "--", "python", "-c", "import trainer; print(trainer.WHOSE)", program=fab)
    assert "[host-0] mine" in mine.stdout
    rig("down", program=fab)
    assert "'aws' extra" in rig("plan", "--provider", "aws", program=trainrig, code=1).text


def test_a_copy_that_has_lost_its_links_says_so(rig, sources):  # noqa: F811
    copy = shutil.copytree(sources["editable"][1] / "trainrig", rig.folder / "zip/trainrig", symlinks=True)
    (copy / "provision").unlink()
    (copy / "provision").write_text("../provision")
    refused = rig("-c", "import trainrig", program="python", cwd=copy.parent, code=1)
    assert "install from a clone" in refused.text
