"""The settings of Keras's objects, apart from what Keras changes in them as it trains."""

import contextlib
import inspect
import warnings
from typing import Any

import numpy as np

from .arrays import digest_of_array
from .kinds import is_keras, is_own_class, is_variable, own_attribute_names
from .values import read_variable, variables_of

KERAS_KINDS = (
    "Layer",
    "Operation",
    "Metric",
    "Loss",
    "Optimizer",
    "BaseOptimizer",
    "Initializer",
    "Callback",
)
_BOOKKEEPING = frozenset(
    {"name", "built", "history", "optimizer", "compiled", "compiled_loss", "compiled_metrics", "input_spec"}
    | {"inputs", "outputs", "input_names", "output_names", "build", "call", "quantize", "params", "model"}
    | {"stop_training", "stop_evaluating", "stop_predicting", "jit_compile", "steps_per_execution", "_model"}
    | {"train_function", "train_tf_function", "test_function", "predict_function", "update_state", "result"}
)
# These callbacks only write files or the screen.
_OBSERVERS = ("CSVLogger", "TensorBoard", "ProgbarLogger", "History", "ModelCheckpoint", "BackupAndRestore")


def settings_of(value: Any) -> list[Any]:
    if is_keras(value, "Initializer") and not is_own_class(type(value)):
        return [value.get_config()]  # Its attributes hold a seed even if the script gave none.
    if is_keras(value, "Callback"):
        names = {*own_attributes(value), *_callback_settings(value)}
    else:
        public = {name for name in vars(value) if not name.startswith("_")}
        names = {*own_attributes(value), *public - ({"loss"} if is_keras(value, "Model") else set())}
    settings: list[Any] = [{name: vars(value)[name] for name in sorted(names - _BOOKKEEPING)}]
    if "min_delta" in names:  # Keras 3 flips its sign on first use.
        settings[0]["min_delta"] = abs(value.min_delta)
    if is_keras(value, "Layer"):
        settings += _layer_settings(value)
    elif is_keras(value, "Optimizer", "BaseOptimizer"):
        private = ("_learning_rate", "_exclude_from_weight_decay_pattern", "_optimizer")
        settings += [getattr(value, name, None) for name in private]
    elif is_keras(value, "Loss", "Metric"):
        settings += [getattr(value, name, None) for name in ("_fn", "_fn_kwargs")]
    return settings


def own_attributes(value: Any) -> list[str]:
    """Returns the attributes that the script's own subclass uses."""
    return sorted((vars(value).keys() & own_attribute_names(type(value))) - _BOOKKEEPING)


def is_observer(callback: Any) -> bool:
    return is_keras(callback, *_OBSERVERS) and not is_own_class(type(callback))


def optimizers_of(model: Any) -> list[Any]:
    """Also finds those that a GAN keeps in attributes of its own."""
    candidates = [getattr(model, "optimizer", None), *vars(model).values()]
    return list({id(each): each for each in candidates if hasattr(type(each), "apply_gradients")}.values())


def model_variables(model: Any) -> list[Any]:
    """Returns the variables of the model and its optimizers, in the order that a checkpoint has them."""
    found = variables_of(model)
    for optimizer in optimizers_of(model):
        found += [*variables_of(optimizer), getattr(optimizer, "learning_rate", None)]
    return _numeric(found)


def metric_variables(model: Any) -> list[Any]:
    return _numeric([variable for metric in model.metrics for variable in metric.variables])


def _numeric(candidates: list[Any]) -> list[Any]:
    unique = {id(each): each for each in candidates if is_variable(each)}
    return [variable for variable in unique.values() if "string" not in str(variable.dtype)]


def starting_weights(model: Any) -> list[str]:
    """Digests each weight, unless it is a fresh draw from an initialiser that the script did not seed.

    A script that skips finished work reaches the same `fit` with other draws.
    """
    digests = {}
    for layer in model._flatten_layers():
        drawn = [each for each in vars(layer).values() if _is_unseeded_initialiser(each)]
        for weight in _own_weights(layer):
            if hasattr(weight, "numpy") and "string" not in str(weight.dtype):
                array = read_variable(weight)
                is_fresh = any(_draws(initialiser, weight, array) for initialiser in drawn)
                digests[id(weight)] = "fresh" if is_fresh else digest_of_array(array)
    return list(digests.values())


def _own_weights(layer: Any) -> list[Any]:
    if hasattr(layer, "_trainable_variables"):
        return [*layer._trainable_variables, *layer._non_trainable_variables]
    return [*layer._trainable_weights, *layer._non_trainable_weights]  # tf-keras


def _is_unseeded_initialiser(value: Any) -> bool:
    # Keras picks a seed for it, and then always draws the same numbers.
    return is_keras(value, "Initializer") and getattr(value, "_init_seed", getattr(value, "seed", 0)) is None


def _draws(initialiser: Any, weight: Any, array: Any) -> bool:
    # It may be meant for a weight of another shape, and tf-keras warns when it is called twice.
    with contextlib.suppress(Exception), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        drawn = initialiser(tuple(weight.shape), weight.dtype)
        return bool(np.array_equal(drawn.cpu() if hasattr(drawn, "detach") else drawn, array))
    return False


def _callback_settings(callback: Any) -> set[str]:
    """Returns the attributes that are named like an argument of a constructor, and hooks set from outside."""
    kinds = [kind for kind in type(callback).__mro__ if "__init__" in vars(kind)]
    arguments = {name for kind in kinds for name in inspect.signature(vars(kind)["__init__"]).parameters}
    return {name for name in vars(callback) if name in arguments - {"verbose"} or name.startswith("on_")}


def _layer_settings(layer: Any) -> list[Any]:
    inner = list(layer._flatten_layers(include_self=False, recursive=False))
    settings = [layer.trainable, layer.dtype_policy.name, layer.activity_regularizer, inner]
    weights = getattr(layer, "_trainable_variables", ())
    settings += [(each.trainable, each.regularizer, each.constraint) for each in weights]
    if not is_keras(layer, "Model") and not is_own_class(type(layer)):
        with contextlib.suppress(Exception):  # A layer need not be serialisable.
            config = layer.get_config()
            settings.append({key: config[key] for key in config if key != "name" and _is_flat(config[key])})
    if hasattr(layer, "get_vocabulary"):
        settings.append(layer.get_vocabulary())
    for nodes in getattr(layer, "_nodes_by_depth", {}).values():
        settings += map(_wiring, nodes)
    return settings


def _is_flat(value: Any) -> bool:
    return all(map(_is_flat, value)) if isinstance(value, list | tuple) else not isinstance(value, dict)


def _wiring(node: Any) -> tuple[Any, ...]:
    if hasattr(node, "arguments"):
        return node.operation, node.arguments.args, node.arguments.kwargs, node.outputs
    return node.layer, node.call_args, node.call_kwargs, node.outputs  # tf-keras
