"""Messages reach the user's addresses once, with or without the laptop, and the addresses stay secret."""

import base64
import json
import os
import signal
import socket
import sys

import psutil
import pytest

from tests.support.inbox import TOKEN
from tests.support.rehearsal import eventually
from tests.support.trees import below, files_with
from trainrig.cluster.addresses import with_addresses
from trainrig.inventories.errors import InventoryError, TrainrigError
from trainrig.inventories.loader import parse_inventory
from trainrig.remote.agent.notify import deliver
from trainrig.remote.agent.protocol import Notification, Recipients

LOGS = """
import json, os, sys
row = {"epoch": 1, "loss": float(sys.argv[1]), **{os.environ.get("KEY", "k") + "_error": 0.5}}
print(json.dumps(row), file=open(os.environ["TRAINRIG_OUTPUT"] + "/metrics.jsonl", "a"))
print(os.environ, [open(f"{top}/{name}").read() for top, _, names in os.walk(".") for name in names])
sys.exit(float(sys.argv[1]) > 5)
"""


def message(*addresses, text="Run 1 succeeded."):
    return Notification(Recipients(list(addresses), "1", "project", 0.01, 0, {}, None), "ended", text)


def waiting_processes(rig):
    def is_ours(process):
        try:
            return "agent.unattended" in process.cmdline() and str(rig.folder) in process.environ()["HOME"]
        except psutil.Error:
            return False

    return list(filter(is_ours, psutil.process_iter()))


def settled(rig, inbox):
    """Returns the messages, once no host has any more to send."""
    inbox.awaits()
    eventually(lambda: not waiting_processes(rig))
    return inbox.messages


def test_a_followed_run_is_told_once_and_the_address_is_nowhere(rig, servers, inbox):
    servers.add("a")
    inventory = rig.inventory("ssh", hosts=["a"], job={"notify": inbox.url, "secrets": ["KEY"]})
    job = *rig.waiting_job(LOGS), "0.25"
    running = rig.start("train", "--label", "<!channel>", *job, env={"KEY": "hunter2"}).shows("started")
    (waiting,) = eventually(lambda: waiting_processes(rig))
    assert TOKEN not in str([waiting.cmdline(), waiting.environ()])
    rig.gate.touch()
    shown = running.ends().text
    (text,) = settled(rig, inbox)
    assert text.startswith(f"my project (<!channel>): Run {rig.record['id']} succeeded after 0:00:")
    assert text.endswith("Last metrics: ***_error 0.5, loss 0.25") and "<" not in inbox.requests[0][1]["text"]
    assert TOKEN not in shown and files_with(TOKEN, rig.folder) == [inventory]


def test_with_the_laptop_dead_the_host_tells_of_a_grid_in_one_message(rig, servers, inbox):
    servers.add("a")
    rig.inventory("ssh", hosts=["a"])
    env = {"TRAINRIG_NOTIFY": inbox.url, "TRAINRIG_STALL_SECONDS": 2}
    job = *rig.waiting_job(LOGS), "{lr}"
    running = rig.start("train", "--grid", "lr=2,1,9", *job, env=env)
    eventually(lambda: len(below(rig.folder / "servers/a", "attempt-1/notify.json")) == 3)
    running.kill()
    rig.gate.touch()
    (text,) = settled(rig, inbox)
    assert "has ended.\n2 succeeded, 1 failed.\nBest: " in text and "(lr=1): k_error 0.5, loss 1\n" in text


@pytest.mark.chaos
def test_a_laptop_that_wakes_does_not_repeat_what_the_host_has_told(rig, servers, inbox):
    servers.add("a")
    rig.inventory("ssh", hosts=["a"], job={"secrets": ["KEY"]})
    env = {"TRAINRIG_STALL_SECONDS": 2, "KEY": "hunter2"}
    flags = "--set", f"job.notify={inbox.url}"
    running = rig.start("train", *flags, *rig.waiting_job(LOGS), "9", env=env).shows("started")
    running.signal(signal.SIGSTOP)
    rig.gate.touch()
    settled(rig, inbox)
    running.signal(signal.SIGCONT).ends(1)
    (text,) = inbox.messages
    assert "failed with exit code 1" in text and "***_error 0.5, loss 9\nSent by a," in text
    rig("train", "--resume", "latest", *flags, code=1, env=env)
    assert "Sent by" not in inbox.awaits(2)[1]


@pytest.mark.chaos
def test_a_followed_grid_on_two_hosts_is_one_message_though_one_host_is_done_early(rig, servers, inbox):
    servers.add("a"), servers.add("b")
    rig.inventory("ssh", hosts=["a", "b"])
    env = {"TRAINRIG_NOTIFY": inbox.url, "TRAINRIG_STALL_SECONDS": 3}
    rig("train", "--grid", "seconds=0,7", "--", "sleep", "{seconds}", env=env)
    (text,) = settled(rig, inbox)
    assert text.endswith("has ended.\n2 succeeded.")


