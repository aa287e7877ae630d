"""A local folder as `job.data`: it goes up once, and a run keeps the version that it began with."""

import os
import shutil

import boto3
import pytest

from tests.support.controller import ControllerHost
from tests.support.policies import all_but
from tests.support.rehearsal import eventually
from tests.support.spot import CLOUDS
from trainrig.cluster import local_data
from trainrig.cluster.workspace import Workspace
from trainrig.context import Context
from trainrig.inventories.errors import TrainrigError
from trainrig.inventories.grants import USER
from trainrig.inventories.schema import Inventory
from trainrig.jobs.data import read_data, upload_data
from trainrig.remote.agent import folders
from trainrig.remote.agent.wire import AgentError

SHOWS = """
for top, _, names in sorted(os.walk("set")):
    print(top, *(f"{name}={open(f'{top}/{name}').read()}" for name in sorted(names)))
print("code:", *sorted(os.listdir()))
"""
FIRST = "set a=one\nset/empty\nset/sub b=two é=one\n"
SECOND = "set a=ONE\nset/empty\nset/sub c=two\n"


@pytest.fixture
def job(rig):
    for name, text in {"a": "one", "sub/b": "two", "sub/é": "one"}.items():
        rig.write(f"big/{name}", text)
    (rig.project / "big/empty").mkdir()
    return rig.waiting_job(SHOWS)


def change(rig):
    """One file keeps its size and time, one is renamed, and one is deleted."""
    before = (file := rig.project / "big/a").stat()
    file.write_text("ONE")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    (rig.project / "big/sub/b").rename(rig.project / "big/sub/c")
    (rig.project / "big/sub/é").unlink()


def test_with_no_bucket_a_host_gets_what_changed_and_a_running_job_keeps_its_version(rig, servers, job):
    server = servers.add("a")
    rig.inventory("ssh", hosts=["a"], job={"data": {"set": "big"}})
    first = rig("train", "--detach", "--json", *job).json["id"]
    held = {path: path.stat().st_ino for path in server.home.glob(".trainrig/hosts/*/data/*/files/*")}
    change(rig)
    second = rig.start("train", "--queue", *job).shows("is busy")
    rig.gate.touch()
    second.ends()
    assert SECOND + "code: fabfile.py inventories job.py set\n" in rig.log("a")
    rig("pull", "--run", first)
    assert FIRST in (rig.project / "runs" / first / "logs/a.log").read_text()
    assert len(held) == 2 and all(path.stat().st_ino == inode for path, inode in held.items())
    assert "has changed or gone since the run began" in rig("train", "--resume", first, code=1).text


@pytest.mark.chaos
@pytest.mark.parametrize("provider", CLOUDS)
def test_a_replacement_reads_the_runs_version_from_the_clusters_bucket(rig, spot, job, provider):
    spot.inventory(provider, storage="own", job={"data": {"set": "./big"}})
    assert "`job.data.set` is 3 files, 9 B" in rig("plan", "--rehearse").text
    running = rig.start("run", "--rehearse", *job).shows("started\n")
    assert "Uploaded 2 files of set, 6 B" in running.text
    running.kill()
    shutil.rmtree(rig.project / "big")
    spot.reclaim()
    running = rig.start("run", "--rehearse", *job)
    eventually(lambda: len(rig.record["attempts"]) == 2 or running.process.poll(), 90)
    rig.gate.touch()
    assert "Uploaded" not in running.ends().text and FIRST in rig.log()
    spot.assert_empty()


@pytest.mark.chaos
def test_a_bucket_of_the_users_gets_only_changes_before_renting_and_serves_a_resume(rig, spot, job):
    spot.inventory(storage=True, machines={"role": "trainer"}, job={"data": {"set": "big"}})
    rig.gate.touch()
    spot.cloud.configure(user_lacks=all_but(USER["aws"], "PassRole", "Fetch", "Parts"))
    refused = rig("run", "--rehearse", *job, code=1).text
    assert (
        "Cannot upload `job.data.set`" in refused
        and "results/runs/data*" in refused
        and "Launching" not in refused
    )
    spot.cloud.configure(user_lacks=all_but(USER["aws"], "PassRole", "Fetch", "Parts", "Upload"))
    rig("run", "--rehearse", *job)
    first = rig.record["id"]
    change(rig)
    said = rig("run", "--rehearse", "--grid", "n=1,2", *job, "{n}").text
    assert said.count("Uploaded") == 1 and "Uploaded 1 file of set, 3 B" in said
    assert all(SECOND in log.read_text() for log in rig.project.glob("runs/*-*-*-?/logs/*"))
    rig("run", "--rehearse", "--resume", first)
    assert rig.log().count(FIRST) == 2
    s3 = boto3.client("s3", **spot.cloud.storage_client())
    assert s3.list_objects_v2(Bucket="results", Prefix="runs/data/")["KeyCount"] == 3 + 2
    shutil.rmtree(rig.project / "runs")
    assert rig("pull", "--rehearse", "--json").json["runs"][0]["status"] == "succeeded"


