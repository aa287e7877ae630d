"""Progress reports: log lines, progress.json, metrics.jsonl and TensorBoard events."""

import json
import time
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from .checkpoints import Position
from .console import say
from .files import json_number, replacing, write_json

PROGRESS_SECONDS = 1.0
LINE_SECONDS = 5.0


class Reporter:
    """Only rank 0 has one."""

    def __init__(self, output: Path, start: Position, epochs: int, total_steps: int) -> None:
        self._output, self._epochs, self._total_steps = output, epochs, total_steps
        self._wrote_at = self._printed_at = time.monotonic()
        self._loss_sum = self._examples = 0.0
        self._loss: float | None = start.history[-1]["loss"] if start.history else None
        self._rate, self._has_diverged, self._first_step = 0.0, False, start.step
        self._has_validated = False
        self._rewind_metrics(start)
        self._events = EventFileWriter(str(output / "tensorboard"), flush_secs=5)
        # TensorBoard drops earlier events from this step on: those of work that a crash undid.
        restart = SessionLog(status=SessionLog.START)
        self._events.add_event(Event(wall_time=time.time(), step=start.step + 1, session_log=restart))
        self._write_progress(start)

    def steps_done(self, position: Position, loss_sum: float, examples: float) -> None:
        self._loss_sum += loss_sum
        self._examples += examples
        now = time.monotonic()
        if now - self._wrote_at < PROGRESS_SECONDS:
            return
        self._write_progress(position)
        if now - self._printed_at >= LINE_SECONDS:
            self._printed_at = now
            say(
                f"epoch {position.epoch + 1}/{self._epochs}  step {position.step}/{self._total_steps}  "
                f"loss {self._loss:.4f}  {self._rate:,.0f} examples/s"
            )

    def validation_begins(self, position: Position) -> None:
        """The first validation compiles, which must not look like a stall."""
        if not self._has_validated:
            self._has_validated = True
            self._write_progress(position, stepping=False)

    def epoch_done(self, row: dict[str, Any]) -> None:
        with (self._output / "metrics.jsonl").open("a") as file:
            file.write(json.dumps(row) + "\n")
        figures = {name: row[name] for name in ("loss", "accuracy", "val_loss", "val_accuracy")}
        figures = {name: value for name, value in figures.items() if value is not None}
        self._scalars(row["step"], {f"epoch/{name}": value for name, value in figures.items()})
        described = "  ".join(f"{name} {value:.4f}" for name, value in figures.items())
        say(f"epoch {row['epoch']}/{self._epochs}  step {row['step']}  {described}  {row['seconds']:.1f} s")
        self._printed_at = time.monotonic()

    def diverged(self, epoch: int, step: int, name: str, loss: float) -> None:
        """Ends the metrics on the loss that failed, so that the run does not keep its earlier score."""
        self._has_diverged = True
        if name == "loss":
            self._loss, self._examples = loss, 0.0
        with (self._output / "metrics.jsonl").open("a") as file:
            file.write(json.dumps({"epoch": epoch, "step": step, name: json_number(loss)}) + "\n")

    def close(self, position: Position) -> None:
        self._write_progress(position)
        self._events.close()

    def _write_progress(self, position: Position, stepping: bool = True) -> None:
        now = time.monotonic()
        if self._examples:
            self._loss, self._rate = self._loss_sum / self._examples, self._examples / (now - self._wrote_at)
            self._scalars(position.step, {"train/loss": self._loss, "train/examples_per_second": self._rate})
        self._wrote_at, self._loss_sum, self._examples = now, 0.0, 0.0
        progress = {
            "step": position.step,
            "total_steps": self._total_steps,
            "stepping": position.step > self._first_step and stepping,
            "epoch": min(position.epoch + 1, self._epochs),
            "epochs": self._epochs,
            "loss": self._loss and json_number(self._loss),
            "diverged": self._has_diverged,
            "examples_per_second": round(self._rate, 1),
        }
        write_json(self._output / "progress.json", progress, durable=False)

    def _scalars(self, step: int, values: dict[str, float]) -> None:
        summary = Summary(value=[Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()])
        self._events.add_event(Event(wall_time=time.time(), step=step, summary=summary))

    def _rewind_metrics(self, start: Position) -> None:
        """The checkpoint's history is the truth: the file may be ahead of it, cut short or missing."""
        path = self._output / "metrics.jsonl"
        content = "".join(json.dumps(row) + "\n" for row in start.history).encode()
        if not path.exists() or path.read_bytes() != content:
            with replacing(path, durable=False) as file:
                file.write(content)
