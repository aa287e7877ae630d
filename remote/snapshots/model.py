"""What a snapshot is made of. A snapshot is a list of parts, one for each rank, and none of them changes."""

from __future__ import annotations

import json
from functools import lru_cache

from ..agent.wire import AgentError, Message

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Literal

    Kind = Literal["file", "held", "log", "open", "link", "outside", "deleted"]
    SaveId = tuple[int, int]
    Snapshot = list["Part"]

FORMAT = 1
PROGRESS = "output/progress.json"
"""This file is ours by name. It counts as a log although it is rewritten."""

REASONS = {
    "finished": ("committed", "the job exited with 0"),
    "stage": ("committed", "a stage had finished"),
    "signal": ("committed", "the job saved on SIGTERM and exited"),
    "trainer": ("committed", "the trainer wrote it in one step"),
    "marker": ("committed", "`job.marker` was written"),
    "pattern": ("complete", "the job wrote all the files of its previous save"),
    "quiet": ("complete", "the job stayed quiet after it"),
    "framework": ("complete", "its framework's marker was written"),
    "legacy": ("complete", "an earlier release recorded it"),
    "first": ("unproven", "nothing shows that the job finished this first save"),
    "edited": ("unproven", "its files were changed on this computer"),
    "": ("partial", "it is not restored"),
}
"""The grade of each kind of evidence, and the words for it."""


class File(Message):
    """One version of a file. Paths start with `output/` or `work/`."""

    size: int
    mtime_ns: int
    mode: int = 0
    sha256: str = ""
    kind: Kind = "file"
    """A `held` file stays open between saves. An `open` one may be a log or half a save."""
    stream: str = ""
    """Names the content of a file that grows. Later versions of the file only add to that content."""
    target: str = ""
    """Where a link leads."""

    @property
    def content(self) -> str:
        return self.stream or self.sha256

    @property
    def token(self) -> str:
        return f"{self.size}:{self.mtime_ns}"


class Save(Message):
    """A checkpoint. Several snapshots may hold the same one, and differ only in lesser files."""

    attempt: int = 0
    number: int = 0
    at: float = 0
    size: int = 0
    name: str = ""
    """Its largest file on this rank."""

    @property
    def id(self) -> SaveId:
        return self.attempt, self.number


class Part(Message):
    """The manifest of one rank's files at one moment."""

    attempt: int
    rank: int
    ranks: int
    host: str
    sequence: int
    at: float
    layers: list[str]
    """The digests of listings of files. Each overrides those before it."""
    growing: dict[str, File]
    """Files with a stream. They are listed here, so that a growing log rewrites no layer."""
    folders: list[str]
    """The paths that the run's folder has had on this rank's machines."""
    apart: list[int]
    """The ranks that had no share in this cut, because they had finished or were out of reach."""
    writers: list[int]
    """The ranks that are known to have written more than logs."""
    unreadable: list[str]
    habit: list[Any]
    """The job's latest saves, by which the next attempt's first save is judged."""
    cut: int = 0
    """The number that the parts of one snapshot share. It is zero for a part that was taken alone."""
    reason: str = ""
    save: Save = Save()
    parent: Save | None = None
    """The save that this attempt began from."""
    horizon: Save | None = None
    """The newest save when this attempt began. Earlier attempts' later saves do not count."""
    ended: bool = False
    has_finished: bool = False
    """This rank's job has exited with 0."""
    work_bytes: int = 0
    stages: list[str] | None = None
    """The names of those that had finished."""
    empty_folders: list[str] | None = None
    """Those that the finished stages left, since a resume does not run them again."""

    @property
    def key(self) -> str:
        return f"attempts/{self.attempt:d}/parts/{self.rank:d}-{self.sequence:d}.json"

    @property
    def evidence(self) -> str:
        return REASONS[self.reason][0]

    def describe(self) -> str:
        evidence, why = REASONS[self.reason]
        return f"snapshot {self.save.attempt}.{self.save.number}, which is {evidence}: {why}"

    def encode(self) -> bytes:
        return json.dumps({"format": FORMAT, **vars(self)}, default=vars, separators=(",", ":")).encode()


class Plan(Message):
    """What a resumed job starts from."""

    snapshot: list[Part]
    """It is empty if there is nothing to restore but logs."""
    newest: list[Part]
    """Each rank's last part. Logs are restored as they are there."""
    horizon: Save


def empty_part(attempt: int, rank: int, ranks: int, host: str) -> Part:
    return Part(attempt, rank, ranks, host, 0, 0, [], {}, [], [], [], [], [])


@lru_cache(maxsize=256)  # A store's parts are read again at each step, and seldom change.
def decode_part(data: bytes) -> Part:
    record = json.loads(data)
    if record["format"] > FORMAT:
        raise AgentError("this run's snapshots were written by a newer trainrig. Upgrade trainrig")
    record["growing"] = {path: File(**file) for path, file in record["growing"].items()}
    saves = {name: Save(**record[name]) for name in ("save", "parent", "horizon") if record[name]}
    return Part.from_record({**record, **saves})


def encode_layer(files: dict[str, File | None]) -> bytes:
    rows = {path: file and list(vars(file).values()) for path, file in files.items()}
    return json.dumps(rows, separators=(",", ":")).encode()


def decode_layer(data: bytes) -> dict[str, File | None]:
    return {path: row and File(*row) for path, row in json.loads(data).items()}
