"""How the ranks of a job agree on snapshots.

Every rank reports its writes to rank 0. Once they look whole, rank 0 orders a cut: each rank stages its files
and reports what it wrote up to then. If that is still whole, rank 0 orders all to commit their parts.
"""

from __future__ import annotations

import threading
import time
from queue import Empty, SimpleQueue

from ..agent.wire import Message, dumps, loads
from .evidence import Write
from .model import Save

TYPE_CHECKING = False
if TYPE_CHECKING:
    import socket
    from collections.abc import Callable
    from typing import Literal

    from ..agent.peers import Line, Peers
    from .evidence import History

    Ending = Literal["", "finished", "done", "exited", "died", "failed"]
    Then = Literal["end", "done", "next", "again"]
    """What follows a leg of the job: its end, its successful end, its next stage, or a restart."""
    Decide = Callable[[list[Ending]], Then]

_LESSER_CUT_SECONDS = 2.0
_LESSER_UPLOAD_SECONDS = 10.0
_JOIN_SECONDS = 2.0


class Report(Message):
    rank: int
    writes: list[Write]
    is_saving: bool
    """A file is open as part of a save. At the job's end, one was open when it was cut short."""
    uploaded: int = 0
    """The last cut whose part is in the bucket."""
    captured: int = 0
    """Answers the order to capture that cut. It is negative if that failed."""
    rest: float = 0
    """The seconds for which this rank asks to be spared the next cut."""
    ending: Ending = ""
    """On SIGTERM a job has `exited` with a code that means so, `died` of the signal, or `failed`.

    After an exit with 0, a rank has `finished` and leaves, or is `done` and waits to hear what follows.
    """
    signalled_ago: float | None = None
    was_interrupted: bool = False
    """The signal or the job's death came while a save was under way."""


class Order(Message):
    kind: Literal["capture", "commit", "drop", "upload", "end"]
    cut: int = 0
    reason: str = ""
    save: Save = Save()
    then: Then = "end"


def first_cut(leg: int) -> int:
    """Returns the cut of the snapshot that a leg begins from. The leg's own cuts follow it."""
    return leg * 10**7 + 1


