"""The stand-in's process: `python -m trainrig.provision.rehearsal FOLDER`. The client starts it."""

from __future__ import annotations

import fcntl
import json
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO

from trainrig.inventories.files import write_atomically
from trainrig.provision.loopback.hosts import stop_host
from trainrig.provision.rehearsal.control import Control
from trainrig.provision.rehearsal.machines import wipe
from trainrig.provision.rehearsal.wire import Server
from trainrig.provision.rehearsal.world import World

_TICK_SECONDS = 0.1
# Networks and images wait this long for a `down`, a `cleanup` or a launch, once no machine is left.
_LINGER_SECONDS = 3600


def main(folder: Path) -> None:
    stopping = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: stopping.set())
    for left_behind in (folder / "machines").glob("*"):
        stop_host(left_behind)
        wipe(left_behind)
    server = Server()
    world = World(folder, server.url)
    server.answer = Control(world).answer
    threading.Thread(target=server.serve_forever, daemon=True).start()
    with open(folder / "users.lock", "a") as users:
        record = _announce(folder, server.url, world)
        announced = record.read_text()

        def is_ours() -> bool:
            """The folder may have been deleted, and taken over by a successor."""
            try:
                return record.read_text() == announced
            except FileNotFoundError:
                return False

        try:
            _run(world, users, lambda: not stopping.wait(_TICK_SECONDS) and is_ours())
        finally:
            # Never released: no later request may start a machine.
            world.lock.acquire()
            world.reset()
            if is_ours():
                world.storage.save()
                record.unlink()


def _announce(folder: Path, url: str, world: World) -> Path:
    about = {
        "pid": os.getpid(),
        "folder": str(folder),
        "url": url,
        "key": world.key,
        "storage_key": world.storage_key,
    }
    write_atomically(folder / "server.json", json.dumps(about), private=True)
    return folder / "server.json"


def _run(world: World, users: IO[str], goes_on: Callable[[], bool]) -> None:
    """Until it is told to stop, its folder is deleted, or it holds nothing and no command is using it."""
    needed_at = time.monotonic()
    while goes_on():
        with world.lock:
            world.tick()
            _reap()
            if world.shared.machines or not _is_unused(users):
                needed_at = time.monotonic()
            elif (
                all(resource.given for resource in world.all_resources())
                or time.monotonic() - needed_at > _LINGER_SECONDS
            ):
                return
            else:
                fcntl.flock(users, fcntl.LOCK_UN)


def _is_unused(users: IO[str]) -> bool:
    """Every client shares this lock for as long as it lives. While we hold it, a new one waits."""
    try:
        fcntl.flock(users, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _reap() -> None:
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


if __name__ == "__main__":
    main(Path(sys.argv[1]))
