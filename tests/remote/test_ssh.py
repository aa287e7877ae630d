import getpass
import os
import shutil
import subprocess

import pytest
from cryptography.hazmat.primitives import serialization as form

from tests.support.rehearsal import eventually
from trainrig.inventories.vocabulary import Host
from trainrig.provision.loopback.keys import generate_key
from trainrig.remote.agent import monitor
from trainrig.remote.errors import HostKeyRefused, LoginRefused, RemoteError, Unreachable
from trainrig.remote.session import Session
from trainrig.remote.ssh.route import SshOptions, find_route, parse_destination


@pytest.fixture(autouse=True)
def own_home(rig, monkeypatch):
    monkeypatch.setenv("HOME", str(rig.home))


def log_in(address, **options):
    return status_of(Host(address, address), **options)


def created(servers, server):
    pinned = (server.known_as.split(" ", 1)[1].strip(),)
    return Host("host-0", server.destination, key_file=str(servers.ssh / "id_ed25519"), host_keys=pinned)


def status_of(host, **options):
    session = Session(host, SshOptions(**options))
    try:
        return session.call(monitor.status)
    finally:
        session.close()


@pytest.mark.parametrize("openssh", [False, True])
def test_a_known_host_is_reached_by_alias_and_by_destination(servers, openssh):
    server = servers.add("a", openssh=openssh)
    assert log_in("a").jobs == []
    assert log_in(server.destination).jobs == []


@pytest.mark.parametrize("strict", ["yes", "ask", "accept-new", "no"])
def test_a_changed_key_is_refused_whatever_the_config_says(servers, strict):
    server = servers.add("a", known=False, settings=f"StrictHostKeyChecking {strict}")
    servers.append("known_hosts", f"[127.0.0.1]:{server.relay.port} {generate_key().public}\n")
    with pytest.raises(HostKeyRefused, match=r"has changed.*known_hosts:1"):
        log_in("a", ask=lambda question: True)
    assert not (server.home / ".trainrig").exists()


def test_an_unknown_key_is_refused_with_its_fingerprint_or_asked_about(servers):
    server = servers.add("a", known=False)
    for ask in (None, lambda question: False):
        with pytest.raises(HostKeyRefused, match="SHA256:"):
            log_in("a", ask=ask)
    log_in("a", ask=lambda question: "SHA256:" in question)
    assert (servers.ssh / "known_hosts").read_text() == server.known_as


def test_an_unknown_key_follows_the_config(servers):
    server = servers.add("a", known=False, settings="StrictHostKeyChecking accept-new")
    servers.add("b", known=False, settings="StrictHostKeyChecking yes")
    log_in("a")
    with pytest.raises(HostKeyRefused):
        log_in("b", ask=lambda question: True)
    assert (servers.ssh / "known_hosts").read_text() == server.known_as


@pytest.mark.skipif(not shutil.which("ssh-keygen"), reason="needs OpenSSH")
def test_hashed_known_hosts_are_read(servers):
    servers.add("a")
    subprocess.run(["ssh-keygen", "-H", "-f", servers.ssh / "known_hosts"], check=True, capture_output=True)
    assert "127.0.0.1" not in (servers.ssh / "known_hosts").read_text()
    assert log_in("a")


def test_config_lines_that_do_not_concern_us_break_nothing(servers):
    servers.add("a")
    (servers.ssh / "config").rename(servers.ssh / "included")
    noise = "IgnoreUnknown UseKeychain\nUseKeychain yes\nMatch user x\n  Port 1\nHost b\n Port=2\nHost *\n"
    (servers.ssh / "config").write_bytes(b"# \xff\r\n" + noise.encode() + b"Include incl* missing\r\n")
    assert log_in("a")


def test_a_config_that_ssh_refuses_is_named_and_spares_the_hosts_that_we_created(servers):
    server = servers.add("a")
    servers.append("config", "Port x\n")
    with pytest.raises(RemoteError, match=r"config line 5"):
        log_in("a")
    assert status_of(created(servers, server))


