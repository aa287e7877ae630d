"""Transfers to hosts that go on while those hosts are set up."""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack

from trainrig.cluster.connect import ConnectionGroup
from trainrig.cluster.setup import Bystander, Stacks, stack_spec
from trainrig.remote.agent.protocol import StepEvent
from trainrig.remote.session import Session


def in_thread(work: Callable[[], None]) -> Future[None]:
    """Unlike an executor's, this thread does not hold Ctrl-C up."""
    future: Future[None] = Future()

    def run() -> None:
        try:
            work()
            future.set_result(None)
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


class Transfers(Bystander):
    """Runs one at a time, over channels of its own. A transfer and a reboot wait for each other."""

    def __init__(self, group: ConnectionGroup, stacks: Stacks) -> None:
        self._group, self._stacks, self._is_over = group, stacks, False
        self._turns = {session: threading.Lock() for session in group.sessions}
        self._clients: dict[Session, Future[None]] = {
            session: Future()
            for session, stack in stacks.items()
            if any(step.name == "storage" for step in stack.steps)
        }

    @property
    def clients(self) -> list[Future[None]]:
        """Each is done once a host has its bucket client."""
        return list(self._clients.values())

    def __enter__(self) -> Transfers:
        return self

    def __exit__(self, *_: object) -> None:
        """After a failed set-up, a transfer that has not begun never does."""
        self._is_over = True
        for client in self.clients:
            client.cancel()

    def start(
        self, transfer: Callable[[ConnectionGroup], None], after: Sequence[Future[None]] = ()
    ) -> Future[None]:
        def work() -> None:
            for future in after:
                future.result()
            with ExitStack() as held:
                for turn in self._turns.values():
                    held.enter_context(turn)
                if not self._is_over:
                    transfer(self._on_other_channels(held))

        return in_thread(work)

    def on_step(self, session: Session, event: StepEvent) -> None:
        if event.step == "storage" and event.outcome in ("ok", "changed"):
            client = self._clients[session]
            if not client.done():
                client.set_result(None)

    def paused(self, session: Session) -> AbstractContextManager[object]:
        return self._turns[session]

    def _on_other_channels(self, cleanup: ExitStack) -> ConnectionGroup:
        group, siblings = copy.copy(self._group), {each: each.sibling() for each in self._group.sessions}
        group.sessions = list(siblings.values())
        group.info = {new: self._group.info[old] for old, new in siblings.items()}
        group.installing = {siblings[old]: stack_spec(stack) for old, stack in self._stacks.items()}
        for session in group.sessions:
            cleanup.callback(session.close_channel)
        return group
