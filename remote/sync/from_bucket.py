"""Bringing this computer's copy of a run up to what its bucket holds."""

from __future__ import annotations

from typing import TYPE_CHECKING

from trainrig.remote.agent.files import mtime_of, size_of
from trainrig.remote.progress import Progress, no_progress

if TYPE_CHECKING:
    from trainrig.remote.agent.journal import Changes
    from trainrig.remote.buckets.bucket import Bucket
    from trainrig.remote.buckets.manifest import Manifest
    from trainrig.remote.session import Json
    from trainrig.remote.sync.snapshots import SnapshotCopy


def take_manifest(
    copy: SnapshotCopy, bucket: Bucket, manifest: Manifest, progress: Progress = no_progress
) -> int:
    """The newer of the two snapshots wins, and the longer of two logs. Returns the bytes that it took."""
    from trainrig.remote.buckets.manifest import download

    sizes: list[int] = []

    def fetch(entries: dict[str, Json]) -> dict[str, str]:
        sizes.extend(size_of(entry["token"]) for entry in entries.values())
        return download(bucket, entries, str(copy.staging), progress)

    with copy.open():
        ours, theirs = copy.index, manifest.head
        attempt = ours.head.get("attempt", 0)
        is_complete = manifest.outcome and theirs.get("attempt", 0) >= attempt
        if not theirs or (theirs["at"] < ours.head.get("at", 0) and not is_complete):
            return 0
        last: Json = {"cursor": None, "swapped": False}
        if (
            not ours.head.get("generation")
            and (older := manifest.before_last_save()) != {}
            and theirs["save"]
        ):
            # This computer was away for every save, so the one to fall back to comes from here too.
            earlier = {"attempt": 0, "saves": 1, "at": 0, "save": theirs["save"]}
            copy.take(dict(older), earlier, fetch, last)
            theirs = {**theirs, "saves": max(1, theirs["saves"])}
        files: Changes = ours.replacing_all(dict(manifest.current()))
        if max(attempt, ours.head.get("behind", 0)) >= theirs["attempt"] and not is_complete:
            files = {path: e for path, e in files.items() if not _is_ahead(ours.files.get(path), e, theirs)}
        copy.take(files, theirs, fetch, last)
        if "saved_in" in theirs:
            ours.append({}, {**ours.head, "saved_in": theirs["saved_in"]})
    return sum(sizes)


def _is_ahead(held: Json | None, offered: Json | None, head: Json) -> bool:
    """Logs and new files reach the bucket less often than they reach us."""
    if not held or not (held.get("log") or held.get("loose")):
        return False
    return bool(mtime_of(held["token"]) > (mtime_of(offered["token"]) if offered else head["at"]))