@pytest.mark.chaos
def test_a_rented_run_tells_of_its_reclaim_and_its_cost_and_stores_no_address(rig, spot, inbox):
    spot.inventory(machines={"count": 2})
    running = spot.start_run(300, "--set", f"job.notify={inbox.url}").shows("step 7")
    assert not files_with(TOKEN, rig.state, rig.project)
    spot.reclaim(notice=30)
    running.ends()
    reclaim, end = inbox.awaits(2)
    assert "(rehearsal): The cloud has reclaimed a machine of run" in reclaim
    assert "succeeded" in end and "\nCost: about 0.0" in end


@pytest.mark.chaos
def test_a_rented_host_tells_of_the_end_and_the_cost_through_apprise(rig, spot, inbox):
    rig.share_installed_stacks()
    spot.inventory(job={"notify": inbox.url.replace("http:", "json:")})
    rig.env["TRAINRIG_STALL_SECONDS"] = 3
    rig.start("run", "--rehearse", *rig.waiting_job()).shows("started").kill()
    rig.gate.touch()
    inbox.awaits()
    ((_, body),) = inbox.requests
    assert "succeeded" in body["title"] and "Its cluster has cost about 0.0" in body["message"]
    rig("run", "--rehearse", *rig.waiting_job())
    assert len(inbox.requests) == 1
    spot.assert_empty()


@pytest.mark.chaos
def test_a_machine_tells_of_the_end_before_it_ends_itself_and_the_laptop_does_not_repeat_it(rig, spot, inbox):
    spot.inventory(storage="own", job={"notify": inbox.url})
    rig.env |= {"TRAINRIG_STALL_SECONDS": 4, "TRAINRIG_RELEASE_SECONDS": 8}
    rig.start("run", "--rehearse", *rig.waiting_job()).shows("started\n").kill()
    rig.gate.touch()
    eventually(lambda: not spot.cloud.machines(), 90)
    assert "succeeded" in inbox.messages[0]
    rig("run", "--rehearse", *rig.waiting_job())
    assert len(inbox.requests) == 1
    spot.assert_empty()


@pytest.mark.chaos
def test_a_silent_endpoint_holds_up_neither_the_command_nor_the_other_address(rig, servers, inbox):
    servers.add("a")
    rig.inventory("ssh", hosts=["a"])
    with socket.create_server(("127.0.0.1", 0)) as silent:
        addresses = f"http://127.0.0.1:{silent.getsockname()[1]}/x {inbox.url}"
        rig("train", "--", "true", env={"TRAINRIG_NOTIFY": addresses, "TRAINRIG_STALL_SECONDS": 2})
        with silent.accept()[0] as connection:
            while b"}" not in connection.recv(4096):
                pass
            with pytest.raises(BlockingIOError):  # The sender still waits, though the command has ended.
                connection.recv(1, socket.MSG_DONTWAIT)
    assert len(inbox.awaits()) == 1


def test_a_busy_endpoint_is_tried_again_and_a_wrong_one_is_named_by_its_number(inbox, capfd):
    inbox.refusals = [503, 429]
    assert deliver(message(inbox.url.replace("//", "//me:p%40ss@") + "/é", text="a\x1b[2J & <b>\nc"))
    ((request, body),) = inbox.requests
    assert body == {
        "text": "project: a\\x1b[2J &amp; &lt;b&gt;\nc",
        "message": "project: a\\x1b[2J & <b>\nc",
        "event": "ended",
    }
    assert base64.b64decode(request.headers["Authorization"].split()[1]) == b"me:p@ss"
    assert request.path == f"/{TOKEN}/%C3%A9" and request.headers["X-Message"] == "{{.message}}"
    for code in (404, 302):
        inbox.refusals = [code]
        assert not deliver(message(inbox.url, f"http://127.0.0.1:9/{TOKEN}"))
    said = capfd.readouterr().out
    assert "address 1: HTTP 404" in said and "address 1: HTTP 302" in said and TOKEN not in said
    assert "address 2: ConnectionRefusedError" in said and len(inbox.requests) == 1


@pytest.mark.parametrize(
    "address", ["hooks.example/SECRET", "https:///SECRET", "https://a:SECRET", "a://b SECRET"]
)
def test_a_bad_address_is_refused_with_its_place_and_not_repeated(address, monkeypatch):
    with pytest.raises(InventoryError, match=r"inventory:3: job.notify: this is not an address") as error:
        parse_inventory(f"provider: local\njob:\n  notify: {json.dumps(address)}")
    monkeypatch.setitem(os.environ, "TRAINRIG_NOTIFY", address)
    with pytest.raises(TrainrigError, match="TRAINRIG_NOTIFY: this is not an address") as from_shell:
        with_addresses(parse_inventory("provider: local"))
    assert "SECRET" not in f"{error.value}{from_shell.value}"


def test_an_address_for_apprise_is_checked_before_anything_starts(monkeypatch):
    inventory = parse_inventory("provider: local\njob: {notify: 'nonesuch://SECRET'}")
    with pytest.raises(TrainrigError, match=r"Apprise cannot read the nonesuch:// address in `job.notify`"):
        with_addresses(inventory)
    monkeypatch.setitem(sys.modules, "apprise", None)
    with pytest.raises(TrainrigError, match=r'pip install "\.\[notify\]"'):
        with_addresses(inventory)
