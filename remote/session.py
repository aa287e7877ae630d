"""Typed requests to the agent on one host. `remote.agent.protocol` describes them."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Concatenate, ParamSpec, TypeVar

import paramiko

from trainrig.inventories.retry import Backoff, retry
from trainrig.inventories.vocabulary import Host
from trainrig.remote.agent import protocol  # noqa: F401 (the messages must be defined before one is decoded)
from trainrig.remote.agent.channel import Channel, feed_pipe
from trainrig.remote.agent.wire import BANNER, encode, read_frame
from trainrig.remote.bundle import WANTED, agent_command, agent_payload
from trainrig.remote.errors import RemoteError, Unreachable
from trainrig.remote.parallel import gather
from trainrig.remote.ssh.connection import Connection, stall_seconds
from trainrig.remote.ssh.route import SshOptions, parse_destination

P = ParamSpec("P")
T = TypeVar("T")
Json = dict[str, Any]
Frame = tuple[Json, bytes]

_OPERATION_SECONDS = 1800
_NOT_FOUND = 127
_SIDE_CHANNELS = 3
_SIDE_CHANNELS_FROM_BYTES = 3 << 20


@dataclass(frozen=True)
class Request:
    function: Callable[..., object]
    args: tuple[object, ...]
    kwargs: dict[str, object]

    def __str__(self) -> str:
        module = self.function.__module__.partition("remote.")[2].removeprefix("agent.")
        return f"{module}.{self.function.__name__}"


class Session:
    """For one thread at a time. `sibling` gives another thread its own, on the same connection."""

    def __init__(self, host: Host, options: SshOptions, connection: Connection | None = None) -> None:
        parse_destination(host.address)  # A mistyped name is refused before any host is touched.
        self.host, self.options = host, options
        self._connection = connection or Connection(host, options)
        self.on_outage: Callable[[], object] = lambda: None
        """Called before each retry. It raises to give up."""
        self.on_received: Callable[[int], object] = lambda size: None
        self._channel: paramiko.Channel | None = None
        self._unread = bytearray()
        self._banner_seen = False

    @property
    def connection(self) -> Connection:
        return self._connection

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
        sides = _SideChannels(self)
        try:
            self._send_request(request, upload is not None, upload is not None or download is not None)
            if upload is not None:
                for header, block in upload:
                    sides.send(encode(header, block))
                self._send(encode({"end": True}))
            frames = self._frames(str(request), reply)
            if download:
                download(frames)
            for _ in frames:
                pass
        except BaseException:
            self.close_channel()
            raise
        finally:
            sides.close()
        if "error" in reply:
            raise RemoteError(f"{self.host.name}: {reply['error']}")
        return reply["result"]

    def close_channel(self) -> None:
        channel, self._channel = self._channel, None
        if channel and channel.get_transport().is_active():
            try:
                with self.connection.watched():
                    channel.close()
            except Unreachable:
                return

    def close(self) -> None:
        self.connection.close()

    def _send_request(self, request: Request, uploads: bool, streams: bool) -> None:
        call = {"call": str(request), "args": request.args, "kwargs": request.kwargs}
        data = encode(call | {"upload": uploads, "streams": streams})
        if self._channel is None or self._channel.closed:
            self._channel = self.connection.execute(agent_command())
            self._unread, self._banner_seen = bytearray(), False
            # The host speaks first, so learning whether it has the agent costs no round trip.
            while BANNER not in self._unread and WANTED not in self._unread:
                self._receive()
            if WANTED in self._unread:
                self._unread, data = self._unread.replace(WANTED, b""), agent_payload() + data
        self._send(data)

    def _send(self, data: bytes) -> None:
        assert self._channel
        try:
            with self.connection.watched() as made_progress:
                position = 0
                while position < len(data):
                    sent = self._channel.send(data[position : position + 32768])
                    if not sent:
                        raise EOFError
                    position += sent
                    made_progress()
        except Unreachable:
            self._explain_if_agent_ended()
            raise

    def _frames(self, operation: str, reply: Json) -> Iterator[Frame]:
        # A login shell's start-up files may print something first.
        while not self._banner_seen:
            _, banner, rest = self._unread.partition(BANNER)
            if banner:
                self._unread, self._banner_seen = rest, True
            else:
                self._receive()
        give_up = time.monotonic() + _OPERATION_SECONDS
        while not reply:
            header, block = read_frame(self._read_exactly)
            if "result" in header or "error" in header:
                reply.update(header)
            elif header:
                yield header, block
                give_up = time.monotonic() + _OPERATION_SECONDS
            elif time.monotonic() > give_up:
                raise RemoteError(
                    f"{self.host.name}: {operation} made no progress in {_OPERATION_SECONDS} s."
                )

    def _read_exactly(self, count: int) -> bytes:
        while len(self._unread) < count:
            self._receive()
        data = bytes(self._unread[:count])
        del self._unread[:count]
        return data

    def _receive(self) -> None:
        assert self._channel
        try:
            with self.connection.watched():
                if not (data := self._channel.recv(1 << 20)):
                    raise EOFError
        except Unreachable:
            self._explain_if_agent_ended()
            raise
        self._unread += data
        self.on_received(len(data))

    def _explain_if_agent_ended(self) -> None:
        channel = self._channel
        assert channel
        channel.status_event.wait(2)
        if not 0 < channel.exit_status < 128:
            return
        said = channel.recv_stderr(1 << 16).decode(errors="replace").strip()[-1500:]
        if channel.exit_status == _NOT_FOUND:
            raise RemoteError(
                f"{self.host.name}: there is no python3 ({said}).", "Install Python 3.8 or later."
            )
        said = said or self._unread.decode(errors="replace").strip()[-300:]
        raise RemoteError(
            f"{self.host.name}: trainrig's agent ended with code {channel.exit_status}:\n{said}"
        )


class _SideChannels:
    """Deals an upload's frames to several channels, once it has turned out to be large."""

    def __init__(self, main: Session) -> None:
        self._main, self._sent, self._turn = main, 0, 0
        self._open: list[tuple[Session, str]] = []
        self._is_closed = False

    def send(self, frame: bytes) -> None:
        if self._sent < _SIDE_CHANNELS_FROM_BYTES <= self._sent + len(frame):
            threading.Thread(target=self._open_all, daemon=True).start()
        self._sent, self._turn = self._sent + len(frame), (self._turn + 1) % (len(self._open) + 1)
        if self._turn:
            side, pipe = self._open[self._turn - 1]
            self._main._send(encode({"pipe": pipe}))
            side._send(frame)
        else:
            self._main._send(frame)

    def close(self) -> None:
        self._is_closed = True
        for side, _ in self._open:
            side.close_channel()

    def _open_all(self) -> None:
        """One more is opened than is kept. A host that refuses any has too few to spare for other work."""

        def open_one(side: Session) -> str:
            side._send_request(Request(feed_pipe, (), {}), uploads=True, streams=True)
            return str(next(side._frames("a side channel", {}))[0]["pipe"])

        sides = [self._main.sibling() for _ in range(_SIDE_CHANNELS + 1)]
        pipes = [pipe for pipe in gather(open_one, sides) if isinstance(pipe, str)]
        if len(pipes) == len(sides):
            self._open = list(zip(sides, pipes, strict=True))[:_SIDE_CHANNELS]
        for side in sides[0 if self._is_closed else len(self._open) :]:
            side.close_channel()
