"""The local disk of a rented machine. It is emptied when the machine stops, and no image includes it.

So it holds only what can be fetched again: Python packages and `job.data`. Results, and the bucket client
that saves them, stay on the root disk. Nothing here is called for a host of the user's own.
"""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import time
from contextlib import contextmanager

from . import paths
from .files import remove_path
from .machine import as_root, output_of
from .records import is_locked, read_text, take_lock
from .wire import AgentError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    from .wire import Json

_MOUNT, _LABEL, _FSTAB = "/mnt/trainrig", "trainrig-local", "/etc/fstab"
_STACK_FOLDERS = ("environments", "uv/cache", "scratch")
"""uv links files from one to another, so they share a disk."""
_STACK_BYTES = 10 << 30
"""The GPU stack takes about 7 GB."""
_IMAGE_MOUNT_SECONDS = 30
_NO_SIGNATURE = 2


def place_stack() -> str:
    """Links the folders of Python packages to the local disk, and returns a note for the user, if any.

    Packages that are on the root disk already, as in a baked image, stay there.
    """
    links = {name: f"{paths.CACHE}/{name}" for name in _STACK_FOLDERS}
    for link in links.values():
        if os.path.islink(link) and not os.path.exists(link):
            os.unlink(link)  # The machine has been stopped since.
    if os.path.exists(links["environments"]):
        return ""
    try:
        if not (disk := _find_or_mount()) or shutil.disk_usage(disk).free < _STACK_BYTES:
            return ""
        for name, link in links.items():
            if not os.path.exists(link):
                os.makedirs(folder := f"{disk}/trainrig-cache/{name}", exist_ok=True)
                os.makedirs(os.path.dirname(link), exist_ok=True)
                os.symlink(folder, link)
    except (AgentError, OSError) as error:
        return f"the local disk cannot be used, so packages go on the root disk: {error}"
    return f"packages go on the local disk, {disk}"


def move_stack_to_root() -> None:
    """Puts the environments where an image of the machine includes them."""
    with _holding(paths.SETUP_LOCK):
        environments, *others = (f"{paths.CACHE}/{name}" for name in _STACK_FOLDERS)
        if os.path.islink(environments):
            remove_path(partial := f"{environments}.partial")
            try:
                output_of(["cp", "-a", f"{environments}/", partial])
            except AgentError:
                remove_path(partial)
                raise
            remove_path(f"{paths.CACHE}/ready")  # If this is cut short, the next command sets up again.
            os.unlink(environments)
            os.rename(partial, environments)
        for link in filter(os.path.islink, others):
            os.unlink(link)


def free_bytes(disk: str, wanted: int) -> int:
    """Where a set-up under way might take the room that is wanted, this waits to see what it leaves."""
    if shutil.disk_usage(disk).free < wanted + _STACK_BYTES and is_locked(paths.SETUP_LOCK):
        with _holding(paths.SETUP_LOCK):
            pass
    return shutil.disk_usage(disk).free


def local_disk() -> str | None:
    """Returns where it is mounted, if the machine has one that can be used."""
    try:
        return _find_or_mount()
    except (AgentError, OSError):
        return None


@contextmanager
def _holding(lock: str) -> Iterator[None]:
    descriptor = take_lock(lock, wait=True)
    assert descriptor is not None
    try:
        yield
    finally:
        os.close(descriptor)


def _find_or_mount() -> str | None:
    with _holding(f"{paths.HOST}/disk.lock"):
        if mount := _mounted(disks := _disks()):
            return mount
        if any(map(_is_instance_store, disks)) and _image_mounts_it():
            give_up = time.monotonic() + _IMAGE_MOUNT_SECONDS
            while not (mount := _mounted(_disks())) and time.monotonic() < give_up:
                time.sleep(0.5)
            return mount
        if not (disk := next((each for each in disks if each["label"] == _LABEL), None)):
            if not (disk := max(filter(_is_blank, disks), key=lambda each: int(each["size"]), default=None)):
                return None
            output_of(as_root("mkfs.ext4", "-q", "-m", "0", "-L", _LABEL, "-E", "nodiscard", disk["path"]))
        _mount(disk["path"])
        return _MOUNT


def _mount(device: str) -> None:
    """Jobs that are queued again after a reboot need their packages, so the disk is also mounted at boot."""
    output_of(as_root("mkdir", "-p", _MOUNT))
    try:
        output_of(as_root("mount", "-o", "noatime", device, _MOUNT))
    except AgentError:
        if not os.path.ismount(_MOUNT):  # With the line below in its image, the system may be quicker.
            raise
    output_of(as_root("chown", f"{os.getuid()}:{os.getgid()}", _MOUNT))
    if (line := f"LABEL={_LABEL} {_MOUNT} ext4 noatime,nofail 0 0") not in read_text(_FSTAB):
        output_of(as_root("sh", "-c", 'printf "\\n%s\\n" "$1" >>"$2"', "sh", line, _FSTAB))


def _disks() -> list[Json]:
    columns = "PATH,TYPE,FSTYPE,PTTYPE,LABEL,MOUNTPOINT,SIZE,MODEL,RO"
    listed = json.loads(output_of(["lsblk", "--json", "--tree", "--bytes", "--output", columns]))
    return [disk for disk in listed["blockdevices"] if disk["type"] == "disk" and not disk["ro"]]


def _mounted(disks: list[Json]) -> str | None:
    for disk in disks:
        for mount in _mounts(disk):
            if (mount == _MOUNT or _is_instance_store(disk)) and os.access(mount, os.W_OK):
                return mount
    return None


def _mounts(device: Json) -> Iterator[str]:
    if device["mountpoint"]:
        yield device["mountpoint"]
    for child in device.get("children", ()):
        yield from _mounts(child)


def _is_instance_store(disk: Json) -> bool:
    return "Instance Storage" in (disk["model"] or "")


def _image_mounts_it() -> bool:
    """AWS's GPU images format the disk themselves, in a service that may still be running at first login."""
    return _status_of(["systemctl", "is-enabled", "--quiet", "dlami-nvme.service"]) == 0


def _is_blank(disk: Json) -> bool:
    """lsblk repeats what udev last saw, so the disk itself is read too."""
    is_used = any(disk.get(key) for key in ("fstype", "pttype", "mountpoint", "children"))
    if is_used or int(disk["size"]) < _STACK_BYTES or "Elastic Block Store" in (disk["model"] or ""):
        return False
    if _status_of(as_root("blkid", "--probe", disk["path"])) != _NO_SIGNATURE:
        return False
    # An instance store starts empty, but need not read as zeros. Other disks may hold data in any format.
    is_zero = as_root("cmp", "--bytes", "16M", disk["path"], "/dev/zero")
    return _is_instance_store(disk) or _status_of(is_zero) == 0


def _status_of(command: list[str]) -> int:
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=60).returncode
