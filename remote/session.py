"""Typed requests to the agent on one host. `remote.agent.protocol` describes them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from typing import Any, Concatenate, ParamSpec, TypeVar

from trainrig.inventories.retry import Backoff, retry
from trainrig.inventories.vocabulary import Host
from trainrig.remote.agent.channel import Channel
from trainrig.remote.agent.wire import encode
from trainrig.remote.agent_channel import AgentChannel, Request, Upload
from trainrig.remote.agent_channel import Frame as Frame
from trainrig.remote.agent_channel import Json as Json
from trainrig.remote.early import take_early_start
from trainrig.remote.errors import RemoteError, Unreachable
from trainrig.remote.ssh.connection import Connection, stall_seconds
from trainrig.remote.ssh.route import SshOptions, parse_destination

P = ParamSpec("P")
T = TypeVar("T")


class Session:
    """For one thread at a time. `sibling` gives another thread its own, on the same connection."""

    def __init__(self, host: Host, options: SshOptions, connection: Connection | None = None) -> None:
        parse_destination(host.address)  # A mistyped name is refused before any host is touched.
        self.host, self.options = host, options
        self._early = None if connection else take_early_start(host, options)
        self.connection = self._early.connection if self._early else connection or Connection(host, options)
        self.on_outage: Callable[[], object] = lambda: None
        """Called before each retry. It raises to give up."""
        self.on_received: Callable[[int], object] = lambda size: None
        self._channel: AgentChannel | None = None

    def sibling(self) -> Session:
        other = Session(self.host, self.options, self.connection)
        other.on_outage, other.on_received = self.on_outage, self.on_received
        return other

    def call(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Run one of the agent's functions on the host. It is sent again if the connection drops.

        So the function must be safe to repeat. For one that is not, use `call_once`.
        """
        return self.retry(lambda: self.call_once(function, *args, **kwargs))

    def call_once(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        result: T = self.exchange(Request(function, args, kwargs))
        return result

    def download(
        self,
        consume: Callable[[Iterator[Frame]], object],
        function: Callable[Concatenate[Channel, P], T],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T:
        """Like `call_once`, for a function that sends frames before its result."""
        result: T = self.exchange(Request(function, args, kwargs), download=consume)
        return result

    def upload(
        self,
        frames: Iterable[Frame],
        function: Callable[Concatenate[Channel, P], T],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T:
        """Like `call_once`, for a function that reads frames."""
        result: T = self.exchange(Request(function, args, kwargs), upload=frames)
        return result

    def retry(self, attempt: Callable[[], T]) -> T:
        """Repeat `attempt` while the connection fails, for up to four times the stall limit."""
        try:
            return attempt()
        except Unreachable:
            if not self.connection.has_logged_in:
                raise  # We never got in, so nothing was interrupted.
        # The limit counts from the first failure, which may come late in a long transfer.
        self._before_retry()
        backoff = Backoff(0.2, 5, timeout=4 * stall_seconds())
        return retry(attempt, Unreachable, backoff, before_pause=self._before_retry)

    def _before_retry(self, _: BaseException | None = None) -> None:
        self.on_outage()

    def exchange(
        self,
        request: Request,
        upload: Iterable[Frame] | None = None,
        download: Callable[[Iterator[Frame]], object] | None = None,
    ) -> Any:
        """One request and its reply, with any frames that go along or come back. It is tried once."""
        reply: Json = {}
        channel, uploads = self._open_channel(), upload is not None
        try:
            with closing(Upload(self.connection, channel)) as outgoing:
                channel.send(request.encode(uploads, streams=uploads or download is not None))
                if upload is not None:
                    for header, block in upload:
                        outgoing.send(encode(header, block))
                    channel.send(encode({"end": True}))
                frames = channel.frames(request, reply)
                if download:
                    download(frames)
                for _ in frames:
                    pass
        except BaseException:
            self.close_channel()
            raise
        if "error" in reply:
            raise RemoteError(f"{self.host.name}: {reply['error']}")
        return reply["result"]

    def close_channel(self) -> None:
        channel, self._channel = self._channel, None
        if channel:
            channel.close()

    def close(self) -> None:
        self.connection.close()

    def _open_channel(self) -> AgentChannel:
        channel = self._channel or (self._early.take_channel() if self._early else None)
        self._channel = channel if channel and not channel.is_closed else AgentChannel(self.connection)
        self._channel.on_received = self.on_received
        return self._channel
