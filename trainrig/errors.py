"""The command layer's errors. `provision.errors` and `remote.errors` hold the rest."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from trainrig.inventories.errors import TrainrigError

if TYPE_CHECKING:
    from trainrig.provision.cluster import Cluster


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


def unfetched_error(cluster: Cluster, problems: Sequence[str], kept: str = "") -> Unfetched:
    bills = ", and its machines still bill" if cluster.deadline else ""
    return Unfetched(
        "\n".join([*problems, f"Results are not fetched, so {kept or cluster.name} is kept{bills}."]),
        f"Fix that and run `trainrig down --name {cluster.name}`, or give the results up with --discard.",
    )


class Busy(TrainrigError):
    """Other jobs have the hosts or the cards, and this one was not asked to wait."""
