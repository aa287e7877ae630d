"""Runs in brief, and their order from best to worst."""

from __future__ import annotations

import math
import re
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from trainrig.errors import NoSuchRun
from trainrig.formats import money
from trainrig.inventories.errors import TrainrigError, did_you_mean
from trainrig.remote.agent.files import file_stat
from trainrig.remote.agent.records import read_record, write_record
from trainrig.results.metrics import NOT_RESULTS, find_sources, last_values, numbers_in
from trainrig.results.record import GitState, RunRecord, Status
from trainrig.results.report import result_of
from trainrig.results.runs import RunFolder, all_runs, find_run, readable_records, run_folder

BEST = "best"
"""As a `sort`: by the most fitting metric that the runs share, with those that succeeded first."""

# Whole words of a name, such as "val_top_5_accuracy" or "eval/mAP".
_LOWER = re.compile(r"\b(\w*loss|err|error|\w*entropy|r?mse|msle|map?e|nll|ppl|perplexity|[wc]er|fid|bpc)\b")
_HIGHER = re.compile(
    r"\b(acc\d*|\w*accuracy|top\d*|auc|auroc|auprc|roc|f\d|fbeta|precision|recall|sensitivity|specificity"
    r"|m?iou|m?ap\d*|dice|\w*bleu|rouge\w*|meteor|psnr|ssim|r2|mcc|kappa|ndcg|mrr|corr|correlation"
    r"|pearsonr?|spearmanr?|similarity|match|rewards?|returns?|score|success|win|likelihood|elbo"
    r"|throughput|per sec\w*|true (positives|negatives))\b"
)
_SPEED = re.compile(r"\b(throughput|per sec\w*)\b")
_HELD_OUT = re.compile(r"\b(val|valid|validation|eval|dev)\b")
_CACHE_FROM_BYTES, _CACHE_FORMAT = 20_000, 2


@dataclass(frozen=True)
class RunSummary:
    id: str
    label: str | None
    status: Status
    exit_code: int | None
    params: dict[str, str]
    metrics: dict[str, float]
    """The last value of each logged number, NaN too, and the numbers of `result.json`."""
    started_at: float
    seconds: float
    """How long its job has run, over all attempts."""
    cost: dict[str, Any]
    git: GitState | None
    grid: str | None
    command: list[str]
    rehearsal: bool
    folder: Path
    ranked_by: str | None = field(default=None, compare=False)
    """The metric that its list is sorted by."""


def summarise(runs: Iterable[RunFolder], sort: str | None = None, reverse: bool = False) -> list[RunSummary]:
    """The latest first, or the best first by the metric `sort`. Runs that lack it, or have NaN, come last."""
    summaries = [_summary(run, record) for run in runs if (record := run.try_read())]
    summaries.sort(key=lambda summary: summary.started_at, reverse=not reverse)
    by = leading_metrics(summaries)[:2] if sort == BEST else [sort] if sort else []
    known = {name for summary in summaries for name in summary.metrics}
    if by and summaries and by[0] not in known:
        raise TrainrigError(f"No run has the metric '{by[0]}'.", did_you_mean(by[0], sorted(known)[:50]))
    for metric in reversed(by):  # The second only breaks ties.
        summaries.sort(key=partial(_rank, metric, -1 if higher_is_better(metric) != reverse else 1))
    if sort == BEST:
        summaries.sort(key=lambda summary: (summary.status is Status.SUCCEEDED) == reverse)
    return [replace(summary, ranked_by=by[0]) for summary in summaries] if by else summaries


def _rank(metric: str, sign: int, summary: RunSummary) -> tuple[bool, float]:
    value = summary.metrics.get(metric, math.nan)
    return (True, 0) if math.isnan(value) else (False, sign * value)


def higher_is_better(metric: str) -> bool:
    """A name that says neither is taken for a loss."""
    return bool(_HIGHER.search(_words(metric)) and not _LOWER.search(_words(metric)))


