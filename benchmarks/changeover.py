"""The time from a reclaim notice to the next training step, with the real GPU wheels. It needs 15 GB free."""

from __future__ import annotations

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from platformdirs import user_cache_path

from benchmarks.launcher_bench import BIN, print_table
from benchmarks.package_index import PackageIndex
from trainrig.images import matrix
from trainrig.images.locks import read_lock
from trainrig.provision.rehearsal.client import stand_in

_ROUND_TRIP = 0.01
_NOTICE_SECONDS = 120
_REQUIREMENTS = ("pandas", "scikit-learn", "matplotlib")
_DATA_BYTES = 100 * 10**6
# With Adam's two moments, a checkpoint has 140 MB.
_JOB = """
import keras, numpy, pandas

images = numpy.fromfile("data/images", "uint8", 784 * 6400).reshape(-1, 784) / 255
layers = [keras.layers.Dense(size, "relu") for size in (4096, 2048)]
model = keras.Sequential([keras.Input([784]), *layers, keras.layers.Dense(1)])
model.compile("adam", "mse")
model.fit(images, images[:, 0], epochs=10_000, verbose=0)
"""


def fetch_wheels() -> Path:
    """Returns a folder with all that a T4's stack and the project need. It is filled once."""
    release, folder = matrix.RELEASES[0], user_cache_path("trainrig") / "benchmarks/gpu-wheels"
    locks = (f"tensorflow-{release.series}", f"cuda-{matrix.GPU_PROFILES[0].name}", "storage-boto3")
    lines = [f"tensorflow=={release.version}", f"uv=={matrix.UV_VERSION}", f"pip=={matrix.PIP}"]
    lines += [*(line for name in locks for line in read_lock(name)), *_REQUIREMENTS]
    wanted, held = "\n".join([f"# {sys.version.split()[0]}", *lines]), folder / "held.txt"
    if not held.exists() or held.read_text() != wanted:
        folder.mkdir(parents=True, exist_ok=True)
        (listing := folder / "wanted.txt").write_text(wanted)
        pip = [str(BIN / "uv"), "tool", "run", "--system-certs", "--python", sys.executable, "pip"]
        flags = ["--quiet", "--no-cache-dir", "--only-binary=:all:", f"--dest={folder}"]
        subprocess.run([*pip, "download", *flags, f"--requirement={listing}"], check=True)
        listing.replace(held)
    return folder


def write_project(folder: Path, index: PackageIndex) -> Path:
    project = folder / "project"
    inventory = {
        "provider": "aws",
        "machines": {"type": "g4dn.xlarge", "regions": ["us-east-1"]},
        "stack": {
            "python": f"{sys.version_info.major}.{sys.version_info.minor}",
            "requirements": "requirements.txt",
            "mirrors": {"pypi": f"{index.url}/simple"},
        },
        "job": {"command": ["python", "job.py"], "keras": True, "data": {"data": str(folder / "data")}},
    }
    for made in (project / "inventories", folder / "data"):
        made.mkdir(parents=True)
    (project / "inventories/aws.yaml").write_text(json.dumps(inventory))
    (project / "requirements.txt").write_text("\n".join(_REQUIREMENTS))
    (project / "job.py").write_text(_JOB)
    (folder / "data/images").write_bytes(os.urandom(_DATA_BYTES))
    return project


def reclaim_once(folder: Path, index: PackageIndex) -> str:
    """Returns what `run` printed from the notice on. `index.sent` then has what the replacement fetched."""
    # Rehearsed hosts would share one cache, and a rented machine starts with none.
    (folder / "login.sh").write_text(f'export TRAINRIG_CACHE="{folder}/caches/$TRAINRIG_LOOPBACK_HOST"\n')
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ.update(
        TRAINRIG_HOME=str(folder / "state"),
        TRAINRIG_REHEARSAL=str(folder / "stand-in"),
        TRAINRIG_HOST_ENV="BASH_ENV",
        BASH_ENV=str(folder / "login.sh"),
        PYTHONPATH=str(Path(__file__).parents[1]),
    )
    project, log, cloud = write_project(folder, index), folder / "log", stand_in()
    command = [sys.executable, "-m", "benchmarks.changeover_command", "run", "--provider=aws", "--rehearse"]
    with log.open("w") as output:
        run = subprocess.Popen(command, cwd=project, stdin=subprocess.DEVNULL, stdout=output, stderr=output)

    def wait_until(has_happened: Callable[[], object]) -> None:
        while not has_happened():
            if run.poll() is not None:
                sys.exit(f"`run` ended early:\n{log.read_text()}")
            time.sleep(0.2)

    try:
        wait_until(lambda: any(cloud.homes(each.id) for each in cloud.machines()))
        (machine,) = cloud.machines()
        wait_until(lambda: any(cloud.homes(machine.id)[0].glob(".trainrig/hosts/*/runs/*/*/progress.json")))
        # Without a card the job opens none of these, and the replacement can have their room.
        for unused in (*folder.glob("caches/*/uv/cache"), *folder.glob("caches/*/*/*/lib/*/*/nvidia")):
            shutil.rmtree(unused)
        os.sync()
        index.sent.clear()
        earlier = len(log.read_text())
        cloud.reclaim(machine.id, _NOTICE_SECONDS)
        wait_until(lambda: "Changeover: " in log.read_text())
        return log.read_text()[earlier:]
    finally:
        run.kill()
        run.wait()
        cloud.stop()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.changeover", description=__doc__)
    parser.add_argument("--rate", type=float, default=125, help="of the package index, in MB/s")
    parser.add_argument("--verbose", action="store_true", help="show what `run` printed")
    given = parser.parse_args()
    with PackageIndex(fetch_wheels(), given.rate * 1e6, _ROUND_TRIP) as index:
        with tempfile.TemporaryDirectory(prefix="trainrig-bench-") as folder:
            said = reclaim_once(Path(folder), index)
        wheels, fetched = set(index.sent), sum(wheel.stat().st_size for wheel in index.sent)
        alone = index.time_download(wheels)
        index.shutdown()
    if given.verbose:
        print(said)
    ((total, rest),) = re.findall(r"Changeover: (\S+)s from the notice to the next step: (.*)", said)
    phases = dict(re.findall(r"(\w[^,]*) ([\d.]+)s", rest))
    print_table("From the notice to the next step", ["Phase", "Seconds"], [*phases.items(), ("all", total)])
    steps = re.findall(r"\] ([\w-]+): (?:ok|changed) \((.*)\)", said)
    print_table("The replacement's steps, which overlap", ["Step", "Took"], steps)
    size = sum(wheel.stat().st_size for wheel in wheels)
    print(
        f"\n{len(wheels)} wheels of {size / 1e9:.2f} GB take {alone:.1f} s alone, at {given.rate:g} MB/s. "
        f"Set-up fetched {fetched / 1e9:.2f} GB, and took {float(phases['set-up and upload']) / alone:.2f} "
        "times as long."
    )


if __name__ == "__main__":
    main()
