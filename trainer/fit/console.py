"""Our lines in the script's log."""

import functools
import os
import sys


def note(text: str) -> None:
    """From rank 0 alone, and on standard error, because the script's own output may be data."""
    if os.environ.get("TRAINRIG_RANK", "0") == "0":
        print(f"trainrig: {text}", file=sys.stderr, flush=True)


@functools.cache
def note_once(text: str) -> None:
    note(text)