def leading_metrics(summaries: Sequence[RunSummary]) -> list[str]:
    """The most telling first: shared measures of quality, held-out ones first, scores before losses."""
    names = {name for summary in summaries for name in summary.metrics if name not in NOT_RESULTS}
    counts = Counter(
        name
        for each in summaries
        for name in names & each.metrics.keys()
        if math.isfinite(each.metrics[name])
    )

    def rank(name: str) -> tuple[bool, ...]:
        words = _words(name).split()
        is_rare, is_held_out = counts[name] * 2 < most, bool(_HELD_OUT.search(_words(name)))
        return (
            name != first,
            not counts[name],
            name in settings,
            not _is_goal(name),
            is_rare,
            not is_held_out,
            "test" not in words,
            not higher_is_better(name),
        )

    settings = {"lr", "learning_rate", *(name for summary in summaries for name in summary.params)}
    most, first = max(counts.values(), default=0), summaries[0].ranked_by if summaries else None
    return sorted({*names, *filter(None, [first])}, key=lambda name: (rank(name), -counts[name], name))


def cost_text(summary: RunSummary) -> str:
    if not summary.cost or (amount := summary.cost.get("amount")) == 0:
        return ""
    paid = money(amount, summary.cost["currency"], 2 if (amount or 0) >= 0.1 else 4)
    return f"{paid} (rehearsal)" if summary.rehearsal else paid


def choose_runs(project: Path, names: Sequence[str]) -> list[RunFolder]:
    """Each name is a run's, a grid's id or a label. With none, every run."""
    if not names:
        return all_runs(project)
    records = cache(lambda: list(readable_records(project)))

    def named(name: str) -> list[RunFolder]:
        if not name:  # An empty shell variable must not stand for the latest run.
            raise NoSuchRun("A run's name is empty.", "`trainrig runs` lists the runs.")
        is_id = (record := run_folder(project, name).try_read()) is not None and record.id == name
        group = [] if is_id else [run for run, each in records() if name in (each.grid, each.label)]
        return group or [find_run(project, name)]

    return list(dict.fromkeys(run for name in names for run in named(name)))


def _words(name: str) -> str:
    return re.sub(r"[\W_]+", " ", re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", " ", name).lower())


def _is_goal(name: str) -> bool:
    words = _words(name)
    return bool(_LOWER.search(words) or _HIGHER.search(words)) and not _SPEED.search(words)


def _summary(run: RunFolder, record: RunRecord) -> RunSummary:
    going = (
        time.time() - record.attempts[-1].started_at
        if record.status is Status.RUNNING and record.attempts
        else 0
    )
    result = {name: value for name, value in numbers_in(result_of(run)).items() if name != "format"}
    return RunSummary(
        id=run.id,
        label=record.label,
        status=record.status,
        exit_code=record.exit_code,
        params=record.params,
        metrics=result | _last_logged(run, record),
        started_at=record.started_at,
        seconds=round(record.timings.get("train", 0) + max(0, going), 3),
        cost=record.cost,
        git=record.git,
        grid=record.grid,
        command=record.command,
        rehearsal=record.rehearsal,
        folder=run.folder,
    )


def _last_logged(run: RunFolder, record: RunRecord) -> dict[str, float]:
    """Long logs are read once, and again only when they have changed."""
    try:
        sources = find_sources(run.folder / "output", run.work(record))
        files = [path.stat() for source in sources for path in source]
    except OSError:  # A fetch is replacing them.
        return {}
    if sum(file.st_size for file in files) < _CACHE_FROM_BYTES:
        return last_values(sources)
    cache, stats = str(run.private / "last-metrics.json"), list(map(file_stat, files))
    if (cached := read_record(cache) or {}).get("stats") == stats and cached.get("format") == _CACHE_FORMAT:
        return numbers_in(cached["metrics"])
    if metrics := last_values(sources):
        with suppress(OSError):
            write_record(cache, {"format": _CACHE_FORMAT, "stats": stats, "metrics": metrics})
    return metrics
