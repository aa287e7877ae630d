"""The CPU time of daily commands in a project with 0, 500 and 5,000 past runs."""

import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

SIZES = (500, 5000)
ROUNDS, ROWS = 3, 20
COMMANDS = ("runs", "runs --json", "runs --compare", "train -- true", "status", "logs", "stop")
JOB = f"""
import json, os
with open(os.environ["TRAINRIG_OUTPUT"] + "/metrics.jsonl", "w") as file:
    for step in range({ROWS}):
        print(json.dumps(dict(step=step, loss=1 / (step + 1), val_accuracy=step / {ROWS})), file=file)
"""


def cpu_seconds(project: Path, *words: str) -> float:
    state = {"TRAINRIG_HOME": f"{project}-state", "TRAINRIG_CACHE": f"{project}-cache"}
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    command = [sys.executable, "-m", "trainrig", *words]
    subprocess.run(command, cwd=project, env=os.environ | state, check=True, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def measure(project: Path) -> dict[str, float]:
    return {c: min(cpu_seconds(project, *c.split()) for _ in range(ROUNDS)) for c in COMMANDS}


def copy_run(real: Path, numbers: range) -> None:
    record = json.loads((real / "run.json").read_text())
    for number in numbers:
        (copy := real.with_name(f"past-{number}")).joinpath(".trainrig").mkdir(parents=True)
        shutil.copytree(real / "output", copy / "output")
        (copy / "run.json").write_text(
            json.dumps(record | {"id": copy.name, "params": {"seed": str(number)}})
        )


def main() -> int:
    with tempfile.TemporaryDirectory() as scratch:
        (project := Path(scratch, "project")).joinpath("inventories").mkdir(parents=True)
        (project / "inventories/local.yaml").write_text("provider: local\nstack: {tensorflow: none}\n")
        cpu_seconds(project, "up")
        try:
            cpu_seconds(project, "train", "--", "python", "-c", JOB)
            real, times = (project / "runs/latest").resolve(), [measure(project)]
            for start, end in zip((0, *SIZES), SIZES, strict=False):
                copy_run(real, range(start, end))
                times.append(measure(project))
        finally:
            cpu_seconds(project, "down")
    worst = 0.0
    print(f"{'CPU seconds':16}{'none':>8}{SIZES[0]:>8}{SIZES[1]:>8}  Ratio for each run")
    for command in COMMANDS:
        none, few, many = (each[command] for each in times)
        worst = max(worst, ratio := (many / SIZES[1]) / (few / SIZES[0]))
        print(f"{command:16}{none:8.2f}{few:8.2f}{many:8.2f}  {ratio:.2f}")
    return int(worst > 1)


if __name__ == "__main__":
    sys.exit(main())
