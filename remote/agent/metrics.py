"""The numbers that a job logged: in `metrics.jsonl`, a CSV log such as Keras's, or TensorBoard events.

Files are read row by row, so memory does not grow with them.
"""

from __future__ import annotations

import json
import os
import re
from contextlib import suppress
from functools import partial
from pathlib import Path
from stat import S_ISREG

from .records import read_record
from .tables import AXES, is_training_log, number_in_text, table_rows, with_axes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

    Row = dict[str, float]
    Source = list[Path]
    """Files that hold one sequence of rows between them."""

NOT_RESULTS = (*AXES, "seconds", "format")
_OWN_FILES = ("metrics.jsonl", "keras-fit/metrics.jsonl")
"""The job's own, and the one that `job.keras` writes."""
_MAX_NAMES, _LONGEST_LINE, _LONGEST_NAME = 10_000, 1 << 20, 500
_MAX_SOURCES = 20


def find_sources(output: Path, work: Path | None = None) -> list[Source]:
    """The first kind that the job wrote. Where two sources hold the same name, the earlier one counts."""
    if own := [[output / name] for name in _OWN_FILES if (output / name).is_file()]:
        return own
    named = (
        Path(folder, name)
        for top in filter(None, (output, work))
        for folder, _, names in os.walk(top)
        for name in names
        if name.lower().endswith(("metrics.jsonl", ".csv", ".tsv", ".log")) or ".tfevents." in name
    )
    changed_at = {}
    for path in named:
        with suppress(OSError):  # The job may be rotating its logs.
            if S_ISREG((status := path.stat()).st_mode):
                changed_at[path] = status.st_mtime_ns
    found = sorted(changed_at, key=lambda path: (changed_at[path], path))
    logs = [p for p in found if p.suffix == ".jsonl"] or [p for p in found if is_training_log(p)]
    events = [path for path in found if ".tfevents." in path.name]
    return _joined(logs)[:_MAX_SOURCES] or ([events] if events else [])


def _joined(oldest_first: list[Path]) -> list[Source]:
    """Joins the logs that a resume continued under the next number or time. The newest comes first."""
    sources: list[Source] = []
    latest: dict[str, Source] = {}
    for path in sorted(oldest_first, key=lambda path: re.sub(r"\d+", lambda n: n[0].zfill(20), str(path))):
        family = re.sub(r"\d+", "0", str(path))
        if family in latest and _continues(latest[family][0], path):
            latest[family].append(path)
        else:
            latest[family] = [path]
            sources.append(latest[family])
    age = {path: number for number, path in enumerate(oldest_first)}
    return sorted(sources, key=lambda source: -max(map(age.__getitem__, source)))


def _continues(earlier: Path, later: Path) -> bool:
    """Whether it starts after the other's first row. Another fold or trial starts over instead."""
    start = next(read_rows([later]), {})
    if not (axis := next((name for name in AXES if name in start), None)):
        return False
    places = (row[axis] for row in read_rows([earlier]) if axis in row)
    if (first := next(places, None)) is None:
        return False
    second = next((place for place in places if place > first), None)
    return start[axis] > first if second is None else start[axis] >= second


def read_rows(source: Source, delivered: bool = False) -> Iterator[Row]:
    """NaN and infinities are kept. What is not a number, or cannot be read, is skipped.

    With `delivered`, a `fit` that kept an earlier epoch's weights ends on the numbers of that epoch.
    """
    for path in source:
        is_json = path.suffix == ".jsonl"
        read = partial(_json_rows, delivered=delivered) if is_json else _csv_rows
        if ".tfevents." in path.name:
            read = _event_rows
        with suppress(OSError):
            yield from filter(None, read(path))


def last_values(sources: list[Source]) -> Row:
    last: Row = {}
    for source in reversed(sources):
        for row in read_rows(source, delivered=True):
            last.update(row if len(last) < _MAX_NAMES else {name: row[name] for name in row if name in last})
    return last


def read_result(output: Path) -> dict[str, Any]:
    """Returns the job's `result.json`, or nothing if that is no JSON object."""
    path = output / "result.json"
    with suppress(RecursionError):
        result = read_record(str(path)) if path.is_file() and path.stat().st_size < _LONGEST_LINE else None
        return result if isinstance(result, dict) else {}
    return {}


def numbers_in(values: dict[str, object]) -> Row:
    return {
        name: value
        for name, value in values.items()
        if isinstance(value, float) or (type(value) is int and value.bit_length() < 1000)
        if len(name) <= _LONGEST_NAME
    }


def _json_rows(path: Path, delivered: bool) -> Iterator[Row]:
    with path.open("rb") as file:
        starts_line = True
        while line := file.readline(_LONGEST_LINE):
            is_whole, starts_line = starts_line and len(line) < _LONGEST_LINE, line.endswith(b"\n")
            try:
                values = json.loads(line) if is_whole else {}
                if delivered and isinstance(values.get("delivered"), dict):
                    values.update(values["delivered"])
                # `json.dumps(..., default=str)` writes a float32 as text.
                texts = {name: number_in_text(text) for name, text in values.items() if isinstance(text, str)}
                row = numbers_in({**values, **texts})
            except (ValueError, AttributeError, RecursionError):
                continue
            if not row.keys() >= {*AXES}:
                row = dict(zip(with_axes(tuple(row)), row.values()))
            yield row


def _csv_rows(path: Path) -> Iterator[Row]:
    return map(numbers_in, table_rows(path))


def _event_rows(path: Path) -> Iterator[Row]:
    """Keras's `epoch_loss` takes the name that it has in `fit`: `loss`, or `val_loss` in `validation/`."""
    try:
        from google.protobuf.message import DecodeError
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.util.tensor_util import make_ndarray
    except ImportError:  # It takes the `board` extra.
        return
    prefix = "val_" if path.parent.name == "validation" else ""
    for record in _records(path):
        with suppress(DecodeError, TypeError, ValueError, KeyError):
            for value in (event := Event.FromString(record)).summary.value:
                if value.HasField("simple_value"):
                    number = value.simple_value
                elif value.HasField("tensor") and value.metadata.plugin_data.plugin_name == "scalars":
                    number = float(make_ndarray(value.tensor).item())
                else:
                    continue
                if not value.tag.endswith("_vs_iterations"):
                    axis = "epoch" if value.tag.startswith("epoch_") else "step"
                    yield numbers_in({axis: event.step, prefix + re.sub("^epoch_", "", value.tag): number})


def _records(path: Path) -> Iterator[bytes]:
    """TFRecord: a length, the data, and a checksum after each. TensorBoard's reader imports TensorFlow."""
    size = path.stat().st_size
    with path.open("rb") as file:
        for header in iter(partial(file.read, 12), b""):
            if (end := file.tell() + (length := int.from_bytes(header[:8], "little")) + 4) > size:
                return
            if length < _LONGEST_LINE:
                yield file.read(length)
            file.seek(end)
