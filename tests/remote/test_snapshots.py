"""Snapshots of a job's files, and this computer's copy of them."""

import json
import os
import shutil
import sys
import time
from pathlib import Path

import pytest

from tests.support.rehearsal import eventually
from trainrig.formats import printable
from trainrig.remote.agent import changes, restored
from trainrig.remote.agent.activity import Rhythm, use_of
from trainrig.remote.agent.masking import Mask
from trainrig.remote.errors import Unreachable
from trainrig.remote.sync import snapshots

STOP_NOW = json.dumps({"reason": "notice", "kill_at": 1e12})


def test_a_log_grows_in_place_and_only_its_new_part_travels(run):
    run.start(
        "exec 3>>any.name; head -c 2000000 /dev/urandom >&3; await a\n"
        "echo more >&3; await b; echo new >any.name"
    )
    eventually(lambda: len(run.update().get("work/any.name", b"")) == 2_000_000)
    start, inode, passed = (
        run.files()["work/any.name"],
        (run.work / "any.name").stat().st_ino,
        run.link.bytes_passed,
    )
    run.allow("a")
    eventually(lambda: run.update()["work/any.name"] == start + b"more\n")
    assert (run.work / "any.name").stat().st_ino == inode and run.link.bytes_passed - passed < 100_000
    run.allow("b")
    assert run.complete() == {"work/any.name": b"new\n"}


def test_a_save_under_way_holds_back_all_of_its_files_but_no_log_or_new_file(run):
    run.start("""printf 1 >model; printf 1 >optimizer; exec 4>>rows; await a
        printf 2 >model; exec 3>optimizer; sleep 1.5; echo row >&4; echo new >sample
        await b; printf 2 >&3""")
    run.await_snapshot("work/optimizer", b"1")
    run.allow("a")
    eventually(lambda: "work/sample" in run.update() and run.files().get("work/rows"))
    run.kill()
    whole = {"work/model": b"1", "work/optimizer": b"1", "work/rows": b"row\n"}
    assert run.complete() == {**whole, "work/sample": b"new\n"}
    assert run.restorable() == whole
    assert (run.here / "unfinished/work/sample").exists() and (
        run.there / "extra/unfinished/work/model"
    ).exists()


@pytest.mark.parametrize("handler", ["", "trap 'exit 0' TERM"])
@pytest.mark.parametrize("second", ["ckpt-100", "ckpt-200"])
def test_a_save_that_the_notice_cuts_short_is_not_restored(run, handler, second):
    run.start(f"{handler}\nprintf whole >ckpt-100; await a; exec 3>{second}; printf to >&3; await b")
    run.await_snapshot("work/ckpt-100", b"whole")
    run.allow("a")
    run.reaches("b")
    run.stop()
    run.complete()
    assert run.restorable() == {"work/ckpt-100": b"whole"}


def test_a_handler_that_only_exits_between_two_files_leaves_the_earlier_save(run):
    run.start(
        "trap 'exit 0' TERM; printf 1 >model; printf 1 >optimizer; await a\n"
        f"printf 2 >model; echo '{STOP_NOW}' >../attempt-1/stop.json; await b"
    )
    run.await_snapshot("work/optimizer", b"1")
    run.allow("a")
    run.complete()
    assert run.restorable() == {"work/model": b"1", "work/optimizer": b"1"}


def test_a_job_in_a_pipeline_under_a_wrapper_saves_on_the_signal(run):
    job = """import signal, sys, time
def save(*_):
    time.sleep(0.3); print("saving"); open("model", "w").write("saved"); sys.exit(143)
signal.signal(signal.SIGTERM, save); print("at a"); time.sleep(600)"""
    run.start(f"{sys.executable} -c '{job}' 2>&1 | cat | tee out; touch next", project={})
    run.reaches("a")
    run.stop()
    run.complete()
    assert run.restorable() == {"work/model": b"saved", "work/out": b"at a\nsaving\n"}


