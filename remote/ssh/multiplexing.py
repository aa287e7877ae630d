"""A Paramiko transport over an OpenSSH ControlMaster.

In proxy mode (OpenSSH 7.4 and later) the master relays plain packets of the SSH connection protocol, and does
the encryption itself. So commands, terminals, SFTP and forwarding work as on any other transport.
"""

from __future__ import annotations

import socket
import struct
import threading
from contextlib import ExitStack

import paramiko
from paramiko.packet import Packetizer

from trainrig.remote.ssh.masters import request

_PROXY, _PROXY_GRANTED = 0x1000000F, 0x8000000F


def join_master(path: str, seconds: float) -> paramiko.Transport:
    with ExitStack() as on_failure:
        control = on_failure.enter_context(socket.socket(socket.AF_UNIX))
        if request(control, path, _PROXY, seconds) != _PROXY_GRANTED:
            raise paramiko.SSHException("the ControlMaster refuses to share it")
        on_failure.pop_all()
    return _RelayedTransport(control)


class _PlainPackets(Packetizer):
    """A length, a padding length of zero, and the message."""

    def __init__(self, control: socket.socket) -> None:
        super().__init__(control)
        self._sending = threading.Lock()

    def write_all(self, out: object) -> None:
        """The transport calls this only for its version line, which the master does not take."""

    def start_handshake(self, timeout: float) -> None:
        """There is none to time."""

    def send_message(self, data: paramiko.Message) -> None:
        payload = data.asbytes()
        with self._sending:
            super().write_all(struct.pack(">IB", len(payload) + 1, 0) + payload)

    def read_message(self) -> tuple[int, paramiko.Message]:
        packet = self.read_all(int.from_bytes(self.read_all(4), "big"))
        return packet[1], paramiko.Message(packet[2:])


class _RelayedTransport(paramiko.Transport):
    """Starts where another transport is after its key exchange and login."""

    def __init__(self, control: socket.socket) -> None:
        super().__init__(control)
        self.packetizer = _PlainPackets(control)
        self.active = self.initial_kex_done = self.authenticated = True
        self.clear_to_send.set()
        self.start()

    def _check_banner(self) -> None:
        pass

    def _send_kex_init(self) -> None:
        pass

    def _expect_packet(self, *kinds: int) -> None:
        pass
