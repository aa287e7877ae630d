"""Finding, starting and ending the stand-in's process."""

from __future__ import annotations

import fcntl
import json
import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

import psutil

from trainrig.inventories.files import file_lock
from trainrig.provision import ledger
from trainrig.provision.errors import ProvisionError

_ROOT = Path(__file__).parents[3]
_TIMEOUT_SECONDS = 120
_leases: dict[Path, IO[str]] = {}


@dataclass(frozen=True)
class Running:
    pid: int
    folder: str
    url: str
    key: str = field(repr=False)
    storage_key: str = field(repr=False)

    def is_alive(self) -> bool:
        """A process id may have been given to another program since."""
        try:
            return psutil.Process(self.pid).cmdline()[-1:] == [self.folder]
        except psutil.Error:
            return False


def folder() -> Path:
    chosen = os.environ.get("TRAINRIG_REHEARSAL")
    return Path(chosen).expanduser().resolve() if chosen else ledger.home() / "rehearsal"


def find(place: Path) -> Running | None:
    try:
        running = Running(**json.loads((place / "server.json").read_text()))
    except FileNotFoundError:
        return None
    return running if running.is_alive() else None


def find_or_start(place: Path) -> Running:
    """It then stays for at least as long as this process lives."""
    try:
        place.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        place.mkdir(mode=0o700, exist_ok=True)
        with file_lock(place / "start.lock"):
            lease = open(place / "users.lock", "a")  # noqa: SIM115
            fcntl.flock(lease, fcntl.LOCK_SH)
            release(place)
            _leases[place] = lease
            return find(place) or _start(place)
    except OSError as error:
        raise ProvisionError(
            f"Cannot start the stand-in cloud in {place}: {error.strerror}.",
            "Make room there, or set TRAINRIG_HOME to another folder.",
        ) from error


def release(place: Path) -> None:
    if lease := _leases.pop(place, None):
        lease.close()


def end(running: Running) -> None:
    if running.is_alive():
        with suppress(psutil.NoSuchProcess):
            psutil.Process(running.pid).terminate()
    give_up = time.monotonic() + _TIMEOUT_SECONDS
    while running.is_alive():
        if time.monotonic() > give_up:
            raise ProvisionError(f"The stand-in cloud, process {running.pid}, will not end.")
        time.sleep(0.02)


def _start(place: Path) -> Running:
    env = {name: value for name, value in os.environ.items() if not name.startswith(("AWS_", "MOTO_"))}
    env |= {"AWS_EC2_METADATA_DISABLED": "true", "MOTO_EC2_LOAD_DEFAULT_AMIS": "false"}
    with open(place / "log", "wb") as log:
        # It starts in trainrig's own folder, so that no module of the user's project can shadow one of ours.
        child = subprocess.Popen(
            [sys.executable, "-m", str(__package__), str(place)],
            cwd=_ROOT,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    threading.Thread(target=child.wait, daemon=True).start()
    give_up = time.monotonic() + _TIMEOUT_SECONDS
    while (running := find(place)) is None:
        if child.returncode is not None or time.monotonic() > give_up:
            child.kill()
            raise ProvisionError("The stand-in cloud did not start.", f"Its log is {place / 'log'}.")
        time.sleep(0.01)
    return running
