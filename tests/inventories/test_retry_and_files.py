import os
import stat

import pytest

from trainrig.inventories.files import file_lock, write_atomically
from trainrig.inventories.retry import Backoff, retry
from trainrig.remote.parallel import on_each


def failing(*errors):
    left = list(errors)

    def call():
        if left:
            raise left.pop(0)
        return "done"

    return call


def test_named_errors_are_retried_and_announced():
    errors, seen = [KeyError(1), KeyError(2)], []
    assert retry(failing(*errors), KeyError, Backoff(0, 0), before_pause=seen.append) == "done"
    assert seen == errors


@pytest.mark.parametrize(
    ("on", "backoff", "wanted", "raised"),
    [
        (OSError, Backoff(0, 0), True, "first"),
        (KeyError, Backoff(0, 0), False, "first"),
        (KeyError, Backoff(0, 0, timeout=0), True, "first"),
        (KeyError, Backoff(0, 0, attempts=2), True, "second"),
    ],
)
def test_the_last_error_is_raised_as_it_is(on, backoff, wanted, raised):
    with pytest.raises(KeyError, match=raised):
        retry(failing(KeyError("first"), KeyError("second")), on, backoff, should_retry=lambda error: wanted)


def test_a_write_that_fails_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError("No space left")

    write_atomically(path := tmp_path / "file", "old ü", private=True)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        write_atomically(path, b"new")
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], "old ü".encode())


def test_a_lock_has_one_holder_and_a_refused_caller_does_not_release_it(tmp_path):
    with file_lock(tmp_path / "lock") as first:
        for _ in range(2):
            with file_lock(tmp_path / "lock", wait=0) as second:
                assert first and not second
    with file_lock(tmp_path / "lock", wait=0) as later:
        assert later


def test_threads_take_turns_at_a_lock_without_polling(tmp_path, monkeypatch):
    def count(_):
        with file_lock(tmp_path / "lock"):
            write_atomically(path, str(int(path.read_text()) + 1))

    (path := tmp_path / "count").write_text("0")
    monkeypatch.setattr("time.sleep", lambda _: pytest.fail("a thread polled"))
    on_each(count, range(20))
    assert path.read_text() == "20"
