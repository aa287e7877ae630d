"""What a grid under `run` pays for beyond its trials, and how many trials one reclaim stops."""

from __future__ import annotations

import argparse
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor, wait

from benchmarks.launcher_bench import BIN, Bench, bench_with, print_table
from trainrig.provision.rehearsal.client import StandIn, stand_in

_MACHINES = 4
_LENGTHS = (10, 1, 2, 5, 1, 3, 1, 2)
_TRIAL = """
import sys, time
notes, name, unit = sys.argv[1:]
print("began", name, time.time(), file=open(notes, "a"), flush=True)
time.sleep(float(name.partition("-")[0]) * float(unit))
print("ended", name, time.time(), file=open(notes, "a"), flush=True)
"""


def run_grid(bench: Bench, cloud: StandIn, unit: float, *flags: str) -> tuple[list[list[str]], list[float]]:
    """Returns what the trials noted, and when the cloud last listed each machine."""
    (notes := bench.folder / "notes").write_text("")
    names = ",".join(f"{length}-{number}" for number, length in enumerate(_LENGTHS))
    job = ["--grid", f"n={names}", "--", "python", "trial.py", str(notes), "{n}", str(unit)]
    last_seen: dict[str, float] = {}
    with ThreadPoolExecutor(1) as pool:
        done = pool.submit(bench.measure, [BIN / "trainrig", "run", "--rehearse", "--yes", *flags, *job])
        while wait([done], 0.2).not_done:
            last_seen |= {machine.id: time.time() for machine in cloud.machines()}
        done.result()
    return [line.split() for line in notes.read_text().splitlines()], list(last_seen.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--unit", type=float, default=6, help="the shortest trial's seconds")
    unit = parser.parse_args().unit
    with bench_with(0) as bench:
        os.environ["TRAINRIG_HOME"] = str(bench.folder / "state")
        machines = {"type": "g4dn.xlarge", "count": _MACHINES}
        inventory = {"provider": "aws", "machines": machines, "stack": {"tensorflow": "none"}}
        (bench.project / "inventories/ssh.yaml").unlink()
        (bench.project / "inventories/aws.yaml").write_text(json.dumps(inventory))
        (bench.project / "trial.py").write_text(_TRIAL)
        cloud = stand_in()
        try:
            notes, ends = run_grid(bench, cloud, unit)
            disturbed, rented = run_grid(bench, cloud, unit / 2, "--reclaim-after", f"{unit}s")
        finally:
            cloud.stop()
    first = min(float(at) for _, _, at in notes)
    trials = sum(float(at) * (1 if what == "ended" else -1) for what, _, at in notes)
    paid, kept = sum(end - first for end in ends), len(ends) * (max(ends) - first)
    row = [f"{trials:.0f}", f"{paid:.0f}", f"{paid / trials:.2f}", f"{kept / trials:.2f}"]
    print_table("Seconds", ["Trials", "Machines", "Ratio", "If all had stayed"], [row])
    repeated = sum(what == "began" for what, _, _ in disturbed) - len(_LENGTHS)
    print(f"\nOne reclaim: {repeated} trial began again, and {len(rented) - _MACHINES} machine was added.")


if __name__ == "__main__":
    main()
