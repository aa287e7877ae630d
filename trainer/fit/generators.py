"""The random generators that a `fit` draws from, apart from those in the model's variables."""

import random
import sys
from typing import Any

import numpy as np

from .checkpoint import Checkpoint
from .values import Arrays, Encoder, restore

_SHARED_WITH_DATA = ("python", "numpy")


class Generators:
    """Data is read ahead of the training, so the generators that it uses go back to the epoch's start.

    Reading the epoch's trained batches again then brings them to where they were.
    """

    def __init__(self, of_data: list[Any], data_runs_python: bool, is_first_rank: bool) -> None:
        self._of_data = {f"data-{number}": each for number, each in enumerate(of_data)}
        self._ahead = {*self._of_data, *(_SHARED_WITH_DATA if data_runs_python else ())}
        self._is_first_rank, self._at_start = is_first_rank, _shared_states()

    def capture(self) -> tuple[dict[str, Any], Arrays]:
        encoder = Encoder()
        states = {name: encoder.encode(each) for name, each in (_global_generators() | self._of_data).items()}
        if torch := sys.modules.get("torch"):
            states["torch"] = encoder.encode(torch.get_rng_state().numpy())
        # Python's states are long tuples, and NumPy's arrays are copies, so later draws change neither.
        return states, encoder.arrays

    def has_drawn(self) -> bool:
        return _shared_states() != self._at_start

    def restore_epoch_start(self, saved: Checkpoint, is_stream: bool) -> None:
        """A stream was read again from its beginning, which has already moved what it draws from."""
        self._restore(saved, saved.header.generators_at_epoch_start, self._ahead if is_stream else set())
        self._move_other_ranks_on(saved)

    def restore_after_skipping(self, saved: Checkpoint) -> None:
        self._restore(saved, saved.header.generators, self._ahead)

    def restore_end(self, saved: Checkpoint) -> None:
        self._restore(saved, saved.header.generators, set())
        self._move_other_ranks_on(saved)

    def _restore(self, saved: Checkpoint, states: dict[str, Any], left_alone: set[str]) -> None:
        if not self._is_first_rank:
            return
        # These two are created on first use, which in Keras's case draws from Python's generator.
        if "keras" in states:
            sys.modules["keras.src.random.seed_generator"].global_seed_generator()
        if "tensorflow" in states:
            sys.modules["tensorflow"].random.get_global_generator()
        for name, generator in (_global_generators() | self._of_data).items():
            if name in states and name not in left_alone:
                restore(generator, states[name], saved.arrays)
        if "torch" in states and (torch := sys.modules.get("torch")):
            torch.set_rng_state(torch.from_numpy(restore(None, states["torch"], saved.arrays)))

    def _move_other_ranks_on(self, saved: Checkpoint) -> None:
        """Only rank 0's states are saved. The others must neither take those nor repeat their own draws."""
        if not self._is_first_rank and saved.header.has_drawn:
            random.seed(f"{random.random()} {saved.position.step + saved.position.batch}")
            np.random.seed([np.random.randint(2**31), random.getrandbits(32)])


def _global_generators() -> dict[str, Any]:
    found = {"python": vars(random)["_inst"], "numpy": vars(np.random.mtrand)["_rand"]}
    if context := sys.modules.get("tensorflow.python.eager.context"):
        found["eager operations"] = getattr(context.context(), "_rng", None)
        found["tensorflow"] = sys.modules["tensorflow.python.ops.stateful_random_ops"].global_generator
    if state := sys.modules.get("keras.src.backend.common.global_state"):
        found["keras"] = state.get_global_attribute("global_seed_generator")
    return {name: generator for name, generator in found.items() if generator is not None}


def _shared_states() -> object:
    return random.getstate(), Encoder().encode(np.random.get_state(legacy=False))
