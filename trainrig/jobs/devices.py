"""`--devices`: which of a host's cards a job asks for."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from trainrig.formats import counted
from trainrig.inventories.errors import TrainrigError
from trainrig.remote.agent.protocol import Card, CardRequest

if TYPE_CHECKING:
    from trainrig.cluster.connect import ConnectionGroup
    from trainrig.remote.session import Session

Devices = int | str | Sequence[int]
"""A count, card numbers, or either as the flag takes it."""
ALL = "all"


def as_flag(devices: Devices | None) -> str | None:
    """A count is "2". Card numbers are "0,2", or "2," for one."""
    if devices is None:
        return None
    if isinstance(devices, Iterable) and not isinstance(devices, str):
        devices = "".join(f"{number}," for number in devices)
    text = str(devices).replace(" ", "").lower()
    if not re.fullmatch(rf"{ALL}|[0-9]+(,[0-9]+)*,?", text):
        raise TrainrigError(
            f"--devices is '{devices}'.",
            "Give a count (2), card numbers (0,2), one card's number and a comma (3,), or 'all'.",
        )
    if (numbers := _numbers(text)) and len(set(numbers)) < len(numbers):
        raise TrainrigError(f"--devices {text} names a card twice.", "Name each once.")
    return text


def card_request(
    group: ConnectionGroup, session: Session, devices: str | None, env: Mapping[str, str], is_trial: bool
) -> CardRequest:
    """Without `devices`, a job takes the whole host, and a grid's trial one card if there are any."""
    usable, others, is_split = _cards(group, session, env)
    if devices is None and is_trial and usable and not is_split:
        devices = "1"
    if devices in (None, ALL):
        return CardRequest(usable, None)
    name, numbers = session.host.name, _numbers(devices)
    if is_split:
        raise TrainrigError(
            f"{name} has a card that is split by MIG, which --devices cannot share out.",
            "Name an instance with CUDA_VISIBLE_DEVICES in `job.env` instead.",
        )
    known = {card.number: card for card in (*usable, *others)}
    if not known:
        raise TrainrigError(f"{name} has no NVIDIA card that a job may use.", "Leave --devices out.")
    has = f"{name} has {counted(len(usable), 'card')} for jobs: {', '.join(str(c.number) for c in usable)}."
    if numbers is None:
        if int(devices) > len(usable):
            raise TrainrigError(
                f"--devices {devices} asks for {counted(int(devices), 'card')}. {has}",
                f"For the card with that number, write --devices {devices},",
            )
        return CardRequest(usable, int(devices))
    if missing := [number for number in numbers if number not in known]:
        raise TrainrigError(f"--devices names card {missing[0]}. {has}")
    return CardRequest([known[number] for number in numbers], len(numbers))


def share_of_host(group: ConnectionGroup, session: Session, request: CardRequest) -> float:
    usable, others, _ = _cards(group, session, {})
    return request.count / max(request.count, len(usable) or len(others)) if request.count else 1


def _numbers(devices: str) -> list[int] | None:
    """No job asks for zero cards, so a lone 0 is a card's number."""
    is_list = "," in devices or not devices.strip("0")
    return [int(word) for word in devices.split(",") if word] if is_list else None


def _cards(
    group: ConnectionGroup, session: Session, env: Mapping[str, str]
) -> tuple[list[Card], list[Card], bool]:
    """Those that jobs get, the display cards, and whether MIG splits one."""
    facts, paid = group.info[session].facts, session.host.accelerator
    if not facts.gpus:
        pretended = paid.count if group.target.rehearsal and paid and paid.kind == "gpu" else 0
        return [Card(number, None) for number in range(pretended)], [], False
    from trainrig.images.devices import choose_devices

    chosen = choose_devices(facts, env)
    # Without a driver, cards of one model compare equal.
    usable, others = (
        [Card(n, gpu.uuid) for n, gpu in enumerate(facts.gpus) if any(gpu is each for each in gpus)]
        for gpus in (chosen.used, chosen.ignored)
    )
    return usable, others, any(gpu.mig for gpu in chosen.used)
