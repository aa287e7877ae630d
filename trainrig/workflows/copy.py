"""`cp`: files and folders between this computer and the hosts."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from trainrig.cluster.connect import ConnectionGroup
from trainrig.cluster.select import find_hosts
from trainrig.context import Context
from trainrig.inventories.errors import TrainrigError
from trainrig.remote.agent import copying
from trainrig.remote.agent.files import host_name
from trainrig.remote.agent.wire import AgentError
from trainrig.remote.session import Frame, Session

# As for scp, a colon after a slash belongs to a local name.
_ON_HOST = re.compile(r"((?:[^/:\[]|\[[^/\]]*\])*):(.*)", re.DOTALL)
_USAGE = "Write the hosts' side as :PATH or HOST:PATH, like: cp data.csv :data/"


@dataclass(frozen=True)
class Copied:
    host: str
    files: int
    size: int


def copy(
    context: Context, sources: Sequence[str | os.PathLike[str]], destination: str | os.PathLike[str]
) -> list[Copied]:
    to_host, to_path = _split(destination)
    origins, paths = {_split(source)[0] for source in sources}, [_split(source)[1] for source in sources]
    if len(origins) != 1 or (to_host is None) == (None in origins):
        raise TrainrigError("`cp` copies from this computer to hosts, or from one host to here.", _USAGE)
    if named := to_host or origins.pop():
        if context.hosts not in ((), (named,)):
            raise TrainrigError(f"Both --hosts and {named}: choose the host.", "Keep one of them.")
        context = replace(context, hosts=(named,))
    if to_host is None and len(context.hosts) > 1:
        raise TrainrigError("`cp` fetches from one host.", "Name one.")
    if to_host is not None and (missing := [path for path in paths if not os.path.exists(path)]):
        raise TrainrigError(f"{missing[0]} does not exist.")
    target, names = find_hosts(context, or_last_used=True), [copying.name_of(path) for path in paths]
    names = names if to_host is None else list(map(host_name, names))

    def counted(frames: Iterator[Frame], session: Session, total: int) -> Iterator[Frame]:
        done, report = 0, progress.part(session)
        for header, block in frames:
            yield header, block
            report(done := done + header.get("start", 0) + len(block), max(done, total))

    def copied(session: Session, files: int, size: int, gone: list[str]) -> Copied:
        for path in gone[:10]:
            context.warn(f"[{session.host.name}] Not copied, because it was deleted meanwhile: {path}")
        if len(gone) > 10:
            context.warn(f"[{session.host.name}] Not copied: {len(gone) - 10} more of the kind")
        return Copied(session.host.name, files, size)

    def upload(session: Session) -> Copied:
        group.log_in(session)
        total, large = copying.measure(paths)
        held = session.call(copying.unfinished_on_host, target.folder, large, to_path, names) if large else []
        frames = counted(copying.read(paths, held), session, total)
        return copied(session, *session.upload(frames, copying.receive, target.folder, to_path, names))

    def download(session: Session) -> Copied:
        written: list[copying.Written] = []

        def save(frames: Iterator[Frame]) -> None:
            written.append(copying.write(counted(frames, session, total), to_path, names))

        group.log_in(session)
        total, large = session.call(copying.measure_on_host, target.folder, paths)
        session.download(save, copying.send, target.folder, paths, copying.unfinished(large, to_path, names))
        return copied(session, *written[0])

    with ConnectionGroup(context, target) as group, context.progress("Copying") as progress:
        try:
            return [download(group.sessions[0])] if to_host is None else group.each(upload)
        except (AgentError, OSError) as error:
            raise TrainrigError(f"Cannot copy: {error}.") from None


def _split(place: str | os.PathLike[str]) -> tuple[str | None, str]:
    """The host, which is None for this computer and empty for the chosen hosts, and the path."""
    if isinstance(place, str) and (parts := _ON_HOST.fullmatch(place)):
        return parts[1], parts[2]
    return None, os.fspath(place)
