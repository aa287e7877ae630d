"""One set of API clients for each cloud in a process, which is made anew once its login is refused."""

from __future__ import annotations

import os
import threading
from typing import ClassVar, TypeVar, cast

from trainrig.inventories.logins import forget_logins
from trainrig.provision.errors import LoginExpired
from trainrig.provision.provider import Access

S = TypeVar("S", bound="Session")
_open: dict[object, Session] = {}
_lock = threading.RLock()


class Session:
    VARIABLES: ClassVar[tuple[str, ...]] = ()
    """How the environment variables that choose a login start."""
    KEY_VARIABLE: ClassVar[str] = ""
    """The variable whose keys outrank every login but a named profile."""

    def __init__(self, access: Access) -> None:
        self._access = access
        self._is_stale = False

    @classmethod
    def shared(cls: type[S], access: Access) -> S:
        """The process's session. After a refused login it is a new one, which reads the credentials again."""
        variables = frozenset(item for item in os.environ.items() if item[0].startswith(cls.VARIABLES))
        # A forked process must not share its parent's connections.
        key = (cls, access, variables, os.getpid())
        with _lock:
            if key not in _open or _open[key]._is_stale:
                _open[key] = cls(access)
            return cast(S, _open[key])

    def _refused(self, error: LoginExpired) -> LoginExpired:
        self._is_stale = True
        forget_logins(*self.VARIABLES)
        if self.KEY_VARIABLE in os.environ and not (self._access.key or self._access.profile):
            error.renewable = False
            error.remedy = (
                f"The keys come from {self.KEY_VARIABLE}, which a running command cannot renew. "
                f"Export new ones, or unset them and log in with: {error.command}"
            )
        return error


def forget_sessions() -> None:
    with _lock:
        for session in _open.values():
            forget_logins(*session.VARIABLES)
        _open.clear()
