"""Follows one `fit` from inside, as its first callback.

Checkpoints are taken as an epoch or a batch begins. Being first, we then see the model and the script's own
callbacks at rest. It also lets Keras keep the end of a batch asynchronous, which matters on a GPU.
"""

import contextlib
import os
import signal
import time
from collections.abc import Iterator
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from . import checkpoint, feed
from .checkpoint import Checkpoint, Position
from .console import note, note_once
from .delivered import delivered_logs
from .kinds import is_keras
from .progress import Progress, has_diverged, numbers
from .ranks import Ranks
from .state import ModelState, steps_per_call

SAVING_SHARE = 0.05  # of the time, at most, for a model that is slow to save
AGREEMENT_SECONDS = 0.5
_BATCH_HOOKS = ("on_train_batch_begin", "on_train_batch_end")


def as_callback(keras: ModuleType, target: object) -> Any:
    """A callback of this Keras that calls the target's `on_` methods."""
    hooks = {name: staticmethod(getattr(target, name)) for name in dir(target) if name.startswith("on_")}
    callback = type("Trainrig", (keras.callbacks.Callback,), hooks)()
    callback.async_safe = callback._supports_tf_logs = True
    return callback


class Loop:
    def __init__(
        self,
        keras: ModuleType,
        live: ModelState,
        ranks: Ranks,
        progress: Progress | None,
        path: Path | None,
        every: float,
        initial_epoch: int,
        saved: Checkpoint | None,
    ) -> None:
        """With no `path` it saves nothing, and leaves SIGTERM alone."""
        self._keras, self._live, self._ranks, self._progress = keras, live, ranks, progress
        self._path, self._every, self._initial_epoch, self._saved = path, every, initial_epoch, saved
        self.callback = as_callback(keras, self)
        self.position = saved.position if saved else Position(initial_epoch)
        self._has_begun = self._has_validated = self._is_unsaved = False
        self._save_at = time.monotonic() + every
        self._logs: Any = self.position.logs
        self._batches_begun = self._batches_ended = self.position.batch
        self._steps_per_call = 1
        self._epoch_logs: dict[str, Any] | None = None
        self._metrics_before_validation: list[Any] | None = None
        self._skipping: contextlib.ExitStack | None = None
        self._profile: Any = None
        self._has_backup = any(is_keras(each, "BackupAndRestore") for each in live.callbacks)
        self._pid, self._handler = os.getpid(), signal.getsignal(signal.SIGTERM)
        self._signalled = self._signal_passed_on = False
        self._calls_to_agreement, self._agreed_at, self._agreed_calls = 0, time.monotonic(), 1

    def profile_into(self, output: Path) -> None:
        from .profiling import Profile

        self._profile = Profile.of(self._keras, self._live.model, output, capture=self._ranks.is_first)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        try:
            with self._live.continuing_csv_logs(self._saved) if self._saved else contextlib.nullcontext():
                yield
        finally:
            if self._skipping:
                self._skipping.close()
            if self._profile:
                self._profile.close()
            if signal.getsignal(signal.SIGTERM) == self._on_signal:
                signal.signal(signal.SIGTERM, self._handler or signal.SIG_DFL)
            if self._signalled:
                signal.raise_signal(signal.SIGTERM)

    def finish(self, save: bool) -> None:
        self._close_epoch(is_last=True)
        self._report(stepping=False)
        self._is_unsaved = True
        # A script's own handler may have answered SIGTERM with `stop_training`. That fit is not finished.
        if self._path and not self._signal_passed_on:
            self.position.finished = True
            if save:
                self._save()
            self._ranks.from_first(None)  # mpirun would end rank 0 along with a rank that left early

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if not self._has_begun:
            self._begin(epoch)
            return
        self._close_epoch()
        if self._path:
            self._live.note_epoch_start()
        if self._has_backup:  # Its backup must never be ahead of our checkpoint.
            self._save_at = 0.0
        self._checkpoint_if_due()

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self._skipping and batch < self.position.batch:
            if self._signalled:
                self._pass_signal_on()
            return
        self._stop_skipping()
        if self._profile:
            self._profile.next_step(self.callback.params)
        self.position.batch = batch
        if self._progress and self._progress.is_due():
            self._report()
        # At batch 0 nothing tells a resume that the script's `on_epoch_begin` has run already.
        if batch:
            self._checkpoint_if_due()
        self._batches_begun, self._is_unsaved = batch + self._steps_per_call, True

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        """Keras may call this late, from another thread."""
        if batch >= self._batches_ended:
            self._batches_ended, self._logs = batch + 1, logs or {}

    def on_test_begin(self, logs: Any = None) -> None:
        self._stop_skipping()
        if self._profile:
            self._profile.end_step()
        self.position.batch = max(self.position.batch, self._batches_begun)
        if self._path and self._ranks.is_first:
            self._metrics_before_validation = self._live.read_metrics()
        if not self._has_validated:
            self._has_validated = True
            self._report(stepping=False)  # The first validation compiles, which must not look like a stall.

    def on_test_batch_begin(self, batch: int, logs: Any = None) -> None:
        """Validation can outlast a notice."""
        if self._progress:
            self._progress.show_life()
        if self._signalled:
            self._save()
            if not self._ranks.are_several:
                self._pass_signal_on()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._stop_skipping()
        if self._profile:
            self._profile.end_step()
        self._epoch_logs = logs  # The other callbacks have yet to add to it.

    def _begin(self, epoch: int) -> None:
        """Every `on_train_begin` has run by now, and has reset its callback."""
        self._has_begun, position = True, self.position
        position.params, self._steps_per_call = dict(self.callback.params), steps_per_call(self._live.model)
        if epoch != position.epoch:  # BackupAndRestore has moved it
            position.epoch, position.step = epoch, (epoch - self._initial_epoch) * (self._epoch_steps or 0)
        if self._path:
            self._live.note_baseline()
        if self._saved:
            is_stream = feed.catch_up(self._live, self._saved)
            self._live.generators.restore_epoch_start(self._saved, is_stream)
        if self._path:
            self._handler = signal.signal(signal.SIGTERM, self._on_signal)
            self._live.note_epoch_start()
        if self._progress:
            self._progress.rewind(position.step + position.batch)
            self._report()
        if self._saved:
            position.fill(self._live.model.history)
            if self._live.fits(self._saved) or not position.batch:
                self._restore(self._saved)
            if position.batch:
                self._start_skipping(self._saved)

    def _restore(self, saved: Checkpoint) -> None:
        self._sync()
        self._live.restore(saved)

    def _sync(self) -> None:
        """On JAX, a callback that asks for its model has the state written back to the variables."""
        _ = self.callback.model

    def _start_skipping(self, saved: Checkpoint) -> None:
        """Keras cannot start inside an epoch, so the batches that were trained are read and dropped."""
        model, logs = self._live.model, self.position.logs
        reader = feed.Reader(self._live, saved, is_first=not saved.position.epochs)

        def drop(*arguments: Any) -> Any:
            if hasattr(batches := arguments[-1], "__next__"):  # PyTorch gets a list, already read
                reader.drop(batches)
            return (logs, arguments[0]) if len(arguments) == 2 else logs  # JAX also passes its state through

        self._skipping = contextlib.ExitStack()
        self._skipping.callback(setattr, model, "train_function", model.train_function)
        model.train_function = drop
        for callback in self._live.callbacks:
            for hook in _BATCH_HOOKS:
                # LambdaCallback keeps its hooks on the instance.
                if hook in vars(callback):
                    self._skipping.callback(setattr, callback, hook, vars(callback)[hook])
                else:
                    self._skipping.callback(vars(callback).pop, hook, None)
                setattr(callback, hook, lambda *_, **__: None)

    def _stop_skipping(self) -> None:
        if self._skipping and self._saved:
            self._skipping.close()
            self._skipping = None
            # This undoes the epoch's second `on_epoch_begin`, which may have lowered the rate again.
            self._restore(self._saved)
            self._live.generators.restore_after_skipping(self._saved)

    @property
    def _epoch_steps(self) -> int | None:
        steps: int | None = self.callback.params.get("steps")
        return steps

    def _close_epoch(self, is_last: bool = False) -> None:
        if (logs := self._epoch_logs) is None:
            return
        position, self._epoch_logs, self._metrics_before_validation = self.position, None, None
        position.epochs.append(position.epoch)
        for name, value in logs.items():
            position.history.setdefault(name, []).append(value)
        position.step += min(self._batches_ended, self._epoch_steps or self._batches_ended)
        if self._progress:
            delivered = delivered_logs(self._live.callbacks, position.history) if is_last else None
            self._progress.add_row(position.step, position.epoch, logs, delivered)
        position.epoch += 1
        position.batch = self._batches_begun = self._batches_ended = 0
        self._is_unsaved = True

    def _report(self, stepping: bool = True) -> None:
        if self._progress and self._has_begun:
            position, epochs = self.position, self.callback.params["epochs"]
            total = self._epoch_steps and self._epoch_steps * (epochs - self._initial_epoch)
            epoch = min(position.epoch, epochs - 1)
            self._progress.report(position.step + position.batch, total, epoch, epochs, self._logs, stepping)

    def _checkpoint_if_due(self) -> None:
        if not self._path:
            return
        stop = self._agree_to_stop() if self._ranks.are_several else self._signalled
        if stop or time.monotonic() >= self._save_at:
            self._save()
        if stop:
            self._ranks.from_first(None)
            self._pass_signal_on()

    def _agree_to_stop(self) -> bool:
        """All ranks ask at the same calls. Rank 0 spaces those so that they cost little."""
        self._calls_to_agreement -= 1
        if self._calls_to_agreement > 0:
            return False
        fitting = AGREEMENT_SECONDS * self._agreed_calls / max(time.monotonic() - self._agreed_at, 1e-6)
        proposal = max(1, min(int(fitting), 2 * self._agreed_calls)) if self._ranks.is_first else 0
        signals, self._agreed_calls = self._ranks.total(int(self._signalled), proposal)
        self._calls_to_agreement, self._agreed_at = self._agreed_calls, time.monotonic()
        return signals > 0

    def _save(self) -> None:
        if not (self._path and self._ranks.is_first and self._is_unsaved):
            return
        began, position = time.monotonic(), self.position
        self._sync()
        metrics = (self._metrics_before_validation or self._live.read_metrics()) if position.batch else []
        position.logs = dict.fromkeys(self._logs, float("nan")) | numbers(self._logs)
        is_sound = not has_diverged(self._logs) and self._live.has_finite_weights()
        if not is_sound:
            note_once("The loss or the weights are NaN or infinite, so the last good checkpoint is kept.")
        try:
            if is_sound or position.finished:
                path = self._path if is_sound else checkpoint.diverged_path(self._path)
                checkpoint.save(path, self._live.capture(position, metrics))
                self._is_unsaved = False
        except OSError as error:
            note(f"Cannot write a checkpoint to {self._path}: {error.strerror}. Training goes on.")
        now = time.monotonic()
        self._save_at = now + (self._every and max(self._every, (now - began) / SAVING_SHARE))

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() == self._pid:
            self._signalled = True
        else:  # a data loader's worker, forked with our handler
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    def _pass_signal_on(self) -> None:
        """The signal now does what it would have done without us. That is usually the end of the process."""
        if not self._is_unsaved:
            note(f"SIGTERM: saved in epoch {self.position.epoch + 1} after batch {self.position.batch}.")
        self._signalled, self._signal_passed_on = False, True
        signal.signal(signal.SIGTERM, self._handler or signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)
        signal.signal(signal.SIGTERM, self._on_signal)
