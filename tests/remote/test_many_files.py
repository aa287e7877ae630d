"""Results that are many small files, which come home by the folder."""

import errno
import os

import pytest

from trainrig.remote.errors import RemoteError, Unreachable
from trainrig.remote.snapshots import store
from trainrig.remote.snapshots.model import File
from trainrig.remote.sync import folders
from trainrig.remote.sync.arrivals import Arrivals
from trainrig.remote.sync.download import Download

WRITE = 'cd "$TRAINRIG_OUTPUT"; mkdir -p a/b c\n'
WRITE += "for n in {1..60}; do printf a$n >a/b/$n; printf c$n >c/$n; done\n"
WRITTEN = {
    f"output/{folder}/{n}": f"{folder[0]}{n}".encode() for folder in ("a/b", "c") for n in range(1, 61)
}


class Killed(BaseException):
    pass


def test_they_arrive_with_their_modes_and_times_and_each_is_held_once(run):
    run.start(
        WRITE + "chmod 777 c/1; chmod 400 c/2; touch -d @1000 c/3; cp c/4 twin; : >empty; printf x >é"
    ).wait()
    assert run.complete() == {**WRITTEN, "output/twin": b"c4", "output/empty": b"", "output/é": b"x"}
    found = [(run.output / "c" / name).stat() for name in "1234"]
    assert (found[0].st_mode & 0o777, found[1].st_mode & 0o777, found[2].st_mtime) == (0o777, 0o600, 1000)
    assert found[3].st_nlink == 1
    assert len(os.listdir(run.here / "notes/contents")) == 1 and not (run.here / "notes/arriving").exists()
    assert run.restorable() == run.files()


def test_they_join_what_is_there_and_follow_no_link(run, tmp_path):
    (run.output / "c").mkdir(parents=True)
    with run.copy.open():
        (run.output / "c/mine").write_text("mine")
    (run.output / "c/1").mkdir()
    (elsewhere := tmp_path / "elsewhere").mkdir()
    (run.output / "a").symlink_to(elsewhere)
    assert run.start(WRITE).complete() == {**WRITTEN, "output/c/mine": b"mine"}
    assert not os.listdir(elsewhere)


def test_a_cut_link_shows_none_and_the_next_command_fetches_only_the_rest(run, monkeypatch):
    monkeypatch.setattr(store, "_PIECES_A_FRAME", 10)
    run.start(WRITE).wait()
    run.link.cut_at = 20_000  # The listing takes about 15,000 bytes, and the files 10,000.
    with pytest.raises(Unreachable):
        run.complete()
    assert not run.files()
    asked, receive, run.link.cut_at = [], run.link.download, float("inf")
    monkeypatch.setattr(run.link, "download", lambda *given: (asked.extend(given[-1]), receive(*given)))
    Download(run.new_copy(), run.name, 1, 10**9).complete(run.link, 0)
    assert run.files() == WRITTEN and 0 < len(asked) < 100


@pytest.mark.parametrize("moved", [[], ["a"]])
def test_a_command_that_is_killed_while_it_moves_them_in_loses_none(run, monkeypatch, moved):
    def move_some(arrivals, target):
        for name in moved:
            os.rename(f"{arrivals.root}/output/{name}", f"{target}/output/{name}")
        patch.setattr(Arrivals, "drain", lambda _: [])
        raise Killed

    run.start(WRITE).wait()
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Arrivals, "move_into", move_some)
        run.complete()
    assert len(run.files()) == 60 * len(moved)
    assert run.restorable() == run.files() == WRITTEN


@pytest.mark.parametrize("where", ["on the way", "on the disk"])
def test_one_that_is_damaged_is_fetched_again(run, monkeypatch, where):
    damaged, frames, write = [], store.Store.frames, Arrivals.write

    def once(data):
        if b"c17" in data and not damaged:
            damaged.append(data)
            return data.replace(b"c17", b"c71")
        return data

    run.start(WRITE).wait()
    if where == "on the way":
        monkeypatch.setattr(
            store.Store, "frames", lambda *a: ((h, b if b[:1] == b"{" else once(b)) for h, b in frames(*a))
        )
    else:
        monkeypatch.setattr(Arrivals, "write", lambda s, p, f, data, m: write(s, p, f, once(bytes(data)), m))
    assert run.complete() == WRITTEN and damaged


@pytest.mark.parametrize("full_at", ["shown.json", "growing.json"])
def test_a_full_disk_leaves_them_shown_or_stored_also_in_a_folder_that_is_not_there_yet(
    run, monkeypatch, full_at
):
    def write(path, text, write=folders.write_atomically):
        if path.name == full_at:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(path, text)

    run.start(WRITE.replace('cd "$TRAINRIG_OUTPUT"; ', "")).wait()
    with run.copy.open():
        pass
    with monkeypatch.context() as patch, pytest.raises(RemoteError, match="No space"):
        patch.setattr(folders, "write_atomically", write)
        run.complete()
    assert len(run.files()) == (0 if full_at == "shown.json" else 120)
    with (copy := run.new_copy()).open():
        assert not copy.store.missing and not copy.store.changed_by_user()
    assert run.files() == {path.replace("output", "work"): data for path, data in WRITTEN.items()}


def test_files_that_are_not_shown_after_all_leave_no_empty_folder(tmp_path):
    arrivals, shown = Arrivals(f"{tmp_path}/arriving"), tmp_path / "shown"
    for path in ("output/step-1/model", "output/step-2/model"):
        arrivals.write(path, File(1, 0), memoryview(b"x"), 0o600)
    arrivals.take_out("output/step-2/model", f"{tmp_path}/stored")
    shown.mkdir()
    arrivals.move_into(str(shown))
    assert os.listdir(shown / "output") == ["step-1"]
