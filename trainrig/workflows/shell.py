"""`ssh`, `ssh-config` and `exec`: a shell on one host, entries for other tools, and one command on all."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import socket
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO

from trainrig.cluster.connect import ConnectionGroup
from trainrig.cluster.metadata import note_login
from trainrig.cluster.select import find_hosts
from trainrig.context import Context
from trainrig.events import Alert, Note, Output
from trainrig.inventories.errors import TrainrigError
from trainrig.provision import ledger
from trainrig.provision.ssh_config import quoted
from trainrig.remote.session import Session

_FORWARD = re.compile(
    r"(?:(?:localhost|127\.0\.0\.1):)?(?P<here>\d+)(?::(?:(?P<host>[\w.-]+|\[[\w:]+\]):)?(?P<there>\d+))?"
)


@dataclass(frozen=True)
class SshConfig:
    path: Path
    include: str
    """The line for the top of the user's own config."""
    text: str


@dataclass(frozen=True)
class ExecResult:
    host: str
    exit_code: int | None
    """None after an `error`."""
    output: bytes = b""
    """Standard output and error together, if they were captured."""
    error: TrainrigError | None = None


def ssh(context: Context, words: Sequence[str], terminal: bool, forward: Sequence[str | int] = ()) -> int:
    """Returns the exit status of the shell or command."""
    if len(context.hosts) > 1:
        raise TrainrigError("`ssh` opens one host.", "Name one, or use `exec` for several.")
    if not shutil.which("ssh"):
        raise TrainrigError("This needs OpenSSH's `ssh` command.", "Install it, or use `exec`.")
    ports = [_parse_forward(str(text)) for text in forward]
    options = ["-t" if terminal else "-T", "-oLogLevel=ERROR"]
    if ports:
        options += ["-oClearAllForwardings=no"]
        options += [f"-L127.0.0.1:{here}:{there}" for here, there in ports]
    # With no terminal there is no shell to stay for. `cat` then waits on a pipe that ends with us.
    only_forwards = bool(ports) and not words and not terminal
    target = find_hosts(context, or_last_used=True)
    with ConnectionGroup(context, target) as group, TemporaryDirectory(prefix="trainrig-ssh-") as scratch:
        # Our own login comes first: it verifies the key, follows a new address and explains a failure.
        info = group.gather_facts(session := group.sessions[0])
        # A ControlMaster of the user's own may hold the same forwards since an earlier command.
        for here, _ in () if session.connection.is_users_master else ports:
            _require_free(here)
        if target.cluster:
            note_login(target.cluster, session.host.name, info.now)
        enter = shlex.join([*info.entry, "agent.commands", target.folder, *_as_command(words)])
        command = [
            *session.connection.ssh_command(Path(scratch), *options),
            "cat" if only_forwards else enter,
        ]
        for here, there in () if words else ports:
            context.note(f"Forwarding 127.0.0.1:{here} to {there} on {session.host.name}")
        if not only_forwards:
            return subprocess.call(command)
        with subprocess.Popen(command, stdin=subprocess.PIPE) as process:
            try:
                return process.wait()
            finally:
                process.terminate()
                process.wait()  # Until then it holds the ports.


def ssh_config() -> SshConfig:
    path = ledger.write_ssh_config()
    return SshConfig(path, f"Include {quoted(path)}", path.read_text())


def execute(
    context: Context, words: Sequence[str], capture: bool, streams: tuple[BinaryIO, BinaryIO] | None = None
) -> list[ExecResult]:
    if not words:
        raise TrainrigError("There is nothing to run.", "Give a command after `--`, like: exec -- nvidia-smi")
    target = find_hosts(context, or_last_used=True)
    names = tuple(host.name for host in target.hosts)
    if streams := streams if len(names) == 1 else None:
        # A note would be printed among the command's bytes. A warning goes to standard error.
        emit = context.emit
        context = replace(
            context, emit=lambda event: emit(Alert(*event) if isinstance(event, Note) else event)
        )

    def run_on(session: Session) -> ExecResult:
        name, captured = session.host.name, bytearray()
        env = {"TRAINRIG_RANK": str(names.index(name)), "TRAINRIG_WORLD_SIZE": str(len(names))}
        consume = captured.extend if capture else lambda data: context.emit(Output(name, data, names))
        consume_stderr = None
        if streams:
            consume, consume_stderr = partial(_write, streams[0]), partial(_write, streams[1])
        try:
            code = group.run_command(session, _as_command(words), consume, env, (), consume_stderr)
            return ExecResult(name, code, bytes(captured))
        except TrainrigError as error:
            return ExecResult(name, None, error=error)
        finally:
            consume(b"")

    with ConnectionGroup(context, target) as group:
        return group.each(run_on)


def _write(stream: BinaryIO, data: bytes) -> None:
    stream.write(data)
    stream.flush()


def _parse_forward(text: str) -> tuple[int, str]:
    """The port here, and the host and port as the machine sees them."""
    parts = _FORWARD.fullmatch(text)
    if not parts or not all(0 < int(port) < 65536 for port in (parts["here"], parts["there"]) if port):
        raise TrainrigError(
            f"-L {text} is not a port to forward.",
            "Write PORT, LOCAL_PORT:PORT or LOCAL_PORT:HOST:PORT. This end is always on loopback.",
        )
    return int(parts["here"]), f"{parts['host'] or 'localhost'}:{parts['there'] or parts['here']}"


def _require_free(port: int) -> None:
    """ssh's ExitOnForwardFailure would also fail on the config's forwards, which another session may hold."""
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError as error:
        raise TrainrigError(
            f"Cannot listen on port {port}: {os.strerror(error.errno or 0)}.",
            "Choose another with -L LOCAL_PORT:PORT.",
        ) from None


def _as_command(words: Sequence[str]) -> list[str]:
    return ["bash", "--norc", "-c", words[0]] if len(words) == 1 else list(words)
