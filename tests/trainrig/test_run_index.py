"""Daily commands read only the records that they need, however many runs a project has had."""

import subprocess

import pytest

from trainrig.context import Context
from trainrig.jobs.select import select_run, selected_runs
from trainrig.results.record import Attempt, Claim, RunRecord, Status
from trainrig.results.runs import RunFolder, create_run, find_run, new_run_id, run_index, unfinished_records


@pytest.fixture
def project(tmp_path):
    for number in range(30):
        attempt = Attempt(1, ["a"], [None], 1000 - number, {}, Status.SUCCEEDED)
        record = RunRecord(f"run-{number}", [], status=Status.SUCCEEDED, fetched=True, attempts=[attempt])
        create_run(tmp_path, record)
    run_index(tmp_path)
    return tmp_path


def test_only_wanted_records_are_read(project, monkeypatch):
    read, original = [], RunFolder.read
    monkeypatch.setattr(RunFolder, "read", lambda run: read.append(run.id) or original(run))
    assert list(unfinished_records(project)) == selected_runs(Context(project)) == []
    assert find_run(project, "run-2").id == "run-2" and read == []
    assert select_run(Context(project), None).id == find_run(project, "latest").id == "run-0"
    assert set(read) == {"run-0"}


@pytest.mark.parametrize(
    "change", [{"fetched": False}, {"status": Status.QUEUED}, {"managed": Claim("c", None, 0)}]
)
def test_a_changed_record_outranks_the_index(project, change):
    with find_run(project, "run-7").edit() as record:
        vars(record).update(change)
    assert [run.id for run, _ in unfinished_records(project)] == ["run-7"]


@pytest.mark.parametrize("damage", ["", "[]", '{"format": 1, "runs": [[1]]}', '{"format": 9, "runs": []}'])
def test_a_damaged_index_is_rebuilt(project, damage):
    before = run_index(project)
    (project / "runs/.index.json").write_text(damage)
    assert run_index(project) == before and len(before) == 30


def test_git_sees_nothing_in_runs(project):
    subprocess.run(["git", "init", "-q"], cwd=project, check=True)
    assert (project / "runs/.index.json").exists()
    assert subprocess.check_output(["git", "status", "--porcelain"], cwd=project) == b""


def test_ids_made_in_one_second_differ():
    assert len({new_run_id() for _ in range(3000)}) == 3000
