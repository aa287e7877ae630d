"""What is restored after a job has been stopped, has failed or has vanished."""

import os
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.rehearsal import eventually
from trainrig.remote.agent.protocol import SIZE_LIMIT
from trainrig.remote.agent.records import write_record
from trainrig.remote.snapshots import record, staging
from trainrig.remote.snapshots.changes import Scope
from trainrig.remote.snapshots.model import empty_part
from trainrig.remote.snapshots.store import store_of
from trainrig.remote.sync.download import Download, Unreadable
from trainrig.terminal.status import describe_status

PRELUDE = """
import os, signal, sys, time
def wait(name):
    print("at", name, flush=True)
    while not os.path.exists(f"{sys.argv[1]}/{name}"): time.sleep(0.02)
def write(name, number, size=9000):
    with open(name, "wb") as file: file.write(bytes([number]) * size)
sys.excepthook = lambda *_: None
"""
CASES = []


def case(function):
    CASES.append(function)
    return function


def start(run, script, **settings):
    return run.start([sys.executable, "-S", "-c", PRELUDE + textwrap.dedent(script), run.here], **settings)


def numbers(run):
    """Returns what each restored file is made of, which is one number if it is whole."""
    return {path[5:]: (set(data), len(data)) for path, data in run.restorable().items()}


def whole(number, *names):
    return dict.fromkeys(names, ({number}, 9000))


def await_save(run, name, number):
    run.await_snapshot(f"work/{name}", bytes([number]) * 9000)


# A save counts as complete after half its usual rest. Long rests leave a busy machine time to act.
PAUSES = """
for n in (1, 2, 3):
    write("model", n); wait("pause") if n == 3 else time.sleep(2); write("optimizer", n); time.sleep(12)
"""


@case
def a_stop_in_the_pause_of_a_save(run):
    start(run, PAUSES).reaches("pause", seconds=90)
    run.stop(grace=6)
    run.complete()
    assert numbers(run) == whole(2, "model", "optimizer")


@case
def a_machine_lost_in_the_pause_of_a_save(run):
    start(run, PAUSES).reaches("pause", seconds=90)
    for _ in range(8):
        time.sleep(0.25)
        run.update()
    run.kill()
    assert numbers(run) == whole(2, "model", "optimizer")


@case
def sigterm_waits_for_the_save_that_is_under_way(run):
    script = """
    write("model", 1); wait("a")
    with open("model", "wb", 0) as file: file.write(b"\\2" * 10); wait("b"); file.write(b"\\2" * 8990)
    wait("never")"""
    await_save(start(run, script), "model", 1)
    run.allow("a")
    run.reaches("b")
    run.stop(grace=60)
    time.sleep(1)
    run.allow("b")
    run.complete()
    assert numbers(run) == whole(2, "model")


@case
def a_text_checkpoint_that_is_rewritten_slowly_is_no_log(run):
    script = """
    for n in (1, 2):
        with open("rows", "w", 1) as file:
            for row in range(1000):
                print(n, row, file=file); time.sleep(0.005); open("status", "w").write(str(row // 200))
                if (n, row) == (2, 900): wait("late")
        wait("saved")"""
    first = "".join(f"1 {row}\n" for row in range(1000)).encode()
    start(run, script).await_snapshot("work/rows", first)
    run.allow("saved")
    run.reaches("late")
    run.update()
    run.kill()
    run.complete()
    assert run.restorable()["work/rows"] == first


@case
def a_mapped_file_is_restored_with_the_file_that_belongs_to_it(run):
    script = """
    import mmap
    write("weights", 0); memory = mmap.mmap(os.open("weights", os.O_RDWR), 0)
    for n in range(1, 99):
        memory[:] = bytes([n]) * 9000; memory.flush()
        open("step", "wb").write(bytes([n])); time.sleep(1.5)"""
    start(run, script)
    eventually(lambda: run.update().get("work/step", b"") >= b"\5", 60)
    run.kill()
    found = numbers(run)
    assert found["weights"][0] == found["step"][0] and max(found["step"][0]) >= 5


@case
def a_save_after_keyboard_interrupt_is_committed(run):
    script = """
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try: wait("a")
    except KeyboardInterrupt: write("partial", 7); os.rename("partial", "model"); sys.exit(130)"""
    start(run, script).reaches("a")
    run.stop()
    run.complete()
    assert numbers(run) == whole(7, "model") and run.plan.snapshot[0].reason == "signal"


@case
def a_whole_save_that_a_signal_follows_at_once(run):
    await_save(
        start(run, 'write("model", 1); wait("a"); write("model", 2); os.kill(os.getpid(), 9)'), "model", 1
    )
    run.allow("a")
    run.complete()
    assert numbers(run) == whole(2, "model")


