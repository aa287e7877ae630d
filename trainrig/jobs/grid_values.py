"""Splits the values of one `--grid` flag."""

from __future__ import annotations

import re
from collections.abc import Iterator

from trainrig.inventories.errors import TrainrigError

_QUOTED = r""""(?:\\.|[^"\\])*"|'[^']*'"""
# A quote after a letter or digit, as in it's or 5", opens nothing.
_TOKEN = re.compile(rf"\\,|(?<!\w)(?:{_QUOTED})|.", re.S)
_SWEEP = re.compile(
    r"\s*(?:(?:np|numpy)\.)?(?:a?range|(?:lin|log|geom)space|choice|interval|glob|sort|shuffle|tag|list)\(.*\)\s*"
    r"|\s*(?:int|float)\(range\(.*\)\)\s*|\{-?\d+\.\.-?\d+(?:\.\.\d+)?\}",
    re.S,
)


def split_values(flag: str) -> list[str]:
    r"""Returns the values of NAME=VALUE,VALUE. A comma in brackets or quotes, or as `\,`, separates none."""
    values = list(_split(flag))
    if not all(values):
        raise TrainrigError(f"--grid {flag} lacks a value.", "Write it like --grid lr=0.1,0.01")
    if sweep := next(filter(_SWEEP.fullmatch, values), None):
        raise TrainrigError(
            f"--grid {flag} would pass {sweep} to one trial, as text.",
            "List the values, like --grid x=1,2,3. To pass that text, put quotes around it.",
        )
    quoted = [value[1:-1] for value in values if re.fullmatch(_QUOTED, value)]
    # Quotes that protect nothing may be meant for the program, as in JSON.
    if any(re.search(r"[,()\[\]{}]", text) for text in quoted):
        values = [value[1:-1] if re.fullmatch(_QUOTED, value) else value for value in values]
    return [value.replace(r"\,", ",") for value in values]


def _split(flag: str) -> Iterator[str]:
    value, depth = "", 0
    for token in _TOKEN.findall(flag.partition("=")[2]):
        if token == "," and not depth:
            yield value
            value = ""
            continue
        if token in ('"', "'") and not value:
            raise TrainrigError(f"--grid {flag} has a quote that is not closed.", "Close it.")
        depth = max(0, depth + (token in ("(", "[", "{")) - (token in (")", "]", "}")))
        value += token
    if depth:
        raise TrainrigError(
            f"--grid {flag} has a bracket that is not closed.", "Close it, or put quotes around the value."
        )
    yield value
