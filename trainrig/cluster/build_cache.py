"""What the first host builds or resolves, kept so that the others and any replacement get the same."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from trainrig.inventories.vocabulary import Step
from trainrig.provision import ledger
from trainrig.provision.cluster import Cluster
from trainrig.remote.session import Session
from trainrig.remote.sync.mirror import Mirror
from trainrig.remote.sync.push import compare, push
from trainrig.remote.sync.tree import scan_folder


class BuildCache:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def missing(self, session: Session, steps: Iterable[Step]) -> list[str]:
        return [name for name in _cached(session, steps) if not (self._folder / name / "complete").exists()]

    def fetch_from(self, session: Session, steps: Iterable[Step]) -> None:
        for name in self.missing(session, steps):
            folder = self._folder / name
            Mirror(folder / "files", folder / "notes").complete(session, f"cache/{name}")
            (folder / "complete").touch()

    def send_to(self, session: Session, steps: Iterable[Step]) -> None:
        for name in _cached(session, steps):
            if (self._folder / name / "complete").exists():
                tree = scan_folder(self._folder / name / "files")
                push(session, f"cache/{name}", tree, compare(session, f"cache/{name}", tree))


@contextmanager
def open_build_cache(cluster: Cluster | None) -> Iterator[BuildCache]:
    if cluster:
        yield BuildCache(ledger.folder(cluster) / "shares")
        return
    with TemporaryDirectory(prefix="trainrig-builds-") as folder:
        yield BuildCache(Path(folder))


def _cached(session: Session, steps: Iterable[Step]) -> list[str]:
    """Hosts on this computer have one cache between them."""
    return [step.shares for step in steps if step.shares and not session.host.user_space]
