"""The loop: observe, decide, act."""

from __future__ import annotations

import threading
import time
from collections.abc import Sequence
from typing import Protocol

from trainrig.control.actions import Action, Exit
from trainrig.control.decide import decide, next_look
from trainrig.control.model import Fact, Spec, Status


class Store(Protocol):
    def read(self, status: Status, facts: Sequence[Fact]) -> Spec:
        """Brings the records in `status` up to date, and returns what is wanted now."""


class World(Protocol):
    changed: threading.Event

    def observe(self, status: Status) -> list[Fact]:
        """Returns what has happened since the last call."""

    def start(self, action: Action) -> None: ...


class Clock(Protocol):
    def now(self) -> float: ...

    def wait(self, changed: threading.Event, until: float) -> None: ...


class SystemClock:
    """The wall clock, which goes on while a laptop sleeps."""

    def now(self) -> float:
        return time.time()

    def wait(self, changed: threading.Event, until: float) -> None:
        changed.wait(max(0, until - time.time()))


def reconcile(status: Status, store: Store, world: World, clock: Clock) -> Status:
    while (until := take_turn(status, store, world, clock)) is not None:
        clock.wait(world.changed, until)
    return status


def take_turn(status: Status, store: Store, world: World, clock: Clock) -> float | None:
    """Observes, decides and acts once. Returns when to look again, or None when nothing is left to do."""
    facts, now = world.observe(status), clock.now()
    for fact in facts:
        status.apply(fact, now)
    spec = store.read(status, facts)
    for action in decide(spec, status, now):
        if isinstance(action, Exit):
            return None
        status.begin(action, now)
        world.start(action)
    return next_look(spec, status, now)
