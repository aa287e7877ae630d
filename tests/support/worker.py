"""A job whose steps take a known time, whatever the load. It reports its progress, and saves on SIGTERM."""

import json
import os
import signal
import sys
import time
from pathlib import Path

STEPS_A_SECOND = 10


def replace(path, text):
    path.with_suffix(".partial").write_text(text)
    path.with_suffix(".partial").replace(path)


def main(seconds, gate=None):
    """It ends early once the file `gate` exists."""
    output, stopping, total = Path(os.environ["TRAINRIG_OUTPUT"]), [], int(seconds * STEPS_A_SECOND)
    signal.signal(signal.SIGTERM, lambda *_: stopping.append(True))
    saved = output / "saved"
    step = int(saved.read_text()) if saved.exists() else 0
    began = time.monotonic() - step / STEPS_A_SECOND
    print("from", step, flush=True)
    while step < total and not stopping and not (gate and os.path.exists(gate)):
        step += 1
        time.sleep(max(0, began + step / STEPS_A_SECOND - time.monotonic()))
        print(f"step {step}\n", end="", flush=True)
        (output / "progress.json").write_text(json.dumps({"step": step, "total_steps": total}))
        if step % 30 == 0:
            replace(saved, str(step))
    replace(saved, str(step))
    sys.exit(143 if stopping else 0)


if __name__ == "__main__":
    main(float(sys.argv[1]), *sys.argv[2:])
