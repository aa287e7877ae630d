"""`cp`: files and folders as a stream of frames. The laptop and the host run the same two ends.

What an interrupted copy has written of a large file stays beside its place, and the next goes on from it.
"""

from __future__ import annotations

import os
import stat
import time
import zlib

from .commands import working_folder
from .files import PARTIAL_COPY, file_digest, host_name, local_name, remove_path
from .records import list_folder
from .transfer import RESUMED_FROM_BYTES
from .wire import BLOCK, AgentError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence

    from .channel import Channel
    from .wire import Frame, Json

    Written = tuple[int, int, list[str]]
    """The numbers of files and bytes, and the paths that were deleted at the source before their turn."""

_RESTED_SECONDS = 2
"""A partial file that has not grown for this long belongs to no copy that is still going."""


def measure_on_host(project: str, sources: list[str]) -> tuple[int, list[Json]]:
    return measure([_on_host(project, source) for source in sources])


def unfinished_on_host(project: str, large: list[Json], destination: str, names: list[str]) -> list[Json]:
    return unfinished(large, _on_host(project, destination), names)


def send(channel: Channel, project: str, sources: list[str], held: list[Json]) -> None:
    for header, block in read([_on_host(project, source) for source in sources], held):
        channel.send(header, block)


def receive(channel: Channel, project: str, destination: str, names: list[str]) -> Written:
    return write(channel.upload(), _on_host(project, destination), names)


def name_of(source: str) -> str:
    """What the copy is called inside a folder. As with cp, that of `folder/.` is the folder itself."""
    name = os.path.basename(source.rstrip("/"))
    return "." if name in ("", "..", "~") else name


def measure(sources: list[str]) -> tuple[int, list[Json]]:
    """Returns the bytes in all, and the entries of the large files."""
    total, large = 0, []
    for _, entry in _entries(sources):
        total += entry.get("size", 0)
        large += [entry] if entry.get("size", 0) >= RESUMED_FROM_BYTES else []
    return total, large


def unfinished(large: list[Json], destination: str, names: list[str]) -> list[Json]:
    """Takes over what interrupted copies have left of these files, by renaming it, and describes it."""
    into, found = _goes_into(destination, names), []
    for entry in large:
        path = _place(entry, destination, names, into)
        if left := sorted(filter(_has_rested, _partials_of(path)), key=os.path.getsize):
            os.rename(left.pop(), partial := _partial(path, token := os.urandom(6).hex()))
            size = os.path.getsize(partial)
            found.append({"of": entry, "start": size, "token": token, "digest": file_digest(partial, size)})
        for outdated in left:
            remove_path(outdated)
    return found


def read(sources: list[str], held: Sequence[Json] = ()) -> Iterator[Frame]:
    """Leaves out the start of a file where it is the same as what the other end has `held`."""
    for path, entry in _entries(sources):
        if entry["kind"] != "file":
            yield entry, b""
            continue
        part = next((part for part in held if part["of"] == entry), {})
        try:
            start = part["start"] if part and file_digest(path, part["start"]) == part["digest"] else 0
            with open(path, "rb") as file:
                yield {**entry, "start": file.seek(start), "token": part.get("token")}, b""
                while block := file.read(BLOCK):
                    yield {"more": True}, block
            yield {"more": False}, b""
        except FileNotFoundError as error:
            yield _gone(path, entry, error), b""


def write(frames: Iterator[Frame], destination: str, names: list[str]) -> Written:
    """`names` has one for each source."""
    into, files, size, gone = _goes_into(destination, names), 0, 0, []
    for entry, _ in frames:
        if entry["kind"] == "gone":
            gone.append(entry["path"])
            continue
        if into:
            os.makedirs(destination, exist_ok=True)
        path = _place(entry, destination, names, into)
        if entry["kind"] == "folder":
            os.makedirs(path, entry["mode"] & 0o777 | 0o700, exist_ok=True)
        else:
            size += _write_file(path, entry, frames)
            files += 1
    return files, size, gone


def _goes_into(destination: str, names: list[str]) -> bool:
    return os.path.isdir(destination) or destination.endswith("/") or len(names) > 1


def _place(entry: Json, destination: str, names: list[str], into: bool) -> str:
    top = os.path.realpath(
        os.path.join(destination, local_name(names[entry["source"]])) if into else destination
    )
    path = os.path.join(top, *map(local_name, entry["parts"]))
    if entry["parts"] and os.path.commonpath([top, _real_place(path)]) != top:
        raise AgentError(f"{path} would be written outside {top}")
    return path


