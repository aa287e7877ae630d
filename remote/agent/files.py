"""Walking, naming and replacing files, for both ends of a transfer."""

from __future__ import annotations

import os
from stat import S_ISDIR, S_ISLNK, S_ISREG

from .wire import BLOCK, AgentError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

PARTIAL_COPY = ".trainrig-partial-"
"""The start of the name that `cp` gives a file until it is whole."""


def file_stat(status: os.stat_result) -> str:
    """Size and modification time, which identify one version of a file."""
    return f"{status.st_size}:{status.st_mtime_ns}"


def size_of(stat: str) -> int:
    return int(stat.partition(":")[0])


def mtime_of(stat: str) -> float:
    return int(stat.split(":")[1]) / 1e9


def local_name(name: str) -> str:
    """A host's file name as this process must spell it to get the same bytes. Hosts spell names in UTF-8."""
    return os.fsdecode(name.encode(errors="surrogateescape"))


def host_name(name: str) -> str:
    """Undoes `local_name`."""
    return os.fsencode(name).decode(errors="surrogateescape")


def file_digest(path: str, end: int | None = None) -> str:
    """A named pipe does not hold it up."""
    import hashlib

    digest, file = hashlib.sha256(), os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        left = os.fstat(file).st_size if end is None else end
        while left and (data := os.read(file, min(BLOCK, left))):
            left -= len(data)
            digest.update(data)
    finally:
        os.close(file)
    return digest.hexdigest()


def size_or_zero(path: str) -> int:
    return os.path.getsize(path) if os.path.exists(path) else 0


def write_all(descriptor: int, data: bytes | memoryview) -> None:
    """For many small files, where a file object would double the system calls."""
    while data:
        data = data[os.write(descriptor, data) :]


def walk(root: str, prefix: str = "") -> Iterator[tuple[str, os.stat_result]]:
    """Every file and link below `root`, by relative path. Links are not followed."""
    try:
        entries = list(os.scandir(f"{root}/{prefix}"))
    except (FileNotFoundError, NotADirectoryError):
        return
    for entry in entries:
        try:
            status = entry.stat(follow_symlinks=False)
        except FileNotFoundError:
            continue
        if S_ISDIR(status.st_mode):
            yield from walk(root, f"{prefix}{entry.name}/")
        elif S_ISREG(status.st_mode) or S_ISLNK(status.st_mode):
            yield prefix + entry.name, status


def inner_link(root: str, path: str) -> str | None:
    """What a link says, made relative, or None when it leads out of `root`."""
    root = os.path.realpath(root)
    folder = os.path.dirname(f"{root}/{path}")
    target, real = os.readlink(f"{root}/{path}"), os.path.realpath(f"{root}/{path}")
    if os.path.commonpath([root, real]) != root:
        return None
    detours = os.path.normpath(os.path.join(os.path.dirname(path), target)).startswith(("/", "../"))
    return os.path.relpath(real, folder) if detours else target


def make_room(root: str, path: str) -> str:
    """Prepare a host's `path` for writing below `root`. Links above it become folders, so it stays inside."""
    *folders, name = local_name(path).split("/")
    if {"", ".", ".."} & {*folders, name}:
        raise AgentError(f"refusing to write to {path!r}")
    for folder in folders:
        root = f"{root}/{folder}"
        if not is_folder(root):
            remove_path(root)
            os.mkdir(root)
    if is_folder(place := f"{root}/{name}"):
        remove_path(place)
    return place


def remove_path(path: str) -> None:
    if is_folder(path):
        import shutil

        shutil.rmtree(path)
    elif os.path.lexists(path):
        os.unlink(path)


def remove_with_empty_folders(root: str, path: str) -> None:
    place = f"{root}/{local_name(path)}"
    if not is_folder(place):
        remove_path(place)
        place = os.path.dirname(place)
    while place != root and is_folder(place) and not os.listdir(place):
        os.rmdir(place)
        place = os.path.dirname(place)


def is_folder(path: str) -> bool:
    try:
        return S_ISDIR(os.lstat(path).st_mode)
    except (FileNotFoundError, NotADirectoryError):
        return False


def link_or_copy(source: str, target: str) -> None:
    remove_path(target)
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError:
        import shutil

        shutil.copy2(source, target, follow_symlinks=False)