class Leader:
    """Rank 0's side. With one host, it hears only itself."""

    def __init__(self, history: History, attempt: int, ranks: int, peers: Peers | None, leg: int) -> None:
        self.history, self._attempt, self._ranks, self._began = history, attempt, ranks, time.time()
        self._inbox: SimpleQueue[tuple[Report | int, float]] = SimpleQueue()
        self._lines: dict[int, Line] = {}
        self._last: dict[int, Report] = {}
        self._lost: set[int] = set()
        self._asked: dict[int, bool | None] = {}
        """The ranks that were ordered to capture, and whether they have."""
        self._cut, self._asked_at, self._rests_until, self._signalled_at = first_cut(leg), 0.0, 0.0, 0.0
        self.committed = self._uploading = Order("commit")
        self._upload_began = 0.0
        self.on_uploaded: Callable[[Order, float], None] | None = None
        """It is told of each cut that is whole in the bucket, and how long that took."""
        if peers:
            threading.Thread(target=self._accept, args=[peers, leg], daemon=True).start()

    @property
    def apart(self) -> list[int]:
        return [rank for rank in range(1, self._ranks) if rank not in self._present()]

    @property
    def are_others_saving(self) -> bool:
        return any(
            self._last[rank].is_saving and not self._last[rank].ending
            for rank in self._present() - self._lost - {0}
        )

    @property
    def is_linked(self) -> bool:
        return len(self._last) == self._ranks

    def report(self, report: Report) -> None:
        self._inbox.put((report, time.time()))
        self._hear()

    def orders(self) -> list[Order]:
        self._hear()
        now = time.time()
        return self._give([*(self._conclude(now) if self._asked else self._propose(now)), *self._upload(now)])

    def end(self, report: Report, waits_until: float, decide: Decide | None) -> Order:
        """Grades what the job has left, once the ranks that end with it have. With `decide`, all do."""
        self.report(report)
        if report.ending == "finished":
            self._give([Order("end")])
            return self._commit(self._cut + 1, "finished", time.time())
        if not report.ending:
            return Order("end")  # No one has seen the job end.
        while time.time() < waits_until:
            if (self.is_linked or not decide) and all(
                self._last[r].ending for r in self._present() - self._lost
            ):
                break
            self._hear(0.05)
        then = decide([each.ending for each in self._last.values() if each.ending]) if decide else "end"
        reason = {"next": "stage", "done": "finished"}.get(then) or self._last_reason(time.time())
        order = self._commit(self._cut + 1, reason, time.time()) if reason else Order("end")
        return self._give([order.updated(kind="end", then=then)])[0]

    def next_save(self, now: float) -> Save:
        last = self.committed.save
        number = last.number if last.attempt == self._attempt else 0
        return Save(self._attempt, number + 1, now, self.history.save_size(now))

    def _present(self) -> set[int]:
        return {rank for rank, report in self._last.items() if not rank or report.ending != "finished"}

    def _propose(self, now: float) -> list[Order]:
        reports, history = [self._last[rank] for rank in self._present()], self.history
        is_early = not self.is_linked and now - self._began < _JOIN_SECONDS
        if not history.pending or is_early or now < self._rests_until or self._lost:
            return []
        if any(report.is_saving or report.ending for report in reports):
            return []
        if now - self._asked_at < _LESSER_CUT_SECONDS and not history.save_size(now):
            return []
        if not history.verdict(now, quiet_until=self._signalled_at):
            return []
        self._cut, self._asked_at, self._asked = self._cut + 1, now, dict.fromkeys(self._present())
        return [Order("capture", self._cut)]

    def _conclude(self, now: float) -> list[Order]:
        is_spoilt = self._lost or False in self._asked.values() or self._asked.keys() != self._present()
        if not is_spoilt and None in self._asked.values():
            return []
        self._asked = {}
        if not is_spoilt and (
            reason := self.history.verdict(now + 0.1, False, self._signalled_at or self._asked_at)
        ):
            return [self._commit(self._cut, reason, now)]
        return [Order("drop", self._cut)]

    def _commit(self, cut: int, reason: str, now: float) -> Order:
        """Lesser changes, such as a status file's, leave the save and its evidence as they were."""
        save = self.next_save(now)
        if save.size or reason in ("finished", "stage", "marker", "trainer") or not self.committed.reason:
            self.committed = Order("commit", cut, reason, save)
        else:
            self.committed = self.committed.updated(cut=cut)
        self.history.commit()
        return self.committed

    def _upload(self, now: float) -> list[Order]:
        """The ranks upload the same cut, so that it becomes whole however slow they are."""
        last, best = self._uploading, self.committed
        if not self.on_uploaded or any(self._last[rank].uploaded < last.cut for rank in self._present()):
            return []
        if last.kind == "upload":
            self.on_uploaded(last, now - self._upload_began)
            self._uploading = last.updated(kind="commit")
        if best.cut == last.cut or (
            best.save == last.save and now - self._upload_began < _LESSER_UPLOAD_SECONDS
        ):
            return []
        self._uploading, self._upload_began = best.updated(kind="upload"), now
        return [self._uploading]

    def _last_reason(self, now: float) -> str:
        history, ranks = self.history, self._present() & self.history.writers
        reports = [self._last[rank] for rank in ranks]
        if not history.pending or any(not self._last[rank].ending for rank in self._present()):
            return ""
        if (
            not history.needs_marker
            and self._signalled_at
            and history.save_size(now, since=self._signalled_at)
        ):
            is_clean = all(r.ending != "failed" and not r.was_interrupted for r in reports)
            # A wrapper that dies of the signal hides the exit code of the program that saved.
            is_doubtful = any(r.ending == "died" for r in reports) and history.has_gap(now, only_short=True)
            if is_clean and not is_doubtful and not history.lacks_a_rank(now):
                return "signal"
        if reason := history.verdict(now, is_over=True, quiet_until=self._signalled_at):
            return reason
        return "first" if self.may_be_first_save(now) else ""

    def may_be_first_save(self, now: float) -> bool:
        """Tells whether the pending writes are worth restoring although nothing proves them whole."""
        history, last = self.history, self.committed
        if history.needs_marker or any(self._last[rank].is_saving for rank in self._present()):
            return False
        return history.save_size(now) > last.save.size and not history.has_gap(now)

    def _hear(self, wait: float = 0) -> None:
        while True:
            try:
                report, at = self._inbox.get(bool(wait), wait or None)
            except Empty:
                return
            wait = 0
            if isinstance(report, int):
                self._lost |= set() if self._last[report].ending else {report}
                continue
            if report.rank and report.rank not in self._last and self._uploading.cut:
                self._lines[report.rank].send(dumps(self._uploading.updated(kind="upload")))
            self._last[report.rank] = report
            self.history.note(report.rank, report.writes, at)
            self._rests_until = max(self._rests_until, at + report.rest)
            if report.signalled_ago is not None:
                self._signalled_at = min(self._signalled_at or at, at - report.signalled_ago)
            if report.rank in self._asked and (abs(report.captured) == self._cut or report.ending):
                self._asked[report.rank] = report.captured > 0

    def _accept(self, peers: Peers, leg: int) -> None:
        for connection in peers.connections("line", leg, seconds=None):
            threading.Thread(target=self._listen, args=[connection], daemon=True).start()

    def _listen(self, connection: socket.socket) -> None:
        from ..agent.peers import Line

        rank, line = None, Line(connection)
        for text in line:
            report: Report = loads(text)
            rank = report.rank
            self._lines[rank] = line
            self._inbox.put((report, time.time()))
        if rank:
            self._inbox.put((rank, time.time()))

    def _give(self, orders: list[Order]) -> list[Order]:
        for order in orders:
            for line in list(self._lines.values()):
                line.send(dumps(order))
        return orders