def _partial(path: str, token: str) -> str:
    folder, name = os.path.split(path)
    if token.strip("0123456789abcdef"):
        raise AgentError(f"{token!r} names no partial file")
    return f"{folder}/{PARTIAL_COPY}{zlib.crc32(os.fsencode(name)):08x}-{token}"


def _partials_of(path: str) -> list[str]:
    folder, start = os.path.split(_partial(path, ""))
    found = (f"{folder}/{name}" for name in list_folder(folder) if name.startswith(start))
    return [each for each in found if not os.path.islink(each)]


def _has_rested(partial: str) -> bool:
    try:
        before = os.stat(partial)
        time.sleep(_RESTED_SECONDS - min(_RESTED_SECONDS, abs(time.time() - before.st_mtime)))
        return os.path.getsize(partial) == before.st_size
    except FileNotFoundError:
        return False


def _on_host(project: str, path: str) -> str:
    return os.path.join(working_folder(project), os.path.expanduser(path))


def _real_place(path: str) -> str:
    folder, name = os.path.split(path)
    return os.path.normpath(os.path.join(os.path.realpath(folder), name))


def _entries(sources: list[str]) -> Iterator[tuple[str, Json]]:
    """A source that is a link is followed. Links inside a folder stay links."""
    for index, source in enumerate(sources):
        info = os.stat(source)
        if not (stat.S_ISDIR(info.st_mode) or stat.S_ISREG(info.st_mode)):
            raise AgentError(f"{source} is neither a file nor a folder")
        yield from _entries_at(source, info, {"source": index, "parts": []})


def _entries_at(path: str, info: os.stat_result, entry: Json) -> Iterator[tuple[str, Json]]:
    entry = {**entry, "mode": info.st_mode, "mtime": info.st_mtime_ns}
    if stat.S_ISLNK(info.st_mode):
        yield path, {**entry, "kind": "link", "target": host_name(os.readlink(path))}
    elif stat.S_ISDIR(info.st_mode):
        yield path, {**entry, "kind": "folder"}
        for name in sorted(os.listdir(path)):
            child, inner = os.path.join(path, name), {**entry, "parts": [*entry["parts"], host_name(name)]}
            try:
                yield from _entries_at(child, os.lstat(child), inner)
            except FileNotFoundError as error:
                yield child, _gone(child, inner, error)
    elif stat.S_ISREG(info.st_mode):
        yield path, {**entry, "kind": "file", "size": info.st_size}


def _gone(path: str, entry: Json, error: FileNotFoundError) -> Json:
    """A job may delete from a folder while it is copied, but a source that was named must be there."""
    if not entry["parts"]:
        raise error
    return {"kind": "gone", "path": host_name(path)}


def _write_file(path: str, entry: Json, frames: Iterator[Frame]) -> int:
    """It replaces the old file only once it is whole."""
    if os.path.exists(path) and not (os.path.isfile(path) or os.path.islink(path)):
        raise AgentError(f"{path} exists, and is not a file")
    if not os.path.isdir(folder := os.path.dirname(path)):
        raise AgentError(f"there is no folder {folder}")
    partial, size = _partial(path, entry.get("token") or os.urandom(6).hex()), 0
    try:
        if entry["kind"] == "link":
            os.symlink(local_name(entry["target"]), partial)
        else:
            size = _fill(partial, entry, frames)
            os.utime(partial, ns=(entry["mtime"], entry["mtime"]))
        os.replace(partial, path)
    except BaseException as error:
        # After an OSError the disk may be full.
        if entry.get("size", 0) < RESUMED_FROM_BYTES or isinstance(error, OSError):
            remove_path(partial)
        raise
    return size


def _fill(partial: str, entry: Json, frames: Iterator[Frame]) -> int:
    """Returns the file's size. One that is to be read-only stays writable until it is whole."""
    mode, flags = entry["mode"] & 0o777, os.O_WRONLY | (0 if entry["start"] else os.O_CREAT)
    with open(os.open(partial, flags, mode | 0o600), "wb") as file:
        file.truncate(file.seek(entry["start"]))
        for header, block in frames:
            status = os.stat(partial)  # This fails if another copy has taken the file over.
            file.write(block)
            file.flush()
            if not header["more"]:
                os.chmod(partial, status.st_mode & mode)
                return file.tell()
    raise AgentError("the copy was cut short")
