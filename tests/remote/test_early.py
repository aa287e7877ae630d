"""Logins that begin before a command has read its inventory."""

import pytest

from tests.support.rehearsal import eventually
from trainrig.inventories.vocabulary import Host
from trainrig.remote.agent import monitor
from trainrig.remote.early import starting_early
from trainrig.remote.errors import HostKeyRefused, Unreachable
from trainrig.remote.session import Session
from trainrig.remote.ssh.route import SshOptions


@pytest.fixture(autouse=True)
def own_home(rig, monkeypatch):
    monkeypatch.setenv("HOME", str(rig.home))


def status_of(name, **options):
    session = Session(Host(name, name), SshOptions(**options))
    try:
        return session.call(monitor.status)
    finally:
        session.close()


def test_a_session_takes_over_the_login_and_the_agent(servers):
    server = servers.add("a")
    with starting_early(["a"], SshOptions()):
        eventually(lambda: any(server.home.glob(".trainrig/hosts/*")))
        assert status_of("a", ask=lambda _: False).now
    assert server.relay.connections == 1


def test_other_options_get_a_login_of_their_own(servers):
    server = servers.add("a")
    with starting_early(["a"], SshOptions()):
        eventually(lambda: server.relay.connections)
        assert status_of("a", connect_seconds=9).now
    assert server.relay.connections == 2


def test_an_unknown_host_is_left_until_it_can_be_asked_about(servers):
    server, asked = servers.add("a", known=False), []
    with starting_early(["a"], SshOptions()):
        assert status_of("a", ask=lambda question: not asked.append(question)).now
    assert (len(asked), server.relay.connections) == (1, 1)


@pytest.mark.parametrize("error", [HostKeyRefused, Unreachable])
def test_a_failure_is_reported_without_a_second_try(servers, error):
    server = servers.add("a", known=False)
    other_key = servers.key.public if error is HostKeyRefused else server.known_as.split(" ", 1)[1]
    servers.append("known_hosts", f"[127.0.0.1]:{server.relay.port} {other_key}\n")
    server.relay.stall_at = 1 if error is Unreachable else None
    seconds = 1 if error is Unreachable else 60
    with starting_early(["a"], SshOptions(connect_seconds=seconds)), pytest.raises(error):
        status_of("a", connect_seconds=seconds)
    assert server.relay.connections == 1


def test_a_bad_inventory_is_reported_while_the_host_is_silent(rig, servers):
    servers.add("a").relay.stall_at = 1
    rig.write("inventories/ssh.yaml", "provider: ssh\nstak: {}\n")
    command = rig.start("train", "--hosts", "a", "--connect-timeout", "600", "--", "true")
    assert "unknown key 'stak'" in command.ends(1, seconds=60).text


def test_the_name_of_a_clusters_machine_is_not_taken_for_an_ssh_alias(rig, servers):
    other = servers.add("host-0")
    rig.inventory("local")
    rig("up", "--provider", "local")
    rig("exec", "--hosts", "host-0", "--", "true")
    assert other.relay.connections == 0
