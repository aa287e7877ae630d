"""Sizes, money, counts and times as text."""

from __future__ import annotations

import os
import time


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 1000:
            return f"{count:.0f} {unit}" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:.1f} TB"


def money(amount: float | None, currency: str, digits: int = 2) -> str:
    return "unknown" if amount is None else f"{amount:.{digits}f} {currency}"


def number(value: float) -> str:
    return str(value) if isinstance(value, int) and abs(value) < 1e12 else f"{value:.4g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def clock_time(epoch: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(epoch))


def printable(text: str, keep: str = "") -> str:
    """A job's file names may hold escapes, which a terminal must show and not obey."""
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in text)


def short_path(path: os.PathLike[str] | str) -> str:
    try:
        relative = os.path.relpath(path)
    except FileNotFoundError:  # The working folder was deleted.
        return os.fspath(path)
    return os.fspath(path) if relative.startswith("..") else relative
