"""For each SSH config, `ssh` and trainrig both get in to a real OpenSSH server, or both are refused."""

import gc
import getpass
import io
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from benchmarks.openssh import SSHD, openssh_host
from tests.support.rehearsal import eventually
from trainrig.api import Project
from trainrig.inventories.vocabulary import Host
from trainrig.provision.loopback.keys import generate_key
from trainrig.remote.agent import monitor
from trainrig.remote.agent.facts import choose_ports
from trainrig.remote.errors import HostKeyRefused, LoginRefused, RemoteError, Unreachable
from trainrig.remote.parallel import on_each
from trainrig.remote.session import Session
from trainrig.remote.ssh.route import SshOptions

pytestmark = pytest.mark.skipif(not (SSHD and shutil.which("ssh")), reason="needs OpenSSH")

SUPPORT = Path(__file__).parents[1] / "support"
# The server takes a password or a code only on these ports, and checks it with password_check.c.
SERVER = """
TrustedUserCAKeys {d}/ca.pub
HostCertificate {d}/host-cert.pub
MaxAuthTries 4
ListenAddress 127.0.0.1:{password}
ListenAddress 127.0.0.1:{two_steps}
Include {d}/by-port
"""
BY_PORT = """
Match LocalPort {password}
  PasswordAuthentication yes
  PubkeyAuthentication no
Match LocalPort {two_steps}
  PasswordAuthentication yes
  AuthenticationMethods publickey,password
"""
# The first value of a keyword counts, so a case's own lines come before these.
USUAL = """
Host *
  HostName 127.0.0.1
  Port {port}
  HostKeyAlias server
  UserKnownHostsFile {d}/known
  GlobalKnownHostsFile /dev/null
  IdentityAgent none
  NumberOfPasswordPrompts 1
  KexAlgorithms curve25519-sha256@libssh.org
Host jump
  IdentityFile {d}/plain
"""
KEY = "IdentityFile {d}/plain; "
LOCALHOST = KEY + "NoHostAuthenticationForLocalhost yes; "
CERTIFICATE = "IdentityFile {d}/signed; CertificateFile {d}/valid.cert; "
BY_FABRIC, BY_SSH = "fabric", "ssh"
CASES = {
    "a key": (KEY, BY_FABRIC),
    "a key that is not authorised": ("IdentityFile {d}/signed", LoginRefused),
    "tokens and Match exec": ("Match exec true; IdentityFile {d}/%n-key", BY_FABRIC),
    "a PEM key": ("IdentityFile {d}/pem", BY_FABRIC),
    "a PKCS#8 key": ("IdentityFile {d}/pkcs8", BY_SSH),
    "a key with a passphrase": ("IdentityFile {d}/locked", BY_SSH),
    "a security key": ("IdentityFile {d}/sk; SecurityKeyProvider {d}/security_key.so", BY_SSH),
    "a user certificate": (CERTIFICATE, BY_SSH),
    "an expired certificate": ("IdentityFile {d}/signed; CertificateFile {d}/expired.cert", LoginRefused),
    "a host certificate": (KEY + "UserKnownHostsFile {d}/authority", BY_SSH),
    "another authority": (KEY + "UserKnownHostsFile {d}/other; StrictHostKeyChecking yes", HostKeyRefused),
    "a changed key": (KEY + "UserKnownHostsFile {d}/changed", HostKeyRefused),
    "a changed key, by ssh": (CERTIFICATE + "UserKnownHostsFile {d}/changed", HostKeyRefused),
    "a new key, by ssh": (CERTIFICATE + "UserKnownHostsFile /dev/null; StrictHostKeyChecking no", BY_SSH),
    "a revoked host key": (KEY + "RevokedHostKeys {d}/host.pub", HostKeyRefused),
    "KnownHostsCommand": (KEY + "UserKnownHostsFile none; KnownHostsCommand /bin/cat {d}/known", BY_SSH),
    "a full agent, with the key named": ("IdentityAgent {d}/agent; IdentityFile {d}/held.pub", BY_FABRIC),
    "a full agent alone": ("IdentityAgent {d}/agent; IdentityFile {d}/absent", LoginRefused),
    "a password": (KEY + "Port {password}", BY_SSH),
    "a wrong password": (KEY + "Port {password}; HostKeyAlias mistyped", LoginRefused),
    "a key and a second factor": (KEY + "Port {two_steps}", BY_SSH),
    "keys turned off": (KEY + "PubkeyAuthentication no", LoginRefused),
    "a cipher that Paramiko lacks": (KEY + "Ciphers chacha20-poly1305@openssh.com", BY_SSH),
    "a cipher that the server lacks": (KEY + "Ciphers aes128-cbc", Unreachable),
    "a certificate behind a jump host": (CERTIFICATE + "ProxyJump jump", BY_SSH),
    "a jump host that wants a password": (KEY + "ProxyJump jump:{password}", BY_FABRIC),
    "a live ControlMaster": ("IdentityFile {d}/absent; ControlPath {d}/master", BY_SSH),
    "a dead ControlMaster": (KEY + "ControlPath {d}/plain.pub", BY_FABRIC),
    "a misspelt keyword": (KEY + "ProxyJmp jump", RemoteError),
}


