"""`runs --compare`: one page for several runs."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from trainrig.context import Context
from trainrig.errors import NoSuchRun
from trainrig.results.comparison import write_comparison
from trainrig.results.listing import choose_runs, summarise
from trainrig.results.runs import keep_out_of_git


def compare(context: Context, names: Sequence[str], sort: str | None, reverse: bool) -> Path:
    page = context.project / "runs" / "compare.html"
    if not (summaries := summarise(choose_runs(context.project, names), sort, reverse)):
        raise NoSuchRun(f"There is no run in {page.parent} yet.", "`train` starts one.")
    with suppress(OSError):
        keep_out_of_git(page)
    write_comparison(summaries, page)
    return page
