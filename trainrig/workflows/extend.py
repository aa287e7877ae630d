"""`extend`: move the deadline, in the cloud and on every host."""

from __future__ import annotations

from trainrig.cluster.deadline import move_deadline
from trainrig.cluster.select import find_cluster
from trainrig.context import Context
from trainrig.provision.cluster import Cluster


def extend(context: Context, seconds: float) -> Cluster:
    return move_deadline(context, find_cluster(context), seconds)
