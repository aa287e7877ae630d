"""A TCP relay on loopback that can delay, stall or cut what passes through it."""

from __future__ import annotations

import math
import queue
import socket
import threading
import time
from contextlib import suppress


class Relay:
    def __init__(self, target_port: int, delay: float = 0, bytes_a_second: float = math.inf) -> None:
        """The `delay` and the rate hold in each direction. All connections share that rate."""
        self._target, self._delay, self._rate = target_port, delay, bytes_a_second
        self._free_at, self._lock = {True: 0.0, False: 0.0}, threading.Lock()
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=128)
        self.port: int = self._listener.getsockname()[1]
        self.connections = self.bytes_passed = self.round_trips = 0
        self.cut_at: int | None = None
        """Cut the connection once, when `bytes_passed` reaches this."""
        self.stall_at: int | None = None
        """The same for a stall."""
        self.refusing = False
        self._sockets: list[socket.socket] = []
        self._stalled: set[socket.socket] = set()
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self) -> None:
        for each in list(self._sockets):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def stall(self) -> None:
        """The open connections stay open and carry nothing more, as after a change of network."""
        self._stalled.update(self._sockets)

    def close(self) -> None:
        self.cut()
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        for each in (self._listener, *self._sockets):
            each.close()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                self._join(self._listener.accept()[0])

    def _join(self, client: socket.socket) -> None:
        try:
            if self.refusing:
                raise ConnectionRefusedError
            server = socket.create_connection(("127.0.0.1", self._target))
        except OSError:
            client.close()
            return
        self.connections += 1
        self._sockets += [client, server]
        for source, target in ((client, server), (server, client)):
            source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            line: queue.Queue[tuple[float, bytes]] = queue.Queue(256)
            threading.Thread(target=self._read, args=[source, line, source is client], daemon=True).start()
            threading.Thread(target=self._write, args=[target, line, source is client], daemon=True).start()

    def _read(self, source: socket.socket, line: queue.Queue[tuple[float, bytes]], from_client: bool) -> None:
        with suppress(OSError):
            while data := source.recv(1 << 16):
                self.bytes_passed += len(data)
                if self.cut_at is not None and self.bytes_passed >= self.cut_at:
                    self.cut_at = None
                    self.cut()
                    break
                if self.stall_at is not None and self.bytes_passed >= self.stall_at:
                    self.stall_at = None
                    self.stall()
                with self._lock:
                    sent_at = max(time.monotonic(), self._free_at[from_client]) + len(data) / self._rate
                    self._free_at[from_client] = sent_at
                line.put((sent_at + self._delay, data))
        line.put((time.monotonic() + self._delay, b""))

    def _write(
        self, target: socket.socket, line: queue.Queue[tuple[float, bytes]], from_client: bool
    ) -> None:
        asked_at = 0.0
        with suppress(OSError):
            while True:
                due, data = line.get()
                time.sleep(max(0, due - time.monotonic()))
                if target in self._stalled:
                    return None
                if not data:
                    return target.shutdown(socket.SHUT_WR)
                # What follows the client's last turn within a round trip cannot have waited for an answer.
                if from_client and due - asked_at > 2 * self._delay:
                    self.round_trips, asked_at = self.round_trips + 1, due
                target.sendall(data)
        return None
