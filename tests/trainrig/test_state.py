"""The run's state machine, the teardown policy, and the rules that keep each in one place."""

import ast
import itertools
from graphlib import TopologicalSorter
from pathlib import Path

import grimp
import pytest

from trainrig.jobs.policy import Decision, Situation, decide
from trainrig.results import state
from trainrig.results.outcome import RunOutcome
from trainrig.results.record import Attempt, RunRecord, Status

ROOT = Path(__file__).parents[2]
PACKAGES = ("trainrig", "trainer")
ENDED = "succeeded failed stopped deadline reclaimed moved lost unstarted".split()  # noqa: SIM905


@pytest.mark.parametrize(
    ("situation", "decision"),
    [
        ({"status": Status.PREPARING}, Decision.START),
        ({"status": Status.PREPARING, "reclaimed": True}, Decision.RELAUNCH),
        ({"status": Status.UNSTARTED}, Decision.START),
        ({"status": Status.RECLAIMED, "reclaimed": True}, Decision.RELAUNCH),
        ({"status": Status.RECLAIMED, "reclaimed": True, "owned": False}, Decision.RELAUNCH),
        ({"status": Status.RECLAIMED, "reclaimed": True, "unfetched": True}, Decision.KEEP_UNFETCHED),
        ({"status": Status.SUCCEEDED, "reclaimed": True}, Decision.DELETE),
        ({"status": Status.FAILED, "reclaimed": True}, Decision.DELETE),
        ({"status": Status.STOPPED, "reclaimed": True}, Decision.DELETE),
        ({"status": Status.DEADLINE, "reclaimed": True}, Decision.DELETE),
        ({"status": Status.LOST}, Decision.DELETE),
        ({}, Decision.DELETE),
        ({"failed": True}, Decision.DELETE),
        ({"keep_on_failure": True}, Decision.DELETE),
        ({"failed": True, "keep_on_failure": True}, Decision.KEEP_REQUESTED),
        ({"failed": True, "unfetched": True}, Decision.KEEP_UNFETCHED),
        ({"failed": True, "owned": False}, Decision.KEEP_NOT_OURS),
        ({"failed": True, "detached": True}, Decision.KEEP_RUNNING),
    ],
)
def test_the_decision(situation, decision):
    assert decide(Situation(**situation)) is decision


def test_no_situation_loses_results_or_deletes_what_is_not_ours():
    for status, *flags in itertools.product([None, *Status], *[(False, True)] * 6):
        situation = Situation(status, *flags)
        if decide(situation) in (Decision.DELETE, Decision.RELAUNCH):
            assert not situation.unfetched and not situation.detached
        if decide(situation) is Decision.DELETE:
            assert situation.owned


def record_in(status):
    attempts = [] if status == "preparing" else [Attempt(1, ["a"], [None], 0, {}, Status(status))]
    return RunRecord("id", ["true"], status=Status(status), attempts=attempts)


@pytest.mark.parametrize("before", [status.value for status in Status])
@pytest.mark.parametrize(
    ("change", "allowed_from", "after"),
    [
        (lambda r: state.start(r, Attempt(2, ["a"], [None], 0, {})), ["preparing", *ENDED], "running"),
        (state.abort, ["queued", "running"], "unstarted"),
        (state.revive, ["unstarted"], "running"),
        (state.abandon, ["queued", "running"], "lost"),
        (
            lambda r: state.start(r, Attempt(2, ["a"], [None], 0, {}, waiting=True)),
            ["preparing", *ENDED],
            "queued",
        ),
    ],
)
def test_transitions(before, change, allowed_from, after):
    record = record_in(before)
    if before in allowed_from:
        change(record)
        assert record.status == record.attempts[-1].status == after
    else:
        with pytest.raises(state.IllegalTransition):
            change(record)
        assert record.status == before and record.attempts == record_in(before).attempts


def test_an_end_is_corrected_only_by_the_fetch_that_it_lacked():
    record = record_in("running")
    assert state.end(record, RunOutcome(Status.LOST, 255, fetched=False))
    assert not state.end(record, RunOutcome(Status.FAILED, 1, fetched=False))
    assert state.end(record, RunOutcome(Status.SUCCEEDED, 0, fetched=True))
    assert not state.end(record, RunOutcome(Status.LOST, 255, fetched=True))
    assert (record.status, record.exit_code, len(record.timeline)) == ("succeeded", 0, 1)


def files_with(is_match):
    trees = {path: ast.parse(path.read_text()) for path in (ROOT / "trainrig").rglob("*.py")}
    return {
        path.relative_to(ROOT / "trainrig").as_posix()
        for path, tree in trees.items()
        if any(map(is_match, ast.walk(tree)))
    }


def calls(*names):
    return lambda node: isinstance(node, ast.Call) and ast.unparse(node.func) in names


def test_one_file_writes_a_status_and_one_decides_a_teardown():
    def writes_status(node):
        return isinstance(node, ast.Attribute) and node.attr == "status" and isinstance(node.ctx, ast.Store)

    assert files_with(writes_status) == {"results/state.py"}
    assert files_with(calls("delete_cluster")) == {"jobs/lifecycle.py"}


def test_only_the_command_line_prints_asks_or_exits():
    found = files_with(calls("print", "input", "Exit", "sys.exit", "output.say", "sys.stderr.write"))
    assert {path.partition("/")[0] for path in found} == {"cli", "tasks", "terminal"}


def test_no_files_import_each_other_in_a_circle():
    graph = grimp.build_graph(*PACKAGES, exclude_type_checking_imports=True, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) > 300
