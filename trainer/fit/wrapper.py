"""One call of `fit`: work out which it is, then skip it, resume it or start it."""

import functools
import inspect
import multiprocessing
import os
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from . import feed, seeds, settings
from .checkpoint import Checkpoint
from .console import note, note_once
from .loop import Loop
from .plan import Plan, plan_fit, without_restoring
from .progress import Progress, batch_size_of
from .ranks import Ranks
from .state import ModelState, OtherVariables

CHECKPOINT_SECONDS = 60.0
# A script that calls `fit` thousands of times must not leave a checkpoint for each.
ALWAYS_SAVED_FITS, SHORTEST_SAVED_SECONDS = 10, 1.0


@dataclass
class _Process:
    fits: int = 0
    steps: int = 0
    is_fitting: bool = False
    has_trained: bool = False


@dataclass(frozen=True)
class _Call:
    keras: ModuleType
    train: Callable[..., Any]
    arguments: dict[str, Any]
    ranks: Ranks
    plan: Plan
    live: ModelState


_process = _Process()


def wrap(keras: ModuleType) -> None:
    original = keras.Model.fit
    signature = inspect.signature(original)
    if settings.is_automatic():
        settings.prepare(keras)

    @functools.wraps(original)
    def fit(model: Any, *positional: Any, **named: Any) -> Any:
        bound = signature.bind(model, *positional, **named)
        bound.apply_defaults()
        arguments = dict(list(bound.arguments.items())[1:])
        given = arguments["callbacks"]
        is_ready_made = isinstance(given, keras.callbacks.CallbackList)
        callbacks = given.callbacks if is_ready_made else _flatten(given)
        requests = [each.trainrig_every for each in callbacks if hasattr(each, "trainrig_every")]
        if _process.is_fitting or not (requests or settings.is_automatic()):
            return original(model, *positional, **named)
        # Workers take their tasks in no fixed order, so a checkpoint could reach the wrong one.
        is_worker = multiprocessing.parent_process() or threading.current_thread() != threading.main_thread()
        if is_worker or is_ready_made:
            note_once(f"`fit` {'in a worker' if is_worker else 'with a CallbackList'} gets no checkpoints.")
            return original(model, *positional, **named)
        arguments["callbacks"] = callbacks
        train = functools.partial(original, model)
        _process.is_fitting = True
        try:
            if settings.in_trial():
                from .tuning import serve

                serve(keras, model, train, arguments)
            with seeds.fitting():
                return _fit(keras, model, train, arguments, _interval(requests))
        finally:
            _process.is_fitting = False

    keras.Model.fit = fit


def _fit(
    keras: ModuleType, model: Any, train: Callable[..., Any], arguments: dict[str, Any], every: float
) -> Any:
    _process.fits += 1
    title, callbacks = f"Fit {_process.fits}", arguments["callbacks"]
    if _process.fits == 1:
        settings.apply_tuned(model)
        if seeds.is_seeded():
            note(f"What the script does not seed follows from TRAINRIG_SEED={seeds.run_seed()}.")
    ranks = Ranks.of(model, callbacks)
    plan = plan_fit(title, model, arguments, ranks, sys._getframe(2), _process.has_trained)
    call = _Call(keras, train, arguments, ranks, plan, ModelState(model, callbacks, plan, ranks.is_first))
    if plan.saved:
        try:
            return _resume(call, title, plan.saved, every)
        except OtherVariables:
            note(f"{title}'s checkpoint is of a model with other variables, so it starts from the beginning.")
    return _train(call, None, every)


def _resume(call: _Call, title: str, saved: Checkpoint, every: float) -> Any:
    position, model = saved.position, call.live.model
    seeds.note_restored(position.step + position.batch)
    if not position.finished:
        place = f" after batch {position.batch}" if position.batch else ""
        note(f"{title} resumes in epoch {position.epoch + 1}{place}.")
        feed.build_if_catching_up_cannot(call.live, saved, call.train, call.arguments)
        return _train(call, saved, every)
    feed.pass_over(call.keras, call.live, saved, call.train, call.arguments)
    call.live.restore(saved)
    call.live.generators.restore_end(saved)
    note(f"{title} had finished. Its weights, optimizer and history are restored.")
    _process.steps += position.step
    model.history = history = call.keras.callbacks.History()
    history.set_model(model)
    history.set_params(position.params)
    position.fill(history)
    return history


def _train(call: _Call, saved: Checkpoint | None, every: float) -> Any:
    arguments, ranks, plan, began = call.arguments, call.ranks, call.plan, time.monotonic()
    _process.has_trained, progress, output = True, None, Path(os.environ["TRAINRIG_OUTPUT"])
    if ranks.is_first:
        size = batch_size_of(arguments["x"], arguments["batch_size"])
        progress = Progress(output, plan.name, plan.replaced, _process.steps, size and size * ranks.size)
    loop = Loop(call.keras, call.live, ranks, progress, plan.path, every, arguments["initial_epoch"], saved)
    if _process.fits == 1 and os.environ.get("TRAINRIG_KERAS_PROFILE"):
        loop.profile_into(output)
    first_epoch = saved.position.epoch if saved else arguments["initial_epoch"]
    callbacks = arguments["callbacks"]
    feed.pay_skipped_batches(arguments["x"])
    with loop.running(), without_restoring(callbacks if plan.overrides_backup else []):
        history = call.train(
            **arguments | {"callbacks": [loop.callback, *callbacks], "initial_epoch": first_epoch}
        )
        is_brief = _process.fits > ALWAYS_SAVED_FITS and time.monotonic() - began < SHORTEST_SAVED_SECONDS
        loop.finish(save=not is_brief or bool(saved))
    _process.steps += loop.position.step
    return history


def _flatten(callbacks: Any) -> list[Any]:
    if isinstance(callbacks, dict):
        callbacks = [callbacks[key] for key in sorted(callbacks)]
    if isinstance(callbacks, list | tuple):
        return [one for each in callbacks for one in _flatten(each)]
    return [] if callbacks is None else [callbacks]


def _interval(requests: list[float | None]) -> float:
    if requests and requests[0] is not None:
        return requests[0]
    text = os.environ.get("TRAINRIG_KERAS_EVERY") or CHECKPOINT_SECONDS
    try:
        return float(text)
    except ValueError:
        raise ValueError(f"TRAINRIG_KERAS_EVERY is {text!r}; it must be a number of seconds.") from None
