"""One SSH connection to a host, reopened when needed, with a time-out on every operation.

Paramiko logs in where it can, since that costs a fraction of OpenSSH's CPU time. Otherwise the user's own
`ssh` does, and the same channels run through it.
"""

from __future__ import annotations

import logging
import os
import re
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import paramiko
from paramiko.ssh_exception import IncompatiblePeer

from trainrig.inventories.vocabulary import Host
from trainrig.remote.errors import LoginRefused, RemoteError, Unreachable
from trainrig.remote.ssh import multiplexing, openssh
from trainrig.remote.ssh.host_keys import Verifier, key_line, known_keys
from trainrig.remote.ssh.login import KeyLogin, LoginCutShort
from trainrig.remote.ssh.route import Route, SshOptions, find_route

# Without a handler, Paramiko prints a traceback for each connection that fails.
logging.getLogger("paramiko").addHandler(logging.NullHandler())

BROKEN = (OSError, EOFError, paramiko.SSHException)
_KEEPALIVE_SECONDS = 15
_WINDOW = 8 << 20
_SCAN_OWN_KEY = "sh -c 'set -- $SSH_CONNECTION; ssh-keyscan -t ed25519,ecdsa,rsa -p $4 $3'"


def stall_seconds() -> float:
    """How long a host may stay silent before its connection counts as lost."""
    return float(os.environ.get("TRAINRIG_STALL_SECONDS", 30))


