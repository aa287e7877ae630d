"""`cp`: files and folders as a stream of frames. The laptop and the host run the same two ends."""

from __future__ import annotations

import os
import stat

from .commands import working_folder
from .files import host_name, local_name
from .wire import BLOCK, AgentError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    from .channel import Channel
    from .wire import Frame, Json


def send(channel: Channel, project: str, sources: list[str]) -> None:
    for header, block in read([_on_host(project, source) for source in sources]):
        channel.send(header, block)


def receive(channel: Channel, project: str, destination: str, names: list[str]) -> list[int]:
    return write(channel.upload(), _on_host(project, destination), names)


def name_of(source: str) -> str:
    """What the copy is called inside a folder. As with cp, that of `folder/.` is the folder itself."""
    name = os.path.basename(source.rstrip("/"))
    return "." if name in ("", "..", "~") else name


def read(sources: list[str]) -> Iterator[Frame]:
    """A source that is a link is followed. Links inside a folder stay links."""
    for index, source in enumerate(sources):
        info = os.stat(source)
        if not (stat.S_ISDIR(info.st_mode) or stat.S_ISREG(info.st_mode)):
            raise AgentError(f"{source} is neither a file nor a folder")
        yield from _read_entry(source, info, {"source": index, "parts": []})


def write(frames: Iterator[Frame], destination: str, names: list[str]) -> list[int]:
    """`names` has one for each source. Returns the numbers of files and bytes."""
    into = os.path.isdir(destination) or destination.endswith("/") or len(names) > 1
    files = size = 0
    for entry, _ in frames:
        if into:
            os.makedirs(destination, exist_ok=True)
        top = os.path.realpath(
            os.path.join(destination, local_name(names[entry["source"]])) if into else destination
        )
        path = os.path.join(top, *map(local_name, entry["parts"]))
        if entry["parts"] and os.path.commonpath([top, _real_place(path)]) != top:
            raise AgentError(f"{path} would be written outside {top}")
        if entry["kind"] == "folder":
            os.makedirs(path, entry["mode"] & 0o777 | 0o700, exist_ok=True)
        else:
            size += _write_file(path, entry, frames)
            files += 1
    return [files, size]


def _on_host(project: str, path: str) -> str:
    return os.path.join(working_folder(project), os.path.expanduser(path))


def _real_place(path: str) -> str:
    folder, name = os.path.split(path)
    return os.path.normpath(os.path.join(os.path.realpath(folder), name))


def _read_entry(path: str, info: os.stat_result, entry: Json) -> Iterator[Frame]:
    entry = {**entry, "mode": info.st_mode, "mtime": info.st_mtime_ns}
    if stat.S_ISLNK(info.st_mode):
        yield {**entry, "kind": "link", "target": host_name(os.readlink(path))}, b""
    elif stat.S_ISDIR(info.st_mode):
        yield {**entry, "kind": "folder"}, b""
        for name in sorted(os.listdir(path)):
            child = os.path.join(path, name)
            yield from _read_entry(
                child, os.lstat(child), {**entry, "parts": [*entry["parts"], host_name(name)]}
            )
    elif stat.S_ISREG(info.st_mode):
        with open(path, "rb") as file:
            yield {**entry, "kind": "file"}, b""
            while block := file.read(BLOCK):
                yield {"more": True}, block
        yield {"more": False}, b""


def _write_file(path: str, entry: Json, frames: Iterator[Frame]) -> int:
    """It replaces the old file only once it is whole."""
    if os.path.exists(path) and not (os.path.isfile(path) or os.path.islink(path)):
        raise AgentError(f"{path} exists, and is not a file")
    if not os.path.isdir(folder := os.path.dirname(path)):
        raise AgentError(f"there is no folder {folder}")
    partial, size = f"{folder}/.partial-{os.urandom(6).hex()}", 0
    try:
        if entry["kind"] == "link":
            os.symlink(local_name(entry["target"]), partial)
        else:
            with open(os.open(partial, os.O_WRONLY | os.O_CREAT, entry["mode"] & 0o777), "wb") as file:
                for header, block in frames:
                    size += file.write(block)
                    if not header["more"]:
                        break
                else:
                    raise AgentError(f"the copy of {path} was cut short")
            os.utime(partial, ns=(entry["mtime"], entry["mtime"]))
        os.replace(partial, path)
    finally:
        if os.path.lexists(partial):
            os.unlink(partial)
    return size
