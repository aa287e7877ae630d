"""OpenSSH servers on loopback, unprivileged, each with a home folder of its own."""

from __future__ import annotations

import os
import shlex
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trainrig.provision.loopback.hosts import LoopbackHost
from trainrig.provision.loopback.keys import KeyPair, generate_key
from trainrig.remote.agent.facts import free_port

SSHD = shutil.which("sshd", path=f"{os.environ.get('PATH', '')}:/usr/sbin:/usr/local/sbin")


@contextmanager
def openssh_host(
    folder: Path, authorized_key: str, more_settings: str = "", host_key: KeyPair | None = None
) -> Iterator[LoopbackHost]:
    if SSHD is None:
        sys.exit("This needs OpenSSH's sshd.")
    if os.geteuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)
    home, key = folder / "home", host_key or generate_key()
    (home / ".ssh").mkdir(parents=True, exist_ok=True)
    (home / ".ssh/authorized_keys").write_text(authorized_key + "\n")
    (folder / "host_key").write_text(key.private)
    (folder / "host_key").chmod(0o600)
    port = free_port()
    sftp = next(
        path
        for where in ("lib*", "lib*/openssh", "lib*/ssh")
        for path in Path("/usr").glob(f"{where}/sftp-server")
    )
    inherited = [name for name in os.environ.get("TRAINRIG_HOST_ENV", "").split(",") if name in os.environ]
    variables = " ".join(f'"{name}={os.environ[name]}"' for name in inherited)
    (folder / "config").write_text(
        f"""{more_settings}
ListenAddress 127.0.0.1:{port}
HostKey {folder}/host_key
AuthorizedKeysFile {home}/.ssh/authorized_keys
PasswordAuthentication no
KbdInteractiveAuthentication no
UsePAM no
StrictModes no
PidFile none
PermitUserRC no
PermitRootLogin yes
Subsystem sftp {sftp}
SetEnv "HOME={home}" {variables}
ForceCommand cd {shlex.quote(str(home))} && eval "$SSH_ORIGINAL_COMMAND"
"""
    )
    server = subprocess.Popen([SSHD, "-D", "-f", folder / "config", "-E", folder / "log"])
    try:
        _await_port(server, port, folder)
        yield LoopbackHost(port, home, key.public)
    finally:
        server.terminate()
        server.wait()


def _await_port(server: subprocess.Popen[bytes], port: int, folder: Path) -> None:
    while server.poll() is None:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.01)
    raise RuntimeError(f"sshd did not start: {(folder / 'log').read_text()}")
