"""An SSH channel with an agent at its other end, and the further channels that a large upload takes."""

from __future__ import annotations

import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from trainrig.remote.agent import protocol  # noqa: F401 (the messages must be defined before one is decoded)
from trainrig.remote.agent.channel import feed_pipe
from trainrig.remote.agent.wire import BANNER, encode, read_frame
from trainrig.remote.bundle import WANTED, agent_command, agent_payload
from trainrig.remote.errors import RemoteError, Unreachable
from trainrig.remote.parallel import gather
from trainrig.remote.ssh.connection import Connection

Json = dict[str, Any]
Frame = tuple[Json, bytes]

_GREETING = re.compile(rb"%s|%s(\d{3})" % (BANNER, WANTED))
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

    def encode(self, uploads: bool, streams: bool) -> bytes:
        call = {"call": str(self), "args": self.args, "kwargs": self.kwargs}
        return encode(call | {"upload": uploads, "streams": streams})


class AgentChannel:
    """Creating one starts an agent, and first sends it to a host that lacks it."""

    def __init__(self, connection: Connection) -> None:
        self.on_received: Callable[[int], object] = lambda size: None
        self._connection, self._channel = connection, connection.execute(agent_command())
        self._unread, self._has_greeted = bytearray(), False
        try:
            # The host speaks first, so learning whether it has the agent costs no round trip.
            while not (greeting := _GREETING.search(bytes(self._unread))):
                self._receive()
            if python := greeting[1]:
                del self._unread[slice(*greeting.span())]
                self.send(agent_payload(python))
        except BaseException:
            self.close()
            raise

    @property
    def is_closed(self) -> bool:
        return self._channel.closed

    def send(self, data: bytes) -> None:
        with self._watched() as made_progress:
            position = 0
            while position < len(data):
                if not (sent := self._channel.send(data[position : position + 32768])):
                    raise EOFError
                position += sent
                made_progress()

    def frames(self, request: Request, reply: Json) -> Iterator[Frame]:
        """Yields the frames that come before the request's reply, and then fills in `reply`."""
        while not self._has_greeted:  # A login shell's start-up files may print something first.
            _, banner, rest = self._unread.partition(BANNER)
            if banner:
                self._unread, self._has_greeted = rest, True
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
                name = self._connection.route.name
                raise RemoteError(f"{name}: {request} made no progress in {_OPERATION_SECONDS} s.")

    def close(self) -> None:
        if self._channel.get_transport().is_active():
            with suppress(Unreachable), self._connection.watched():
                self._channel.close()

    def _read_exactly(self, count: int) -> bytes:
        while len(self._unread) < count:
            self._receive()
        data = bytes(self._unread[:count])
        del self._unread[:count]
        return data

    def _receive(self) -> None:
        with self._watched():
            if not (data := self._channel.recv(1 << 20)):
                raise EOFError
        self._unread += data
        self.on_received(len(data))

    @contextmanager
    def _watched(self) -> Iterator[Callable[[], None]]:
        """Tells an agent that has ended from a connection that is lost."""
        try:
            with self._connection.watched() as made_progress:
                yield made_progress
        except Unreachable:
            self._channel.status_event.wait(2)
            if not 0 < (code := self._channel.exit_status) < 128:
                raise
            name = self._connection.route.name
            said = self._channel.recv_stderr(1 << 16).decode(errors="replace").strip()[-1500:]
            if code == _NOT_FOUND:
                remedy = "Install Python 3.8 or later."
                raise RemoteError(f"{name}: there is no python3 ({said}).", remedy) from None
            said = said or self._unread.decode(errors="replace").strip()[-300:]
            raise RemoteError(f"{name}: trainrig's agent ended with code {code}:\n{said}") from None


class Upload:
    """Deals frames to several channels, once they have turned out to be many bytes."""

    def __init__(self, connection: Connection, main: AgentChannel) -> None:
        self._connection, self._main, self._sent, self._turn = connection, main, 0, 0
        self._sides: list[tuple[AgentChannel, str]] = []
        self._is_closed = False

    def send(self, frame: bytes) -> None:
        if self._sent < _SIDE_CHANNELS_FROM_BYTES <= self._sent + len(frame):
            threading.Thread(target=self._open_sides, daemon=True).start()
        self._sent, self._turn = self._sent + len(frame), (self._turn + 1) % (len(self._sides) + 1)
        if self._turn:
            side, pipe = self._sides[self._turn - 1]
            self._main.send(encode({"pipe": pipe}))
            side.send(frame)
        else:
            self._main.send(frame)

    def close(self) -> None:
        self._is_closed = True
        for side, _ in self._sides:
            side.close()

    def _open_sides(self) -> None:
        """One more is opened than is kept. A host that refuses any has too few to spare for other work."""
        opened, request = list[AgentChannel](), Request(feed_pipe, (), {})

        def open_one(_: int) -> tuple[AgentChannel, str]:
            opened.append(side := AgentChannel(self._connection))
            side.send(request.encode(uploads=True, streams=True))
            return side, next(side.frames(request, {}))[0]["pipe"]

        sides = [side for side in gather(open_one, range(_SIDE_CHANNELS + 1)) if isinstance(side, tuple)]
        if len(sides) > _SIDE_CHANNELS:
            self._sides = sides[:_SIDE_CHANNELS]
        for side in set(opened) - {side for side, _ in self._sides if not self._is_closed}:
            side.close()
