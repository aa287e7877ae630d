"""Lets one host's failure or preemption stop the others, also while the laptop is away.

The first host listens on its private address for as long as the job runs. A message is the job's random
token, a reason and a time limit, and can do nothing but ask for a stop.
"""

from __future__ import annotations

import socket
import threading
import time

from . import tasks

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .protocol import PeerGroup, StopReason

REASONS: tuple[StopReason, ...] = ("peer", "notice", "deadline", "user", "shutdown", "move")
_JOIN_SECONDS = 120


class Peers:
    def __init__(self, group: PeerGroup, rank: int, folder: str) -> None:
        self._folder = folder
        self._address = (group.address, group.port)
        self._token = group.token.encode()
        self._connections: list[socket.socket] = []
        self._stop_message: str | None = None
        self._lock = threading.Lock()
        self._joined = threading.Event()
        if rank:
            threading.Thread(target=self._join, daemon=True).start()
        else:
            self._joined.set()
            self._listen()

    def request_stop(self, reason: StopReason, grace: float) -> None:
        self._joined.wait(1)
        with self._lock:
            if self._stop_message is None:
                self._stop_message = f"{reason} {max(0, round(grace))}"
                for connection in self._connections:
                    self._send(connection, self._stop_message)

    def _listen(self) -> None:
        family = socket.AF_INET6 if ":" in self._address[0] else socket.AF_INET
        try:
            listener = socket.create_server(self._address, family=family, backlog=256)
        except OSError:
            return  # The laptop stops the others too, whenever it is attached.

        def accept() -> None:
            while True:
                threading.Thread(target=self._receive, args=[listener.accept()[0]], daemon=True).start()

        threading.Thread(target=accept, daemon=True).start()

    def _join(self) -> None:
        give_up = time.monotonic() + _JOIN_SECONDS
        while time.monotonic() < give_up:
            try:
                connection = socket.create_connection(self._address, timeout=5)
            except OSError:
                time.sleep(0.1)
                continue
            connection.settimeout(None)
            self._send(connection, "here 0")
            self._add(connection)
            self._joined.set()
            self._receive(connection)
            return

    def _receive(self, connection: socket.socket) -> None:
        try:
            with connection.makefile("rb") as messages:
                while (message := messages.readline(200).split())[:1] == [self._token]:
                    _, word, grace = (part.decode() for part in message)
                    if reason := next((reason for reason in REASONS if reason == word), None):
                        tasks.request_stop(self._folder, reason, int(grace))
                    else:
                        self._add(connection)
        except OSError:
            return

    def _add(self, connection: socket.socket) -> None:
        with self._lock:
            self._connections.append(connection)
            if self._stop_message:
                self._send(connection, self._stop_message)

    def _send(self, connection: socket.socket, word: str) -> None:
        try:
            connection.sendall(b"%s %s\n" % (self._token, word.encode()))
        except OSError:
            return
