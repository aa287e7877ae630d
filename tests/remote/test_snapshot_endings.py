"""What is kept when a job ends badly. The test plays the job, and drives the recorder by hand."""

import os
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.rehearsal import eventually
from trainrig.remote.agent import extra_files, recorder
from trainrig.remote.agent.changes import Scope
from trainrig.remote.agent.protocol import SIZE_LIMIT
from trainrig.remote.agent.records import write_record
from trainrig.remote.buckets.manifest import read_manifest
from trainrig.terminal.status import describe_status

WHOLE, NEWER = b"\0a" * 50_000, b"\0b" * 50_000


class Job:
    def __init__(self, run):
        run.attempt, self.run, self.work, self.notes = 1, run, run.there / "work", []
        self.work.mkdir(parents=True)
        write_record(f"{run.folder}/job.json", {"attempt": 1})
        write_record(f"{run.folder}/snapshots/scope.json", {})
        Path(run.folder, "log").touch()
        self.scope = Scope(str(run.there), ["output", "work"])
        self.recorder = recorder.Recorder(
            self.scope, run.folder, {}, lambda: {os.getpid()}, self.notes.append, SIZE_LIMIT
        )

    def write(self, files):
        for name, content in files.items():
            (self.work / name).write_bytes(content)

    def save(self, files):
        self.write(files)
        self.recorder._look(exact=True)
        self.recorder._commit_snapshot(self.recorder._stage_all())

    def signal(self):
        self.recorder.before_signal({os.getpid()})

    def fetch(self):
        self.run.copy.complete(self.run.link, self.run.task, SIZE_LIMIT)
        return self.run.files()

    def end(self, code):
        self.recorder.finish(code, killed=False)
        self.fetched = self.fetch()
        return {path.removeprefix("work/"): data for path, data in self.run.restorable().items()}


@pytest.fixture
def job(run):
    return Job(run)


@pytest.mark.parametrize("name", ["m-1", "m-2"])
@pytest.mark.parametrize("finishes", [False, True])
def test_a_buffer_flushed_after_the_signal_is_no_save(job, name, finishes):
    job.save({"m-1": WHOLE})
    with open(job.work / name, "wb") as file:
        file.write(NEWER[:6])
        job.signal()
        file.write(NEWER[6:] if finishes else b"")
    assert job.end(0) == {"m-1": WHOLE} | ({name: NEWER} if finishes else {})


def test_the_first_file_of_two_is_no_save_even_if_its_flush_completes_it(job):
    job.save({"model": WHOLE, "optimizer": WHOLE})
    with open(job.work / "model", "wb", buffering=1 << 20) as file:
        file.write(NEWER)
        job.signal()
    assert job.end(0) == {"model": WHOLE, "optimizer": WHOLE}


@pytest.mark.parametrize(("left", "kept"), [(b"torn!", WHOLE), (NEWER, NEWER)], ids=["torn", "whole"])
def test_a_failure_replaces_no_whole_file_with_a_torn_one(job, left, kept):
    job.save({"model": WHOLE})
    job.write({"model": left, "result": b"r"})
    assert job.end(1)["model"] == kept and job.fetched["work/result"] == b"r"
    assert (job.run.there / "extra/unfinished/work/model").exists() == (left != kept)


@pytest.mark.parametrize("open_for", [1.5, 4, 40])
def test_a_file_emptied_long_before_the_signal_keeps_its_whole_copy(job, open_for):
    job.save({"state.json": b"{\n}\n"})
    with open(job.work / "state.json", "w"):
        job.recorder._look(exact=True)
        job.recorder._changed_at = job.recorder._opened["work/state.json"] = time.time() - open_for
        job.signal()
    assert job.end(143) == {"state.json": b"{\n}\n"}


@pytest.mark.parametrize("lingers", [False, True])
def test_an_open_database_does_not_veto_the_save_that_follows_the_signal(job, lingers):
    job.save({"model": WHOLE})
    with open(job.work / "db", "wb", buffering=0) as file:
        file.write(b"SQLite\0")
        job.signal()
        job.write({"model": NEWER})
        if lingers:
            eventually(lambda: job.recorder.tick() or job.run.update()["work/model"] == NEWER)
    assert job.end(137 if lingers else 0) == {"model": NEWER} and job.fetched["work/db"] == b"SQLite\0"


