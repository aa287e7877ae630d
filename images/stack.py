"""From an inventory and a machine to the steps that set the machine up."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from trainrig.images import identity, matrix
from trainrig.images.errors import StackError
from trainrig.images.mirrors import choose_mirrors
from trainrig.images.selection import Selection, select
from trainrig.images.steps import driver_question, render_activation, render_steps
from trainrig.images.target import Target, expected_target
from trainrig.inventories.schema import Inventory
from trainrig.inventories.vocabulary import Accelerator, Step

__all__ = ["Stack", "StackError", "Target", "driver_question", "expected_target", "resolve_stack"]

_TITLES = {
    "tensorflow": "TensorFlow",
    "python": "Python",
    "driver": "driver",
    "cuda": "CUDA",
    "cudnn": "cuDNN",
    "nccl": "NCCL",
    "libtpu": "libtpu",
    "horovod": "Horovod",
}


@dataclass(frozen=True)
class Stack:
    fingerprint: str
    """Changes exactly when what is installed would."""
    steps: tuple[Step, ...]
    """Each comes after those that it needs."""
    activate: str
    """Bash to source before a job, with `TRAINRIG_CACHE` set."""
    versions: Mapping[str, str]
    label: str
    accelerator: Accelerator | None
    """What jobs must see."""
    pins: Mapping[str, str] = field(default_factory=dict)
    """The packages that the user's requirements may not move."""
    requirements: Mapping[str, str] = field(default_factory=dict)
    """The user's, as the host gets them."""
    late_check: str = ""
    """The script of the verify step, when that is left to the next job."""


def resolve_stack(inventory: Inventory, target: Target, requirements: Mapping[str, str]) -> Stack:
    """`requirements` maps project paths to text: the main file, then those that it includes."""
    selection = select(inventory, target, requirements)
    versions = _versions(selection)
    return Stack(
        fingerprint=identity.fingerprint(selection),
        steps=render_steps(
            selection,
            choose_mirrors(inventory, target.region),
            inventory.job.secrets,
        ),
        activate=render_activation(selection),
        versions=versions,
        label=_label(selection, versions),
        accelerator=selection.accelerator,
        pins=selection.pins,
        requirements=selection.requirements,
    )


def _versions(selection: Selection) -> dict[str, str]:
    versions = {"tensorflow": selection.release.version} if selection.release else {}
    if selection.has_environment:
        versions["python"] = selection.python
    if gpu := selection.gpu:
        versions["driver"] = f"{matrix.DRIVER_BRANCH} {gpu.kernel_modules}"
        if selection.cuda_source:
            versions.update(cuda=gpu.cuda, cudnn=gpu.cudnn, nccl=gpu.nccl)
    pins = selection.pins
    versions.update({name: pins[name] for name in ("libtpu", "horovod") if name in pins})
    return versions


def _label(selection: Selection, versions: Mapping[str, str]) -> str:
    parts = [f"{_TITLES[name]} {version}" for name, version in versions.items()]
    if not selection.release:
        parts.insert(0, "no TensorFlow")
    if selection.openmpi:
        parts.append("OpenMPI")
    if selection.release and selection.card and selection.card.capability > matrix.NEWEST_NATIVE_CAPABILITY:
        parts.append("kernels compiled at first use")
    parts += [f"without the display card {gpu.name or gpu.pci_id}" for gpu in selection.devices.ignored]
    if selection.accelerator:
        kind = f"{selection.accelerator.kind.upper()} stack for {selection.accelerator.model}"
    else:
        kind = "user-space CPU stack" if selection.target.user_space else "CPU stack"
    return f"{kind}: {', '.join(parts)}"
