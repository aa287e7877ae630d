"""Moving a cluster's deadline, in the cloud and on every host."""

from __future__ import annotations

from trainrig.cluster.connect import ConnectionGroup
from trainrig.cluster.select import cluster_hosts
from trainrig.context import Context
from trainrig.provision import deadlines
from trainrig.provision.cluster import Cluster
from trainrig.remote.agent import limits
from trainrig.remote.errors import RemoteError
from trainrig.remote.session import Session


def move_deadline(context: Context, cluster: Cluster, seconds: float) -> Cluster:
    with ConnectionGroup(context, cluster_hosts(context, cluster)) as group:
        # A host that cannot be told would end at the old time, so all must answer before anything moves.
        group.each(group.log_in)
        cluster = deadlines.extend(cluster, seconds)
        try:
            tell_hosts(group, int(cluster.deadline or 0))
        except RemoteError as error:
            remedy = "That host still ends at the old time. Run `extend --by 0s`."
            raise RemoteError(error.message, remedy) from None
    return cluster


def tell_hosts(group: ConnectionGroup, deadline: int) -> None:
    def tell(session: Session) -> None:
        if (held := session.call(limits.set_deadline, deadline=deadline)) != deadline:
            raise RemoteError(f"{session.host.name} holds the deadline {held}, not {deadline}.")

    group.each(tell)
