"""The processes that run one `fit` together."""

import os
import sys
from dataclasses import dataclass
from typing import Any, TypeVar

from ..cluster import launched_as

T = TypeVar("T")


def uses_horovod(model: Any, callbacks: list[Any]) -> bool:
    # Horovod's optimizer takes the name of the class that it wraps.
    is_distributed = hasattr(getattr(model, "optimizer", None), "register_local_var")
    return is_distributed or any(type(each).__module__.startswith("horovod.") for each in callbacks)


@dataclass(frozen=True)
class Ranks:
    rank: int
    size: int
    horovod: Any = None

    @classmethod
    def of(cls, model: Any, callbacks: list[Any]) -> "Ranks":
        if (horovod := sys.modules.get("horovod.tensorflow")) and uses_horovod(model, callbacks):
            return cls(horovod.rank(), horovod.size(), horovod)
        # A script may set TF_CONFIG itself, with roles that the trainer does not know.
        size = int(os.environ.get("TRAINRIG_WORLD_SIZE") or launched_as().world)
        return cls(int(os.environ.get("TRAINRIG_RANK") or launched_as().rank), size)

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    @property
    def can_agree(self) -> bool:
        return self.size == 1 or self.horovod is not None

    @property
    def are_several(self) -> bool:
        return self.size > 1 and self.horovod is not None

    def from_first(self, value: T) -> T:
        if not self.are_several:
            return value
        received: T = self.horovod.broadcast_object(value, root_rank=0, name="trainrig.broadcast")
        return received

    def from_all(self, value: T) -> list[T]:
        if not self.are_several:
            return [value]
        return list(self.horovod.allgather_object(value, name="trainrig.gather"))

    def total(self, *numbers: int) -> list[int]:
        import tensorflow as tf

        with tf.device("CPU"):
            summed = self.horovod.allreduce(tf.constant(numbers), op=self.horovod.Sum, name="trainrig.total")
        return [int(number) for number in summed.numpy()]
