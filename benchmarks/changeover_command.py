"""The `trainrig` command, except that a rehearsed host installs its offer's GPU stack and has no card."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from unittest import mock

from trainrig.cli.main import main
from trainrig.images.stack import Stack, Target, resolve_stack
from trainrig.inventories.schema import Inventory

_NEED_A_CARD = ("first-boot", "driver")


def gpu_stack_without_card(inventory: Inventory, target: Target, requirements: Mapping[str, str]) -> Stack:
    """Leaves out the steps that need root, and has `verify` and the job compute on the CPU."""
    stack = resolve_stack(inventory, replace(target, user_space=False), requirements)
    steps = tuple(
        replace(
            step,
            script=step.script.replace("\nkind=gpu\n", "\nkind=cpu\n"),
            needs=tuple(name for name in step.needs if name not in _NEED_A_CARD),
        )
        for step in stack.steps
        if step.name not in _NEED_A_CARD
    )
    return replace(stack, steps=steps, accelerator=None)


if __name__ == "__main__":
    with (
        mock.patch("trainrig.cluster.setup.resolve_stack", gpu_stack_without_card),
        mock.patch("trainrig.control.timeline._seconds", "{:.1f}s".format),
    ):
        main()
