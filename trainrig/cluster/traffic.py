"""Counting the bytes that a rented cluster sends to this computer."""

from __future__ import annotations

import os
import threading
from contextlib import suppress

from trainrig.cluster.select import provider_of
from trainrig.provision import ledger
from trainrig.provision.cluster import Cluster
from trainrig.provision.errors import ProvisionError
from trainrig.provision.facts import Transferred

_RECORD_EVERY, _TOO_FEW = 32_000_000, 100_000


class TrafficMeter:
    """One entry of the cluster's record, which grows with each count."""

    def __init__(self, cluster: Cluster | None) -> None:
        self._cluster = cluster if cluster and provider_of(cluster).rents else None
        self._name, self._unrecorded, self._lock = os.urandom(4).hex(), 0, threading.Lock()

    def count(self, size: int) -> None:
        with self._lock:
            self._unrecorded += size
        self.record(_RECORD_EVERY)

    def record(self, at_least: int = _TOO_FEW) -> None:
        if self._cluster is None or self._unrecorded < at_least:
            return
        with self._lock:
            size, self._unrecorded = self._unrecorded, 0
        # Neither a full disk nor a `down` elsewhere may stop a copy.
        with suppress(ProvisionError):
            ledger.record(self._cluster, Transferred(self._name, size, self._cluster.now()))
