"""Pushing and fetching one large file and many small ones over a distant link, against rsync."""

from __future__ import annotations

import argparse
import filecmp
import os
import shutil
import time
from pathlib import Path
from statistics import median

from benchmarks.launcher_bench import Bench, Measured, bench_with, print_table, write_files

RATE, DELAY = 60e6, 0.04
LARGE_MB, SMALL_FILES = 400, 20_000
Pair = tuple[Measured, Measured]


def write_large(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "large.bin", "wb") as file:
        for _ in range(LARGE_MB):
            file.write(os.urandom(10**6))


def write_small(folder: Path, count: int = SMALL_FILES) -> None:
    write_files(folder, count)


def check_same(one: Path, other: Path) -> None:
    names = [str(path.relative_to(one)) for path in one.rglob("*") if path.is_file()]
    assert names and filecmp.cmpfiles(one, other, names, shallow=False)[0] == names, f"{other} differs"


def push(bench: Bench, source: Path) -> Pair:
    """Both meet an empty host."""
    source.rename(data := bench.project / "data")
    try:
        ours = bench.trainrig("push", 1)
        check_same(data, next(bench.homes[0].glob(".trainrig/hosts/*/projects/*/copy/data")))
        theirs = _rsync(bench, f"{bench.project}/", "h0:pushed")
    finally:
        data.rename(source)
    return ours, theirs


def fetch(bench: Bench, source: Path) -> Pair:
    """A detached job has written the files and ended."""
    bench.trainrig("train", 1, "--detach", "--", "sh", "-c", f'cp -r {source} "$TRAINRIG_OUTPUT/data"')
    while not any(bench.homes[0].glob(".trainrig/hosts/*/runs/*/attempt-1/end.json")):
        time.sleep(0.2)
    os.sync()
    ours = bench.trainrig("pull", 1)
    check_same(source, bench.project / "runs/latest/output/data")
    theirs = _rsync(bench, f"h0:{source}/", str(bench.folder / "fetched"))
    shutil.rmtree(bench.folder / "fetched")
    return ours, theirs


def _rsync(bench: Bench, source: str, target: str) -> Measured:
    os.sync()
    return bench.measure(["rsync", "-a", "-e", f"ssh -F {bench.config}", source, target])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds, rows = parser.parse_args().rounds, []
    with bench_with(1, DELAY, RATE) as bench:
        shutil.rmtree(bench.project / "src")
        bench.trainrig("train", 1, "--", "true")  # Writes the bytecode.
        for name, write in ((f"{LARGE_MB} MB", write_large), (f"{SMALL_FILES:,} files", write_small)):
            write(source := bench.folder / "source")
            for work in (push, fetch):
                pairs = []
                for _ in range(rounds):
                    bench.wipe()
                    os.sync()
                    pairs.append(work(bench, source))
                ours, theirs = (median(pair[side].seconds for pair in pairs) for side in (0, 1))
                peak = max(pair[0].megabytes for pair in pairs)
                times = f"{ours:.1f}", f"{theirs:.1f}", f"{theirs / ours:.2f}x"
                rows.append([f"{work.__name__.title()} {name}", *times, f"{peak:.0f}"])
            shutil.rmtree(source)
    title = f"Seconds over {RATE / 1e6:g} MB/s with a round trip of {2000 * DELAY:g} ms; median of {rounds}"
    print_table(title, ["Work", "trainrig", "rsync", "Speed", "Peak MB"], rows)


if __name__ == "__main__":
    main()
