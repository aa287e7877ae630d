"""Each run has its own copy of the project, for as long as its job runs."""

import os
import shutil

from tests.support.rehearsal import eventually
from tests.support.trees import below

SIZE = 5_000_000
APPENDS = "sh", "-c", "wc -c <model.bin; printf {n} >>model.bin"


def large_files(host):
    return sorted(path.name for path in below(host.home, "*.bin") if "snapshots" not in path.parts)


def test_trials_that_write_into_a_large_project_file_each_start_from_the_original(rig, servers):
    host = servers.add("a")
    for name in ("model.bin", "data.bin"):
        (rig.project / name).write_bytes(bytes(SIZE))
    rig("train", "--hosts", "a", "--grid", "n=1,22,333", "--", *APPENDS)
    for trial, added in zip(sorted(rig.project.glob("runs/2*")), (b"1", b"22", b"333"), strict=True):
        assert int((trial / "logs/a.log").read_text()) == SIZE
        assert (trial / "hosts/a/work/model.bin").read_bytes() == bytes(SIZE) + added
    rig("train", "--hosts", "a", "--", "sh", "-c", "printf short >model.bin")
    assert (rig.latest / "hosts/a/work/model.bin").read_text() == "short"
    assert (host.pushed() / "model.bin").read_bytes() == bytes(SIZE)
    assert large_files(host) == ["data.bin", *["model.bin"] * 5]


def test_waiting_runs_share_one_copy_that_nothing_can_change(rig, servers):
    host = servers.add("a")
    (rig.project / "model.bin").write_bytes(bytes(SIZE))
    rig("train", "--hosts", "a", "--detach", *rig.waiting_job())
    rig(
        "train",
        "--hosts",
        "a",
        "--queue",
        "--detach",
        "--grid",
        "n=1,2,3,4",
        "--",
        "sh",
        "-c",
        "wc -c <model.bin #{n}",
    )
    assert large_files(host) == ["model.bin"] * 3  # The pushed one, the running job's, and the frozen one.
    rig("exec", "--hosts", "a", "--", "printf more >>model.bin")
    rig.gate.touch()
    eventually(lambda: len(list(host.home.glob(".trainrig/hosts/*/runs/*/attempt-1/end.json"))) == 5, 60)
    assert sorted(log.read_text().strip() for log in below(host.home, "attempt-1/log")) == [
        *[str(SIZE)] * 4,
        "started",
    ]
    assert large_files(host) == ["model.bin"]


def test_a_file_system_that_clones_holds_a_large_file_once(rig, servers, mount):
    host = servers.add("a")
    mount(disk := host.home / ".trainrig", "xfs", 320)
    (rig.project / "model.bin").write_bytes(os.urandom(size := 40 << 20))
    rig("push", "--hosts", "a")
    before = shutil.disk_usage(disk).used
    job = rig.waiting_job("open('model.bin', 'r+b').write(b'changed')")
    training = rig.start("train", "--hosts", "a", "--queue", *job).shows("] started")
    assert shutil.disk_usage(disk).used - before < size / 2
    rig.gate.touch()
    training.ends()
    assert (rig.latest / "hosts/a/work/model.bin").read_bytes().startswith(b"changed")
    assert (host.pushed() / "model.bin").read_bytes() == (rig.project / "model.bin").read_bytes()


def test_a_queued_job_without_room_for_its_copy_fails_and_says_why(rig, servers, mount):
    host = servers.add("a")
    mount(host.home / ".trainrig", "tmpfs", 13)
    (rig.project / "model.bin").write_bytes(bytes(SIZE))
    failed = rig("train", "--hosts", "a", "--queue", "--", "true", code=1)
    assert "the project cannot be copied" in failed.text and "No space left" in failed.text
    assert large_files(host) == ["model.bin"]
