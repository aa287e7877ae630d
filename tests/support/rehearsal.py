"""Fixtures for tests against the stand-in clouds. Import `cloud` and `stand_in_folder` into a conftest."""

import time

import pytest

from trainrig.provision.rehearsal import client, process


@pytest.fixture(scope="session")
def stand_in_folder(tmp_path_factory):
    """One stand-in serves all the tests of a process, because moto takes seconds to load."""
    folder = tmp_path_factory.getbasetemp() / "stand-in"
    yield folder
    if running := process.find(folder):
        client.StandIn(running).stop()


@pytest.fixture
def cloud(stand_in_folder, tmp_path, monkeypatch):
    """Empty accounts and an empty state folder, for this process and for the commands that it starts."""
    monkeypatch.setenv("TRAINRIG_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("TRAINRIG_REHEARSAL", str(stand_in_folder))
    stand_in = client.stand_in()
    log = stand_in_folder / "log"
    earlier = len(log.read_text())
    yield stand_in
    if stand_in.is_running():
        stand_in.reset()
    assert "Traceback" not in log.read_text()[earlier:], log.read_text()[earlier:]


def eventually(condition, seconds=30):
    """The first true value of `condition()`."""
    give_up = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < give_up, f"still false after {seconds} s"
        time.sleep(0.02)
    return value
