"""Makes what a script draws without a seed the same in every attempt of its run.

Each library is seeded as it is imported, so a seed that the script sets comes later and wins.
"""

import contextlib
import os
import random
import sys
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from .process import claim_name, short_digest

_LARGEST = 2**31 - 1
# TensorFlow keeps a kernel for each seed that an eager operation was given.
_SEEDED_OPERATIONS = 10_000


@dataclass
class _Seeds:
    process: str | None = None
    numpy_generators: int = 0
    tensorflow_operations: int = 0
    restored_steps: int = 0
    is_fitting: bool = False


_seeds = _Seeds()


def run_seed() -> str:
    """Returns the seed from which those of all the run's ranks and processes are derived."""
    run = os.environ.get("TRAINRIG_RUN") or os.environ["TRAINRIG_OUTPUT"]
    return os.environ.get("TRAINRIG_SEED") or str(_number(run))


def is_seeded() -> bool:
    return _seeds.process is not None


def seed_python() -> None:
    """Seeds this process, unless it is a data loader's worker, which must not repeat its earlier draws."""
    if "--multiprocessing-fork" in sys.argv or run_seed().lower() == "none":
        return
    ranks = [os.environ.get(name, "0") for name in ("TRAINRIG_RANK", "LOCAL_RANK")]
    with contextlib.suppress(OSError):  # A full disk must not stop every Python program from starting.
        _seeds.process = f"{run_seed()} {claim_name('seeds', *ranks)}"
        random.seed(_seeds.process)
        os.register_at_fork(after_in_child=lambda: setattr(_seeds, "process", None))


def seed_numpy(module: ModuleType) -> None:
    """Seeds `numpy.random`, and each generator that is later created without a seed."""
    if not is_seeded():
        return
    module.seed(_number(_seeds.process, "numpy"))
    entropy = module.bit_generator.randbits

    def randbits(count: int) -> int:
        if not is_seeded() or _seeds.is_fitting:
            return int(entropy(count))
        _seeds.numpy_generators += 1
        seed = f"{_seeds.process} {_seeds.numpy_generators} {_trials_so_far()}"
        return random.Random(seed).getrandbits(count)

    module.bit_generator.randbits = randbits


def _trials_so_far() -> int:
    """Counts the trials of an Optuna study whose sampler asks for a generator.

    A study that is loaded from storage would otherwise propose its first trials again.
    """
    for frame, _ in traceback.walk_stack(sys._getframe()):
        is_sampler = frame.f_globals.get("__name__", "").startswith("optuna.samplers")
        if is_sampler and (study := frame.f_locals.get("study")):
            return len(study.get_trials(deepcopy=False))
    return 0


def seed_tensorflow(module: ModuleType) -> None:
    """Takes over the function from which each of TensorFlow's random operations gets its seeds.

    A global seed would change the training: `Dataset.map` would draw the same numbers in every epoch.
    """
    original = module.get_seed

    def get_seed(given: Any) -> tuple[Any, Any]:
        first, second = original(given)
        if not module.context.executing_eagerly():
            # A kernel's generator cannot be saved, so a resumed training moves to another stream.
            if _seeds.is_fitting and _seeds.restored_steps and isinstance(second, int):
                return first, _number(second, _seeds.restored_steps)
        elif first is None and is_seeded() and not _seeds.is_fitting:
            _seeds.tensorflow_operations += 1
            if _seeds.tensorflow_operations <= _SEEDED_OPERATIONS:
                return _number(_seeds.process, "tensorflow"), _seeds.tensorflow_operations
        return first, second

    module.get_seed = get_seed  # type: ignore[attr-defined]


@contextlib.contextmanager
def fitting() -> Iterator[None]:
    """Inside `fit`, new generators stay unseeded, so a resume neither repeats nor shifts their draws."""
    _seeds.is_fitting = True
    try:
        yield
    finally:
        _seeds.is_fitting = False


def note_restored(steps: int) -> None:
    _seeds.restored_steps += steps


def scripts_own_seed() -> int | None:
    """Returns what the script gave to `keras.utils.set_random_seed` or `tf.random.set_seed`."""
    if context := sys.modules.get("tensorflow.python.eager.context"):
        seed: int | None = context.global_seed()
        return seed
    utilities = sys.modules.get("keras.src.utils.rng_utils")
    return utilities.get_random_seed() if utilities and hasattr(utilities, "get_random_seed") else None


def is_repeatable_by_itself() -> bool:
    """Whether the script would have drawn the same numbers without our seeds."""
    return scripts_own_seed() is not None and not _seeds.numpy_generators


def _number(*facts: object) -> int:
    return 1 + int(short_digest(facts), 16) % (_LARGEST - 1)
