"""Watches a running job for stalls, divergence and GPU faults, and records its use of CPU and GPU."""

from __future__ import annotations

import json
import math
import os
import re
import threading
import time
from contextlib import suppress

from . import gpus, processes
from .faults import Faults
from .records import write_record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from .peers import Peers
    from .protocol import HostJob
    from .wire import Json

_LIVES, _COMPUTES, _STEPS = 1, 2, 4
_LEAST_SILENCE_SECONDS = 300.0
_RHYTHMS = 3
"""A silence is reported once it is this many times as long as the longest that the job has come out of."""
_BUSY_CORES, _BUSY_PERCENT = 0.1, 5
_SAMPLE_SECONDS = 15.0
_NAN_LOSS = rb"(?i)(?<![\w/])(?:train[_ /])?loss['\"]?(?:: *| *= *| )-?nan\b"


class Silence:
    """Judges a job's signs of life, from all of its hosts. It reads no clock."""

    def __init__(self, began: float, least: float) -> None:
        self._alive_at = self._busy_at = began
        self._least, self._longest = least, 0.0
        self.is_reported = False

    def lasted(self, now: float, signs: int) -> float:
        """Takes in the signs since the last call, and returns for how long the job has been stalled.

        Computing is a sign of life only while no steps are due, because a rank that waits for another spins.
        """
        if signs & _LIVES:
            self._longest = max(self._longest, now - self._alive_at)
            self._alive_at, self.is_reported = now, False
        if signs & _COMPUTES and not signs & _STEPS:
            self._busy_at = now
        return now - max(self._alive_at, self._busy_at)

    def is_unusual(self, seconds: float) -> bool:
        return seconds >= max(self._least, _RHYTHMS * self._longest)