def test_deletions_scratch_and_odd_names_and_the_next_attempt_on_another_machine(run):
    script = r"""mkdir backup cache; echo b >backup/w; echo c >cache/x; await a
        rm -r backup gone; echo 2 >edited
        echo odd >$'\e[2J\xff\n'; mkfifo pipe; ln -s /etc/passwd out
        ln -s "$PWD/edited" in; echo "$PWD/edited" >path"""
    project = {"gone": "1", "edited": "1", "same": "1"}
    run.start(script, project, left_out=["work", "cache"])
    run.await_snapshot("work/backup/w", b"b\n")
    run.allow("a")
    odd = os.fsdecode(b"\x1b[2J\xff\n")
    assert run.complete().keys() == {"work/edited", "work/in", "work/path", f"work/{odd}"}
    assert not (run.work / "backup").exists() and printable(odd) == r"\x1b[2J\udcff\n"
    assert run.left_out == ["work/out (a link that leaves the run's folders)"]
    assert restored.from_attempt(run.name, 1)
    (run.there / "restored/notes.json").write_text(
        (run.there / "restored/notes.json").read_text().replace("/host/runs/", "/lost/runs/")
    )
    run.start(f"LC_ALL=C ls -b; cat {run.there.parents[2]}/lost/runs/run/work/in", project).wait()
    assert run.log.split() == [r"\033[2J\377\n", "edited", "in", "out", "path", "same", "2"]


def test_the_snapshot_before_the_newest_is_kept_and_can_change_places_with_it(run):
    run.start(
        "cd $TRAINRIG_OUTPUT\n"
        "for n in 1 2 3; do rm -f step-*; echo $n >step-$n; printf $n >best; await $n; done"
    )
    for step in "123":
        run.await_snapshot("output/best", step.encode())
        run.allow(step)
    newest = run.complete()
    assert newest == {"output/best": b"3", "output/step-3": b"3\n"}
    assert (run.here / "output.previous/best").read_bytes() == b"2"
    assert not run.copy.can_fall_back(1) and run.copy.can_fall_back(2)
    run.copy.swap_with_previous()
    assert run.files() == {"output/best": b"2", "output/step-2": b"2\n"}
    run.copy.swap_with_previous()
    assert run.files() == newest


def test_a_cut_link_or_a_crash_leaves_one_snapshot_whole_and_a_slow_link_finishes_its_own(run, monkeypatch):
    run.start(
        "for n in 1 2 3; do\n"
        "for f in a b; do yes $n | tr '\\n' '\\0' | head -c 3000000 >$f; done; await $n; done"
    )
    run.await_snapshot("work/b", b"1\0" * 1_500_000)
    old = run.files()
    run.allow("1")
    run.link.cut_at = run.link.bytes_passed + 5_000_000
    with pytest.raises(Unreachable):
        eventually(lambda: run.update() != old)
    assert run.files() == old
    run.link.cut_at, passed, download = float("inf"), run.link.bytes_passed, run.link.download

    def overtaken(*args):
        run.allow("2")
        eventually(lambda: b'"saves": 3' in Path(run.folder, "snapshots/journal").read_bytes())
        download(*args)

    def crash(root, path):
        if (root, path) == (str(run.work), "b"):
            raise KeyboardInterrupt
        return f"{root}/{path}"

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(run.link, "download", overtaken)
        patch.setattr(snapshots, "make_room", crash)
        run.update()
    assert run.link.bytes_passed - passed < 2_500_000
    assert run.restorable() == dict.fromkeys(["work/a", "work/b"], b"2\0" * 1_500_000)


def test_the_final_copy_is_verified_and_still_files_cost_no_traffic(run):
    run.start("seq 300 | xargs touch; printf good >model; await a")
    run.await_snapshot("work/model", b"good")
    passed = run.link.bytes_passed
    run.update()
    assert run.link.bytes_passed - passed < 300
    (run.work / "model").write_bytes(b"rot!")
    run.allow("a")
    assert run.complete()["work/model"] == b"good"


