"""`extend`: move the deadline, in the cloud and on every host."""

from __future__ import annotations

from contextlib import suppress

from trainrig.cluster.select import cluster_hosts, provider_of
from trainrig.context import Context
from trainrig.control.commands import drive
from trainrig.control.deadlines import extended_deadline
from trainrig.control.model import Spec
from trainrig.provision import ledger
from trainrig.provision.charges import settle
from trainrig.provision.client import connect_to
from trainrig.provision.cluster import Cluster
from trainrig.provision.errors import ProvisionError, Refused
from trainrig.provision.observation import observe
from trainrig.remote.parallel import raise_failures


def extend(context: Context, cluster: Cluster, seconds: float) -> Cluster:
    if not provider_of(cluster).rents:
        raise ProvisionError(f"The cluster {cluster.name} has no deadline, because nothing in it is rented.")
    cluster = observe(connect_to(cluster), ledger.reload_live(cluster))
    if cluster.inventory.limits.budget is not None:
        with suppress(Refused):  # Then the time so far counts at the ceiling.
            cluster = settle(cluster)
    spec = Spec(deadline=extended_deadline(cluster, seconds, cluster.now()))
    raise_failures(drive(context, cluster_hosts(context, cluster), spec).errors)
    return ledger.reload_live(cluster)
