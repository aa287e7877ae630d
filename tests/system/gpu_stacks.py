"""TensorFlow's GPU build and NVIDIA's wheels, installed on this machine by the product's own steps."""

from dataclasses import replace

from tests.images.stacks import Sandbox, stack_for, step_of, this_machine
from tests.system.ubuntu import CACHE
from trainrig.inventories.vocabulary import Accelerator


def gpu_stack(count=1, **request):
    """The stack of a rented machine with P100s, for this machine's Python."""
    target = replace(this_machine(), accelerator=Accelerator("gpu", "P100", count), user_space=False)
    return stack_for(target, **request)


def install_gpu_stack(home):
    """Runs only the steps that need neither root nor a card."""
    sandbox, stack = Sandbox(home, CACHE / "user-space"), gpu_stack()
    for name in ("python", "tensorflow", "cuda"):
        outcome = sandbox.bash(step_of(stack, name).script)
        assert outcome.code == 0, outcome.output[-6000:]
    return sandbox
