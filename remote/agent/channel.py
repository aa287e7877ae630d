"""The agent's end of the connection: frames on standard input and output.

OpenSSH lets a channel have only 2 MB on its way to the host, which a distant host takes in less than a round
trip. So a large upload also uses side channels. Each feeds a named pipe, and the main channel says from which
pipe the next frame comes.
"""

from __future__ import annotations

import os
import sys
import time
from contextlib import suppress

from . import paths
from .files import remove_path, write_all
from .wire import BLOCK, encode, read_frame

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import BinaryIO

    from .wire import Frame, Json


class Channel:
    """The first argument of requests that stream frames."""

    def __init__(self) -> None:
        self._sending = False
        self._uploading = False
        self._noted_at = 0.0
        self._pipes: dict[str, BinaryIO] = {}

    def next_request(self) -> Json:
        request, _ = _read_frame(sys.stdin.buffer)
        self._uploading = request["upload"]
        return request

    def send(self, header: Json, block: bytes = b"") -> None:
        self._sending = True
        data = memoryview(encode(header, block))
        try:
            while data:
                data = data[os.write(1, data) :]
        except OSError:
            raise SystemExit from None
        self._sending = False
        if not self._uploading:  # Heartbeats go on while a laptop sleeps in the middle of an upload.
            self._note_use()

    def upload(self) -> Iterator[Frame]:
        """The frames that came with the request."""
        while self._uploading:
            header, block = _read_frame(sys.stdin.buffer)
            if pipe := header.get("pipe"):
                header, block = _read_frame(self._pipes.get(pipe) or self._open_pipe(pipe))
            self._uploading = "end" not in header
            self._note_use()
            if self._uploading:
                yield header, block
        while self._pipes:
            self._pipes.popitem()[1].close()

    def heartbeat(self) -> None:
        """Called from a signal handler, so it must not interrupt another frame."""
        if not self._sending:
            self.send({})

    def _open_pipe(self, path: str) -> BinaryIO:
        try:
            self._pipes[path] = open(path, "rb")  # noqa: SIM115 (it is closed at the upload's end)
        except FileNotFoundError:
            raise EOFError from None  # Its side channel has been closed.
        return self._pipes[path]

    def _note_use(self) -> None:
        """Tells the idle timer, if there is one, that the other end is awake."""
        if (now := time.monotonic()) - self._noted_at >= 0.2:
            self._noted_at = now
            with suppress(OSError):
                os.utime(paths.IDLE)


def feed_pipe(channel: Channel) -> None:
    """Makes this a side channel: names a pipe, and passes on to it all that arrives."""
    os.mkfifo(path := f"{paths.HOST}/upload-{os.urandom(8).hex()}", 0o600)
    try:
        channel.send({"pipe": path})
        pipe = os.open(path, os.O_WRONLY)
    finally:
        remove_path(path)
    with suppress(BrokenPipeError):
        while data := os.read(0, BLOCK):
            write_all(pipe, data)
    raise EOFError  # What is left of the input is no request.


def _read_frame(source: BinaryIO) -> Frame:
    def read_exactly(count: int) -> bytes:
        if len(data := source.read(count)) < count:
            raise EOFError
        return data

    return read_frame(read_exactly)
