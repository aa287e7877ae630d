"""One SSH connection to each host for the loop's whole life, with a channel for each action."""

from __future__ import annotations

import copy
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

from trainrig.cluster.connect import LOGIN_ERRORS, ConnectionGroup, MachineLost
from trainrig.control.actions import HostId
from trainrig.control.work import hosts_of
from trainrig.inventories.vocabulary import Host
from trainrig.provision import ledger
from trainrig.provision.errors import ProvisionError
from trainrig.remote.host_info import HostInfo
from trainrig.remote.session import Session


class Connections:
    def __init__(self, group: ConnectionGroup) -> None:
        """The group's own sessions are used first. It also closes those that are added here."""
        self.group, self._cluster, self._lock = group, group.target.cluster, threading.Lock()
        self._first = {_id(session.host): session for session in group.sessions}
        self._idle = {host: [session] for host, session in self._first.items()}
        self._info: dict[HostId, HostInfo] = {_id(session.host): info for session, info in group.info.items()}

    @contextmanager
    def borrow(self, hosts: Sequence[HostId]) -> Iterator[ConnectionGroup]:
        """Yields a group of these hosts, whose channels no other thread uses meanwhile."""
        with self._lock:
            with suppress(ProvisionError):  # A record that cannot be read keeps its last value.
                self._cluster = self._cluster and (ledger.reload(self._cluster) or self._cluster)
            root, cluster = self.group, self._cluster
        known = {_id(host): host for rental in (cluster.rentals if cluster else ()) for host in rental.hosts}
        if cluster and set(hosts_of(*cluster.spares)).intersection(hosts):
            # Spares may be in another region, so they are seen as they will be once they serve.
            cluster = replace(cluster, rentals=tuple(r for r in cluster.rentals if r not in cluster.serving))
        group = copy.copy(root)
        with self._lock:
            group.sessions = [self._take(host, known.get(host)) for host in hosts]
        group.target = replace(root.target, hosts=tuple(s.host for s in group.sessions), cluster=cluster)
        group.info = {
            s: self._info[host] for s, host in zip(group.sessions, hosts, strict=True) if host in self._info
        }
        try:
            yield group
        except LOGIN_ERRORS:
            for session in group.sessions:
                group.raise_if_lost(session)
            raise
        finally:
            with self._lock:
                self._info.update({_id(session.host): info for session, info in group.info.items()})
                for host, session in zip(hosts, group.sessions, strict=True):
                    self._idle[host].append(session)

    def _take(self, host_id: HostId, host: Host | None) -> Session:
        name, machine = host_id
        if machine and host is None:
            raise MachineLost(f"{name} is gone.")
        host, first = host or Host(name=name, address=name), self._first.get(host_id)
        # Local hosts get new ports when they are started again.
        if first is None or (first.host.address, first.host.port) != (host.address, host.port):
            self._first[host_id], self._idle[host_id] = self.group.add(host), []
            return self._first[host_id]
        return self._idle[host_id].pop() if self._idle[host_id] else first.sibling()


def _id(host: Host) -> HostId:
    return host.name, host.machine_id