@pytest.mark.chaos
@pytest.mark.parametrize("scheme", ["s3", "oss", "gs"])
def test_an_upload_that_is_called_off_or_meets_a_changed_file_leaves_no_version(rig, cloud, job, scheme):
    inventory = Inventory(provider="aws", job={"storage": f"{scheme}://results/runs", "data": {"set": "big"}})
    cloud.seed_account(inventory)
    events = []
    context, big = Context(rig.project, events.append), rig.project / "big/a"
    big.write_bytes(os.urandom(20_000_000))

    def upload(is_unwanted=bool, before=bool):
        workspace = Workspace(inventory, None, data=read_data(context, inventory, None))
        before()
        upload_data(context, workspace, "us-east-1", True, is_unwanted)

    def stored():
        listed = boto3.client("s3", **cloud.storage_client()).list_objects_v2(Bucket="results")
        return sorted((each["Key"].endswith(".json"), each["Size"]) for each in listed.get("Contents", ()))

    with pytest.raises(TrainrigError, match="called off"):
        upload(is_unwanted=lambda: events[-1].progress.done > 1000)
    with pytest.raises(TrainrigError, match="has changed since it was read"):
        upload(before=lambda: os.utime(big, (1, 1)))
    assert not any(is_listing for is_listing, _ in stored())
    upload()
    assert [size for is_listing, size in stored() if not is_listing] == [3, 3, 4e6, 8e6, 8e6] and stored()[
        -1
    ][0]


@pytest.mark.chaos
def test_a_controller_that_never_saw_the_folder_recovers_with_it_and_tells_the_user(rig, spot, job, inbox):
    spot.inventory(storage="own", job={"data": {"set": "big"}, "notify": inbox.url})
    rig("run", "--rehearse", "--detach", "--controller", "always-on", *job)
    host = ControllerHost(rig, spot.cloud)
    assert not list(host.state.glob("project/big"))
    shutil.rmtree(rig.project / "big")
    host.reclaim()
    eventually(lambda: len(host.records()[0]["attempts"]) == 2, 120)
    rig.gate.touch()
    host.await_end()
    rig("down")
    assert FIRST in rig.log() and [body["event"] for _, body in inbox.requests] == ["reclaim", "ended"]
    spot.assert_empty()


@pytest.mark.chaos
def test_another_computer_learns_the_runs_version_from_the_bucket(rig, spot, job):
    spot.inventory(storage="own", job={"data": {"set": "big"}})
    rig.start("run", "--rehearse", *job).shows("started\n").kill()
    run = rig.record["id"]
    rig.gate.touch()
    (home,) = spot.cloud.homes(spot.machine())
    eventually(lambda: list(home.glob(".trainrig/hosts/*/runs/*/attempt-1/in-bucket.json")), 90)
    spot.reclaim()
    shutil.rmtree(rig.project / "runs")
    rig("down")
    change(rig)
    assert "has changed or gone since the run began" in rig("run", "--rehearse", "--resume", run, code=1).text
    spot.assert_empty()


def test_files_are_read_once_and_links_are_followed(rig, job, monkeypatch):
    read, digest = [], local_data.file_digest
    monkeypatch.setenv("TRAINRIG_HOME", str(rig.state))
    monkeypatch.setattr(local_data, "file_digest", lambda path: read.append(path) or digest(path))
    (rig.project / "big/linked").symlink_to(rig.project / "big/sub")
    first, again = (local_data.read_folder(Context(rig.project), "set", rig.project / "big") for _ in "12")
    assert first.version == again.version and len(read) == 5 and first.listing["linked/b"][1] == 3
    assert list(local_data.read_folder(Context(rig.project), "set", rig.project / "big/a").listing) == [""]


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        ("nowhere", "cannot read"),
        ("big/empty", "no file in"),
        ("..", "the project itself"),
        ("big", "a circle"),
    ],
)
def test_a_folder_that_cannot_be_sent_is_named(rig, job, source, problem):
    (rig.project / "big/sub/up").symlink_to("..")
    with pytest.raises(TrainrigError, match=f"`job.data.set`: .*{problem}"):
        local_data.read_folder(Context(rig.project), "set", rig.project / source)


def test_a_host_repairs_what_a_job_changed_and_drops_versions_that_nothing_uses(tmp_path, monkeypatch):
    def make(version, **files):
        digests = {}
        for name, text in files.items():
            (tmp_path / name).write_text(text)
            digests[local_data.file_digest(tmp_path / name)] = name
        copy = folders.FolderCopy(
            str(tmp_path), f"set/{version}", {name: (d, 3) for d, name in digests.items()}
        )
        assert all(copy.adopt(str(tmp_path / digests[digest]), digest) for digest in copy.missing)
        copy.assemble()
        return [digests[digest] for digest in copy.missing]

    monkeypatch.setattr(folders.facts, "jobs", list)
    root = tmp_path / "data/set"
    assert make("v1", a="one", b="two") == ["a", "b"]
    (root / "v1/a").chmod(0o644)
    (root / "v1/a").write_text("bad")
    (root / "v1/extra").touch()
    assert make("v1", a="one", b="two") == ["a"]
    assert {path.name: path.read_text() for path in (root / "v1").iterdir()} == {"a": "one", "b": "two"}
    os.utime(root / "v1", (0, 0))
    assert make("v2", c="two") == [] and not (root / "v1").exists() and len(list(root.glob("files/*"))) == 1


def test_on_a_full_disk_an_unused_version_goes_and_the_lack_of_room_is_named(tmp_path, monkeypatch, mount):
    mount(disk := tmp_path / "disk", "tmpfs", 1)
    monkeypatch.setattr(folders.paths, "HOST", str(disk))
    monkeypatch.setattr(folders.facts, "jobs", list)
    (old := disk / "data/set/v1").mkdir(parents=True)
    (old / "a").write_bytes(bytes(1 << 20))
    os.utime(old, (0, 0))
    with pytest.raises(AgentError, match="Make room"):
        folders.lacking("set/v2", {"b": ("digest", 3)})
    assert not old.exists()
