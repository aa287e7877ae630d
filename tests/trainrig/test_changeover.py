"""What reaches a rented machine while it is set up."""

import threading
from concurrent.futures import CancelledError
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from tests.images.stacks import rented, stack_for
from tests.support.rig import NO_STACK
from trainrig.jobs.background import Transfers
from trainrig.remote.agent.protocol import StepEvent

# Set-up ends only once the data has arrived, and on a replacement the checkpoint too.
WAITS_FOR_FILES = """
has() { for _ in $(seq 600); do ls ~/.trainrig/hosts/*/runs/*/$1 && return; sleep 0.1; done; false; }
has data.json
[ ! -e GATE ] || has 'restored/output/ckpt-*.check'
"""


@pytest.mark.chaos
@pytest.mark.parametrize("storage", ["own", True, False])
def test_the_data_and_the_checkpoint_arrive_while_set_up_runs(rig, spot, storage):
    rig.write("big/a", "one")
    stack = {**NO_STACK, "setup": [WAITS_FOR_FILES.replace("GATE", str(rig.gate))]}
    spot.inventory(storage=storage, stack=stack, job={"data": {"set": "big"}})
    if storage is True:  # As on a real machine, the only bucket client is the one that set-up installs.
        (login := rig.folder / "login.sh").write_text("unset TRAINRIG_STORAGE_PYTHON\n")
        rig.env |= {"BASH_ENV": login, "TRAINRIG_HOST_ENV": "BASH_ENV,TRAINRIG_DATA_URL"}
    run = spot.start_run(200).shows("step 30")
    rig.gate.touch()
    spot.reclaim(notice=20)
    run.ends()
    assert spot.steps_taken() == list(range(1, 201))
    spot.assert_finished(200)


@pytest.fixture
def session():
    return Mock()


@pytest.fixture
def transfers(session):
    stack = stack_for(rented("T4"), job={"storage": "s3://runs"})
    return Transfers(SimpleNamespace(sessions=[session], info={session: None}), {session: stack})


def test_a_download_waits_for_its_client_and_never_begins_after_set_up_has_failed(transfers, session):
    with transfers:
        download = transfers.start(transfer := Mock(), after=transfers.clients)
        transfers.on_step(session, StepEvent("python", outcome="changed"))
        transfers.on_step(session, StepEvent("storage", outcome="failed"))
    with pytest.raises(CancelledError):
        download.result(30)
    assert not transfer.called


def test_a_reboot_waits_for_the_transfer_that_is_under_way(transfers, session):
    has_begun, may_end = threading.Event(), threading.Event()
    download = transfers.start(lambda _: (has_begun.set(), may_end.wait(30)), after=transfers.clients)
    transfers.on_step(session, StepEvent("storage", outcome="changed"))
    assert has_begun.wait(30) and transfers.paused(session).locked()
    may_end.set()
    download.result(30)
    assert not transfers.paused(session).locked()
