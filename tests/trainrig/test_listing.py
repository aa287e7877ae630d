"""`runs`: metrics from any script, and the order from best to worst."""

import json
import math
import os
import struct

import pytest
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from tests.support.past_runs import past_run
from trainrig.inventories.errors import TrainrigError
from trainrig.remote.agent.ranking import higher_is_better
from trainrig.results.curves import charts
from trainrig.results.listing import BEST, choose_runs, summarise
from trainrig.results.record import GitState, Status
from trainrig.terminal.runs import show_runs


def order(project, *how):
    return "".join(summary.id for summary in summarise(choose_runs(project, ()), *how))


@pytest.fixture
def project(tmp_path):
    past_run(tmp_path, "a", {"loss": [1, 0.1], "val_accuracy": [0.5, 0.7]}, grid="g", label="first try")
    past_run(tmp_path, "b", {"loss": [0.01, math.nan], "val_accuracy": [0.99, math.nan]}, grid="g")
    past_run(tmp_path, "c", {"loss": [1, 0.3], "val_accuracy": [0.5, 0.9]})
    past_run(tmp_path, "d", {"loss": [0.2], "val_accuracy": [0.95]}, status=Status.FAILED, exit_code=3)
    past_run(tmp_path, "e")
    return tmp_path


@pytest.mark.parametrize(
    ("sort", "reverse", "expected"),
    [
        (None, False, "edcba"),
        (None, True, "abcde"),
        ("loss", False, "adceb"),
        ("loss", True, "cdaeb"),
        ("val_accuracy", False, "dcaeb"),
        (BEST, False, "caedb"),
    ],
)
def test_best_comes_first_and_a_diverged_run_last(project, sort, reverse, expected):
    assert order(project, sort, reverse) == expected


def test_a_diverged_run_is_marked_and_never_best_whatever_its_score(project, capsys):
    past_run(project, "f", {"loss": [0.01, math.inf], "val_accuracy": [0.99, 0.99]})
    past_run(project, "g", {"best_loss": [math.inf], "val_accuracy": [0.6]})
    summaries = summarise(choose_runs(project, ()), "val_accuracy")
    assert (
        [summary.id for summary in summaries if summary.diverged]
        == ["f", "b"]
        == [s.id for s in summaries[-2:]]
    )
    show_runs(summaries)
    printed = capsys.readouterr()
    assert (printed.out + printed.err).count("succeeded, diverged") == 2


def test_an_unknown_metric_is_refused_but_best_needs_none(project):
    with pytest.raises(TrainrigError, match="val_accuracy"):
        order(project, "val_acuracy")
    assert [s.ranked_by for s in summarise(choose_runs(project, ["e"]), BEST)] == [None]


def test_best_breaks_ties_and_passes_over_logged_settings(tmp_path):
    for name, loss, seed in (("a", 0.1, 2), ("b", 0.2, 1)):
        past_run(tmp_path / "tied", name, {"accuracy": [1], "loss": [loss]})
        past_run(
            tmp_path / "own", name, {"lr": [seed], "seed": [seed], "value": [loss]}, params={"seed": "1"}
        )
    assert order(tmp_path / "tied", BEST) == order(tmp_path / "own", BEST) == "ab"


def test_which_way_a_metric_goes():
    higher = "acc val_sparse_top_k_categorical_accuracy eval/mAP50 AUC f1_score mean_iou episode_return r2"
    lower = (
        "val_loss mae mean_absolute_percentage_error top1_error dice_loss perplexity wer mape gap unheard_of"
    )
    assert all(map(higher_is_better, higher.split())) and not any(map(higher_is_better, lower.split()))


def test_runs_are_chosen_by_id_grid_or_label(project):
    assert {run.id for run in choose_runs(project, ["g", "c"])} == {"a", "b", "c"}
    assert [run.id for run in choose_runs(project, ["first try", "a"])] == ["a"]
    for name in ("", "nothing"):
        with pytest.raises(TrainrigError):
            choose_runs(project, [name])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("training.log", b"epoch,loss,val_loss\r\n0,2.5,NA\r\n1,0.5,0.75\r\n2,0."),
        ("logs/history.csv", b'\xef\xbb\xbf"loss";"epoch";"val_loss"\n2.5;0;0.75\n0.5;1;\n'),
        ("metrics.jsonl", b'{"epoch": 1, "loss": 0.5, "val_loss": 0.75, "ok": true}\n'),
    ],
)
def test_logs_in_the_working_folder_count(tmp_path, name, content):
    run = past_run(tmp_path, "a")
    (path := run.output.work / name).parent.mkdir(parents=True)
    path.write_bytes(content)
    (run.output.work / "predictions.csv").write_text("id,loss\n1,9\n")
    assert summarise([run])[0].metrics == {"epoch": 1, "loss": 0.5, "val_loss": 0.75}


def test_tensorboard_events_count_under_the_names_that_keras_prints(tmp_path):
    run = past_run(tmp_path, "a")
    for folder, loss in (("train", 0.5), ("validation", 0.75)):
        event = Event(step=1)
        value = event.summary.value.add(tag="epoch_loss")
        value.metadata.plugin_data.plugin_name = "scalars"
        value.tensor.dtype, value.tensor.tensor_content = 1, struct.pack("<f", loss)
        (path := run.output.folder / folder / "events.out.tfevents.1.host").parent.mkdir()
        with path.open("wb") as file:
            for record in (b"\xff damaged", event.SerializeToString()):
                RecordWriter(file).write(record)
            file.write(b"\xff" * 13)
    assert summarise([run])[0].metrics == {"epoch": 1, "loss": 0.5, "val_loss": 0.75}


