"""The proof that a machine's deadline will end it, and a TPU's deletion of itself."""

import json
import re
import sys
from dataclasses import replace
from http.server import SimpleHTTPRequestHandler

import pytest

from tests.images.packages import serving
from tests.images.stacks import rented, stack_for
from tests.images.stand_in_machine import StandInMachine
from trainrig.images.boot import boot_script
from trainrig.inventories.boot import BootRequest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these steps run only on Linux")

TARGET = replace(rented("T4"), has_deadline=True)
TIMER = {"trainrig-deadline.timer": ""}
NODE = "/v2/projects/lab/locations/us-central1-a/queuedResources/node"
NOT_FOUND = 404, {"error": {"code": 404, "status": "NOT_FOUND"}}
DENIED = 403, {"error": {"status": "PERMISSION_DENIED", "message": "Permission 'tpu.nodes.delete' denied"}}


def booted(folder, state, delete_url=""):
    host = StandInMachine(folder, TARGET, {"machine": "first", "delete-url": delete_url, **state})
    host.sandbox.env["TRAINRIG_BOOT_STATE"] = host.state
    return host


@pytest.fixture
def google(tmp_path):
    """A metadata server and an API, which gives `replies` in turn and keeps what it was asked to delete."""

    class Google(SimpleHTTPRequestHandler):
        replies, deleted = [], []

        def do_DELETE(self):
            self.deleted.append((self.path, self.headers["Authorization"]))
            status, body = self.replies.pop(0)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    Google.account = tmp_path / "google/computeMetadata/v1/instance/service-accounts/default"
    Google.account.mkdir(parents=True)
    (Google.account / "token").write_text('{"access_token": "s3cret"}')
    (Google.account / "email").write_text("node@lab.example")
    with serving(tmp_path / "google", Google) as address:
        Google.url = f"http://{address}{NODE}?force=true"
        Google.host = booted(tmp_path, TIMER, Google.url)
        Google.host.sandbox.env["TRAINRIG_METADATA_URL"] = f"http://{address}"
        yield Google


def test_every_other_step_waits_for_the_proof():
    first, *rest = stack_for(TARGET, "six", horovod=True).steps
    assert first.name == "deadline"
    assert all(step.needs for step in rest)
    assert stack_for(TARGET).fingerprint == stack_for(rented("T4")).fingerprint


@pytest.mark.parametrize(
    ("state", "status", "said"),
    [
        (TIMER, "ok", ""),
        ({}, "failed", "timer is not active"),
        ({**TIMER, "machine": ""}, "failed", "boot script has not finished after 300 s"),
    ],
)
def test_the_boot_script_must_have_started_the_timer(tmp_path, state, status, said):
    outcome = booted(tmp_path, state).run("deadline")
    assert outcome.status == status
    assert said in outcome.output


def test_a_node_proves_that_it_may_delete_itself_on_a_name_that_does_not_exist(google):
    google.replies += [(503, {}), NOT_FOUND]
    assert google.host.run("deadline").status == "ok"
    for path, login in google.deleted:
        assert re.fullmatch(rf"{NODE}-check-\w{{8}}\?force=true", path) and login == "Bearer s3cret"


@pytest.mark.parametrize(
    ("reply", "said"),
    [
        (DENIED, "binding lab --member serviceAccount:node@lab.example --role roles/tpu.admin"),
        ((404, "no such page"), "cannot ask the TPU API"),
    ],
)
def test_any_other_answer_stops_set_up(google, reply, said):
    google.replies.append(reply)
    outcome = google.host.run("deadline")
    assert outcome.status == "failed"
    assert said in outcome.output and "s3cret" not in outcome.output


def test_a_node_without_a_service_account_stops_set_up(google):
    (google.account / "token").unlink()
    outcome = google.host.run("deadline")
    assert (outcome.status, google.deleted) == ("failed", [])
    assert "machines.role" in outcome.output


def test_a_node_deletes_itself_once_its_deadline_has_passed(google):
    request = BootRequest("tpu", "first", "renter", "ssh-ed25519 AAAA", deadline=5, delete_url=google.url)
    script = re.search(r"trainrig-deadline <<'SCRIPT'\n(.*?)^SCRIPT$", boot_script(request), re.S | re.M)[1]
    script, state = script.replace("/etc/trainrig", str(google.host.state)), google.host.state
    google.replies += [DENIED, (200, {})]
    (state / "deadline").write_text("99999999999")
    assert (google.host.sandbox.bash(script).code, google.deleted) == (0, [])
    (state / "deadline").write_text("1")
    assert [google.host.sandbox.bash(script).code for _ in range(2)] == [1, 0]
    assert google.deleted == [(f"{NODE}?force=true", "Bearer s3cret")] * 2
