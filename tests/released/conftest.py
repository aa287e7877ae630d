import io
import subprocess
import tarfile
from pathlib import Path

import pytest

from tests.support.rehearsal import cloud, stand_in_folder  # noqa: F401
from tests.support.rig import rig  # noqa: F401
from tests.support.spot import spot  # noqa: F401

RELEASES = ["8071493", "3800dd5"]


@pytest.fixture(scope="session", params=RELEASES)
def release(request):
    return request.param


@pytest.fixture(scope="session")
def released(release, tmp_path_factory):
    """The environment in which commands run the released code."""
    archive = subprocess.run(["git", "archive", release], cwd=Path(__file__).parents[2], capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout does not hold the commit {release}")
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(folder, filter="data")
    # The releases are to rent from today's stand-in cloud, which has another name and other controls.
    finder, client = (folder / "provision/rehearsal" / name for name in ("process.py", "client.py"))
    finder.write_text(finder.read_text().replace("[-2:] == [__package__, ", "[-1:] == ["))
    client.write_text(f"{client.read_text()}\nStandIn.admit = StandIn.seed_account = lambda *_: None\n")
    return {"PYTHONPATH": f"{folder}:{Path(__file__).parents[1] / 'support/guard'}"}
