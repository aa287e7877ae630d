"""Joins this process's standard input and output to the terminal of a job's first host."""

from __future__ import annotations

import os
import select
import shutil
import sys
import termios
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from trainrig.cluster.connect import ConnectionGroup
from trainrig.cluster.select import run_hosts
from trainrig.context import Context
from trainrig.control.commands import FollowOptions, attach
from trainrig.events import Event, Output
from trainrig.inventories.errors import TrainrigError
from trainrig.remote.agent.protocol import Terminal
from trainrig.remote.agent.terminal import send_keys
from trainrig.remote.session import Session
from trainrig.results.outcome import RunOutcome
from trainrig.results.runs import RunFolder

_DETACH, _END_OF_INPUT = b"\x1d", b"\x04"
_TICK = 0.2


def own_terminal() -> Terminal:
    columns, rows = shutil.get_terminal_size()
    return Terminal(os.environ.get("TERM", "dumb"), rows, columns)


def rejoin(context: Context, run: RunFolder) -> RunOutcome:
    record = run.read()
    with ConnectionGroup(context, run_hosts(context, record)) as group:
        session, attempt = group.sessions[0], record.attempts[-1].number
        group.log_in(session)
        if not session.call(send_keys, run.id, attempt, "", own_terminal()):
            raise TrainrigError(
                f"Run {run.id} has no terminal: it has ended, or was started without --interactive.",
                "`trainrig logs --follow` shows its output.",
            )
        return interact(group, run, FollowOptions(replay=True))


def interact(group: ConnectionGroup, run: RunFolder, options: FollowOptions) -> RunOutcome:
    """Joins this terminal to the run's first host. The other hosts' output is reported as events."""
    context, first, done = group.context, group.sessions[0], threading.Event()

    def emit(event: Event) -> None:
        if isinstance(event, Output) and event.host == first.host.name:
            with suppress(OSError):  # As with any job, results are fetched though the reader has gone.
                sys.stdout.buffer.write(event.data)
                sys.stdout.buffer.flush()
        else:
            context.emit(event)

    arguments = [context, first.sibling(), run.id, run.read().attempts[-1].number, done]
    typist = threading.Thread(target=_forward_keys, args=arguments, daemon=True)
    group.context = replace(context, emit=emit)
    try:
        with _keys_as_typed(context):
            typist.start()
            return attach(context, run, options, group)
    finally:
        done.set()
        group.context = context


@contextmanager
def _keys_as_typed(context: Context) -> Iterator[None]:
    """The job's terminal echoes and edits. Here, only Ctrl-] keeps a meaning: that of Ctrl-C."""
    if not os.isatty(0):
        yield
        return
    before, raw = termios.tcgetattr(0), termios.tcgetattr(0)
    raw[0] &= ~(termios.ICRNL | termios.IXON)
    raw[3] &= ~(termios.ICANON | termios.ECHO | termios.IEXTEN)
    unused = os.fpathconf(0, "PC_VDISABLE")
    keys = {termios.VINTR: _DETACH, termios.VQUIT: unused, termios.VSUSP: unused}
    for index, value in {**keys, termios.VMIN: 1, termios.VTIME: 0}.items():
        raw[6][index] = value
    termios.tcsetattr(0, termios.TCSANOW, raw)
    try:
        context.note("Your keys go to the job, Ctrl-C too. Ctrl-] detaches; `logs --interactive` returns.")
        yield
    finally:
        with suppress(termios.error):  # The terminal may have been closed.
            termios.tcsetattr(0, termios.TCSANOW, before)


def _forward_keys(context: Context, session: Session, run: str, attempt: int, done: threading.Event) -> None:
    sources, shown, is_terminal = [0], own_terminal(), os.isatty(0)
    while not done.is_set():
        keys = b""
        if select.select(sources, [], [], _TICK)[0] and not done.is_set():
            with suppress(OSError):
                keys = os.read(0, 4096)
            if not keys:
                # A terminal that was closed says nothing about the job's input. A pipe's end does.
                sources, keys = [], b"" if is_terminal else _END_OF_INPUT
        if not keys and own_terminal() == shown:
            continue
        shown = own_terminal()
        try:
            while not session.call_once(send_keys, run, attempt, keys.hex(), shown) and not done.wait(_TICK):
                pass
        except TrainrigError:
            if keys and not done.is_set():
                context.warn("The connection dropped, so your last keys may not have arrived.")
