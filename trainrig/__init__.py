"""Rent GPU or TPU machines, train on them, and leave nothing billing.

    with trainrig.up("inventories/aws.yaml", yes=True) as cluster:
        print(cluster.train(["python", "train.py"]).metrics)

docs/api.md describes the API. A fabfile needs one line: `from trainrig.tasks import ns`.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

with OwnPackages():
    import_module("inventories.aliases")

__version__ = "0.1.0"

if TYPE_CHECKING:
    from trainrig import events
    from trainrig.api import Project, connect, list_clusters, list_runs, plan, run, up
    from trainrig.errors import Busy, Declined, NoCluster, NoSuchRun, Unfetched
    from trainrig.handles import Cluster, Grid, Run
    from trainrig.inventories.errors import InventoryError, TrainrigError
    from trainrig.provision.errors import ProvisionError
    from trainrig.remote.errors import RemoteError
    from trainrig.results.record import Status
else:

    def __getattr__(name):
        """Imports on first use, which keeps `import trainrig` and `--help` quick."""
        if name not in __all__:
            raise AttributeError(f"module 'trainrig' has no attribute {name!r}")
        with OwnPackages():
            return import_module("trainrig.events") if name == "events" else _find(name)


__all__ = [
    "Busy",
    "Cluster",
    "Declined",
    "Grid",
    "InventoryError",
    "NoCluster",
    "NoSuchRun",
    "Project",
    "ProvisionError",
    "RemoteError",
    "Run",
    "Status",
    "TrainrigError",
    "Unfetched",
    "connect",
    "events",
    "list_clusters",
    "list_runs",
    "plan",
    "run",
    "up",
]


def _find(name: str) -> object:
    errors = ("inventories.errors", "trainrig.provision.errors", "remote.errors", "trainrig.errors")
    modules = map(import_module, (*errors, "trainrig.handles", "trainrig.api"))
    return next(getattr(module, name) for module in modules if name in vars(module))
