"""What a job holds on a host: some of its cards, or all of it. Each is a lock that ends with its holder.

A card has two locks. One is this account's. The other is in /tmp under the card's UUID, where the jobs of
every account on the machine meet.
"""

from __future__ import annotations

import fcntl
import os

from . import paths
from .records import take_lock
from .wire import AgentError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .protocol import Card, CardRequest


class Busy(AgentError):
    def __init__(self, message: str, by_others: bool = False) -> None:
        super().__init__(message)
        self.by_others = by_others
        """Only nvidia-smi tells when it is over."""


class Held:
    def __init__(self) -> None:
        self.cards: list[int] | None = None
        """Unset for the whole host."""
        self.locks: list[int] = []

    def release(self) -> None:
        while self.locks:
            os.close(self.locks.pop())

    def add(self, lock: int | None) -> bool:
        self.locks += [] if lock is None else [lock]
        return lock is not None


def take(request: CardRequest | None) -> Held:
    """All that the request asks for, or nothing."""
    held, count = Held(), request.count if request else None
    try:
        if not held.add(take_lock(paths.JOB_LOCK, shared=count is not None)):
            raise Busy("another job is running")
        if request and count:
            held.cards = _take_cards(held, request.among, count)
        elif request:
            is_free = not request.alone or all(map(_is_unlocked, request.among))
            if not (is_free and all(_share_with_accounts(held, c, fcntl.LOCK_SH) for c in request.among)):
                raise Busy("a job of another account holds a card")
    except BaseException:
        held.release()
        raise
    return held


def room(request: CardRequest) -> int:
    """How many such jobs could start now."""
    try:
        held = take(request)
    except Busy:
        return 0
    held.release()
    if not request.count:
        return 1
    return len(_unused([card for card in request.among if _is_unlocked(card)])) // request.count


def any_in_use(among: list[Card]) -> bool:
    return len(_unused([card for card in among if _is_unlocked(card)])) < len(among)


def _take_cards(held: Held, among: list[Card], count: int) -> list[int]:
    # nvidia-smi is slow, so it is asked only once it matters, and with no card locked meanwhile.
    unlocked = [card for card in among if _is_unlocked(card)]
    free = _unused(unlocked) if len(unlocked) >= count else unlocked
    taken: list[int] = []
    for card in free if len(free) >= count else ():
        if len(taken) < count and _lock(held, card):
            taken.append(card.number)
    if len(taken) == count:
        return taken
    busy = ", ".join(str(card.number) for card in among if card not in free) or "just taken"
    who = "by other programs" if (by_others := len(free) < len(unlocked)) else "by other jobs"
    raise Busy(f"the job needs {count} of {len(among)} cards, and these are in use {who}: {busy}", by_others)


def _unused(cards: list[Card]) -> list[Card]:
    from .gpus import cards_in_use

    in_use = cards_in_use() if cards else set()
    return [card for card in cards if card.number not in in_use]


def _is_unlocked(card: Card) -> bool:
    probe = Held()
    is_unlocked = _lock(probe, card)
    probe.release()
    return is_unlocked


def _lock(held: Held, card: Card) -> bool:
    if not held.add(take_lock(f"{paths.HOST}/cards/{card.number}")):
        return False
    if _share_with_accounts(held, card, fcntl.LOCK_EX):
        return True
    os.close(held.locks.pop())
    return False


def _share_with_accounts(held: Held, card: Card, mode: int) -> bool:
    """The lock is a folder: any account may open that, and systemd's cleaning spares a locked one."""
    if not card.uuid:
        return True
    path, mask = f"/tmp/trainrig-{card.uuid}", os.umask(0)
    try:
        os.makedirs(path, 0o755, exist_ok=True)
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    except OSError:
        return True  # Other accounts' jobs then count only once nvidia-smi shows them.
    finally:
        os.umask(mask)
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return False
    return held.add(descriptor)
