"""Which training a call of `fit` is: where it is called, and what it trains, how and on what."""

import ast
import functools
import linecache
import os
import traceback
import weakref
from collections import Counter
from dataclasses import dataclass
from types import FrameType, GeneratorType
from typing import Any

from . import seeds
from .arrays import digest_of_rows, is_array
from .describe import CallbackDescription, DataDescription, Description, Place
from .kinds import is_a, is_variable
from .layers import is_observer, metric_variables, model_variables, optimizers_of, starting_weights
from .process import claim_name, portable, short_digest
from .values import read_variable

DATA_FACTS = ("data", "validation data")
_COMPILED = ("loss", "loss_weights", "metrics", "weighted_metrics")
_NOT_SETTINGS = ("x", "y", "sample_weight", "validation_data", "callbacks", "verbose")
_seen: Counter[str] = Counter()
# A generator is read ahead by an unknown number of batches, so only its first description can be repeated.
_generators: "weakref.WeakKeyDictionary[Any, tuple[str, list[Any]]]" = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Training:
    #: A digest for each aspect, under the word that the log uses for it.
    facts: dict[str, str]
    #: Where the model's and the callbacks' own code can keep state.
    places: list[Place]
    #: The random generators that the data draws from.
    data_generators: list[Any]
    data_runs_python: bool


def describe_training(model: Any, arguments: dict[str, Any]) -> Training:
    """Raises `Unknown` if the data cannot be recognised."""
    known = {id(each) for each in (*model_variables(model), *metric_variables(model))}
    built = Description(known)
    facts = {"model": built.of(model)}
    known |= {id(layer) for layer in model._flatten_layers()}
    compiled, config = Description(known), getattr(getattr(model, "_compile_config", None), "config", {})
    optimizers = optimizers_of(model)
    progress = [read_variable(v) for each in optimizers for v in _counters(each)]
    facts["compilation"] = compiled.of([optimizers, progress, [config.get(name) for name in _COMPILED]])
    facts["starting weights"] = short_digest(starting_weights(model))
    facts["seed"] = str(seeds.scripts_own_seed())
    settings = {name: value for name, value in arguments.items() if name not in _NOT_SETTINGS}
    facts["arguments"] = Description(known).of(settings)
    known |= {id(each) for each in optimizers}
    called = CallbackDescription(known)
    active = [each for each in arguments["callbacks"] if not is_observer(each)]
    facts["callbacks"] = called.of(active)
    data, validation = DataDescription(known), arguments["validation_data"]
    split = arguments["validation_split"] if validation is None else 0.0
    facts["data"] = _digest_of_data(data, [arguments[name] for name in ("x", "y", "sample_weight")], split)
    runs_python = data.runs_python
    facts["validation data"] = _digest_of_data(DataDescription(known), validation, 0.0)
    return Training(facts, built.places + compiled.places + called.places, data.generators, runs_python)


def _counters(optimizer: Any) -> list[Any]:
    return list(
        filter(is_variable, (getattr(optimizer, name, None) for name in ("iterations", "learning_rate")))
    )


def _digest_of_data(description: DataDescription, data: Any, split: float) -> str:
    parts = [each for each in _leaves(data) if each is not None]
    are_dense = all(is_array(each) and not is_a(each, "SparseTensor", "RaggedTensor") for each in parts)
    if are_dense and len({tuple(each.shape)[:1] for each in parts}) == 1:
        return short_digest([_layout(data), digest_of_rows(parts, split or 0.0)])
    description.runs_python = len(parts) == 1 and not is_a(parts[0], "DatasetV2")
    if len(parts) == 1 and isinstance(source := parts[0], GeneratorType):
        if source not in _generators:
            _generators[source] = description.of(source), description.generators
        digest, description.generators = _generators[source]
        return digest
    return description.of(data)


def _leaves(data: Any) -> list[Any]:
    if isinstance(data, dict):
        data = [data[key] for key in sorted(data)]
    return [leaf for each in data for leaf in _leaves(each)] if isinstance(data, list | tuple) else [data]


def _layout(data: Any) -> object:
    if isinstance(data, dict):
        return [(key, _layout(data[key])) for key in sorted(data)]
    return list(map(_layout, data)) if isinstance(data, list | tuple) else data is None


def place_of_call(caller: FrameType) -> list[object]:
    """Returns the command, the calling line and the variables of the loops around it.

    A count alone would be wrong for a script that skips what it has done, such as finished folds.
    """
    line = linecache.getline(caller.f_code.co_filename, caller.f_lineno).strip()
    loops = [_loop_values(frame, number) for frame, number in traceback.walk_stack(caller)]
    return [_command_name(), line, *filter(None, loops)]


def name_of_call(place: list[object], facts: dict[str, str]) -> str:
    """Returns a name that is the same in each attempt, and that no other call has."""
    return _counted(f"{short_digest(place)}-{short_digest(sorted(facts.items()))}")


def name_in_format_1(place: list[object], model: Any, arguments: dict[str, Any], is_horovod: bool) -> str:
    optimizer = getattr(model, "optimizer", None)
    rate = getattr(optimizer, "learning_rate", None)
    text = f"{float(rate.numpy()):.6g}" if rate is not None and is_variable(rate) and not is_horovod else None
    classes = [type(model).__name__, type(optimizer).__name__]
    return _counted(short_digest([*place, arguments["initial_epoch"], arguments["epochs"], *classes, text]))


def _counted(name: str) -> str:
    _seen[name] += 1
    return f"{name}-{_seen[name]}"


def _loop_values(frame: FrameType, line: int) -> list[object]:
    """The variables of the `for` loops around that line."""
    loops = _loops(frame.f_code.co_filename)
    return [_plain(frame.f_locals.get(name)) for first, last, name in loops if first <= line <= last]


@functools.cache
def _loops(file: str) -> list[tuple[int, int, str]]:
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):
        return []
    return [
        (node.lineno, node.end_lineno or node.lineno, name.id)
        for node in ast.walk(tree)
        if isinstance(node, ast.For | ast.ListComp | ast.DictComp | ast.GeneratorExp)
        for loop in ([node] if isinstance(node, ast.For) else node.generators)
        for name in ast.walk(loop.target)
        if isinstance(name, ast.Name)
    ]


def _plain(value: Any) -> object:
    """Numbers and text only. An array may be shuffled anew in each attempt, and an object has an address."""
    if isinstance(value, dict):
        return [_plain(item) for item in value.items()]
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    is_plain = isinstance(value, int | float | str | os.PathLike) or getattr(value, "shape", None) == ()
    return portable(str(value)) if is_plain else None


@functools.cache
def _command_name() -> str:
    return claim_name("keras")
