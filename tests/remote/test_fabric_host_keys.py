"""Connections that Fabric opens for the user's own tasks."""

import fabric
import pytest

from trainrig.provision.loopback.keys import generate_key
from trainrig.remote.errors import HostKeyRefused
from trainrig.remote.ssh.fabric_host_keys import check_host_keys
from trainrig.remote.ssh.route import SshOptions


@pytest.fixture
def hosts(rig, servers, monkeypatch):
    monkeypatch.setenv("HOME", str(rig.home))
    monkeypatch.setattr(fabric.Connection, "open", fabric.Connection.open)
    check_host_keys(SshOptions())
    changed = servers.add("changed", known=False)
    servers.append("known_hosts", f"[127.0.0.1]:{changed.relay.port} {generate_key().public}\n")
    return servers.add("known", openssh=True), servers.add("unknown", known=False), changed


def test_only_a_known_key_is_let_through_also_on_a_gateway(hosts):
    known, _, changed = hosts
    for name in ("known", known.destination):
        with fabric.Connection(name) as connection:
            assert connection.run("echo in", hide=True, in_stream=False).stdout == "in\n"
    with pytest.raises(HostKeyRefused, match="not a known host"):
        fabric.Connection("unknown").open()
    for connection in (
        fabric.Connection(changed.destination),
        fabric.Connection("known", gateway=fabric.Connection("changed")),
    ):
        with pytest.raises(HostKeyRefused, match="has changed"):
            connection.open()


MY_TASK = """
from fabric import task
from trainrig.tasks import ns

@task
def greet(connection):
    connection.run("echo in", in_stream=False)

ns.add_task(greet)
"""


@pytest.mark.parametrize("program", ["fab", "trainrig"])
def test_a_users_own_task_checks_a_host_that_is_in_no_cluster(rig, hosts, program):
    rig.write("fabfile.py", MY_TASK)
    assert rig("greet", "--hosts", "known", program=program).stdout == "in\n"
    for name, reason in (("unknown", "not a known host"), ("changed", "has changed")):
        refused = rig("greet", "--hosts", name, program=program, code=1)
        assert reason in refused.text and "Traceback" not in refused.text and not refused.stdout


def test_a_task_may_mix_a_clusters_hosts_with_others(rig, hosts):
    rig.write("fabfile.py", MY_TASK)
    rig.inventory()
    rig("up", "--provider", "local")
    assert rig("greet", "--hosts", "host-0,known").stdout == "in\nin\n"
