"""A job in miniature, which needs no TensorFlow. Its final digest depends on every step, each taken once.

Its checkpoint is two files that must match, written with a pause between them.
"""

import hashlib
import json
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path


def advance(digest, step):
    return hashlib.sha256(f"{digest} {step}".encode()).hexdigest()


def expected(steps):
    digest = ""
    for step in range(1, steps + 1):
        digest = advance(digest, step)
    return digest


def say(line):
    """In one write, so that a job that is killed leaves no half line."""
    print(f"{line}\n", end="")


def save(output, step, digest):
    (output / f"ckpt-{step}.state").write_text(digest)
    say(f"saving {step}")
    time.sleep(0.15)
    (output / f"ckpt-{step}.partial").write_text(digest)
    (output / f"ckpt-{step}.partial").replace(output / f"ckpt-{step}.check")


def is_held(step, steps, hold):
    """While the file `hold` names a later attempt, this one stops short and waits to be ended."""
    with suppress(FileNotFoundError):
        attempts_to_come = int(hold.read_text()) - int(os.environ["TRAINRIG_ATTEMPT"])
        return step >= steps - 10 * attempts_to_come
    return False


def main(steps, hold, every=20, pause=0.02):
    output, stopping = Path(os.environ["TRAINRIG_OUTPUT"]), []
    signal.signal(signal.SIGTERM, lambda *_: stopping.append(True))
    step = max((int(path.stem[5:]) for path in output.glob("ckpt-*.check")), default=0)
    digest = (output / f"ckpt-{step}.state").read_text() if step else ""
    assert not step or digest == (output / f"ckpt-{step}.check").read_text(), "a torn checkpoint"
    print("from", step)
    while step < steps and not stopping:
        time.sleep(pause)
        if hold and is_held(step, steps, hold):
            continue
        step, digest = step + 1, advance(digest, step + 1)
        say(f"step {step}")
        (output / "progress.json").write_text(
            json.dumps({"step": step, "total_steps": steps, "loss": 1 / step})
        )
        with open(output / "metrics.jsonl", "a") as metrics:
            print(json.dumps({"step": step, "loss": 1 / step}), file=metrics)
        if step % every == 0:
            save(output, step, digest)
    if step < steps:
        if step % every:
            save(output, step, digest)
        sys.exit(143)
    (output / "digest").write_text(digest)


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]) if sys.argv[2:] else None)
