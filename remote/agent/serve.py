"""Answers the laptop's requests, one after another. Heartbeats show that a slow one is still alive."""

from __future__ import annotations

import os
import signal
import sys
from importlib import import_module

from . import paths, protocol  # noqa: F401 (the messages must be defined before one is decoded)
from .channel import Channel
from .wire import BANNER, AgentError

_HEARTBEAT_SECONDS = 0.5
_USED_BY_JOBS = ([".steps"], [".jobs"], ["..snapshots.record", ".health", ".peers", "hashlib"])
"""A job is likely to follow a host's description. One of these lists is imported while each reply travels."""


def main() -> None:
    os.makedirs(paths.HOST, exist_ok=True)
    os.write(1, BANNER)
    channel = Channel()
    signal.signal(signal.SIGALRM, lambda *_: channel.heartbeat())
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        ahead = list(_USED_BY_JOBS) if _answer_next(channel) == "facts.describe" else []
        while True:
            for name in ahead.pop(0) if ahead else ():
                import_module(name, __package__)
            _answer_next(channel)
    except EOFError:
        os._exit(0)


def _answer_next(channel: Channel) -> str:
    """Returns the name of the function that was called."""
    request = channel.next_request()
    signal.setitimer(signal.ITIMER_REAL, _HEARTBEAT_SECONDS, _HEARTBEAT_SECONDS)
    module, _, name = request["call"].rpartition(".")
    args = [channel, *request["args"]] if request["streams"] else request["args"]
    try:
        function = getattr(import_module(f"..{module}" if "." in module else f".{module}", __package__), name)
        reply = {"result": function(*args, **request["kwargs"])}
    except (AgentError, OSError) as error:
        reply = {"error": str(error)}
    for _ in channel.upload():
        pass
    signal.setitimer(signal.ITIMER_REAL, 0)
    channel.send(reply)
    return f"{module}.{name}"
