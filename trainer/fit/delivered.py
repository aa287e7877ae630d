"""Which epoch's weights a `fit` delivers, where a callback keeps the best ones."""

from collections.abc import Mapping
from typing import Any


def delivered_logs(callbacks: list[Any], history: Mapping[str, list[Any]]) -> dict[str, Any] | None:
    """Returns the logs of that epoch, or None if it is the last.

    Weights that were put back into the model count before those in a best-only checkpoint.
    """
    restoring = [each for each in callbacks if getattr(each, "best_weights", None) is not None]
    saving = [each for each in callbacks if getattr(each, "save_best_only", False)]
    epochs = max(map(len, history.values()), default=0)
    for callback in (*reversed(restoring), *saving):
        monitor, best = getattr(callback, "monitor", None), getattr(callback, "best", None)
        for name in [monitor] if isinstance(monitor, str) else history:
            values = history.get(name, [])
            found = [i for i, value in enumerate(values) if isinstance(value, float) and value == best]
            if found:
                # With `validation_freq`, the lists of training and validation have other lengths.
                logs = {key: each[found[0]] for key, each in history.items() if len(each) == len(values)}
                return None if found[0] == epochs - 1 else logs
    return None
