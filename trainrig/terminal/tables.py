"""Tables, and anything else that rich draws, as text."""

from __future__ import annotations

import io
from collections.abc import Sequence
from itertools import zip_longest
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import RenderableType

_UNWRAPPED = 100_000


def table(rows: Sequence[Sequence[str]]) -> str:
    """Aligned columns with no borders, which read the same on a terminal and in a log."""
    # Rich's own tables take seconds over thousands of rows.
    from rich.cells import cell_len

    lines = [line for row in rows for line in zip_longest(*(cell.split("\n") for cell in row), fillvalue="")]
    widths = [max(map(cell_len, column)) for column in zip_longest(*lines, fillvalue="")]
    return "\n".join(
        "".join(
            f"  {cell}{' ' * (w - cell_len(cell))}" for cell, w in zip(line, widths, strict=False)
        ).rstrip()
        for line in lines
    )


def render(drawing: RenderableType, width: int = _UNWRAPPED, colour: bool = False) -> str:
    from rich.console import Console

    text = io.StringIO()
    Console(file=text, width=width, force_terminal=colour, force_jupyter=False).print(drawing)
    return text.getvalue()