def test_a_counter_that_is_rewritten_nonstop_and_a_busy_folder_hold_nothing_back(run):
    job = """import itertools, os, time
os.mkdir("samples"); open("model", "w").write("m")
for n in itertools.count():
    open("counter", "w").write(str(n)); time.sleep(0.02)
    if n % 25 == 0: open(f"samples/{n}", "w").write("s")"""
    run.start([sys.executable, "-c", job]).await_snapshot("work/samples/25", b"s")
    assert run.files()["work/model"] == b"m" and run.files()["work/counter"]


def test_past_the_size_limit_the_log_warns_and_nothing_is_given_up(run):
    run.start("head -c 2000 /dev/zero >big; echo r >$TRAINRIG_OUTPUT/r; await a", size_limit=1000)
    run.await_snapshot("output/r", b"r\n")
    assert "job.scratch" in run.log and "job.scratch" in Path(run.folder, "snapshots/problem").read_text()
    run.allow("a")
    with pytest.raises(snapshots.TooLarge):
        run.complete(limit=1000)
    assert run.files().keys() == {"output/r"} and len(run.complete()["work/big"]) == 2000


@pytest.mark.parametrize(
    ("content", "open_for", "had_bytes", "use"),
    [
        (b"epoch,loss\n", 1, 0, "saving"),
        (b"epoch,loss\n", 4, 0, "log"),
        (bytes(20) + b"brain.Event:2", 4, 0, "log"),
        (b"", 4, 0, "idle"),
        (b"", 4, 9, "saving"),
        (b"PK\0\n", 29, 0, "saving"),
        (b"PK\0\n", 31, 9, "idle"),
        (b"SQLite\0", 31, 0, "held"),
    ],
)
def test_what_an_open_file_is_taken_for(tmp_path, content, open_for, had_bytes, use):
    (tmp_path / "file").write_bytes(content)
    assert use_of(str(tmp_path / "file"), False, open_for, had_bytes) == use


def test_a_long_burst_of_shards_is_one_save_and_a_steady_stream_is_not(tmp_path):
    rhythm = Rhythm(str(tmp_path), 0)
    for shard in range(200):
        rhythm.note(f"work/shard-{shard}", 9, False, now := 1000 + shard / 2)
        assert rhythm.unsettled(now + 0.1)
        if shard < 60 or shard > 120:
            assert bool(rhythm.unsettled(now + 0.4)) == (shard < 60)


@pytest.mark.parametrize("inotify", [True, False])
def test_the_watcher_follows_folders_that_move(tmp_path, inotify):
    (tmp_path / "output/a/b").mkdir(parents=True)
    watcher = changes.Watcher(changes.Scope(str(tmp_path), ["output"]), {})

    def seen():
        return {path: bool(status) for path, status in watcher.poll(exact=True).items()}

    if inotify:
        watcher.subscribe()
    assert seen() == {}
    (tmp_path / "output/a/b/f").touch()
    assert seen() == {"output/a/b/f": True}
    (tmp_path / "output/a").rename(tmp_path / "output/c")
    assert seen() == {"output/a/b/f": False, "output/c/b/f": True}
    os.utime(tmp_path / "output/c/b/f", (time.time() - 9,) * 2)
    assert seen() == {"output/c/b/f": True}
    shutil.rmtree(tmp_path / "output")
    assert seen() == {"output/c/b/f": False}
    (tmp_path / "output").mkdir()
    (tmp_path / "output/g").touch()
    assert seen() == {"output/g": True}
    watcher.close()


@pytest.mark.parametrize("secret", ["back\\slash", 'a"quote', "both'\"é\\\t"])
def test_a_secret_is_masked_however_it_is_quoted(secret):
    held = {"key": secret}
    for shown in (repr(held), json.dumps(held), repr(secret.encode()), repr(json.dumps(held))):
        mask = Mask([secret])
        assert (mask.feed(shown.encode()) + mask.feed(b"")).strip(b"{}'\"keyb: \\") == b"***"
