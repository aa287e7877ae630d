"""How busy a grid keeps its hosts, and what a trial costs as the grid grows."""

from __future__ import annotations

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor, wait

from benchmarks.launcher_bench import Bench, Measured, bench_with, print_table

_HOSTS = 2
_LARGE_MB = 200


def run_grid(bench: Bench, trials: int, seconds: float) -> Measured:
    values = ",".join(map(str, range(trials)))
    done = bench.trainrig(
        "train", _HOSTS, "--grid", f"n={values}", "--", "sh", "-c", f"sleep {seconds} # {{n}}"
    )
    records = [json.loads(path.read_bytes()) for path in bench.project.glob("runs/2*/run.json")]
    assert [record["status"] for record in records] == ["succeeded"] * trials
    bench.wipe()
    return done


def with_large_file(bench: Bench) -> None:
    """The disk's use is that of the temporary folder's whole file system, so choose one with TMPDIR."""
    (bench.project / "data.bin").write_bytes(os.urandom(_LARGE_MB * 10**6))
    bench.trainrig("push", 1)
    grid = "--grid", f"n={','.join(map(str, range(100)))}", "--", "sh", "-c", "true # {n}"
    used = [shutil.disk_usage(bench.folder).used]
    with ThreadPoolExecutor(1) as pool:
        done = pool.submit(bench.trainrig, "train", 1, *grid)
        while wait([done], 0.02).not_done:
            used.append(shutil.disk_usage(bench.folder).used)
    os.sync()
    peak, left = max(used) - used[0], shutil.disk_usage(bench.folder).used - used[0]
    print(
        f"100 trials on one host, with a project file of {_LARGE_MB} MB: {done.result().seconds:.1f} s, "
        f"{peak / 1e6:.0f} MB more disk at most, and {left / 1e6:.0f} MB afterwards"
    )


def main() -> None:
    with bench_with(_HOSTS) as bench:
        took = run_grid(bench, 6, seconds=8).seconds
        print(f"Six trials of 8 s on two hosts: {took:.1f} s, so {6 * 8 / _HOSTS / took:.0%} busy")
        runs = {count: run_grid(bench, count, seconds=0) for count in (20, 200)}
        with_large_file(bench)
    rows = [
        [str(count), f"{done.seconds:.1f}", f"{1000 * done.seconds / count:.0f}", f"{done.megabytes:.0f}"]
        for count, done in runs.items()
    ]
    print_table("Trials that end at once", ["Trials", "Seconds", "ms each", "Peak MB"], rows)


if __name__ == "__main__":
    main()
