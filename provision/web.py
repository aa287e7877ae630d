"""Small facts about HTTP that every cloud shares."""

from __future__ import annotations

import ssl
import time
import urllib.request
from email.utils import parsedate_to_datetime
from urllib.parse import urlsplit


def is_loopback(url: str | None) -> bool:
    """A proxy cannot reach these, so they bypass it."""
    return urlsplit(url or "").hostname in ("127.0.0.1", "localhost", "::1")


def opener_for(url: str) -> urllib.request.OpenerDirector:
    return urllib.request.build_opener(urllib.request.ProxyHandler({} if is_loopback(url) else None))


def https_handler() -> urllib.request.HTTPSHandler:
    """Trusts the system's certificates and certifi's, because python.org's Python on a Mac has none."""
    import certifi

    context = ssl.create_default_context()
    context.load_verify_locations(certifi.where())
    return urllib.request.HTTPSHandler(context=context)


def clock_offset(date_header: str | None) -> float:
    """The server's clock minus ours. The header counts whole seconds, so less than two is no offset."""
    if not date_header:
        return 0
    offset = parsedate_to_datetime(date_header).timestamp() + 0.5 - time.time()
    return offset if abs(offset) >= 2 else 0
