"""Runs the benchmarks one after another. They need a quiet machine."""

import argparse
import subprocess
import sys

TAKES_DATA = {
    "launcher_speed": False,
    "launcher_scale": False,
    "grid_speed": False,
    "grid_cost": False,
    "transfers": False,
    "bucket_speed": False,
    "snapshot_cost": False,
    "large_save": False,
    "report_memory": False,
    "changeover": False,
    "spot_replay": False,
    "past_runs": False,
    "trainer_speed": True,
    "trainer_accuracy": True,
    "tune_search": True,
    "large_batch": False,
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"{', '.join(TAKES_DATA)} (default: all)")
    parser.add_argument("--data", help="all of MNIST as an .npz file (default: download it)")
    given = parser.parse_args()
    if unknown := set(given.names) - TAKES_DATA.keys():
        parser.error(f"there is no benchmark named {unknown.pop()}")
    codes = []
    for name in given.names or TAKES_DATA:
        print(f"\n## {name}", flush=True)
        data = ["--data", given.data] if given.data and TAKES_DATA[name] else []
        codes.append(subprocess.call([sys.executable, "-m", f"benchmarks.{name}", *data]))
    return int(any(codes))


if __name__ == "__main__":
    sys.exit(main())
