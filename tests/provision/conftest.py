from dataclasses import replace
from pathlib import Path

import pytest

from tests.support.rehearsal import cloud, stand_in_folder  # noqa: F401
from trainrig.provision import client

DOCS = Path(__file__).parents[2] / "docs"


@pytest.fixture(autouse=True)
def on_the_stand_in(request):
    """Machines get SSH hosts only where a test asks, and every call must be in the documented policy."""
    if "cloud" not in request.fixturenames:
        yield
        return
    stand_in = request.getfixturevalue("cloud")
    stand_in.configure(boots_hosts=False)
    yield
    for provider, action in {(call.cloud, call.action) for call in stand_in.calls() if call.cloud != "tpu"}:
        page = (DOCS / f"{provider}.md").read_text()
        assert f':{action}"' in page or f":{action}`" in page, f"docs/{provider}.md lacks {action}"


@pytest.fixture
def impatient(monkeypatch):
    """For tests in which a call fails until its retries run out."""
    monkeypatch.setattr(client, "LOOPBACK_TIMEOUTS", replace(client.LOOPBACK_TIMEOUTS, retry_for=1.5))