class Connection:
    def __init__(self, host: Host | Route, options: SshOptions) -> None:
        self.has_logged_in = False
        self._host, self.options = host, options
        self._host_key = ""
        self._control_path: str | None = None
        self._jump: Connection | None = None
        self._transport: paramiko.Transport | None = None
        self._resources = ExitStack()
        self._opening = threading.RLock()
        self._waits: dict[object, float] = {}
        self._early_failure: RemoteError | None = None

    @property
    def route(self) -> Route:
        """Found on first use, so that each host's thread runs its own `ssh -G`."""
        if isinstance(self._host, Host):
            self._host = find_route(self._host, self.options)
        return self._host

    @route.setter
    def route(self, route: Route) -> None:
        self._host = route

    @property
    def host_key(self) -> str:
        """`ssh` does not tell which key it saw, so then the host is asked, over the verified connection."""
        if not self._host_key:
            with self.execute(_SCAN_OWN_KEY) as channel, self.watched():
                lines = channel.makefile("rb").read().decode(errors="replace").splitlines()
            keys = [" ".join(line.split()[1:]) for line in lines if re.fullmatch(r"\S+ \S+ AAAA\S+", line)]
            keys.sort(key=lambda key: ("ed25519" not in key, key))
            self._host_key = next(iter([*keys, *known_keys(self.route).trusted]), str(self.route))
        return self._host_key

    @property
    def is_users_master(self) -> bool:
        """Whether it runs through the ControlMaster that the user's config names."""
        return self._control_path is not None and self._control_path == self.route.control_path

    def ssh_command(self, scratch: Path, *options: str) -> list[str]:
        """An `ssh` command up to its destination, which shares our login if `ssh` made it."""
        jump = self._jump_connection()
        through = jump.ssh_command(scratch, *openssh.jump_options(self.route, options)) if jump else None
        return openssh.command(self.route, scratch, options, self._control_path, through)

    def transport(self) -> paramiko.Transport:
        with self._opening:
            if self._transport is None or not self._transport.is_active():
                self.close()
                return self._log_in(self._open)
            return self._transport

    def log_in_early(self) -> bool:
        """Logs in if that can need neither a question nor `ssh`. A failure is raised by the next use."""
        with self._opening:
            route, known = self.route, known_keys(self.route)
            is_direct = not (route.jump or route.proxy_command or route.control_path or route.needs_openssh)
            if is_direct and known.trusted and not (known.has_authority or self.has_logged_in):
                try:
                    self._log_in(self._open_with_paramiko)
                except RemoteError as error:
                    self._early_failure = error
            return self.has_logged_in

    def execute(self, command: str) -> paramiko.Channel:
        transport = self.transport()
        with self.watched():
            channel = transport.open_session(window_size=_WINDOW)
            channel.exec_command(command)
        return channel

    @contextmanager
    def watched(self) -> Iterator[Callable[[], None]]:
        """Cut the connection unless this block ends, or calls the given function, in time.

        Paramiko's own time-outs miss a blocked write and an unanswered request.
        """
        key, limit = object(), stall_seconds()

        def made_progress() -> None:
            self._waits[key] = time.monotonic() + limit

        made_progress()
        try:
            yield made_progress
        except BROKEN as error:
            stalled = time.monotonic() >= self._waits[key]
            cause = f"no answer for {limit:.0f} s" if stalled else str(error) or "it was closed"
            raise Unreachable(f"{self.route.name}: lost the connection to {self.route}: {cause}.") from None
        finally:
            del self._waits[key]

    def close(self) -> None:
        with self._opening:
            self._transport = self._control_path = None
            self._resources.close()
            if self._jump:
                self._jump.close()

    def _log_in(self, open_transport: Callable[[], paramiko.Transport]) -> paramiko.Transport:
        try:
            self._transport, self.has_logged_in = open_transport(), True
        except BaseException:
            self.close()
            raise
        threading.Thread(target=self._cut_if_silent, args=[self._transport], daemon=True).start()
        return self._transport

    def _cut_if_silent(self, transport: paramiko.Transport) -> None:
        while transport.is_active():
            time.sleep(0.25)
            if any(limit < time.monotonic() for limit in list(self._waits.values())):
                _cut(transport)

    def _open(self) -> paramiko.Transport:
        route = self.route
        if route.pinned_keys or not shutil.which("ssh"):
            return self._open_with_paramiko()
        ours = self.options.masters.find(route)
        for path in filter(None, (route.control_path, str(ours.path) if ours else None)):
            with suppress(*BROKEN):
                return self._join_master(path)
        if jump := self._jump_connection():
            jump.transport()  # Its refusal is no reason to try this host another way.
        if route.needs_openssh or known_keys(route).has_authority:
            return self._open_with_openssh()
        try:
            return self._open_with_paramiko()
        except (LoginRefused, Unreachable) as error:
            if isinstance(error, Unreachable) and not self._openssh_may_reach(error.__context__):
                raise
            self._resources.close()
            first_try = error
        try:
            return self._open_with_openssh()
        except LoginRefused as error:
            if isinstance(first_try, LoginRefused):
                error.message = "\n".join([first_try.message, *error.message.splitlines()[1:]])
            raise
        except Unreachable:
            # Under ControlPersist, ssh discards what its proxy says.
            if route.proxy_command:
                raise first_try from None
            raise

    def _openssh_may_reach(self, cause: BaseException | None) -> bool:
        # A proxy that we start has no terminal, so it cannot ask for a password.
        proxy_may_ask = bool(self.route.proxy_command and self.options.ask)
        return proxy_may_ask or isinstance(cause, (IncompatiblePeer, LoginCutShort))

    def _open_with_openssh(self) -> paramiko.Transport:
        route, master = self.route, self.options.masters.reserve(self.route)
        shared = route.control_path if route.control_persists else None
        path = shared or str(master.path)
        options = openssh.master_options(route, path, bool(shared), stall_seconds())
        can_prompt = self.options.ask is not None or "SSH_ASKPASS" in os.environ
        limit = route.connect_seconds + 2 * stall_seconds()
        with master.starting:
            with suppress(*BROKEN):
                return self._join_master(path)
            master.path.unlink(missing_ok=True)
            build = partial(self.ssh_command, master.path.parent, *options)
            openssh.log_in(route, build, can_prompt, limit)
        try:
            return self._join_master(path)
        except BROKEN as error:
            raise Unreachable(f"{route.name}: cannot share ssh's connection to {route}: {error}.") from None

    def _join_master(self, path: str) -> paramiko.Transport:
        transport = multiplexing.join_master(path, self.route.connect_seconds)
        self._resources.callback(_cut, transport)
        self._control_path = path
        return transport

    def _jump_connection(self) -> Connection | None:
        if self._jump is None and self.route.jump:
            self._jump = Connection(self.route.jump, self.options)
        return self._jump

    def _open_with_paramiko(self) -> paramiko.Transport:
        route, failure, self._early_failure = self.route, self._early_failure, None
        if failure:
            raise failure
        verifier = Verifier(route, self.options.ask)

        def make_transport(*arguments: Any, **keywords: Any) -> paramiko.Transport:
            transport = paramiko.Transport(*arguments, **keywords)
            self._resources.callback(_cut, transport)
            _keep_allowed_algorithms(transport, route)
            verifier.prefer_known_types(transport)
            return transport

        proxy_errors: list[Callable[[], str]] = []
        (client := paramiko.SSHClient()).set_missing_host_key_policy(verifier)
        try:
            client.connect(
                route.hostname,
                route.port,
                sock=self._dial(proxy_errors),
                auth_strategy=KeyLogin(route, self.options.passphrase),  # type: ignore[arg-type]
                transport_factory=make_transport,
                timeout=route.connect_seconds,
                banner_timeout=route.connect_seconds,
                auth_timeout=max(route.connect_seconds, stall_seconds()),
            )
        except BROKEN as error:
            cause = "".join(read() for read in proxy_errors) or _plain_cause(error)
            raise Unreachable(f"{route.name}: cannot reach {route}: {cause}.") from None
        transport = client.get_transport()
        assert transport
        transport.set_keepalive(_KEEPALIVE_SECONDS)
        self._host_key = key_line(transport.get_remote_server_key())
        return transport

    def _dial(self, proxy_errors: list[Callable[[], str]]) -> socket.socket | paramiko.Channel:
        route = self.route
        if jump := self._jump_connection():
            destination = (route.hostname, route.port)
            return jump.transport().open_channel(
                "direct-tcpip", destination, ("", 0), timeout=route.connect_seconds
            )
        if route.proxy_command:
            return self._start_proxy(route.proxy_command, proxy_errors)
        plain = socket.create_connection((route.hostname, route.port), route.connect_seconds)
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return self._resources.enter_context(plain)

    def _start_proxy(self, command: str, proxy_errors: list[Callable[[], str]]) -> socket.socket:
        ours, theirs = socket.socketpair()
        errors = self._resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        with theirs:
            end = theirs.fileno()
            proxy = subprocess.Popen(
                command, shell=True, stdin=end, stdout=end, stderr=errors, start_new_session=True
            )
        self._resources.callback(_end_proxy, proxy)
        proxy_errors.append(lambda: os.pread(errors.fileno(), 500, 0).decode(errors="replace").strip())
        return self._resources.enter_context(ours)


