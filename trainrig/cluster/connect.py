"""One SSH connection to each target host, and what the cloud says about a host that does not answer."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Literal, TypeVar

from trainrig.cluster.select import TargetHosts
from trainrig.cluster.traffic import TrafficMeter
from trainrig.context import Context
from trainrig.inventories.retry import Backoff, retry
from trainrig.inventories.vocabulary import Host
from trainrig.provision import ledger
from trainrig.provision.cluster import Cluster
from trainrig.provision.errors import LoginExpired, ProvisionError
from trainrig.remote.agent import commands
from trainrig.remote.agent.protocol import JobStatus, StackSpec
from trainrig.remote.errors import HostKeyRefused, LoginRefused, RemoteError, Unreachable
from trainrig.remote.host_info import HostInfo, gather_facts
from trainrig.remote.parallel import on_each
from trainrig.remote.session import Frame, Session

T = TypeVar("T")
LIBRARY = "lib"
"""The trainer's folder on a host."""
BOOT_SECONDS = 600
LOGIN_ERRORS = (Unreachable, LoginRefused, HostKeyRefused)
_CACHE_SECONDS = 2.0


class MachineLost(RemoteError):
    """The cloud has said that the host's machine has ended."""

    def __init__(self, message: str, remedy: str = "", state: Literal["reclaimed", "gone"] = "gone") -> None:
        super().__init__(message, remedy)
        self.state = state


class InstanceMonitor:
    """When a host falls silent, the cloud knows why: a reclaim, a removal, or a new address of ours."""

    def __init__(self, context: Context, cluster: Cluster | None) -> None:
        self._context, self._cluster = context, cluster
        self._asked_at = -_CACHE_SECONDS
        self._logged_out = self.ingress_changed = False
        self._lock = threading.RLock()

    def raise_if_lost(self, host: Host) -> None:
        """Raises MachineLost if the cloud says that the machine has ended. No answer proves nothing."""
        if not host.machine_id or self._cluster is None:
            return
        with self._lock, suppress(ProvisionError):
            if time.monotonic() - self._asked_at >= _CACHE_SECONDS:
                self.ask()
        cluster = ledger.reload(self._cluster)
        rental = cluster.rental_of(host.machine_id) if cluster and not cluster.is_going_down else None
        remedy = "`down` removes what is left of the cluster."
        if cluster and rental and rental.was_reclaimed_by(cluster.now()):
            raise MachineLost(f"{host.name} was reclaimed.", remedy, "reclaimed")
        if rental is None or rental.state != "up":
            raise MachineLost(f"{host.name} is gone (taken down).", remedy)
        if rental.why_ended == "gone":
            is_due = rental.deadline and (rental.end or self._cluster.now()) >= rental.deadline
            raise MachineLost(f"{host.name} is gone{' (its deadline has passed)' if is_due else ''}.", remedy)

    def ask(self) -> None:
        """Records what the cloud says of the machines, and lets SSH follow the caller's address."""
        from trainrig.provision.client import connect_to
        from trainrig.provision.ingress import refresh_ingress
        from trainrig.provision.observation import observe

        with self._lock:
            try:
                if self._cluster:
                    cluster = observe(client := connect_to(self._cluster), ledger.reload_live(self._cluster))
                    self._logged_out = False
                    if any(not rental.why_ended for rental in cluster.serving) and refresh_ingress(
                        client, cluster
                    ):
                        self._context.note("Your address has changed, and SSH now admits the new one.")
                        self.ingress_changed = True
            except LoginExpired as error:
                if not self._logged_out:
                    self._context.warn(f"{error}\nThe job goes on, and its results keep arriving over SSH.")
                self._logged_out = True
                raise
            finally:
                self._asked_at = time.monotonic()


class ConnectionGroup:
    def __init__(self, context: Context, target: TargetHosts) -> None:
        self.context, self.target = context, target
        self.monitor = InstanceMonitor(context, target.cluster)
        self.info: dict[Session, HostInfo] = {}
        self.installing: dict[Session, StackSpec] = {}
        """The stacks that are being set up while this group transfers files."""
        self.traffic = TrafficMeter(target.cluster)
        self._closed, self._opened = threading.Event(), list[Session]()
        self.sessions = [self.add(host) for host in target.hosts]

    def add(self, host: Host) -> Session:
        """Returns a session on a connection of its own, which is closed with the group."""
        self._opened.append(session := Session(host, self.target.ssh))
        session.on_outage, session.on_received = partial(self.raise_if_lost, session), self.traffic.count
        return session

    @property
    def is_closed(self) -> bool:
        return self._closed.is_set()

    def __enter__(self) -> ConnectionGroup:
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self.traffic.record()
        # After Ctrl-C a thread may still be connecting, and closing would wait for it.
        closers = [threading.Thread(target=session.close, daemon=True) for session in self._opened]
        give_up = time.monotonic() + 1
        for closer in closers:
            closer.start()
        for closer in closers:
            closer.join(max(0, give_up - time.monotonic()))

    @property
    def copy(self) -> str:
        """The name of the project's copy on a host."""
        return f"{self.target.folder}/copy"

    def each(self, work: Callable[[Session], T]) -> list[T]:
        return on_each(work, self.sessions)

    def jobs(self) -> list[tuple[Session, JobStatus]]:
        """Returns the jobs that were running or unfetched when the facts were gathered."""
        return [(session, job) for session, info in self.info.items() for job in info.jobs]

    def raise_if_lost(self, session: Session) -> None:
        """Raises when there is no point in trying the host again."""
        if self.is_closed:
            raise RemoteError(f"{session.host.name}: the connection was closed.")
        self.monitor.raise_if_lost(session.host)

    def log_in(self, session: Session, booting: bool = False) -> None:
        """Connects. A `booting` machine is retried, since it may still have its image's key and no login."""

        def may_work_soon(error: BaseException) -> bool:
            self.raise_if_lost(session)
            return booting or self.monitor.ingress_changed

        backoff = Backoff(1, 1, timeout=BOOT_SECONDS) if booting else Backoff(2, 2, attempts=2)
        retry(session.connection.transport, LOGIN_ERRORS, backoff, should_retry=may_work_soon)

    def gather_facts(self, session: Session) -> HostInfo:
        self.log_in(session)
        ports = 2 if len(self.sessions) > 1 else 0
        self.info[session] = gather_facts(session, self.target.folder, [self.copy, LIBRARY], ports)
        return self.info[session]

    def gather_all_facts(self) -> None:
        self.each(self.gather_facts)

    def run_command(
        self,
        session: Session,
        command: Sequence[str],
        consume: Callable[[bytes], object],
        env: Mapping[str, str],
        secret_names: Sequence[str] = (),
        consume_stderr: Callable[[bytes], object] | None = None,
    ) -> int:
        """Runs a command in the project's copy, with its stack. It is never retried."""

        def read(frames: Iterator[Frame]) -> None:
            for header, block in frames:
                (consume_stderr if consume_stderr and header["stderr"] else consume)(block)

        self.log_in(session)
        folder, apart = self.target.folder, consume_stderr is not None
        return session.download(
            read, commands.run, folder, list(command), dict(env), list(secret_names), apart
        )
