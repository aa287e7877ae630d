"""Brings the data of a resumed `fit` to where it was, and creates the model's variables on the way."""

import contextlib
import itertools
import os
import sys
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from .checkpoint import Checkpoint
from .console import note
from .kinds import is_a
from .pipelines import has_cache
from .state import ModelState, steps_per_call

_DATA_ARGUMENTS = ("x", "y", "batch_size", "class_weight", "sample_weight")
_ARRAY_ADAPTER = "TensorLikeDataAdapter"
_LAZY_TRAINER = "keras.src.backend.tensorflow.trainer"
#: For each of the script's iterators, the batches that a finished `fit` would have taken from it.
_skipped: dict[Iterator[Any], int] = {}


class _CaughtUp(Exception):
    pass


class Reader:
    """Reads and drops batches that were trained in an earlier attempt."""

    def __init__(self, live: ModelState, saved: Checkpoint, is_first: bool = True) -> None:
        self._train, self._steps = live.model.train_function, steps_per_call(live.model)
        # Keras 3 on TensorFlow creates variables and metrics in the first step, and the others before it.
        is_lazy = any(kind.__module__ == _LAZY_TRAINER for kind in type(live.model).__mro__)
        self.must_build = is_lazy and is_first and not (saved.position.finished and live.fits(saved))

    def drop(self, batches: Iterator[Any]) -> None:
        if self.must_build:
            self.must_build = False
            self._train(batches)  # The checkpoint then overwrites what this step did.
            return
        next(batches)
        for _ in range(self._steps - 1):
            next(batches, None)


def catch_up(live: ModelState, saved: Checkpoint, may_read: bool = True) -> bool:
    """Called from a callback, it passes over the finished epochs. Returns whether it had to read them.

    Keras's own iterator does the work, so data is reshuffled, and told of each epoch, as it was before.
    It reads only a stream that runs on from one epoch into the next, and the epoch that filled a cache.
    """
    if not saved.position.epochs:
        return False
    may_read = may_read and _may_reread()
    position, reader, variables = saved.position, Reader(live, saved), _variables_of_fit()
    if not _has_epoch_iterator(live.model):
        adapter = variables["data_handler"]._adapter
        is_stream = may_read and not (adapter.should_recreate_iterator() or is_a(adapter, _ARRAY_ADAPTER))
        if is_stream and "iterator" in variables:
            _note_reading(position.step)
            _advance(variables["iterator"], position.step)
        return is_stream
    epochs = variables["epoch_iterator"]
    if is_stream := may_read and _is_stream(epochs):
        _note_reading(position.step)
    length = position.step // len(position.epochs)
    is_cached = _may_reread() and has_cache(variables["x"])
    for number in range(len(position.epochs)):
        with epochs.catch_stop_iteration():
            for begin, *_, batches in epochs._enumerate_iterator():
                if is_stream or reader.must_build or (is_cached and not number):
                    reader.drop(batches)
                elif begin >= length:  # Data of unknown length ended here.
                    raise StopIteration
    return is_stream


def pass_over(
    keras: ModuleType,
    live: ModelState,
    saved: Checkpoint,
    train: Callable[..., Any],
    arguments: dict[str, Any],
) -> None:
    """Leaves the data as a finished `fit` did, for the next one that uses it."""
    data = arguments["x"]
    if isinstance(data, Iterator):
        _skipped[data] = _skipped.get(data, 0) + saved.position.step
    has_no_state = isinstance(data, Iterator | list | tuple | dict) or hasattr(data, "shape")
    if live.fits(saved) and (has_no_state or not _has_epoch_iterator(live.model)):
        return
    if not _has_epoch_iterator(live.model):
        build_if_catching_up_cannot(live, saved, train, arguments)
        return

    def on_train_begin(logs: Any = None) -> None:
        catch_up(live, saved, may_read=False)
        raise _CaughtUp

    callback = keras.callbacks.LambdaCallback(on_train_begin=on_train_begin)
    with contextlib.suppress(_CaughtUp):
        train(**arguments | {"callbacks": [callback], "verbose": 0})


def pay_skipped_batches(data: Any) -> None:
    """Advances an iterator past the finished fits, now that another one trains on it."""
    if isinstance(data, Iterator) and (count := _skipped.pop(data, 0)) and _may_reread():
        _note_reading(count)
        _advance(data, count)


def build_if_catching_up_cannot(
    live: ModelState, saved: Checkpoint, train: Callable[..., Any], arguments: dict[str, Any]
) -> None:
    """Under tf-keras, a `fit` of one step creates the variables. The checkpoint overwrites what it did."""
    if not _has_epoch_iterator(live.model):
        train(**{key: arguments[key] for key in _DATA_ARGUMENTS}, steps_per_epoch=1, shuffle=False, verbose=0)


def _has_epoch_iterator(model: Any) -> bool:
    module = sys.modules.get("keras.src.trainers.epoch_iterator")
    return (
        module is not None and is_a(model, "Trainer") and hasattr(module.EpochIterator, "_enumerate_iterator")
    )


def _variables_of_fit() -> dict[str, Any]:
    """Keras gives a callback no other way to the iterator."""
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "fit")
    return next(frames).f_locals


def _is_stream(epochs: Any) -> bool:
    if is_a(epochs.data_adapter, "GeneratorDataAdapter"):
        return True
    length = epochs.data_adapter.num_batches
    return bool(epochs.steps_per_epoch) and not (length and epochs.steps_per_epoch >= length)


def _may_reread() -> bool:
    return os.environ.get("TRAINRIG_KERAS_REREAD") != "0"


def _advance(batches: Iterator[Any], count: int) -> None:
    deque(itertools.islice(batches, count), maxlen=0)


def _note_reading(count: int) -> None:
    note(f"Reading past the {count:,} batches that were trained before.")
