"""Many small files on their way home. They are laid out as they will be shown, and moved in by the folder."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress

from trainrig.remote.agent.files import file_stat, is_folder, walk, write_all
from trainrig.remote.snapshots.model import File


class Arrivals:
    """Paths are relative to the run's folder."""

    def __init__(self, root: str) -> None:
        self.root = root
        self._last_folder: str | None = None

    def write(self, path: str, file: File, data: memoryview, least_mode: int) -> str | None:
        """Returns its size and time on this disk, or None if the name is taken or cannot be used."""
        mode = file.mode & 0o777 | least_mode
        try:
            if (folder := path.rpartition("/")[0]) != self._last_folder:
                os.makedirs(f"{self.root}/{folder}", exist_ok=True)
                self._last_folder = folder
            descriptor = os.open(f"{self.root}/{path}", os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
        except OSError:
            return None
        try:
            write_all(descriptor, data)
            os.utime(descriptor, ns=(file.mtime_ns, file.mtime_ns))
            if (status := os.fstat(descriptor)).st_mode & 0o777 != mode:  # The umask has changed it.
                os.chmod(descriptor, mode)
            return file_stat(status)
        except BaseException:
            os.unlink(f"{self.root}/{path}")
            raise
        finally:
            os.close(descriptor)

    def take_out(self, path: str, target: str) -> None:
        """Moves one file away, and removes the folders that this empties."""
        os.renames(f"{self.root}/{path}", target)
        self._last_folder = None

    def move_into(self, target: str, below: str = "") -> None:
        """Moves all that has nothing in its way."""
        for entry in list(os.scandir(f"{self.root}/{below}")):
            place = f"{target}/{below}{entry.name}"
            if not os.path.lexists(place):
                os.rename(entry.path, place)
            elif entry.is_dir() and is_folder(place):
                self.move_into(target, f"{below}{entry.name}/")

    def drain(self) -> Iterator[str]:
        """Yields each path that is left for the caller to move away, and then removes the folders."""
        self._last_folder = None
        yield from [path for path, _ in walk(self.root)]
        with suppress(FileNotFoundError):
            shutil.rmtree(self.root)
