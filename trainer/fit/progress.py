"""`progress.json` for `status`, and `keras-fit/metrics.jsonl` for the report's curves."""

import contextlib
import json
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..files import json_number, replacing, show_life, write_json
from .console import note
from .process import is_first_attempt

PROGRESS_SECONDS = 1.0
ROW_SECONDS = 60.0  # an epoch that takes hours still gives a curve
_DEFAULT_BATCH_SIZE = 32


class Progress:
    """Only rank 0 has one. Steps are counted through all the script's fits. A full disk raises nothing."""

    def __init__(
        self, output: Path, fit: str, replaced: str | None, earlier_steps: int, batch_size: int | None
    ) -> None:
        """`replaced` names the fit of an earlier attempt whose place this one takes."""
        self._replaced = replaced
        self._progress, self._metrics = output / "progress.json", output / "keras-fit" / "metrics.jsonl"
        self._fit, self._earlier_steps, self._batch_size = fit, earlier_steps, batch_size
        self._wrote_at = self._row_at = time.monotonic()
        self._wrote_step: int | None = None
        self._first_step: int | None = None
        self._has_diverged = False

    def rewind(self, step: int) -> None:
        """Drops the rows of work that is about to be done again."""
        if is_first_attempt():
            return
        with contextlib.suppress(OSError):
            lines = self._metrics.read_bytes().splitlines(keepends=True)
            if (kept := [line for line in lines if self._survives(line, step)]) != lines:
                with replacing(self._metrics, durable=False) as file:
                    file.writelines(kept)

    def is_due(self) -> bool:
        return time.monotonic() - self._wrote_at >= PROGRESS_SECONDS

    def show_life(self) -> None:
        show_life(self._progress.parent)

    def report(
        self, step: int, total: int | None, epoch: int, epochs: int, logs: Mapping[str, Any], stepping: bool
    ) -> None:
        now, figures = time.monotonic(), _json_numbers(logs)
        self._first_step = step if self._first_step is None else self._first_step
        progress = {
            "fit": self._fit,
            "step": self._earlier_steps + step,
            "stepping": step > self._first_step and stepping,
            "epoch": epoch + 1,
            "epochs": epochs,
        }
        progress |= {"total_steps": total and self._earlier_steps + total, "loss": figures.get("loss")}
        progress["diverged"] = has_diverged(logs)
        if self._wrote_step is not None and step > self._wrote_step:
            rate = (step - self._wrote_step) / (now - self._wrote_at)
            progress["steps_per_second"] = round(rate, 2)
            progress["examples_per_second"] = self._batch_size and round(rate * self._batch_size, 1)
        self._wrote_at, self._wrote_step = now, step
        with contextlib.suppress(OSError):
            if not self._progress.exists() or b'"fit":' in self._progress.read_bytes():  # else the script's
                write_json(self._progress, progress, durable=False)
        if figures and (now - self._row_at >= ROW_SECONDS or (has_diverged(logs) and not self._has_diverged)):
            self.add_row(step, epoch, figures)

    def add_row(
        self, step: int, epoch: int, logs: Mapping[str, Any], delivered: Mapping[str, Any] | None = None
    ) -> None:
        """`delivered` has the logs of the epoch whose weights were kept, if that is another."""
        if has_diverged(logs) and not self._has_diverged:
            note(f"The loss has become {float(logs['loss'])}, by step {step} in epoch {epoch + 1}.")
        self._row_at, self._has_diverged = time.monotonic(), has_diverged(logs)
        row: dict[str, Any] = {
            **_json_numbers(logs),
            "fit": self._fit,
            "epoch": epoch + 1,
            "step": self._earlier_steps + step,
        }
        if delivered:
            row["delivered"] = _json_numbers(delivered)
        with contextlib.suppress(OSError):
            self._metrics.parent.mkdir(exist_ok=True)
            with self._metrics.open("a") as file:
                file.write(json.dumps(row) + "\n")

    def _survives(self, line: bytes, step: int) -> bool:
        try:
            row = json.loads(line)
        except ValueError:
            return False
        return bool(
            row["fit"] not in (self._fit, self._replaced) or row["step"] <= self._earlier_steps + step
        )


def has_diverged(logs: Mapping[str, Any]) -> bool:
    return isinstance(_json_numbers(logs).get("loss"), str)


def numbers(logs: Mapping[str, Any]) -> dict[str, float]:
    """Returns the finite ones."""
    return {name: value for name, value in _json_numbers(logs).items() if isinstance(value, float)}


def _json_numbers(logs: Mapping[str, Any]) -> dict[str, float | str]:
    """Gives NaN and infinities as text, so that a training that diverged does not end on an earlier score."""
    found: dict[str, float | str] = {}
    for name, value in logs.items():
        with contextlib.suppress(TypeError, ValueError):
            found[name] = json_number(float(value))
    return found


def batch_size_of(data: Any, given: int | None) -> int | None:
    """None where it cannot be known without reading the data."""
    if given or hasattr(data, "shape") or isinstance(data, list | tuple | dict):
        return given or _DEFAULT_BATCH_SIZE
    while data is not None:
        # tf.data offers no public way to ask.
        size = getattr(data, "_batch_size", getattr(data, "batch_size", None))
        if size is not None:
            with contextlib.suppress(TypeError, ValueError):
                return int(size)
        data = getattr(data, "_input_dataset", None)
    return None
