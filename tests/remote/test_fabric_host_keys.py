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
