"""Fabric connections to target hosts, for the user's own tasks and scripts."""

from __future__ import annotations

from typing import Any

import fabric

from trainrig.cluster.connect import ConnectionGroup
from trainrig.cluster.select import TargetHosts
from trainrig.context import Context
from trainrig.remote.session import Session


class VerifiedConnection(fabric.Connection):  # type: ignore[misc]
    """Fabric checks no host keys, so this one logs in our way and hands Fabric the transport."""

    def __init__(self, group: ConnectionGroup, session: Session, config: Any) -> None:
        route = session.connection.route
        super().__init__("host", user=route.user, port=route.port, config=config)
        self._set(_group=group, _session=session, host=route.hostname, original_host=session.host.name)

    def open(self) -> None:
        if not self.is_connected:
            self._group.log_in(self._session)
            self.transport = self.client._transport = self._session.connection.transport()

    def close(self) -> None:
        super().close()
        self._session.close()


def fabric_connections(context: Context, target: TargetHosts, config: Any = None) -> list[fabric.Connection]:
    group = ConnectionGroup(context, target)
    return [
        VerifiedConnection(group, session, config.clone() if config else fabric.Config(lazy=True))
        for session in group.sessions
    ]
