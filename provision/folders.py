"""Removing a host's disk."""

from __future__ import annotations

import os
import shutil
from contextlib import suppress
from pathlib import Path

from trainrig.provision.errors import NotYet


def remove_folder(folder: Path) -> None:
    """Also removes folders that a job made read-only."""
    shutil.rmtree(folder, ignore_errors=True)
    for parent, children, _ in os.walk(folder):
        for path in (Path(parent, child) for child in children):
            if not path.is_symlink():
                with suppress(OSError):
                    path.chmod(0o700)
    shutil.rmtree(folder, ignore_errors=True)
    if folder.exists():
        raise NotYet(f"Cannot remove everything in {folder}.")
