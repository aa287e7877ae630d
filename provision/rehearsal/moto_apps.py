"""Passing a request to moto, which runs inside the stand-in and has no port of its own."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from functools import cache
from typing import Any

from trainrig.provision.rehearsal.wire import Reply

_LOADING = threading.Lock()


def ask_moto(service: str, method: str, target: str, headers: Mapping[str, str], body: bytes) -> Reply:
    with _LOADING:
        app = _app(service)
    passed = {name: value for name, value in headers.items() if name not in ("host", "content-length")}
    response = app.test_client(use_cookies=False).open(target, method=method, headers=passed, data=body)
    with response:
        return Reply(response.status_code, response.get_data(), dict(response.headers))


@cache
def _app(service: str) -> Any:
    from moto.moto_server.werkzeug_app import create_backend_app

    return create_backend_app(service)