@case
def a_buffer_that_is_flushed_after_the_signal_is_no_save(run):
    script = """
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0)); write("m-1", 1); wait("a")
    with open("m-2", "wb") as file: file.write(b"\\2" * 6); wait("b")"""
    await_save(start(run, script), "m-1", 1)
    run.allow("a")
    run.reaches("b")
    run.stop(grace=3)
    run.complete()
    assert numbers(run) == whole(1, "m-1")


def table_comes_through_a_stop(run, handler):
    script = f"""
    table = open("table", "w", 1); print("epoch", file=table)
    def stop(*_): {handler}; sys.exit(143)
    signal.signal(signal.SIGTERM, stop); time.sleep(0.5); wait("a")"""
    start(run, script).reaches("a")
    run.stop(grace=12)
    run.complete()
    assert run.restorable() == {"work/table": b"epoch\n", "work/model": b"\1" * 9000}


@case
def a_young_table_that_is_closed_before_the_save_on_a_signal(run):
    table_comes_through_a_stop(run, 'table.close(); time.sleep(0.5); write("model", 1)')


@case
def a_young_table_that_stays_open_after_the_save_on_a_signal(run):
    table_comes_through_a_stop(run, 'write("model", 1); time.sleep(5)')


@case
def a_small_file_that_has_shrunk_when_its_process_is_killed(run):
    script = 'write("state", 1, 15); wait("a"); time.sleep(12); write("state", 2, 4); os.kill(os.getpid(), 9)'
    start(run, script).await_snapshot("work/state", b"\1" * 15)
    run.allow("a")
    run.complete()
    assert numbers(run) == {"state": ({1}, 15)}


@case
def a_file_that_is_changed_in_place_when_its_process_is_killed(run):
    script = """
    write("model", 1); wait("a"); time.sleep(12)
    file = open("model", "r+b", 0); file.write(b"\\2" * 10); time.sleep(1); os.kill(os.getpid(), 9)"""
    await_save(start(run, script), "model", 1)
    run.allow("a")
    run.complete()
    assert numbers(run) == whole(1, "model")


@case
def a_failure_replaces_no_whole_file_with_a_short_one(run):
    script = 'write("model", 1); wait("a"); time.sleep(12)\n'
    script += 'write("model", 2, 5); write("result", 3); time.sleep(0.5); 1 / 0'
    await_save(start(run, script), "model", 1)
    run.allow("a")
    assert run.complete().keys() == {"work/model", "work/result"}
    assert (run.here / "unfinished/work/model").read_bytes() == b"\2" * 5 and numbers(run) == whole(
        1, "model"
    )


@case
def an_open_table_and_database_hold_no_save_back(run):
    script = """
    import sqlite3
    table = open("table", "w", 1); print("epoch", file=table)
    db = sqlite3.connect("db", isolation_level=None); db.execute("create table t (n)"); time.sleep(0.3)
    for n in (1, 2):
        db.execute("insert into t values (1)"); print(n, file=table); write("model", n); wait(str(n))"""
    await_save(start(run, script), "model", 1)
    run.allow("1")
    await_save(run, "model", 2)
    run.kill()
    found = run.restorable()
    assert found["work/table"] == b"epoch\n1\n2\n" and found["work/db"] == run.files()["work/db"]


@case
def a_first_save_without_proof_is_the_last_resort(run):
    start(run, 'time.sleep(12); write("model", 1); time.sleep(0.3); 1 / 0').complete()
    assert numbers(run) == whole(1, "model") and run.plan.snapshot[0].evidence == "unproven"
    run.start("exit 1").complete()
    assert run.copy.reject_restored() == [] and not run.restorable()


@case
def a_first_save_that_was_being_written_is_not_restored(run):
    start(run, 'write("model", 1); file = open("optimizer", "wb", 0); file.write(b"1"); wait("a")').reaches(
        "a"
    )
    run.stop(grace=3)
    assert len(run.complete()) == 2 and not run.restorable()


@case
def with_a_marker_nothing_else_counts(run):
    script = """
    write("model", 1); write("optimizer", 1); os.mkdir("d-1"); write("d-1/done", 0, 0); wait("a")
    signal.signal(signal.SIGTERM, lambda *_: (write("model", 3), write("optimizer", 3), sys.exit(0)))
    write("model", 2); write("optimizer", 2); wait("b")"""
    await_save(start(run, script, marker="d-*/done"), "model", 1)
    run.allow("a")
    run.reaches("b")
    run.stop(grace=6)
    run.complete()
    assert numbers(run) == whole(1, "model", "optimizer") | {"d-1/done": (set(), 0)}
    assert run.plan.snapshot[0].evidence == "committed"


@case
def a_growing_checkpoint_whose_writer_is_killed(run):
    script = """
    for n in (1, 2): write("model", n, 4500 * n); wait(str(n))
    file = open("model", "wb", 0); file.write(b"\\3" * 10); time.sleep(0.5); file.write(b"\\3" * 9500)
    time.sleep(0.5); os.kill(os.getpid(), 9)"""
    start(run, script).await_snapshot("work/model", b"\1" * 4500)
    run.allow("1")
    await_save(run, "model", 2)
    run.allow("2")
    run.complete()
    assert numbers(run) == whole(2, "model")


