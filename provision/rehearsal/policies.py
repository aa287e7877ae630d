"""Deciding, as the clouds do, whether the documented policies allow a request."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Literal

from trainrig.inventories.permissions import MACHINE, USER, Statement, bucket_statements, statement

Caller = Literal["user", "machine", "owner"]
"""The user's login, the machines' role, or the buckets' owner, whom no policy limits."""
_REFUSALS_KEPT = 1000


@dataclass(frozen=True)
class Need:
    """One permission that a request takes."""

    action: str
    resource: str = "*"
    keys: Collection[str] = ()
    """The condition keys that the request has."""


class Policies:
    def __init__(self) -> None:
        self.refusals: deque[tuple[Caller, str]] = deque(maxlen=_REFUSALS_KEPT)
        self.reset()

    def reset(self) -> None:
        self.refusals.clear()
        self.withheld: dict[Caller, Collection[str]] = {}
        """The documented actions that each caller lacks."""
        self._statements: dict[Caller, list[Statement]] = {
            "user": [statement(grant) for grants in USER.values() for grant in grants],
            "machine": [statement(g) for grants in MACHINE.values() for g in grants if not g.buckets],
        }

    def allow_bucket(self, url: str, is_storage: bool) -> None:
        """Gives the machines' role the policy that trainrig prints for this folder."""
        held = self._statements["machine"]
        held += [each for each in bucket_statements(MACHINE, url, is_storage) if each not in held]

    def missing(self, caller: Caller, needs: Iterable[Need]) -> str | None:
        """The first action that the caller may not take, which is recorded as a refusal."""
        for need in needs if caller != "owner" else ():
            is_withheld = need.action in self.withheld.get(caller, ())
            if is_withheld or not any(_allows(each, need) for each in self._statements[caller]):
                self.refusals.append((caller, need.action))
                return need.action
        return None


def _allows(allowed: Statement, need: Need) -> bool:
    resources = [allowed["Resource"]] if isinstance(allowed["Resource"], str) else allowed["Resource"]
    return (
        need.action in allowed["Action"]
        and any(fnmatchcase(need.resource, pattern.replace("[", "[[]")) for pattern in resources)
        and all(key in need.keys for key in allowed.get("Condition", {}).get("Null", {}))
    )
