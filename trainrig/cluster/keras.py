"""Whether a project's own code calls Keras's `fit`, and so would gain from `job.keras`."""

from __future__ import annotations

import re
from pathlib import Path

from trainrig.inventories.schema import Inventory
from trainrig.remote.sync.tree import Tree

_IMPORT = re.compile(
    rb"^[ \t]*(?:import|from)\b.*\b(?:tf_)?keras\b|\b(?:tf|tensorflow)\.keras\b", re.MULTILINE
)
_FIT = re.compile(rb"\.fit\(")
_LARGEST_SCRIPT = 1 << 20


def uses_keras(code: Tree) -> bool:
    imports = fits = False
    for path, file in code.files.items():
        if path.endswith(".py") and file.link is None:
            with Path(file.source).open("rb") as script:
                text = script.read(_LARGEST_SCRIPT)
            imports, fits = imports or bool(_IMPORT.search(text)), fits or bool(_FIT.search(text))
            if imports and fits:
                return True
    return False


def keras_suggestion(inventory: Inventory, code: Tree) -> str | None:
    """For a plan that rents spot machines. `keras: false`, written out, is an answer."""
    job = inventory.job
    if "keras" in job.model_fields_set or job.command[:1] == ("trainrig-trainer",) or not uses_keras(code):
        return None
    return "This project uses Keras. With `job.keras: true`, each `fit` resumes after a reclaim, unedited."