def keygen(*words):
    subprocess.run(["ssh-keygen", "-q", *words], check=True, capture_output=True)


def make_keys(d):
    for name in ("plain", "signed", "ca", "held", *(f"spare{n}" for n in range(6))):
        key = generate_key()
        (d / name).write_text(key.private)
        (d / name).chmod(0o600)
        (d / f"{name}.pub").write_text(key.public + "\n")
    shutil.copy(d / "plain", d / "target-key")
    keygen("-t", "ecdsa", "-m", "PEM", "-N", "", "-f", d / "pem")
    keygen("-t", "ecdsa", "-m", "PKCS8", "-N", "", "-f", d / "pkcs8")
    keygen("-t", "ed25519", "-a", "1", "-N", "sesame", "-f", d / "locked")
    keygen("-t", "ed25519-sk", "-w", d / "security_key.so", "-N", "", "-f", d / "sk")
    for name, validity in (("valid", "-1d:+1d"), ("expired", "-2d:-1d")):
        keygen("-s", d / "ca", "-I", name, "-n", getpass.getuser(), "-V", validity, d / "signed.pub")
        (d / "signed-cert.pub").rename(d / f"{name}.cert")
    return "".join(
        (d / f"{name}.pub").read_text() for name in ("plain", "held", "pem", "pkcs8", "locked", "sk")
    )


def build_stand_ins(d):
    for name in ("password_check", "security_key"):
        paths = [f'-DPYTHON="{sys.executable}"', f'-DSIGNER="{SUPPORT}/security_key.py"']
        subprocess.run(
            ["cc", "-shared", "-fPIC", *paths, "-o", d / f"{name}.so", SUPPORT / f"{name}.c"], check=True
        )
    (d / "askpass").write_text(
        f'#!/bin/sh\necho "$1" >>{d}/prompts\ncase "$1" in *mistyped*) echo no;; *) echo sesame;; esac\n'
    )
    (d / "askpass").chmod(0o755)


@pytest.fixture(scope="module")
def lab():
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("needs Linux and a C compiler")
    with ExitStack() as stack:
        d = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        build_stand_ins(d)
        authorized, host_key = make_keys(d), generate_key()
        (d / "host.pub").write_text(host_key.public + "\n")
        keygen("-s", d / "ca", "-h", "-I", "host", "-n", "server", d / "host.pub")
        authority, other = (d / "ca.pub").read_text(), generate_key().public
        (d / "known").write_text(f"server,mistyped {host_key.public}\n")
        (d / "changed").write_text(f"server {other}\n")
        (d / "authority").write_text(f"@cert-authority server {authority}")
        (d / "other").write_text(f"@cert-authority server {other}\n")
        names = {"d": d, **dict(zip(("password", "two_steps"), choose_ports(2), strict=True))}
        (d / "by-port").write_text(BY_PORT.format(**names))
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("LD_PRELOAD", f"{os.environ.get('LD_PRELOAD', '')} {d}/password_check.so")
            host = stack.enter_context(
                openssh_host(d / "server", authorized, SERVER.format(**names), host_key)
            )

        def config(lines, name="config"):
            text = "Host target\n" + lines.replace("; ", "\n") + USUAL
            (d / name).write_text(text.format(port=host.port, **names))
            return d / name

        def in_background(socket_name, *words):
            process = subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
            stack.enter_context(process)
            stack.callback(process.terminate)
            eventually((d / socket_name).exists)

        in_background("master", "ssh", "-F", config(KEY, "first"), "-NM", "-S", d / "master", "target")
        in_background("agent", "ssh-agent", "-D", "-a", d / "agent")
        add = ["ssh-add", "-q", *(d / f"spare{n}" for n in range(6)), d / "held"]
        subprocess.run(add, env={"SSH_AUTH_SOCK": str(d / "agent")}, check=True)
        (d / "held").unlink()
        yield SimpleNamespace(d=d, config=config, host=host)


@pytest.fixture(autouse=True)
def user(lab, rig, monkeypatch):
    monkeypatch.setenv("HOME", str(rig.home))
    monkeypatch.setenv("SSH_ASKPASS", str(lab.d / "askpass"))
    monkeypatch.setenv("SSH_ASKPASS_REQUIRE", "force")
    (lab.d / "prompts").write_text("")


