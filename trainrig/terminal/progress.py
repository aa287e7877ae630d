"""Long steps: a live bar on a terminal, and now and then a plain line elsewhere."""

from __future__ import annotations

import shutil
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from trainrig.events import Progress
from trainrig.inventories.durations import format_duration
from trainrig.remote.ssh.masters import prompt_lock
from trainrig.terminal import output
from trainrig.terminal.tables import render

if TYPE_CHECKING:
    import rich.progress

# A step that ends sooner draws nothing, and so never loads rich.
_DELAY_SECONDS = 0.5
_REDRAW_SECONDS = 0.15
_PLAIN_SECONDS = 20


@contextmanager
def activity(title: str, detail: Callable[[], str] = str) -> Iterator[None]:
    began, done = time.monotonic(), threading.Event()

    def text() -> str:
        return f"{output.as_text(title)} ({format_duration(time.monotonic() - began)}) {detail()}".rstrip()

    def show() -> None:
        if not output.is_terminal():
            while not done.wait(_PLAIN_SECONDS):
                output.say(text())
        elif not done.wait(_DELAY_SECONDS):
            while not done.is_set():
                if not prompt_lock.locked():  # A redraw would erase ssh's question.
                    output.set_status_line(text())
                done.wait(_REDRAW_SECONDS)
            output.set_status_line("")

    thread = threading.Thread(target=show, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join(1)


class ProgressBar:
    """What is done of the total, the rate and the time left, as one line."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._bar: rich.progress.Progress | None = None

    def __call__(self) -> str:
        progress, on_terminal = self._progress, output.is_terminal()
        if not progress.total:
            return ""
        bar = self._bar = self._bar or self._make_bar(on_terminal)
        bar.update(bar.task_ids[0], completed=progress.done, total=progress.total)
        width = shutil.get_terminal_size().columns - len(progress.title) - 12 if on_terminal else 100
        return render(bar.get_renderable(), max(width, 10), colour=on_terminal).partition("\n")[0]

    def _make_bar(self, on_terminal: bool) -> rich.progress.Progress:
        from rich import progress as rich

        columns: list[rich.ProgressColumn | str] = [rich.BarColumn(20)] if on_terminal else []
        if self._progress.unit == "bytes":
            columns += [rich.DownloadColumn(), rich.TransferSpeedColumn()]
        else:
            columns += [rich.MofNCompleteColumn(), "steps"]
        bar = rich.Progress(*columns, rich.TimeRemainingColumn(), "left", speed_estimate_period=60)
        bar.add_task("", completed=self._progress.done)
        return bar