def _keep_allowed_algorithms(transport: paramiko.Transport, route: Route) -> None:
    offered = transport.get_security_options()
    # GCM needs no separate MAC, which saves a third of a transfer's CPU time.
    offered.ciphers = sorted(offered.ciphers, key=lambda name: "gcm" not in name)
    names = {
        "ciphers": "ciphers",
        "macs": "digests",
        "kexalgorithms": "kex",
        "hostkeyalgorithms": "key_types",
    }
    for keyword, allowed in route.algorithms.items():
        setattr(
            offered, names[keyword], [name for name in getattr(offered, names[keyword]) if name in allowed]
        )


def _cut(transport: paramiko.Transport) -> None:
    # Shutting the socket first wakes Paramiko's thread, which closing would otherwise wait for.
    if isinstance(transport.sock, socket.socket):
        with suppress(OSError):
            transport.sock.shutdown(socket.SHUT_RDWR)
    with suppress(*BROKEN):
        transport.close()


def _end_proxy(proxy: subprocess.Popen[bytes]) -> None:
    if proxy.poll() is None:
        os.killpg(proxy.pid, signal.SIGKILL)
        proxy.wait()


def _plain_cause(error: BaseException) -> str:
    if isinstance(error, socket.gaierror):
        return "there is no such host name, and no such alias in your SSH config"
    if isinstance(error, TimeoutError):
        return "no answer in time; a firewall may be blocking your address"
    if "banner" in str(error) or "No existing session" in str(error):
        return "something took the connection, but no SSH server answered"
    return (
        (error.strerror if isinstance(error, OSError) else None) or str(error) or "the connection was closed"
    )
