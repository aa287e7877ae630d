"""Jobs that save in every style are killed at random moments. What is restored is one whole, recent save."""

import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support import saver
from tests.support.rehearsal import eventually
from trainrig.remote.buckets.manifest import read_manifest
from trainrig.remote.buckets.worker import restore_into
from trainrig.remote.errors import Unreachable

AT_ONCE = 8


def play(run, seed, bucket):
    chance, diary = random.Random(seed), run.here / "diary"
    style, ending = saver.STYLES[seed % 8], saver.ENDINGS[seed % 5]
    top, through_bucket = chance.choice(["work", "output"]), chance.random() < 0.5
    root = {"work": "saves", "output": "$TRAINRIG_OUTPUT/saves"}[top]
    command = [sys.executable, "-S", saver.__file__, style, root, ending, diary]
    wrapper = ["bash", "-o", "pipefail"] if ending == "fails" else ["sh"]
    run.start([*wrapper, "-c", '"$@" | cat', "sh", *command] if chance.random() < 0.3 else command)
    run.link.bytes_a_second = chance.choice([60_000, 1e9])  # The slow one takes longer than a save's period.
    uploads, gone = run.uploader(bucket), threading.Event()
    # The bound: all that the host had staged when the last finished copy began.
    bound = [0]

    def staged():
        """The number of the newest save that the host holds a snapshot of, at least."""
        journal = Path(run.folder, "snapshots/journal")
        lines = journal.read_text().splitlines()[:-1] if journal.exists() else []
        return int(lines[-1].split('"saves": ')[1].split(",")[0]) if lines else 0

    def copy():
        while not gone.wait(0.2):
            with suppress(Unreachable):
                newest = staged()
                uploads.round(None) if through_bucket else run.update()
                bound[0] = newest

    with ThreadPoolExecutor(1) as pool:
        copying = pool.submit(copy)
        try:
            eventually(lambda: bound[0] or copying.done())
            time.sleep(chance.uniform(0, 2 * saver.PERIOD))
            if ending == "vanishes":
                run.link.cut_at = 0
                run.kill()
            else:
                run.allow("diary.fail") if ending == "fails" else run.stop()
                run.wait()
        finally:
            gone.set()
        copying.result()
    finished = int(diary.read_text().split()[-1])
    if ending != "vanishes":
        # With notice: the last save, or the one before if the last had not yet settled when the job died.
        bound[0] = finished - (ending != "saves on the notice")
        uploads.round({"exit_code": 143, "reason": "notice"}) if through_bucket else run.complete()
    if through_bucket:
        restore_into(str(folder := run.here / "restored"), bucket, read_manifest(bucket))
    else:
        run.new_copy().to_restore()
        folder = run.here
    assert saver.load(style, folder / top / "saves") >= max(1, bound[0]), (seed, style, ending)


@pytest.mark.parametrize("batch", [0, *(pytest.param(n, marks=pytest.mark.chaos) for n in range(1, 9))])
def test_what_is_restored_is_one_whole_recent_save(runs, service, batch):
    seeds = range(batch * AT_ONCE, (batch + 1) * AT_ONCE)
    with ThreadPoolExecutor(AT_ONCE) as pool:
        plays = [pool.submit(play, runs(f"seed-{n}"), n, service.open(f"s3://b-1/{n}")) for n in seeds]
    for each in plays:
        each.result()
