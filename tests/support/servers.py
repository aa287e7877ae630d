"""Machines that the user already has: real SSH servers behind relays, named in the user's SSH config."""

import getpass
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import pytest

from benchmarks.openssh import SSHD, openssh_host
from benchmarks.relay import Relay
from trainrig.provision.loopback.hosts import start_host, stop_host
from trainrig.provision.loopback.keys import generate_key


@dataclass
class Server:
    alias: str
    folder: Path
    home: Path
    relay: Relay
    known_as: str

    @property
    def destination(self):
        return f"{getpass.getuser()}@127.0.0.1:{self.relay.port}"

    def pushed(self):
        (copy,) = self.home.glob(".trainrig/hosts/*/projects/*/copy")
        return copy


class Servers:
    def __init__(self, rig, cleanup):
        self._rig, self._cleanup, self.key = rig, cleanup, generate_key()
        self.ssh = rig.home / ".ssh"
        (self.ssh / "id_ed25519").write_text(self.key.private)
        (self.ssh / "id_ed25519").chmod(0o600)
        rig.inventory("ssh")

    def add(self, alias, known=True, openssh=False, settings="", sshd_settings=""):
        folder = self._rig.folder / "servers" / alias
        if openssh:
            if not SSHD:
                pytest.skip("OpenSSH's sshd is not installed")
            host = self._cleanup.enter_context(openssh_host(folder, self.key.public, sshd_settings))
        else:
            host = start_host(folder, self.key.public, env={"TRAINRIG_CACHE": str(folder / "cache")})
            self._cleanup.callback(stop_host, folder)
        relay = Relay(host.port)
        self._cleanup.callback(relay.close)
        server = Server(alias, folder, host.home, relay, f"[127.0.0.1]:{relay.port} {host.host_key}\n")
        self.append("config", f"Host {alias}\n  HostName 127.0.0.1\n  Port {relay.port}\n  {settings}\n")
        if known:
            self.append("known_hosts", server.known_as)
        return server

    def append(self, name, text):
        with open(self.ssh / name, "a") as file:
            file.write(text)


@pytest.fixture
def servers(rig):
    with ExitStack() as cleanup:
        yield Servers(rig, cleanup)
