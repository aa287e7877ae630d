"""`report.html`: one self-contained page for a run."""

from __future__ import annotations

import os
import shlex
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from images.rendering import compiled_templates
from inventories.durations import format_duration
from inventories.files import write_atomically
from remote.agent.masking import Mask
from remote.agent.records import read_record
from trainrig.formats import clock_time
from trainrig.results import curves
from trainrig.results.costs import describe_cost
from trainrig.results.record import RunRecord
from trainrig.results.runs import RunFolder

if TYPE_CHECKING:
    from trainrig.results.profile import ProfileSummary

_TITLES = {"setup": "set-up", "train": "training"}
_DEEPEST = 10


def write_report(run: RunFolder) -> None:
    record, profile = run.read(), profile_of(run)
    secrets = Secrets(record)
    page = render_page(
        "report.html.j2",
        record=record,
        command=shlex.join(map(secrets.masked, record.command)),
        started=clock_time(record.started_at),
        cost=describe_cost(record.cost),
        result=secrets.masked_result(result_of(run)),
        unknown_secrets=secrets.unknown,
        charts=[
            secrets.masked_chart(chart) for chart in curves.charts(run.folder / "output", run.work(record))
        ],
        timeline=_timeline(record),
        profile=None if isinstance(profile, str) else profile,
        width=curves.WIDTH,
        height=curves.HEIGHT,
    )
    write_atomically(run.folder / "report.html", page)


def render_page(template: str, **values: object) -> bytes:
    """Every value is escaped."""
    from jinja2 import Environment, FileSystemLoader, StrictUndefined

    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        bytecode_cache=compiled_templates(),
        undefined=StrictUndefined,
    )
    return environment.get_template(template).render(values).encode(errors="backslashreplace")


class Secrets:
    """Their values are stored nowhere, so only a shell that has them can mask them."""

    def __init__(self, *records: RunRecord) -> None:
        names = dict.fromkeys(
            n for r in records for n in (r.inventory or {}).get("job", {}).get("secrets", ())
        )
        self.unknown = [name for name in names if not os.environ.get(name)]
        self._mask = Mask(os.environ.get(name, "") for name in names)

    def masked(self, text: str) -> str:
        return (self._mask.feed(text.encode(errors="backslashreplace")) + self._mask.feed(b"")).decode(
            errors="replace"
        )

    def masked_result(self, result: dict[str, Any]) -> dict[str, str]:
        """Only numbers, if a secret is unknown. Masking comes first: quoting or cutting would defeat it."""
        shown = {name: value for name, value in result.items() if name != "format" and value is not None}
        if self.unknown:
            shown = {name: value for name, value in shown.items() if isinstance(value, int | float)}
        return {
            self.masked(name): self.masked(str(self._masked_json(value))) for name, value in shown.items()
        }

    def masked_chart(self, chart: curves.Chart) -> curves.Chart:
        lines = [replace(line, name=self.masked(line.name)) for line in chart.lines]
        return replace(chart, title=self.masked(chart.title), lines=lines)

    def _masked_json(self, value: Any, depth: int = 0) -> Any:
        if depth > _DEEPEST:
            return "..."
        if isinstance(value, dict):
            return {self.masked(name): self._masked_json(item, depth + 1) for name, item in value.items()}
        if isinstance(value, list):
            return [self._masked_json(item, depth + 1) for item in value]
        return self.masked(value) if isinstance(value, str) else value


def result_of(run: RunFolder) -> dict[str, Any]:
    path = run.folder / "output" / "result.json"
    with suppress(RecursionError):
        result = read_record(str(path)) if path.is_file() and path.stat().st_size < 1 << 20 else None
        return result if isinstance(result, dict) else {}
    return {}


def profile_of(run: RunFolder) -> ProfileSummary | str | None:
    """The summary of the run's trace, or why there can be none."""
    traces = sorted(run.folder.glob("output/tensorboard/plugins/profile/*"))
    return _summarise(run.folder / "output", traces[-1]) if traces else None


@cache
def _summarise(output: Path, _newest: Path) -> ProfileSummary | str | None:
    from trainrig.results.profile import UnreadableProfile, summarise_profile

    try:
        return summarise_profile(output)
    except ImportError:
        return 'The run holds a profile. To have it summarised, run: pip install ".[board]"'
    except UnreadableProfile as error:
        return str(error)


def _timeline(record: RunRecord) -> list[dict[str, Any]]:
    entries = sorted(record.timeline, key=lambda entry: entry["start"])
    if not entries:
        return []
    first = entries[0]["start"]
    span = max(entry["end"] for entry in entries) - first or 1
    return [
        {
            "kind": entry["kind"],
            "title": _TITLES.get(entry["kind"], entry["kind"]),
            "detail": entry["detail"],
            "left": round(99 * (entry["start"] - first) / span, 2),
            "width": round(max(0.6, 99 * (entry["end"] - entry["start"]) / span), 2),
            "took": format_duration(took)
            if (took := entry["end"] - entry["start"]) >= 10
            else f"{took:.1f}s",
        }
        for entry in entries
    ]
