"""Short names for what gets installed. Mirrors, card counts and boot ids have no part in them."""

from __future__ import annotations

import hashlib

from trainrig.images import matrix
from trainrig.images.locks import read_lock
from trainrig.images.requirements import without_places
from trainrig.images.selection import Selection

LAYOUT = 1
"""Raise this when a template changes what it installs without a version changing."""


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr((LAYOUT, parts)).encode()).hexdigest()[:12]


def _system(selection: Selection) -> tuple[str, ...]:
    facts = selection.target.facts
    return (*selection.target.platform, facts.os_id, facts.os_version, selection.python)


def horovod_key(selection: Selection) -> str:
    """One wheel serves every project with the same TensorFlow, system and kind of card."""
    version = selection.release and selection.release.version
    return _digest(_system(selection), selection.tensorflow_package, version, selection.gpu, matrix.HOROVOD)


def storage_key(selection: Selection) -> str:
    locks = [read_lock(f"storage-{client}") for client in selection.bucket_clients]
    return _digest(_system(selection), locks)


def environment_key(selection: Selection) -> str:
    """Set-up lines count: they may install into the environment, which other projects would then share."""
    release = selection.release
    return _digest(
        _system(selection),
        matrix.PIP,
        release and (selection.tensorflow_package, read_lock(f"tensorflow-{release.series}")),
        selection.pins,
        selection.cuda_source and (selection.cuda_source, selection.gpu),
        selection.request.horovod and read_lock("horovod"),
        [(path, without_places(text)) for path, text in selection.requirements.items()],
        selection.request.setup,
    )


def fingerprint(selection: Selection) -> str:
    return _digest(
        environment_key(selection),
        selection.gpu and (matrix.DRIVER_BRANCH, selection.gpu.kernel_modules),
        selection.openmpi,
        selection.tpu_slice,
        selection.bucket_clients and storage_key(selection),
        *(["verify"] if selection.checks_frameworks else []),
    )
