from dataclasses import replace

import pytest

from tests.support.rehearsal import cloud, stand_in_folder  # noqa: F401
from trainrig.provision import client


@pytest.fixture(autouse=True)
def on_the_stand_in(request):
    """Machines get SSH hosts only where a test asks."""
    if "cloud" in request.fixturenames:
        request.getfixturevalue("cloud").configure(boots_hosts=False)


@pytest.fixture
def impatient(monkeypatch):
    """For tests in which a call fails until its retries run out."""
    monkeypatch.setattr(client, "LOOPBACK_TIMEOUTS", replace(client.LOOPBACK_TIMEOUTS, retry_for=1.5))