@case
def a_restored_checkpoint_that_is_deleted_to_be_written_again(run):
    start(run, 'write("model", 1)').complete()
    run.restore()
    start(run, 'os.unlink("model"); time.sleep(0.7); wait("a")').reaches("a")
    run.update()
    run.kill()
    assert numbers(run) == whole(1, "model")


@case
def a_plot_of_any_size_may_follow_the_marker(run):
    script = """
    for n in (1, 2, 3):
        write("model", n); write("done", n); time.sleep(0.02); write("plot", n, 9000 - 900 * n); wait(str(n))
        time.sleep(1)"""
    start(run, script, marker="done")
    for number in (1, 2, 3):
        await_save(run, "model", number)
        run.allow(str(number))


@case
def one_rank_finishes_and_the_other_fails(run):
    run.move(2)
    script = """
    write("shard-" + os.environ["RANK"], 1); write("same", 1, 3_000_000); wait("a")
    if os.environ["RANK"] == "0": wait("b"); sys.exit(1)"""
    start(run, script)
    eventually(lambda: all(any(part.cut for part in store_of(name).parts()) for name in run.names))
    run.allow("a")
    eventually(lambda: Path(run.folders[1], "end.json").exists())
    run.allow("b")
    run.complete()
    assert [len(files) for files in run.restore()] == [3, 3]


def test_every_ending(runs):
    """The cases mostly wait, so they run side by side."""
    with ThreadPoolExecutor(len(CASES)) as pool:
        results = {each.__name__: pool.submit(each, runs(each.__name__)) for each in CASES}
    failed = {name: result.exception() for name, result in results.items() if result.exception()}
    if failed:
        raise AssertionError(failed) from next(iter(failed.values()))


class Job:
    """The test plays the job, and drives the recorder by hand."""

    def __init__(self, run):
        run.attempt, self.run, self.work, self.notes = 1, run, run.there / "work", []
        run.download = Download(run.copy, run.name, 1, SIZE_LIMIT)
        self.work.mkdir(parents=True)
        write_record(f"{run.folders[0]}/snapshots/scope.json", {})
        scope, part = Scope(str(run.there), ["output", "work"]), empty_part(1, 0, 1, "h0")
        self.recorder = record.Recorder(
            scope, run.folders[0], {}, part, lambda: {os.getpid()}, self.notes.append, SIZE_LIMIT
        )

    def write(self, files):
        for name, content in files.items():
            (self.work / name).write_bytes(content)

    def fetch(self):
        self.run.download.complete(self.run.link, 0)
        return self.run.files()


@pytest.fixture
def job(run):
    return Job(run)


def test_what_cannot_be_read_is_named_until_it_can_and_the_rest_is_fetched(job, monkeypatch):
    (job.work / "shut").mkdir()
    job.write({"shut/late": b"l", "secret": b"s", "plain": b"p"})
    access = os.access
    with monkeypatch.context() as patch:  # Permissions do not bind root.
        patch.setattr(os, "access", lambda p, mode: not p.endswith(("/shut", "/secret")) and access(p, mode))
        job.recorder.finish("finished")
        with pytest.raises(Unreadable, match="work/secret, work/shut"):
            job.fetch()
        assert job.run.files() == {"work/plain": b"p"}
    assert len(job.fetch()) == 3


def test_a_full_disk_does_not_hold_back_the_end_of_a_log(job, monkeypatch):
    job.write({"rows": b"row\n"})
    job.recorder.tick()
    job.run.update()
    job.write({"rows": (rows := b"row\n" * 600_000)})
    monkeypatch.setattr(staging.Staging, "free_bytes", lambda _: 4096)
    job.recorder.finish("failed")
    assert job.fetch() == {"work/rows": rows}


def test_the_log_and_status_warn_of_no_snapshot_and_of_late_ones(job, monkeypatch):
    def warns(text):
        eventually(lambda: job.recorder.tick() or text in "".join(job.notes))
        problem = Path(job.run.folders[0], "snapshots/problem").read_text()
        running = {"run": "r", "state": "running", "command": [], "progress": {}, "restored": None}
        running |= {"stage": None, "step_age_seconds": None, "warning": None}
        report = {"provider": "hosts", "name": "", "phase": "up", "hosts": [], "checkpoint": None, "jobs": []}
        assert f"Warning: {text}" in describe_status(
            {**report, "job": {**running, "snapshot_problem": problem}}
        )

    monkeypatch.setattr(record, "_NOTHING_SAVED_SECONDS", 0)
    warns("there is no snapshot yet")
    monkeypatch.setattr(record, "_LATE_SECONDS", 0.01)
    with open(job.work / "model", "wb", buffering=0) as file:
        file.write(bytes(9000))
        warns("snapshots are not keeping up, because work/")
