"""Tells a GPU's compute capability from its name or, with no driver to ask, its PCI id."""

from __future__ import annotations

import re
from dataclasses import dataclass

from trainrig.images.errors import StackError
from trainrig.inventories.errors import did_you_mean
from trainrig.inventories.vocabulary import Gpu


@dataclass(frozen=True)
class Card:
    model: str
    capability: float


MODELS = {
    3.0: ("K520",),
    3.7: ("K80",),
    5.2: ("M40", "M60"),
    6.0: ("P100",),
    6.1: ("P4", "P40"),
    7.0: ("V100", "V100S"),
    7.5: ("T4", "T4G"),
    8.0: ("A100", "A30", "A800"),
    8.6: ("A10", "A10G", "A16", "A40"),
    8.9: ("L4", "L20", "L40", "L40S"),
    9.0: ("H100", "H200", "H20", "H800", "GH200"),
    10.0: ("B200", "B300", "GB200"),
    12.0: ("RTX PRO",),
}

PCI_MODELS = {
    "102d": "K80",
    "13f2": "M60",
    "15f7": "P100",
    "15f8": "P100",
    "15f9": "P100",
    "1db1": "V100",
    "1db4": "V100",
    "1db5": "V100",
    "1db6": "V100",
    "1eb8": "T4",
    "20b0": "A100",
    "20b2": "A100",
    "2236": "A10",
    "2237": "A10G",
    "2330": "H100",
    "26b9": "L40S",
    "27b8": "L4",
}

# NVIDIA numbers its chips in order. Each row is a family's first id and its lowest capability.
PCI_FAMILIES = (
    (0x2900, "Blackwell", 10.0),
    (0x2680, "Ada", 8.9),
    (0x2400, "Ampere", 8.6),
    (0x2300, "Hopper", 9.0),
    (0x2200, "Ampere", 8.6),
    (0x2180, "Turing", 7.5),
    (0x2080, "Ampere", 8.0),
    (0x1E00, "Turing", 7.5),
    (0x1D80, "Volta", 7.0),
    (0x1B00, "Pascal", 6.1),
    (0x1600, "Maxwell", 5.0),
    (0x15F0, "Pascal", 6.0),
    (0x1340, "Maxwell", 5.0),
    (0x0000, "Kepler or older", 3.0),
)


def _find(name: str) -> Card | None:
    for capability, models in MODELS.items():
        for model in models:
            if re.search(rf"(?<![A-Z0-9]){model}(?![A-Z0-9])", name.upper()):
                return Card(name if capability >= 12 else model, capability)
    return None


def card_named(name: str) -> Card:
    if card := _find(name):
        return card
    known = [model for models in MODELS.values() for model in models]
    raise StackError(f"No stack is known for the GPU '{name}'.", did_you_mean(name, known))


def card_found(gpu: Gpu) -> Card:
    """Identify a card from what its host reported."""
    if gpu.name and (card := _find(gpu.name)):
        return card
    if gpu.name and re.fullmatch(r"\d+\.\d+", capability := gpu.compute_capability or ""):
        return Card(gpu.name, float(capability))
    if gpu.pci_id is None:
        return card_named(gpu.name or "unnamed")
    if gpu.pci_id in PCI_MODELS:
        return card_named(PCI_MODELS[gpu.pci_id])
    _, family, lowest = next(row for row in PCI_FAMILIES if int(gpu.pci_id, 16) >= row[0])
    return Card(gpu.name or f"{family} card 10de:{gpu.pci_id}", lowest)
