"""`board`: TensorBoard on loopback. It reads runs' folders here, so their history outlasts any machine."""

from __future__ import annotations

import importlib.util
import os
import re
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from trainrig.context import Context
from trainrig.control.commands import FollowOptions, attach
from trainrig.formats import counted, printable
from trainrig.inventories.errors import TrainrigError
from trainrig.provision.errors import MissingExtra
from trainrig.results.runs import RunFolder

_REFRESH_SECONDS = 2
_LONGEST_TITLE = 200
_BOARD_FILE = re.compile(r"tfevents|^projector_config")


def board(context: Context, runs: Sequence[RunFolder], port: int | None) -> None:
    """Serves until Ctrl-C."""
    if importlib.util.find_spec("tensorboard") is None:
        raise MissingExtra("board", "tensorboard")
    with tempfile.TemporaryDirectory(prefix="trainrig-board-") as view:
        places = {run: Path(view, _title(run) if len(runs) > 1 else "") for run in runs}
        for run, place in places.items():
            _link_results(run, place)
        _serve(context, places, Path(view), port)


def _title(run: RunFolder) -> str:
    """TensorBoard names a run after its folder."""
    record = run.read()
    words = [run.id, record.label or "", *(f"{name}={value}" for name, value in record.params.items())]
    title = printable(" ".join(filter(None, words))).replace("/", "_")
    return title.encode()[:_LONGEST_TITLE].decode(errors="ignore")


def _serve(context: Context, places: dict[RunFolder, Path], view: Path, port: int | None) -> None:
    closed = threading.Event()
    threading.Thread(target=_keep_fetching, args=[context, list(places), closed], daemon=True).start()
    shown = counted(len(places), "run") if len(places) > 1 else f"run {next(iter(places)).id}"
    context.note(f"TensorBoard for {shown}. Ctrl-C ends it, and leaves jobs alone.")
    command = [sys.executable, "-I", "-m", "tensorboard.main", "--logdir", str(view)]
    command += ["--host", "127.0.0.1", "--load_fast", "false", "--reload_interval", str(_REFRESH_SECONDS)]
    # A replacement machine's event file must not end the reading of those before it.
    command += ["--reload_multifile", "true", "--reload_multifile_inactive_secs", "-1"]
    command += [] if port is None else ["--port", str(port)]
    quiet = {"TF_CPP_MIN_LOG_LEVEL": "2", **os.environ}
    with (
        subprocess.Popen(command, stdin=subprocess.DEVNULL, env=quiet) as server,
        suppress(KeyboardInterrupt),
    ):
        try:
            while server.poll() is None:
                for run, place in places.items():
                    _link_results(run, place)
                with suppress(subprocess.TimeoutExpired):
                    server.wait(_REFRESH_SECONDS)
            if server.returncode:
                raise TrainrigError(f"TensorBoard ended with code {server.returncode}, for the reason above.")
        finally:
            closed.set()
            server.terminate()


def _link_results(run: RunFolder, view: Path) -> None:
    """TensorBoard reads one folder, and the run's own also holds its code and earlier snapshots.

    Files are linked one by one, because the profile plugin does not follow a link to a folder.
    """
    others = [path for name in ("work", "output") for path in run.folder.glob(f"hosts/*/{name}")]
    places = {run.folder / "output": view} | {path: view / path.relative_to(run.folder) for path in others}
    for top, place in places.items():
        for folder, _, names in os.walk(top):
            inner = Path(folder).relative_to(top)
            if "plugins" in inner.parts or any(_BOARD_FILE.search(name) for name in names):
                for name in names:
                    with suppress(FileExistsError):
                        (place / inner).mkdir(parents=True, exist_ok=True)
                        (place / inner / name).symlink_to(Path(folder, name).absolute())


def _keep_fetching(context: Context, runs: list[RunFolder], closed: threading.Event) -> None:
    """Follows each attempt in turn, in case no other terminal does."""
    followers: dict[RunFolder, threading.Thread] = {}
    while not closed.is_set():
        for run in runs:
            if not (run in followers and followers[run].is_alive()) and run.is_running():
                followers[run] = threading.Thread(target=_follow, args=[context, run], daemon=True)
                followers[run].start()
        closed.wait(_REFRESH_SECONDS)


def _follow(context: Context, run: RunFolder) -> None:
    try:
        attach(context, run, FollowOptions(stream=False))
    except TrainrigError as error:
        context.warn(str(error))
