"""CSV files of numbers with one label column, as spreadsheets and scripts save them."""

import csv
import io
import itertools
import math
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import charset_normalizer
import numpy as np

from ..console import counted, say
from ..errors import InputError
from .csv_labels import class_numbers, find_label_column
from .gzipped import read_unzipped
from .sets import Array, Data, checked_arrays

DELIMITERS = ",;\t|"
PREAMBLE_ROWS = 20
GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "latin_1"]

Row = tuple[int, list[str]]  # the line number and the cells


def read_csv(path: Path, label_column: str | None) -> Data:
    text = _read_text(path)
    delimiter = _delimiter(text)
    header, rows = _split_header(_rows(text, delimiter, path), path)
    width = len(header or rows[0][1])
    for line, cells in rows:
        if len(cells) < width or any(cell.strip() for cell in cells[width:]):
            found = counted(len(cells), "column")
            raise InputError(f"{path}, row {line}: {found}, where the first row has {width}.")
    columns = _used_columns(header, rows, width)
    label = find_label_column(path, label_column, header, rows, columns)
    columns.remove(label)
    x = _numbers(path, header, rows, columns, decimal_comma=delimiter != ",")
    y, names = class_numbers(path, [(line, cells[label].strip()) for line, cells in rows])
    return Data(checked_arrays(_as_images(x), y, str(path)), class_names=names)


def _read_text(path: Path) -> str:
    # With a sample of one byte, the first encoding that fits wins. Statistics misread a table of numbers.
    match = charset_normalizer.from_bytes(
        read_unzipped(path),
        steps=1,
        chunk_size=1,
        threshold=math.inf,
        cp_isolation=ENCODINGS,
        preemptive_behaviour=False,
    ).best()
    if match is None or "\0" in (text := str(match)):
        raise InputError(
            f"{path} is not a text file. --data reads CSV, .npz, and folders of IDX files or images; "
            "export a spreadsheet as CSV, and for IDX name the folder."
        )
    return text.rstrip("\x1a")


def _delimiter(text: str) -> str:
    """The one that most of the last rows hold. A comma comes last: it may be a decimal mark."""
    if declared := re.match(r'"?sep=(.)', text):
        return declared[1]
    lines = [line for line in text[-1_000_000:].splitlines() if line.strip()][-PREAMBLE_ROWS:]
    for delimiter in reversed(DELIMITERS):
        if sum(delimiter in line for line in lines) * 2 > len(lines):
            return delimiter
    return " "


def _rows(text: str, delimiter: str, path: Path) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                # Most cells repeat a few values; sharing them keeps a large file's rows small.
                yield reader.line_num, list(map(sys.intern, cells))
    except csv.Error as error:
        raise InputError(f"{path}, row {reader.line_num}: {error}. Look for an unclosed quote.") from error


def _split_header(source: Iterator[Row], path: Path) -> tuple[list[str] | None, list[Row]]:
    rows = [row for row in source if not _is_comment(row[1])]
    titles = list(itertools.takewhile(lambda row: _is_title(row[1]), rows[:PREAMBLE_ROWS]))
    if len(titles) < len(rows):
        rows = rows[len(titles) :]
    header = None
    if rows and _is_header(rows[0][1], [cells for _, cells in rows[1:3]]):
        header = [cell.strip() for cell in rows.pop(0)[1]]
        header[0] = header[0].lstrip("# ")  # as numpy.savetxt writes it
    if not rows:
        raise InputError(f"{path} has no rows of data.")
    return header, rows


def _is_comment(cells: list[str]) -> bool:
    return cells[0].startswith("#") and _is_title(cells)


def _is_title(cells: list[str]) -> bool:
    return sum(bool(cell.strip()) for cell in cells) == 1 and not any(map(_is_number, cells))


def _is_number(cell: str) -> bool:
    try:
        float(cell.replace(",", "."))
    except ValueError:
        return False
    return True


def _is_header(first: list[str], below: list[list[str]]) -> bool:
    """Words above numbers. One odd word among numbers is more likely a faulty row, and is reported as one."""
    filled = [cell.strip() for cell in first if cell.strip()]
    words = [cell for cell in filled if not _is_number(cell)]
    numbers = [cell for cell in filled if _is_number(cell)]
    # pandas names columns 0, 1, 2 and so on.
    if len(numbers) > 3 and any(numbers == [str(start + n) for n in range(len(numbers))] for start in (0, 1)):
        return True
    text_columns = min(
        (sum(not _is_number(cell) for cell in row if cell.strip()) for row in below), default=0
    )
    return len(words) > text_columns and len(words) >= len(numbers)


def _used_columns(header: list[str] | None, rows: list[Row], width: int) -> list[int]:
    """All but empty, unnamed ones and row numbers, which a model would take for a feature."""
    columns: list[int] = []
    for column in range(width):
        name = header[column].lower() if header else ""
        if not name and not any(cells[column].strip() for _, cells in rows):
            continue
        if header and not columns and name in ("", "id", "index", "unnamed: 0"):
            values = {cells[column].strip() for _, cells in rows}
            if len(values) == len(rows):
                say(f"Ignoring column {column + 1}, which only numbers the rows")
                continue
        columns.append(column)
    return columns


def _numbers(
    path: Path, header: list[str] | None, rows: list[Row], columns: list[int], decimal_comma: bool
) -> Array:
    def fault(line: int, column: int, cell: str, problem: str) -> InputError:
        name = f" ({header[column]})" if header and header[column] else ""
        return InputError(f"{path}, row {line}, column {column + 1}{name}: {cell!r} {problem}")

    x = np.empty((len(rows), len(columns)), np.float32)
    known: dict[str, float] = {}
    marks: dict[str, tuple[int, int, str]] = {}
    for index, (line, cells) in enumerate(rows):
        for column in columns:
            if (cell := cells[column]) in known:
                continue
            plain = cell.strip().replace("\N{MINUS SIGN}", "-")
            try:
                known[cell] = float(
                    plain.replace(",", ".") if decimal_comma or not GROUPED.fullmatch(plain) else plain
                )
            except ValueError:
                lone = any(_is_number(other[column]) for _, other in rows)
                advice = "Fix or remove the row." if lone else "Nor is the rest of the column; remove it."
                raise fault(line, column, cell, f"is not a plain number. {advice}") from None
            if not abs(known[cell]) <= np.finfo(np.float32).max:
                raise fault(line, column, cell, "is not a finite number. Fix or remove the row.")
            for mark in ".,":
                if mark in plain:
                    marks.setdefault(mark, (line, column, cell))
        x[index] = [known[cells[column]] for column in columns]
    if len(marks) == 2:
        raise fault(
            *marks[","], f"has a comma, but {marks['.'][2]!r} has a point. Use one decimal mark only."
        )
    if "," in marks and all(GROUPED.fullmatch(cell.strip()) for cell in known if "," in cell):
        raise fault(*marks[","], "may be a decimal or a thousand. Save it without thousands separators.")
    return x


def _as_images(x: Array) -> Array:
    """A square number of columns, 64 or more, is a square image; whole values up to 255 are 8-bit pixels."""
    side = math.isqrt(x.shape[1])
    if side < 8 or side * side != x.shape[1]:
        return x
    x = x.reshape(-1, side, side)
    pixels = x.clip(0, 255).astype(np.uint8)
    return pixels if (pixels == x).all() and pixels.max() > 1 else x
