"""The command layer's errors. `provision.errors` and `remote.errors` hold the rest."""

from __future__ import annotations

from pathlib import Path

from trainrig.inventories.errors import TrainrigError


class Declined(TrainrigError):
    """A question was answered with no, or could not be asked."""


class NoCluster(TrainrigError):
    def __init__(self, project: Path) -> None:
        super().__init__(
            f"No cluster is up for {project}.",
            "Start one with `trainrig up --provider NAME`, or name machines with --hosts a,b.",
        )


class NoSuchRun(TrainrigError):
    """It may still be in a bucket."""


class Unfetched(TrainrigError):
    """Machines hold the only copy of results, so they were kept."""


class Busy(TrainrigError):
    """Other jobs have the hosts or the cards, and this one was not asked to wait."""
