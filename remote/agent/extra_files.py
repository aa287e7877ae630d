"""Results that are in no snapshot: those of the other ranks, and what a killed job left half written.

They are linked into the run's `extra` folder, which is fetched when the job has ended.
"""

from __future__ import annotations

from stat import S_ISLNK

from . import overflow, paths
from .changes import Scope
from .files import file_stat
from .records import read_record, write_record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_UNREADABLE = "unreadable.json"


def gather(scope: Scope, before: dict[str, str], note: Callable[[str], None]) -> None:
    for path, status in scope.walk():
        if before.get(path) != file_stat(status) and not S_ISLNK(status.st_mode):
            keep_extra(scope.run, path, path, note)
    if scope.unreadable or overflow.exists(f"{scope.run}/{_UNREADABLE}"):
        write_record(f"{scope.run}/{_UNREADABLE}", {"folders": sorted(scope.unreadable)})


def has_any(run: str) -> bool:
    return overflow.exists(f"{run}/extra") or overflow.exists(f"{run}/{_UNREADABLE}")


def retry_unreadable(run: str) -> list[str]:
    """Gather the folders that have been made readable since the job's end. Returns the others."""
    record = read_record(f"{paths.RUNS}/{run}/{_UNREADABLE}") or {"folders": []}
    gather(scope := Scope(f"{paths.RUNS}/{run}", record["folders"]), {}, lambda _: None)
    return sorted(scope.unreadable)


def keep_extra(run: str, path: str, name: str, note: Callable[[str], None]) -> None:
    try:
        overflow.keep(f"{run}/{path}", f"{run}/extra", name)
    except OSError as error:
        note(f"NOT FETCHED: {path}: {error.strerror}")
