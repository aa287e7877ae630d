"""Requests that concern the machine as a whole."""

from __future__ import annotations

import os
import subprocess
import time

from . import paths, tasks
from .facts import boot_id
from .files import remove_path
from .wire import AgentError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Literal

_STOW = "/usr/local/sbin/trainrig-stow"


def as_root(*command: str) -> list[str]:
    return list(command) if os.geteuid() == 0 else ["sudo", "-n", *command]


def output_of(command: list[str]) -> str:
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=900)
    if done.returncode:
        raise AgentError(f"`{' '.join(command)}` failed: {done.stderr.strip()}")
    return done.stdout.strip()


def reboot(from_boot: str) -> None:
    """Does nothing on a later boot, so a repeated request cannot reboot twice."""
    if boot_id() != from_boot:
        return
    output_of(as_root("true"))

    def after_replying() -> None:
        time.sleep(1)
        output_of(as_root("shutdown", "-r", "now"))

    tasks.detach(after_replying, errors=f"{paths.HOST}/reboot.log")


def host_key(action: Literal["new", "activate"]) -> str:
    return output_of(["trainrig-host-key", action])


def generalise(script: str, action: str) -> None:
    """Run the script that takes keys off the disk before it is saved as an image, or puts them back."""
    with open(path := f"{paths.HOST}/stow.sh", "w") as file:
        file.write(script)
    output_of(as_root("install", "-m", "755", path, _STOW))
    output_of(as_root(_STOW, action))


def wipe() -> None:
    """Remove code, data and results before the disk is saved as an image. The installed stack stays."""
    for name in ("projects", "frozen", "runs", "manifests", "tasks", "lib", "data", "job.json"):
        remove_path(f"{paths.HOST}/{name}")
    for name in (".bash_history", ".python_history", ".trainrig/setup"):
        remove_path(os.path.expanduser(f"~/{name}"))
    output_of(["sync", "-f", paths.HOST] if os.path.isdir("/proc/self") else ["sync"])