class Follower:
    """The side of every other rank. It never waits for the network while the job runs."""

    def __init__(self, history: History, peers: Peers | None, leg: int) -> None:
        self.history = history
        self._outbox: SimpleQueue[tuple[Report, float]] = SimpleQueue()
        self._inbox: SimpleQueue[Order | None] = SimpleQueue()
        self.is_linked, self._has_told = False, threading.Event()
        if peers:
            threading.Thread(target=self._talk, args=[peers, leg], daemon=True).start()

    def report(self, report: Report) -> None:
        self.history.note(report.rank, report.writes, now := time.time())
        self._outbox.put((report, now))

    def orders(self) -> list[Order]:
        orders = [self._inbox.get() for _ in range(self._inbox.qsize())]
        if any(order and order.kind == "commit" for order in orders):
            self.history.commit()
        return [order or Order("drop") for order in orders]

    def end(self, report: Report, waits_until: float, decide: Decide | None) -> Order:
        self.report(report)
        if decide or self.is_linked or self.history.writers:
            self._has_told.wait(max(1, waits_until - time.time()) if decide else 1)
        if report.ending == "finished":
            return Order("end")
        late: list[Order] = []
        # Rank 0 may wait for a slower rank until then, and decides only afterwards.
        while self.is_linked and time.time() < waits_until + _JOIN_SECONDS:
            time.sleep(0.01)
            late += self.orders()
            if any(order.kind == "end" for order in late):
                break
        late += self.orders()
        for order in late:
            self._inbox.put(order)
        return next((order for order in late if order.kind == "end"), Order("end"))

    def _talk(self, peers: Peers, leg: int) -> None:
        from ..agent.peers import Line

        try:
            line = Line(next(peers.connections("line", leg)))
        except OSError:
            return
        self.is_linked = True
        threading.Thread(target=self._listen, args=[line], daemon=True).start()
        while True:
            report, at = self._outbox.get()
            waited = time.time() - at
            line.send(dumps(report.updated(writes=[w.updated(ago=w.ago + waited) for w in report.writes])))
            if report.ending:
                self._has_told.set()

    def _listen(self, line: Line) -> None:
        for text in line:
            self._inbox.put(loads(text))
        self._inbox.put(None)
        self.is_linked = False
