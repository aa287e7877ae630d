"""SSH destinations: an alias, or `user@host:port`."""

from __future__ import annotations

import re

_DESTINATION = re.compile(
    r"(?:ssh://)?(?:(?P<user>[^\s'\"`$;|&<>()]+)@)?"
    r"(?:\[(?P<bracketed>[\w:.%]+)\]|(?P<bare>\w*:\w*:[\w:.%]*$)|(?P<name>\w[\w.+-]*))(?::(?P<port>\d{1,5}))?"
)


def split_destination(text: str) -> tuple[str | None, str, int | None] | None:
    """Returns user, host and port, or None for other text. An IPv6 address may have brackets."""
    parts = _DESTINATION.fullmatch(text)
    if not parts or not 0 < int(parts["port"] or 22) < 65536:
        return None
    name = parts["bracketed"] or parts["bare"] or parts["name"]
    return parts["user"], name, int(parts["port"]) if parts["port"] else None
