"""How busy a grid keeps its hosts, and what a trial costs as the grid grows."""

from __future__ import annotations

import json

from benchmarks.launcher_bench import Bench, Measured, bench_with, print_table

_HOSTS = 2


def run_grid(bench: Bench, trials: int, seconds: float) -> Measured:
    values = ",".join(map(str, range(trials)))
    done = bench.trainrig(
        "train", _HOSTS, "--grid", f"n={values}", "--", "sh", "-c", f"sleep {seconds} # {{n}}"
    )
    records = [json.loads(path.read_bytes()) for path in bench.project.glob("runs/2*/run.json")]
    assert [record["status"] for record in records] == ["succeeded"] * trials
    bench.wipe()
    return done


def main() -> None:
    with bench_with(_HOSTS) as bench:
        took = run_grid(bench, 6, seconds=8).seconds
        print(f"Six trials of 8 s on two hosts: {took:.1f} s, so {6 * 8 / _HOSTS / took:.0%} busy")
        runs = {count: run_grid(bench, count, seconds=0) for count in (20, 200)}
    rows = [
        [str(count), f"{done.seconds:.1f}", f"{1000 * done.seconds / count:.0f}", f"{done.megabytes:.0f}"]
        for count, done in runs.items()
    ]
    print_table("Trials that end at once", ["Trials", "Seconds", "ms each", "Peak MB"], rows)


if __name__ == "__main__":
    main()
