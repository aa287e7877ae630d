"""Converts cluster records of formats 1 and 2, where a rental was a whole launch, to format 3."""

from __future__ import annotations

from itertools import groupby
from typing import Any

Json = dict[str, Any]


def convert(old: Json) -> Json:
    """The old record described its machines, and those of a replacement, beside the list of rentals."""
    replacement = old.get("replacement")
    split = replacement["first_rental"] if replacement else len(old["rentals"])
    rentals = _rentals(old, old["rentals"][:split], old, "earlier")
    if replacement:
        rentals = [{**r, "end": r["end"] or replacement["old_end"]} for r in rentals]
        rentals += _rentals(old, old["rentals"][split:], replacement, "spare")
    if old["hosts"] and not old["slots"]:  # The user's own machines had no rental.
        own = {"name": "own", "place": 0, "offer": old["offer"], "start": old["launched_at"]}
        rentals = [{**own, "state": "up", "hosts": old["hosts"]}]
    # Machines that were being deleted were known only by name, and their time is in the rentals above.
    last = next((r for r in reversed(rentals) if r["why_ended"] in ("reclaimed", "moved")), None)
    deleting = [
        {**last, "name": name, "hosts": [], "state": "deleting", "why_ended": "failed", "end": last["start"]}
        for name in old.get("retired", ())
        if last
    ]
    return {
        **old,
        "rentals": [*deleting, *rentals],
        "is_going_down": old["phase"] == "going down",
        "launches": old["attempt"],
        "expires_at": max(filter(None, [old.get("expires_at"), old["deadline"]]), default=None),
    }


def _rentals(old: Json, launches: list[Json], machines: Json, prefix: str) -> list[Json]:
    """Returns a rental for each machine. `machines` describes the last launch, unless that has ended."""
    rentals = []
    hosts = [list(group) for _, group in groupby(machines["hosts"], lambda host: host["machine_id"])]
    for number, launch in enumerate(launches, 1):
        is_current = number == len(launches) and launch["why_ended"] in (None, "down") and machines["slots"]
        for place in range(launch["count"]):
            rental = {**launch, "name": f"{prefix}-{number}-{place}", "place": place, "state": "deleted"}
            rental["deadline"] = launch["end"] or machines["deadline"]
            if is_current:
                own = hosts[place] if hosts else []
                rental |= machines["slots"][place] | {"hosts": own, "image": machines["image"]}
                rental |= {"state": "up" if own else "launching", "deadline": machines["deadline"]}
                if own and machines["phase"] == "launching":  # A relaunch of format 1 was cut short.
                    rental |= {"state": "deleting", "why_ended": "reclaimed"}
                elif not own and _is_queued_first_launch(old):
                    waits = old["inventory"]["machines"]["queue_timeout"]
                    rental["lifetime"] = machines["deadline"] - launch["start"] - waits
                elif own and own[0]["machine_id"] in old["reclaimed"]:
                    rental["why_ended"] = "reclaimed"
            rentals.append(rental)
    return rentals


def _is_queued_first_launch(old: Json) -> bool:
    """The deadline of such a launch left room for the wait in the cloud's queue."""
    has_had_machines = old["relaunches"] or old.get("moves") or old.get("replacement")
    return bool(old["inventory"]["machines"]["queued"] and old["deadline"] and not has_had_machines)