def test_without_ssh_a_host_that_we_created_is_reached(servers, monkeypatch):
    server = servers.add("a")
    monkeypatch.setenv("PATH", "")
    assert status_of(created(servers, server))
    with pytest.raises(RemoteError, match="Install OpenSSH"):
        log_in("a")
    (servers.ssh / "config").unlink()
    assert log_in(server.destination)


def test_a_jump_host_is_used_and_verified(servers):
    jump = servers.add("jump", known=False)
    servers.add("a", settings="ProxyJump jump")
    with pytest.raises(HostKeyRefused, match="jump"):
        log_in("a")
    servers.append("known_hosts", jump.known_as)
    assert log_in("a")
    assert jump.relay.connections == 2


@pytest.mark.skipif(not shutil.which("ssh"), reason="needs OpenSSH")
def test_a_proxy_command_is_used_and_its_complaint_is_shown(servers):
    jump = servers.add("jump")
    ssh = f"ssh -F none -i {servers.ssh}/id_ed25519 -oUserKnownHostsFile={servers.ssh}/known_hosts"
    servers.add("a", settings=f"ProxyCommand {ssh} -p {jump.relay.port} -W %h:%p 127.0.0.1")
    servers.add("b", settings="ProxyCommand echo token expired >&2")
    assert log_in("a")
    assert jump.relay.connections == 1
    with pytest.raises(Unreachable, match="token expired"):
        log_in("b")


@pytest.mark.skipif(not shutil.which("ssh-agent"), reason="needs OpenSSH")
def test_a_key_in_an_agent_is_used(servers, monkeypatch, tmp_path_factory):
    servers.add("a")
    socket = tmp_path_factory.mktemp("a") / "s"
    with subprocess.Popen(["ssh-agent", "-D", "-a", socket], stdout=subprocess.DEVNULL) as agent:
        try:
            monkeypatch.setenv("SSH_AUTH_SOCK", str(socket))
            add = ["ssh-add", servers.ssh / "id_ed25519"]
            eventually(lambda: subprocess.run(add, capture_output=True).returncode == 0)
            os.unlink(servers.ssh / "id_ed25519")
            assert log_in("a")
        finally:
            agent.terminate()


def test_a_refused_login_names_user_host_key_and_cause(servers):
    server = servers.add("a")
    (servers.ssh / "rsa").write_text(generate_key("rsa").private)
    with pytest.raises(LoginRefused) as refusal:
        log_in("a", identities=(str(servers.ssh / "rsa"), str(servers.ssh / "absent")))
    assert f"{getpass.getuser()}@127.0.0.1:{server.relay.port}" in str(refusal.value)
    assert "rsa: refused by the host" in str(refusal.value)
    assert "absent: No such file" in str(refusal.value)


def test_a_locked_key_says_so_and_opens_with_its_passphrase(servers):
    servers.add("a")
    key = form.load_ssh_private_key(servers.key.private.encode(), None)
    locked = key.private_bytes(
        form.Encoding.PEM, form.PrivateFormat.OpenSSH, form.BestAvailableEncryption(b"pw")
    )
    (servers.ssh / "id_ed25519").write_bytes(locked)
    with pytest.raises(LoginRefused, match="needs its passphrase"):
        log_in("a")
    assert log_in("a", passphrase="pw")


def test_a_closed_port_and_a_silent_one_are_unreachable(servers):
    servers.add("a").relay.close()
    servers.add("b").relay.refusing = True
    with pytest.raises(Unreachable, match="refused"):
        log_in("a")
    with pytest.raises(Unreachable, match="b: cannot reach"):
        log_in("b")


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("gpu", (None, "gpu", None)),
        ("me@10.0.0.1:2222", ("me", "10.0.0.1", 2222)),
        ("me@corp.com@box", ("me@corp.com", "box", None)),
        ("[::1]:22", (None, "::1", 22)),
        ("me@fe80::1", ("me", "fe80::1", None)),
    ],
)
def test_destinations(text, parts):
    assert parse_destination(text) == parts


@pytest.mark.parametrize("text", ["-oProxyCommand=x", "a b", "a:0", "a:99999", "$(x)@a", ""])
def test_what_is_no_destination_is_refused(text):
    with pytest.raises(RemoteError, match="not an SSH destination"):
        find_route(Host(text, text), SshOptions())