class Health:
    """It watches one run of one command. Its callbacks are called from its own thread."""

    def __init__(
        self,
        job: HostJob,
        folder: str,
        env: dict[str, str],
        peers: Peers | None,
        pids: Callable[[], set[int]],
        written_at: Callable[[], tuple[float, float]],
        tell: Callable[[str, str], None],
    ) -> None:
        """`written_at` returns when the job last wrote a save, and when any file."""
        self._job, self._folder, self._env, self._peers = job, folder, env, peers
        self._pids, self._written_at, self._tell = pids, written_at, tell
        least = env.get("TRAINRIG_SILENCE_SECONDS", "")
        self._least = float(least) if re.fullmatch(r"\d*\.?\d+", least) else _LEAST_SILENCE_SECONDS
        self._began = self._sampled_at = time.time()
        self._silence, self._over = Silence(self._began, self._least), threading.Event()
        self.faults = Faults(env, job.rented)
        self._output_at = self._progress_at = self._cpu_seconds = self._step_seconds = 0.0
        self._step: object = None
        self._step_at: float | None = None
        self._expects_steps = self._has_diverged = self._printed_nan = False
        self._warning, self._dumps = "", peers.count("stacks") if peers else 0
        self._recorded: Json | None = None
        self._versions: dict[str, int] = {}
        self.fault = ""
        self.is_stalled = False
        """It has been stalled for `job.stall`."""
        threading.Thread(target=self._watch, daemon=True).start()

    def hear(self, output: bytes) -> None:
        self._output_at = time.time()
        if b"nan" in output or b"NaN" in output:
            self._printed_nan = self._printed_nan or bool(re.search(_NAN_LOSS, output))

    def close(self) -> None:
        self._over.set()
        self._read_progress(time.time())
        self._warning = self._warning if self._has_diverged else ""
        self._record()

    def _watch(self) -> None:
        every = max(0.5, min(_SAMPLE_SECONDS, min(self._least, self._job.stall or math.inf) / 8))
        while not self._over.wait(min(1, every)):
            self._read_progress(now := time.time())
            if now - self._sampled_at >= every:
                self._judge(now, self._sample(now))
                self.fault = self.fault or self.faults.of_the_machine()
            if self._job.rank and self._peers and self._peers.count("stacks") > self._dumps:
                self._dumps = self._peers.count("stacks")
                self._dump_stacks()
            self._record()

    def _sample(self, now: float) -> int:
        since, self._sampled_at = self._sampled_at, now
        used, self._cpu_seconds = self._cpu_seconds, processes.cpu_seconds(self._pids())
        cores = abs(self._cpu_seconds - used) / (now - since)
        cards = gpus.usage(self._env) if self.faults.has_cards else []
        if cards:
            shares = [
                {name: value for name, value in card.to_record().items() if name != "name"} for card in cards
            ]
            with suppress(OSError), open(f"{self._folder}/usage.jsonl", "a") as usage:
                usage.write(json.dumps({"time": round(now), "cpu": round(cores, 2), "gpus": shares}) + "\n")
        # A tracker's own logs grow even while the training hangs.
        saved_at, wrote_at = self._written_at()
        lives = (
            max(self._output_at, self._progress_at, saved_at if self._expects_steps else wrote_at) >= since
        )
        computes = cores >= _BUSY_CORES or any((card.busy_percent or 0) >= _BUSY_PERCENT for card in cards)
        return _LIVES * lives | _COMPUTES * computes | _STEPS * self._expects_steps

    def _judge(self, now: float, signs: int) -> None:
        job, peers = self._job, self._peers
        if peers and job.rank:
            peers.say("pulse", signs)
            return
        if self.is_stalled:
            return  # What the job prints or saves as it is ended is no recovery.
        was_reported = self._silence.is_reported
        lasted = self._silence.lasted(now, signs | (peers.take_pulses() if peers else 0))
        is_due = bool(job.stall and lasted >= job.stall)
        if was_reported and not self._silence.is_reported:
            self._warning = ""
            self._tell("recovery", "the job has come out of its silence")
        elif not was_reported and (is_due or self._silence.is_unusual(lasted)):
            from datetime import timedelta

            self._silence.is_reported = True
            what = "has taken no step" if self._expects_steps else "has been silent and idle"
            since = time.strftime("%H:%M UTC", time.gmtime(now - lasted))
            self._warning = f"the job seems stalled: it {what} since {since}"
            then = "" if job.stall else ". `trainrig stop` ends it, and `job.stall` would restart it"
            self._tell(
                "stall", f"the job seems stalled: it {what} for {timedelta(seconds=round(lasted))}{then}"
            )
            if peers:
                peers.say("stacks", peers.count("stacks"))
            self._dump_stacks()
            self._over.wait(2 if peers else 0)  # The other hosts take theirs meanwhile.
        self.is_stalled = is_due

    def _dump_stacks(self) -> None:
        from .stacks import dump

        self._tell("", dump(self._job, self._pids(), self._env))

    def _read_progress(self, now: float) -> None:
        output = self._env["TRAINRIG_OUTPUT"]
        rows = [self._new_row(f"{output}/{name}") for name in ("progress.json", "metrics.jsonl")]
        if progress := rows[0]:
            step = progress.get("step", progress.get("epoch"))
            total = progress.get("total_steps" if "step" in progress else "epochs")
            if step is not None and step != self._step:
                self._step_seconds = max(self._step_seconds / 2, now - self._step_at if self._step_at else 0)
                self._step, self._step_at = step, now
            self._progress_at = now
            self._expects_steps = step not in (None, 0, total) and progress.get("stepping") is not False
        if not self._has_diverged and (self._printed_nan or any(map(_has_diverged, rows))):
            self._has_diverged, self._warning = True, "the job has diverged: its loss is NaN or infinite"
            self._tell("divergence", f"{self._warning}. It goes on, until `trainrig stop`")

    def _new_row(self, path: str) -> Json:
        """Returns the file's object, or that of its last line, if the job has just changed it."""
        with suppress(OSError, ValueError, RecursionError), open(path, "rb") as file:
            status = os.fstat(file.fileno())
            if status.st_mtime < self._began - 0.02 or self._versions.get(path) == status.st_mtime_ns:
                return {}
            file.seek(max(0, status.st_size - (1 << 16)))
            row = json.loads(
                file.read() if path.endswith(".json") else (file.read().splitlines() or [b""])[-1]
            )
            self._versions[path] = status.st_mtime_ns
            return row if isinstance(row, dict) else {}
        return {}

    def _record(self) -> None:
        state = {
            "step": self._step,
            "step_at": self._step_at,
            "step_seconds": self._step_seconds,
            "warning": self._warning,
        }
        if state != self._recorded and (self._step_at or self._warning or self._recorded):
            with suppress(OSError):
                write_record(f"{self._folder}/health.json", state)
                self._recorded = state


def _has_diverged(row: Json) -> bool:
    try:
        return row.get("diverged") is True or not math.isfinite(float(row.get("loss") or 0))
    except (TypeError, ValueError, OverflowError):
        return False
