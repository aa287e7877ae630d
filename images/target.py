"""The machine that a stack is for."""

from __future__ import annotations

from dataclasses import dataclass

from trainrig.images import matrix
from trainrig.images.errors import StackError
from trainrig.inventories.errors import did_you_mean
from trainrig.inventories.vocabulary import Accelerator, HostFacts


@dataclass(frozen=True)
class Target:
    facts: HostFacts
    accelerator: Accelerator | None = None
    """What was paid for. On users' own machines it is None, and `facts.gpus` tells."""
    user_space: bool = False
    region: str | None = None
    has_deadline: bool = False
    """It was started with trainrig's boot script, so set-up first proves that the deadline will end it."""
    may_change_driver: bool = False
    """The user's yes, for a machine of their own."""

    @property
    def rented(self) -> bool:
        return self.has_deadline or self.accelerator is not None

    @property
    def platform(self) -> tuple[str, str]:
        """System and processor, with one spelling for Arm."""
        return self.facts.system, self.facts.arch.replace("aarch64", "arm64")


def expected_target(accelerator: Accelerator | None, ubuntu: str, region: str | None = None) -> Target:
    """What a machine will say about itself once it is rented."""
    if ubuntu not in matrix.UBUNTU_PYTHON:
        raise StackError(f"Ubuntu {ubuntu} is not supported.", did_you_mean(ubuntu, matrix.UBUNTU_PYTHON))
    facts = HostFacts("Linux", "x86_64", "ubuntu", ubuntu, matrix.UBUNTU_PYTHON[ubuntu])
    return Target(facts, accelerator, region=region)
