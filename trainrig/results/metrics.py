"""The numbers that a job logged: in `metrics.jsonl`, a CSV log such as Keras's, or TensorBoard events.

Files are read row by row, so memory does not grow with them.
"""

from __future__ import annotations

import csv
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

Row = dict[str, float]
Source = list[Path]
"""Files that hold one sequence of rows between them."""

AXES = ("step", "epoch")
NOT_RESULTS = (*AXES, "seconds", "format")
_OWN_FILES = ("metrics.jsonl", "keras-fit/metrics.jsonl")
"""The job's own, and the one that `job.keras` writes."""
_MAX_NAMES, _LONGEST_LINE, _LONGEST_NAME = 10_000, 1 << 20, 500
_LARGEST_CSV, _MAX_SOURCES = 64 << 20, 20


def find_sources(output: Path, work: Path | None = None) -> list[Source]:
    """The first kind that the job wrote. Where two sources hold the same name, the earlier one counts."""
    if own := [[output / name] for name in _OWN_FILES if (output / name).is_file()]:
        return own
    found = [
        path
        for top in filter(None, (output, work))
        for folder, _, names in os.walk(top)
        for name in names
        if name.endswith(("metrics.jsonl", ".csv", ".tsv", ".log")) or ".tfevents." in name
        if (path := Path(folder, name)).is_file()
    ]
    found.sort(key=lambda path: (path.stat().st_mtime_ns, path))
    logs = [p for p in found if p.suffix == ".jsonl"] or [p for p in found if _delimiter_of(p)]
    events = [path for path in found if ".tfevents." in path.name]
    return [[path] for path in logs[::-1][:_MAX_SOURCES]] or ([events] if events else [])


def read_rows(source: Source) -> Iterator[Row]:
    """NaN and infinities are kept. What is not a number, or cannot be read, is skipped."""
    for path in source:
        read = (
            _event_rows if ".tfevents." in path.name else _json_rows if path.suffix == ".jsonl" else _csv_rows
        )
        with suppress(OSError):
            yield from filter(None, read(path))


def last_values(sources: list[Source]) -> Row:
    last: Row = {}
    for source in reversed(sources):
        for row in read_rows(source):
            last |= row if len(last) < _MAX_NAMES else {name: row[name] for name in row if name in last}
    return last


def numbers_in(values: dict[str, object]) -> Row:
    return {
        name: value
        for name, value in values.items()
        if isinstance(value, float) or (type(value) is int and value.bit_length() < 1000)
        if len(name) <= _LONGEST_NAME
    }


def _json_rows(path: Path) -> Iterator[Row]:
    with path.open("rb") as file:
        starts_line = True
        while line := file.readline(_LONGEST_LINE):
            is_whole, starts_line = starts_line and len(line) < _LONGEST_LINE, line.endswith(b"\n")
            try:
                row = numbers_in(json.loads(line) if is_whole else {})
            except (ValueError, AttributeError, RecursionError):
                continue
            yield row


def _delimiter_of(path: Path) -> str | None:
    """None unless the file is a training log, which has a column of steps or epochs."""
    if path.suffix not in (".csv", ".tsv", ".log"):
        return None
    with suppress(OSError, csv.Error), path.open(encoding="utf-8-sig", errors="replace") as file:
        header = file.readline(_LONGEST_LINE if path.stat().st_size <= _LARGEST_CSV else 0)
        for delimiter in ",;\t":
            names = {name.strip() for name in next(csv.reader([header], delimiter=delimiter), [])}
            if len(names) > 1 and names & {*AXES}:
                return delimiter
    return None


def _csv_rows(path: Path) -> Iterator[Row]:
    with suppress(csv.Error), path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        lines = csv.reader(file, delimiter=_delimiter_of(path) or ",")
        names = [name.strip() for name in next(lines, [])]
        for cells in (cells for cells in lines if len(cells) == len(names)):
            yield numbers_in({name: _number(cell) for name, cell in zip(names, cells, strict=True) if name})


def _number(text: str) -> float | None:
    try:
        return int(text) if text.isdecimal() else float(text)
    except ValueError:
        return None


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
                    yield numbers_in({axis: event.step, prefix + value.tag.removeprefix("epoch_"): number})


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