@pytest.mark.parametrize("earlier", [{}, {"model": WHOLE, "optimizer": WHOLE}], ids=["first", "second"])
def test_half_a_save_is_refused_whatever_the_handler_notes(job, earlier):
    job.save(earlier)
    job.write({"model": NEWER})
    with open(job.work / "optimizer", "wb", buffering=0) as file:
        file.write(NEWER[:6])
        job.signal()
        job.write({"status": b"stopped"})
    assert job.end(0) == earlier


def test_a_file_deleted_and_begun_again_between_two_copies_is_not_restored(job, service):
    uploads = job.run.uploader(bucket := service.open("s3://b-1/run"))
    job.save({"backup": b"old", "model": b"m"})
    job.run.update()
    uploads.round(None)
    (job.work / "backup").unlink()
    job.save({})
    job.write({"backup": b"again"})
    assert job.end(137) == {"model": b"m"} and job.fetched["work/backup"] == b"again"
    uploads.round(None)
    manifest = read_manifest(bucket)
    assert manifest.restorable().keys() == {"work/model"} and manifest.files["work/backup"]["loose"]


def test_what_cannot_be_read_is_named_until_it_can_and_the_rest_is_fetched(job, monkeypatch):
    (job.work / "shut").mkdir()
    job.save({"shut/early": b"e"})
    job.write({"shut/late": b"l", "secret": b"s", "plain": b"p"})
    access = os.access
    with monkeypatch.context() as patch:  # Permissions do not bind root.
        patch.setattr(os, "access", lambda p, mode: not p.endswith(("/shut", "/secret")) and access(p, mode))
        assert job.end(0) == {"shut/early": b"e", "plain": b"p"}
        assert job.run.copy.unreadable() == ["work/secret", "work/shut"]
        extra_files.gather(job.scope, {}, job.notes.append)
        assert extra_files.retry_unreadable(job.run.name) == ["work/shut"]
    assert len(job.fetch()) == 4 and not job.run.copy.unreadable()
    assert (
        not extra_files.retry_unreadable(job.run.name) and (job.run.there / "extra/work/shut/late").exists()
    )


def test_a_full_disk_does_not_hold_back_the_end_of_a_log(job, monkeypatch):
    job.save({"rows": b"row\n"})
    job.run.update()
    job.write({"rows": (rows := b"row\n" * 600_000)})
    monkeypatch.setattr(os, "statvfs", lambda _: SimpleNamespace(f_bavail=1, f_frsize=4096))
    assert job.end(0) == {"rows": rows}


def test_a_run_folder_without_a_journal_is_as_new_as_its_files(run):
    run.output.mkdir()
    (run.output / "model").touch()
    os.utime(run.output / "model", (5000, 5000))
    run.copy.to_restore()
    assert run.copy.taken_at() == 5000


def test_a_status_file_does_not_evict_the_save_to_fall_back_to(job):
    for files in ({"model": WHOLE}, {"model": NEWER + b"."}, {"status": b"1"}, {"status": b"22"}):
        job.save(files)
        assert job.run.update()[f"work/{min(files)}"] == files[min(files)]
    assert job.run.copy.safe_checkpoint().name == "work/model"
    job.run.copy.swap_with_previous()
    assert job.run.files() == {"work/model": WHOLE}


def test_the_log_and_status_warn_of_no_snapshot_and_of_late_ones(job, monkeypatch):
    def warns(text):
        eventually(lambda: job.recorder.tick() or text in "".join(job.notes))
        problem = Path(job.run.folder, "snapshots/problem").read_text()
        running = {"run": "r", "state": "running", "command": [], "progress": {}, "snapshot_problem": problem}
        report = {"provider": "hosts", "name": "", "phase": "up", "hosts": [], "checkpoint": None}
        assert f"Warning: {text}" in describe_status({**report, "job": running, "jobs": []})

    monkeypatch.setattr(recorder, "_NOTHING_SAVED_SECONDS", 0)
    warns("there is no snapshot yet")
    monkeypatch.setattr(recorder, "_LATE_SECONDS", 0.01)
    with open(job.work / "model", "wb", buffering=0) as file:
        file.write(WHOLE)
        warns("snapshots are not keeping up, because work/")
