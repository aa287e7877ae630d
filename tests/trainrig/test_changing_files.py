"""Files that an editor, a job or another command changes between being listed and being read."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from tests.support.rehearsal import eventually
from trainrig.cluster.connect import ConnectionGroup
from trainrig.cluster.local_data import read_folder
from trainrig.cluster.select import find_hosts
from trainrig.cluster.workspace import Workspace, list_project, read_workspace, send_workspace
from trainrig.context import Context
from trainrig.control.clusters import LaunchOptions
from trainrig.inventories.errors import TrainrigError
from trainrig.inventories.schema import Inventory
from trainrig.jobs import data
from trainrig.remote.agent import copying, metrics, outputs, overflow, paths
from trainrig.remote.agent.records import read_record
from trainrig.remote.errors import SourceChanged
from trainrig.remote.sync import tree
from trainrig.results.code import load_code, save_code
from trainrig.results.record import RunRecord
from trainrig.results.runs import create_run
from trainrig.workflows.up import up


@pytest.fixture
def context(rig, monkeypatch):
    for name, value in rig.env.items():
        monkeypatch.setenv(name, str(value))
    rig.write("train.py", "first")
    rig.write(".train.py.swp", "swap")
    return Context(rig.project, hosts=("a",))


def save_and_close_the_editor(rig):
    rig.write("train.py", "second")
    (rig.project / ".train.py.swp").unlink()


def connected(context):
    return ConnectionGroup(context, find_hosts(context))


def new_run(context, name="20260101-000000-run"):
    return create_run(context.project, RunRecord(name, ["true"]))


def inventory(*setup):
    return Inventory(provider="ssh", hosts=["a"], stack={"tensorflow": "none", "setup": setup})


def test_the_project_is_sent_as_it_has_become_but_a_runs_code_and_set_up_scripts_are_not(
    rig, servers, context
):
    server = servers.add("a")
    workspace, scripted = (read_workspace(context, each) for each in (inventory(), inventory("sh train.py")))
    of_run = read_workspace(context, inventory(), save_code(run := new_run(context), workspace.code, None))
    save_and_close_the_editor(rig)
    (run.private / "code/train.py").write_text("damaged")
    with connected(context) as group:
        group.gather_all_facts()
        with pytest.raises(TrainrigError, match=r"`stack\.setup` names has changed"):
            send_workspace(group, scripted)
        with pytest.raises(SourceChanged, match="changed while it was being sent"):
            send_workspace(group, of_run)
        (sent,) = send_workspace(group, workspace)
    assert sorted(os.listdir(server.pushed())) == ["fabfile.py", "inventories", "train.py"]
    assert sorted(file.path for file in sent.send) == ["fabfile.py", "inventories/ssh.yaml", "train.py"]
    assert (server.pushed() / "train.py").read_text() == "second"


@pytest.mark.chaos
def test_an_edit_while_the_machine_boots_does_not_cost_the_machine(rig, spot, context):
    def edit_once_renting(_):
        if rig.clusters() and (rig.project / ".train.py.swp").exists():
            save_and_close_the_editor(rig)

    spot.inventory(stack={"tensorflow": "none", "setup": ["cp train*.py ~/seen"]})
    up(Context(rig.project, edit_once_renting, provider="aws", rehearse=True), LaunchOptions(), setup=True)
    assert (spot.cloud.homes(spot.machine())[0] / "seen").read_text() == "second"


def test_a_run_keeps_the_project_as_it_has_become(rig, context):
    listed, run = list_project(context), new_run(context)
    save_and_close_the_editor(rig)
    saved = save_code(run, listed, None)
    assert (
        sorted(saved.files) == ["fabfile.py", "train.py"]
        and load_code(run, rig.project).version == saved.version
    )
    assert (run.private / "code/train.py").read_text() == "second"


def test_a_new_listing_is_checked_like_the_first(rig, context):
    events, private = (
        [],
        rig.write("inventories/ssh.yaml", "provider: ssh\njob: {notify: 'https://a.test/T0K'}"),
    )
    listed = list_project(replace(context, emit=events.append))
    private.write_text(private.read_text() + "\nhosts: [")
    save_and_close_the_editor(rig)
    os.truncate(rig.write("huge", ""), 600_000_000)
    assert sorted(listed.list_again().files) == ["fabfile.py", "huge", "train.py"]
    assert "Not sent: .train.py.swp" in str(events) and "huge (600.0 MB)" in str(events)


def test_push_is_not_held_up_by_a_set_up_script_that_is_as_it_was(rig, servers, context):
    servers.add("a")
    workspace = Workspace(inventory("sh train.py"), list_project(context))
    (rig.project / ".train.py.swp").unlink()
    with connected(context) as group:
        group.gather_all_facts()
        assert "train.py" in [file.path for file in send_workspace(group, workspace)[0].send]


def test_new_code_that_cannot_be_copied_leaves_the_run_its_own(rig, context):
    saved = save_code(run := new_run(context), list_project(context), None)
    outdated = tree.scan_project(rig.project)
    save_and_close_the_editor(rig)
    with pytest.raises(TrainrigError, match="Cannot keep a copy"):
        save_code(run, outdated, None)
    assert (
        load_code(run, rig.project).version == saved.version and not (run.private / "code.partial").exists()
    )
    assert (run.private / "code/train.py").read_text() == "first"


def test_a_listing_leaves_out_what_goes_during_it(rig, monkeypatch):
    def list_and_then_delete(folder):
        entries = list(scandir(folder))
        if folder == str(rig.project):
            (rig.project / "4913").unlink(), (rig.project / "build").rmdir()
        return entries

    rig.write("4913", ""), (rig.project / "build").mkdir()
    scandir = os.scandir
    monkeypatch.setattr(os, "scandir", list_and_then_delete)
    assert list(tree.scan_project(rig.project).files) == ["fabfile.py"]


def test_cp_names_what_a_job_deleted_meanwhile_and_copies_the_rest(tmp_path):
    def rotating(frames):
        for entry, block in frames:
            if entry.get("parts") == ["1"]:
                (source / "2").unlink()
            yield entry, block

    (source := tmp_path / "saves").mkdir()
    for name in "123":
        (source / name).write_text(name)
    written = copying.write(rotating(copying.read([str(source)])), str(tmp_path / "copy"), ["saves"])
    assert written == (2, 2, [str(source / "2")]) and sorted(os.listdir(tmp_path / "copy")) == ["1", "3"]
    with pytest.raises(FileNotFoundError):
        list(copying.read([str(source / "2")]))


def test_a_log_that_is_rotated_away_is_no_source_of_metrics(tmp_path, monkeypatch):
    def walk_and_then_delete(top):
        yield from walk(top)
        (tmp_path / "old.csv").unlink()

    for name in ("old.csv", "new.csv"):
        (tmp_path / name).write_text("epoch,loss\n1,0.5\n")
    walk = os.walk
    monkeypatch.setattr(os, "walk", walk_and_then_delete)
    assert metrics.find_sources(tmp_path) == [[tmp_path / "new.csv"]]


def test_a_temporary_file_of_a_login_keeps_no_other_from_being_gathered(tmp_path, monkeypatch):
    def delete_and_then_keep(*args):
        (copy / "temporary").unlink(missing_ok=True)
        keep(*args)

    (copy := tmp_path / "p/copy").mkdir(parents=True)
    (copy / "temporary").touch(), (copy / "z/model").parent.mkdir(), (copy / "z/model").write_text("m")
    keep = overflow.keep
    monkeypatch.setattr(overflow, "keep", delete_and_then_keep)
    monkeypatch.setattr(paths, "HOST", str(tmp_path))
    assert outputs.gather_made_in_logins("p", 0) == {"z/model": 1}


@pytest.mark.parametrize("second", ["one", pytest.param("two", marks=pytest.mark.chaos)])
def test_two_commands_that_send_data_to_one_host_each_get_theirs(rig, servers, context, monkeypatch, second):
    def push_together(*args):
        """Both have asked what is lacking before either pushes, and have pushed before either goes on."""
        asked.append(args), eventually(lambda: len(asked) >= 2, 60)
        push(*args)
        pushed.append(args), eventually(lambda: len(pushed) >= 2, 60)

    def send(number):
        with connected(context) as group:
            group.gather_all_facts()
            data.push_data(group, {"set": folders[number]}, runs[number])

    server, push, asked, pushed = servers.add("a"), data.push, [], []
    for text in ("one", second):
        for number in range(200):
            rig.write(f"{text}/{number}", f"{text} {number}")
    folders = [read_folder(context, "set", rig.project / text, "set") for text in ("one", second)]
    runs = [new_run(context, f"20260101-00000{number}-run") for number in range(2)]
    monkeypatch.setattr(data, "push", push_together)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(send, range(2)))
    for run, text in zip(runs, ("one", second), strict=True):
        (record,) = server.home.glob(f".trainrig/hosts/*/runs/{run.id}/data.json")
        folder = server.home / read_record(str(record))["set"]
        assert {path.name: path.read_text() for path in folder.iterdir()} == {
            str(number): f"{text} {number}" for number in range(200)
        }
