"""Reaching hosts while a command is still importing its libraries and reading its inventory."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from trainrig.inventories.vocabulary import Host
from trainrig.remote.agent_channel import AgentChannel
from trainrig.remote.bundle import agent_payload
from trainrig.remote.errors import RemoteError
from trainrig.remote.ssh.connection import Connection
from trainrig.remote.ssh.route import SshOptions


class EarlyStart:
    """A login and the start of an agent, which is asked for nothing yet."""

    def __init__(self, host: Host, options: SshOptions) -> None:
        self.connection = Connection(host, options)
        self._channel: AgentChannel | None = None
        self._thread = threading.Thread(target=self._start, daemon=True)
        self._thread.start()

    def take_channel(self) -> AgentChannel | None:
        """Waits for the agent. After a failure it returns None, and an ordinary start gives the cause."""
        self._thread.join()
        channel, self._channel = self._channel, None
        return channel

    def _start(self) -> None:
        with suppress(RemoteError):
            if self.connection.log_in_early():
                self._channel = AgentChannel(self.connection)


_begun: dict[tuple[Host, SshOptions], EarlyStart] = {}


@contextmanager
def starting_early(destinations: Iterable[str], options: SshOptions) -> Iterator[None]:
    """Connections that no session has taken by the block's end are closed."""
    for host in {Host(name=name, address=name) for name in destinations}:
        _begun[host, options] = EarlyStart(host, options)
    threading.Thread(target=agent_payload, daemon=True).start()
    try:
        yield
    finally:
        while _begun:  # Closing waits for a login that is under way.
            threading.Thread(target=_begun.popitem()[1].connection.close, daemon=True).start()


def take_early_start(host: Host, options: SshOptions) -> EarlyStart | None:
    """Returns what was begun for this host with these options, and lets it ask questions from now on."""
    if early := _begun.pop((host, replace(options, ask=None)), None):
        early.connection.options = options
    return early
