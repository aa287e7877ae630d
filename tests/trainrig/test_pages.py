"""The report and the comparison, in a real browser, and what the report says of the GPUs."""

import json
import math

import pytest

import trainrig
from tests.support.browser import browser
from tests.support.past_runs import past_run
from tests.support.rehearsal import eventually
from tests.trainrig.test_comparison import MARKUP, project  # noqa: F401
from trainrig.results.curves import note_resume
from trainrig.results.report import write_report
from trainrig.results.usage import read_usage

FITS = "document.documentElement.scrollWidth <= innerWidth"


@pytest.fixture
def page(tmp_path):
    with browser(tmp_path / "profile") as page:
        yield page
    requests = [
        e["params"]["request"]["url"] for e in page.events if e["method"] == "Network.requestWillBeSent"
    ]
    assert requests and all(url.startswith("file:") and url.endswith(".html") for url in requests)
    trouble = {"Runtime.exceptionThrown", "Log.entryAdded", "Page.javascriptDialogOpening"}
    assert not [event for event in page.events if event["method"] in trouble]


def with_usage(run, *busy, seconds=600, extra=""):
    gpus = [{"busy_percent": percent, "used_mib": 2000, "total_mib": 16000} for percent in busy]
    start = run.read().attempts[0].started_at
    lines = (
        json.dumps({"time": start + at, "cpu": 3.9, "gpus": gpus}) + "\n" for at in range(0, seconds, 10)
    )
    (run.folder / "hosts/host-0").mkdir(parents=True)
    (run.folder / "hosts/host-0/usage.jsonl").write_text(extra + "".join(lines))
    return run


def test_in_the_comparison_text_stays_text_and_a_diverged_run_sorts_last(project, page):  # noqa: F811
    def sorted_by(title):
        page(f"[...document.querySelectorAll('button')].find(b => b.textContent == '{title}').click()")
        return "".join(page.texts("td:nth-child(2)"))

    page.open(project.compare())
    assert [page.texts(kind).count(MARKUP) for kind in ("td", "button", "figcaption b")] == [2, 2, 1]
    assert len(page.texts("figure:first-child .js-line")) == 4
    assert [sorted_by(title) for title in ("loss", "loss", "lr", "lr")] == ["adbc", "bdac", "cabd", "bacd"]
    assert page.texts("tr.diverged td:nth-child(4)") == ["succeeded, diverged"]
    page.point_at("figure:first-child .tracecurve-0 .js-line")
    eventually(lambda: page.texts(".hovertext"))
    assert page.texts("img, a") == []
    page("document.querySelector('input').click(), drawn.then(() => true)")
    assert [name[0] for name in page("plots[0].data.map(trace => trace.name)")] == list("ccda")


@pytest.mark.chaos
def test_the_report_has_ticks_a_log_scale_marks_and_values_on_hover(tmp_path, page):
    name = f"<a href='x'>%{{x}}</a> loss{MARKUP}"
    run = with_usage(past_run(tmp_path, "a", {name: [10, 1]}), 20)
    with run.edit() as record:
        note_resume(run, record)
    with (run.output.folder / "metrics.jsonl").open("a") as log:
        log.writelines(json.dumps({"step": s, name: v}) + "\n" for s, v in ((3, 0.1), (4, math.nan)))
    write_report(run)
    page.open(run.folder / "report.html")
    assert "diverged" in page.texts("h1")[0] and "mostly waited" in page.texts(".advice")[1]
    assert page.texts("figcaption b") == [name, "GPU use, %", "GPU memory, GiB"]
    assert page.texts("h2 + p + .charts .plot:first-of-type .ytick")[:7] == [
        "0.1",
        "0.2",
        "0.5",
        "1",
        "2",
        "5",
        "10",
    ]
    for mark, text in (("resume", "step 2"), ("diverged", "NaN or infinite from step 4")):
        page.point_at(f".trace{mark}-0 .point")
        (label,) = eventually(lambda: [each for each in page.texts(".hovertext") if text in each])  # noqa: B023
        assert label.startswith(name[:40]) and page.texts("img, a") == []


@pytest.mark.chaos
@pytest.mark.parametrize("count", [1, 200])
def test_the_pages_fit_a_wide_window_and_a_narrow_one(tmp_path, page, count):
    curves = {
        name: [0.9, 0.5, 0.1234] for name in ("loss", "val_loss", "accuracy", "val_accuracy", "learning_rate")
    }
    for number in range(count):
        run = past_run(
            tmp_path, f"20260101-120000-ab12-{number:03}", curves, params={"lr": "1e-3", "batch": "128"}
        )
    write_report(with_usage(run, 20, 90))
    comparison = trainrig.Project(project=tmp_path).compare()
    for width in (390, 1200):
        page.resize(width)
        for path in (run.folder / "report.html", comparison):
            page.open(path)
            assert page(FITS) and page.texts(".js-line")
    assert page("(table => table.scrollWidth <= table.clientWidth)(document.querySelector('.runs'))")


@pytest.mark.parametrize(
    ("busy", "seconds", "advice"),
    [
        ((90, 80), 600, ""),
        ((20,), 60, ""),
        ((None,), 600, ""),
        ((20,), 600, "busy 20% of the time, while the job used 3.9 CPU cores"),
        ((95, 0, 0), 600, "left 2 of 3 GPUs unused"),
        ((0,), 600, "hardly used a GPU"),
    ],
)
def test_advice_follows_the_use_of_the_gpus(tmp_path, busy, seconds, advice):
    damaged = '{"time": 1\n[]\n{"time": "x", "gpus": [{}]}\n{"time": NaN, "gpus": 3}\n'
    run = with_usage(past_run(tmp_path, "a"), *busy, seconds=seconds, extra=damaged)
    usage = read_usage(run, run.read())
    assert advice in usage.advice and bool(advice) == bool(usage.advice)
    assert usage.charts[-1].lines[0].points[0] == (0, pytest.approx(1.953, abs=0.001))


def test_a_run_without_curves_or_gpus_has_a_small_report(tmp_path):
    write_report(run := with_usage(past_run(tmp_path, "a")))
    assert "GPU" not in (text := (run.folder / "report.html").read_text()) and len(text) < 20_000


@pytest.mark.chaos
def test_a_loss_that_was_nan_from_its_first_row_has_its_mark(tmp_path, page):
    run = past_run(tmp_path, "a", {"loss": [math.nan, math.nan]})
    write_report(run)
    page.open(run.folder / "report.html")
    assert "NaN or infinite" in page.texts("figcaption")[0]
    assert page("plots[0].data.map(trace => trace.uid)") == ["curve-0", "diverged-0"]
