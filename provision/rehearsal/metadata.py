"""A machine's metadata service, as far as reclaim notices and tokens go, in its own cloud's format."""

from __future__ import annotations

from importlib import import_module

from trainrig.provision.rehearsal.machines import Machine
from trainrig.provision.rehearsal.wire import Reply, Request

_TOKEN = "rehearsal"


def answer(machine: Machine, request: Request, path: str) -> Reply:
    reply: Reply = import_module(f"{__package__}.{machine.cloud}").metadata(machine, request, path)
    return reply


def check_token(request: Request, path: str, header: str) -> Reply | None:
    """Hands out a session token, or refuses a read that lacks it."""
    if (request.method, path) == ("PUT", "/latest/api/token"):
        return Reply(200, _TOKEN.encode()) if f"{header}-ttl-seconds" in request.headers else Reply(400)
    return None if request.headers.get(header) == _TOKEN else Reply(401)