def session_for(config):
    return closing(Session(Host("target", "target"), SshOptions(config_file=config)))


@pytest.mark.parametrize("case", CASES)
def test_both_get_in_or_both_are_refused(lab, case):
    lines, expected = CASES[case]
    config, gets_in = lab.config(lines), isinstance(expected, str)
    theirs = subprocess.run(["ssh", "-nF", config, "target", "echo in"], capture_output=True, text=True)
    assert (theirs.stdout == "in\n") == gets_in, theirs.stderr
    with session_for(config) as session:
        if gets_in:
            assert session.connection.execute("echo in").makefile().read() == b"in\n"
            through_ssh = getattr(session.connection.transport().sock, "family", None) == socket.AF_UNIX
            assert (BY_SSH if through_ssh else BY_FABRIC) == expected
        else:
            with pytest.raises(expected):
                session.connection.transport()


@pytest.mark.parametrize("lines", [CERTIFICATE, CERTIFICATE + "ProxyJump jump; ", LOCALHOST])
def test_a_changed_key_is_refused_even_where_ssh_is_told_to_accept_it(lab, lines):
    careless = "Host jump; " * ("jump" in lines) + "UserKnownHostsFile {d}/changed; StrictHostKeyChecking no"
    with (
        session_for(lab.config(lines + careless)) as session,
        pytest.raises(HostKeyRefused, match="has changed"),
    ):
        session.connection.transport()


def test_one_password_serves_a_whole_command_and_the_login_ends_with_it(lab):
    options = SshOptions(config_file=lab.config(KEY + "Port {password}"))
    with closing(Session(Host("target", "target"), options)) as session:
        assert session.call(monitor.status) and session.sibling().call(monitor.status)
    with closing(Session(Host("target", "target"), options)) as session:
        data = os.urandom(3 << 20)
        echo = session.connection.execute("cat")
        echo.sendall(data)
        echo.shutdown_write()
        assert echo.makefile("rb").read() == data
        shell = [*session.connection.ssh_command(lab.d), "echo in"]
        assert subprocess.check_output(shell, stdin=subprocess.DEVNULL) == b"in\n"
        master = Path(session.connection.transport().sock.getpeername())
    assert (lab.d / "prompts").read_text().count("password") == 1
    del options, session
    eventually(lambda: gc.collect() is not None and not master.parent.exists())


def test_a_jump_host_asks_once_for_all_the_hosts_behind_it(lab):
    options = SshOptions(config_file=lab.config(KEY + "ProxyJump jump:{password}"))
    with ExitStack() as stack:
        sessions = [stack.enter_context(closing(Session(Host(name, "target"), options))) for name in "abc"]
        on_each(lambda session: session.connection.transport(), sessions)
    assert (lab.d / "prompts").read_text().count("password") == 1


def test_with_control_persist_one_password_serves_later_commands_too(lab):
    config = lab.config(KEY + "Port {password}; ControlMaster auto; ControlPath {d}/kept; ControlPersist 30")
    try:
        for _ in range(2):
            with session_for(config) as session:
                assert session.connection.execute("echo in").makefile().read() == b"in\n"
    finally:
        subprocess.run(["ssh", "-F", config, "-O", "exit", "target"], check=True, capture_output=True)
    assert (lab.d / "prompts").read_text().count("password") == 1


def test_a_password_with_nobody_to_ask_says_what_is_needed(lab, monkeypatch):
    monkeypatch.delenv("SSH_ASKPASS")
    config = lab.config(KEY + "Port {password}")
    with session_for(config) as session, pytest.raises(LoginRefused, match="needs a terminal"):
        session.connection.transport()


def test_the_key_is_known_behind_a_host_certificate_and_a_lost_master_is_replaced(lab):
    with session_for(lab.config(KEY + "UserKnownHostsFile {d}/authority")) as session:
        assert session.call(monitor.status)
        assert session.connection.host_key == lab.host.host_key
        *ssh, alias = session.connection.ssh_command(lab.d)
        subprocess.run([*ssh, "-O", "exit", alias], check=True, capture_output=True)
        assert session.call(monitor.status)


def test_fabric_connections_work_through_ssh(lab, rig):
    project = Project(project=rig.project, hosts=["target"], ssh_config=lab.config(CERTIFICATE))
    with project.connections()[0] as connection:
        connection.put(io.BytesIO(b"sent"), "note")
        done = connection.run("cat note; echo aside >&2; exit 3", hide=True, warn=True, in_stream=False)
    assert (done.stdout, done.exited) == ("sent", 3) and "aside" in done.stderr