def test_a_long_log_is_read_again_only_when_it_changes(tmp_path):
    run = past_run(tmp_path, "a", {"loss": [5] * 2000})
    log = run.output.folder / "metrics.jsonl"
    assert summarise([run])[0].metrics["loss"] == 5
    stat = log.stat()
    log.write_text(log.read_text().replace("5}", "6}"))
    os.utime(log, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert summarise([run])[0].metrics["loss"] == 5
    log.write_text(log.read_text() + json.dumps({"loss": 7}))
    assert summarise([run])[0].metrics["loss"] == 7


def test_the_table_has_a_line_for_each_run_whatever_its_label(tmp_path, capsys):
    fields = {"params": {"lr": "1e-3"}, "git": GitState("abcdef0123", True), "timings": {"train": 90}}
    run = past_run(tmp_path, "a", {"loss": [0.12345]}, label="x\n\x1b[2J[red]", **fields)
    show_runs(summarise([run]))
    heading, row = map(str.split, capsys.readouterr().out.splitlines())
    assert heading == ["Run", "Label", "Status", "Parameters", "loss", "Time", "Commit"]
    assert (
        row[:5] == ["a", r"x\n\x1b[2J[red]", "succeeded", "lr=1e-3", "0.1235"] and row[-1] == "abcdef0-dirty"
    )


@pytest.mark.parametrize(
    "content",
    [
        "Epoch,Train Loss,Val Loss\n1,2.5,3\n2,0.5,0.75\n",
        'My run\n\n"EPOCH", "Train Loss", "Val Loss",\n1/2, 2.5, 3,\n\n2/2, 0.5, 0.75,\nMean,1.5,1.875,\n',
        "sep=;\nEpoch #;Train Loss;Val Loss\n1;2,5;3\n2;0,5;7,5E-01\n",
        'Epoch,Train Loss,Val Loss\n1,2.5,3\n2,"tensor(0.5000, grad_fn=<Mean>)",np.float32(0.75)\n',
    ],
)
def test_a_table_is_read_however_its_header_is_spelt(tmp_path, content):
    run = past_run(tmp_path, "a")
    (run.output.folder / "Log.CSV").write_text(content)
    assert summarise([run])[0].metrics == {"epoch": 2, "Train Loss": 0.5, "Val Loss": 0.75}
    assert summarise([run], BEST)[0].ranked_by == "Val Loss"
    (chart,) = charts(run.output.folder)
    assert (chart.title, chart.axis, len(chart.lines)) == ("Loss", "epoch", 2)


@pytest.mark.parametrize(
    ("epochs", "drawn"),
    [
        ([range(7), range(7, 10)], range(10)),
        ([range(7), range(5, 6), range(5, 10)], range(10)),
        ([range(7), range(3)], range(3)),
    ],
)
def test_logs_that_a_resume_continued_make_one_curve_and_those_of_folds_do_not(tmp_path, epochs, drawn):
    for version, numbers in enumerate(epochs, 9):
        (log := tmp_path / f"version_{version}/metrics.csv").parent.mkdir()
        log.write_text("epoch,loss\n" + "".join(f"{epoch},{1 / (epoch + 1)}\n" for epoch in numbers))
        os.utime(log, (version, version))
    (chart,) = charts(tmp_path)
    assert [x for x, _ in chart.lines[0].points] == list(drawn)


def test_best_passes_over_a_column_that_holds_no_number(tmp_path):
    for name, loss in (("a", 0.1), ("b", 0.3), ("c", 0.2)):
        past_run(tmp_path, name, {"loss": [loss], "val_loss": [math.nan], "val_accuracy": [math.nan]})
    assert order(tmp_path, BEST) == "acb"


def test_a_run_ranks_by_the_weights_that_it_delivered_and_its_curve_keeps_every_epoch(tmp_path):
    for name, losses in (("a", [0.7, 0.2, 0.8, 0.9]), ("b", [0.7, 0.6, 0.61, 0.62])):
        rows = [{"epoch": epoch, "val_loss": loss} for epoch, loss in enumerate(losses)]
        rows[-1]["delivered"] = {"val_loss": min(losses)}
        (log := past_run(tmp_path, name).output.folder / "keras-fit/metrics.jsonl").parent.mkdir()
        log.write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert order(tmp_path, BEST) == "ab"
    assert charts(log.parents[1])[0].lines[0].points[-1] == (3, 0.62)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("metrics.jsonl", '{"global_step": 2000, "loss": "0.125", "phase": "train"}\n'),
        ("log.csv", "step;loss\n1.000;2,5\n2.000;0,125\n"),
    ],
)
def test_numbers_are_read_as_text_and_with_grouped_digits(tmp_path, name, content):
    run = past_run(tmp_path, "a")
    (run.output.folder / name).write_text(content)
    assert summarise([run])[0].metrics == {"step": 2000, "loss": 0.125}


def test_a_curve_leaves_out_the_steps_that_a_resume_went_back_on(tmp_path):
    rows = [
        *({"step": n, "loss": 10} for n in range(3001)),
        *({"step": n, "loss": 1} for n in range(1000, 2500)),
    ]
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    ((line,),) = (chart.lines for chart in charts(tmp_path))
    assert line.points[-1] == (2499, 1) and all(y == (10 if x < 1000 else 1) for x, y in line.points)


def test_a_loss_that_never_was_a_number_is_drawn_as_diverged(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"step": 5, "loss": NaN}\n{"step": 6, "loss": NaN}\n')
    ((line,),) = (chart.lines for chart in charts(tmp_path))
    assert (line.points, line.diverged_at) == ([], 5)
