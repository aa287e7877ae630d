"""Messages, questions and JSON. With `--json`, standard output holds nothing but the JSON."""

from __future__ import annotations

import json as json_format
import os
import re
import shlex
import shutil
import sys
import threading
from collections import deque
from dataclasses import dataclass, field
from typing import TextIO

from trainrig.context import require_consent
from trainrig.formats import short_path
from trainrig.inventories.errors import TrainrigError

_lock = threading.RLock()
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@dataclass
class _Mode:
    program: str = "trainrig"
    json: bool = False
    ends_with_reader: bool = False
    status_line: str = ""
    reported_json: bool = False
    messages: deque[str] = field(default_factory=lambda: deque(maxlen=20))
    """The beginnings of the last few."""


_mode = _Mode()


def configure(program: str, json: bool) -> None:
    global _mode
    _mode = _Mode(program, json)


def wants_json() -> bool:
    return _mode.json


def command(words: str) -> str:
    """One of our commands, ready to paste, also where `make` ran us from a virtual environment."""
    beside = os.path.join(os.path.dirname(sys.executable), _mode.program)
    found = shutil.which(_mode.program)
    if not os.path.exists(beside) or (found and os.path.samefile(found, beside)):
        return f"{_mode.program} {words}"
    return f"{shlex.quote(short_path(beside))} {words}"


def messages() -> TextIO:
    return sys.stderr if _mode.json else sys.stdout


def is_terminal() -> bool:
    return messages().isatty() and os.environ.get("TERM") != "dumb"


def as_text(text: str) -> str:
    """File names, commands and a cloud's messages may hold escapes. These are shown, never obeyed."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text.replace("\r\n", "\n"))


def write(text: str, stream: TextIO | None = None) -> None:
    write_styled(as_text(text), stream)


def write_styled(text: str, stream: TextIO | None = None) -> None:
    """Print above the status line, if there is one. The caller vouches for every escape in the text."""
    stream = stream or messages()
    with _lock:
        _draw_status("")
        _mode.messages.append(text[:2000])
        _emit(stream, text)
        _draw_status(_mode.status_line)


def has_mentioned(*words: str) -> bool:
    """Whether one of the last few messages holds all of these."""
    with _lock:
        return any(all(word in message for word in words) for message in _mode.messages)


def end_with_reader() -> None:
    """For commands that only show things. Others go on when `| head` or the terminal has gone."""
    _mode.ends_with_reader = True


def _emit(stream: TextIO, text: str) -> None:
    try:
        stream.write(text.encode(stream.encoding, "backslashreplace").decode(stream.encoding))
        stream.flush()
    except OSError:
        if _mode.ends_with_reader:
            raise
        silence(stream)


def silence(stream: TextIO) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def set_status_line(text: str) -> None:
    with _lock:
        if text or _mode.status_line:
            _mode.status_line = text or " "
            _draw_status(text)
            _mode.status_line = text


def _draw_status(text: str) -> None:
    if _mode.status_line:
        # With wrapping off, so that a long line can still be erased.
        _emit(messages(), f"\r\x1b[K\x1b[?7l{text}\x1b[?7h")


def say(text: str = "") -> None:
    write(f"{text}\n")


def warn(text: str) -> None:
    write_styled(f"{_colour('Warning:', 33)} {as_text(text)}\n", sys.stderr)


def error(text: str) -> None:
    write_styled(f"{_colour('Error:', 31)} {as_text(text)}\n", sys.stderr)


def show_error(cause: Exception, as_result: bool = False) -> None:
    """`as_result` makes it the JSON of a command that has reported none."""
    if isinstance(cause, TrainrigError):
        # Advice names the program as the user can run it.
        remedy = cause.remedy.replace("`trainrig ", f"`{command('')}")
        text = f"{cause.message}\n{remedy}".strip()
    else:
        text = f"{type(cause).__name__}: {cause}\nRun it again with --debug to see where."
    error(text)
    if as_result and not has_reported_json():
        report_json({"error": text, "error_type": type(cause).__name__})


def has_reported_json() -> bool:
    return _mode.reported_json


def report_json(value: object) -> None:
    if _mode.json:
        _mode.reported_json = True
        # JSON has no NaN or Infinity, and a job's numbers may be either.
        value = json_format.loads(json_format.dumps(value, default=str), parse_constant=lambda _: None)
        write(json_format.dumps(value, indent=2) + "\n", sys.stdout)


def can_ask() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()


def ask(question: str) -> bool:
    with _lock:
        _draw_status("")
        sys.stderr.write(f"{as_text(question)} [y/N] ")
        sys.stderr.flush()
        return sys.stdin.readline().strip().lower() in ("y", "yes")


def confirm(question: str, yes: bool) -> None:
    require_consent(question, yes, ask if can_ask() else None)


def _colour(text: str, code: int) -> str:
    return f"\x1b[1;{code}m{text}\x1b[0m" if sys.stderr.isatty() and not os.environ.get("NO_COLOR") else text
