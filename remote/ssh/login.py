"""Offers keys one by one and notes what became of each, because Paramiko reports only its last guess."""

from __future__ import annotations

import os
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import paramiko
from cryptography.exceptions import UnsupportedAlgorithm
from paramiko.agent import AgentSSH
from paramiko.pkey import UnknownKeyType

from trainrig.remote.errors import LoginRefused
from trainrig.remote.ssh.route import Route

_loading = threading.Lock()


class LoginCutShort(EOFError):
    """The network failed, or the host allows few tries, or an agent could not sign."""


class KeyLogin:
    """An authentication strategy, in Paramiko's sense."""

    def __init__(self, route: Route, passphrase: str | None) -> None:
        self._route, self._passphrase = route, passphrase
        self._outcomes: list[str] = []

    def authenticate(self, transport: paramiko.Transport) -> None:
        with ExitStack() as cleanup:
            for label, key in self._keys(cleanup):
                try:
                    still_wanted = transport.auth_publickey(self._route.user, key)
                except paramiko.BadAuthenticationType as error:
                    still_wanted = list(error.allowed_types)
                except paramiko.AuthenticationException as error:
                    if "timeout" in str(error).lower() or "transport shut down" in str(error):
                        raise self._hung_up() from None
                    self._outcomes.append(f"{label}: refused by the host")
                    continue
                except paramiko.SSHException as error:
                    if not transport.is_active():
                        raise self._hung_up() from None
                    self._outcomes.append(f"{label}: {error}")
                    continue
                if not still_wanted:
                    return
                self._outcomes.append(f"{label}: the host wants {' or '.join(still_wanted)}")
                break
        raise self._refusal()

    def _hung_up(self) -> Exception:
        if len(self._outcomes) < 3:
            return LoginCutShort("the connection ended during login")
        self._outcomes.append("the host hung up after too many keys; set `IdentitiesOnly yes` for it")
        return self._refusal()

    def _refusal(self) -> LoginRefused:
        outcomes = self._outcomes or ["there is no key to offer: no agent, and no ~/.ssh/id_* file"]
        return LoginRefused(
            f"{self._route.name}: cannot log in as {self._route}.\n" + "\n".join(f"  {o}" for o in outcomes),
            "Check the user name, and that the key is in its authorized_keys. `-i FILE` names another.",
        )

    def _keys(self, cleanup: ExitStack) -> Iterator[tuple[str, paramiko.PKey]]:
        route = self._route
        yield from self._from_files(route.identities)
        wanted = "".join(map(_public_half, route.identities or route.default_identities))
        # A host hangs up after a few keys, so those that were named go before the rest of a full agent.
        for key in sorted(self._agent_keys(cleanup), key=lambda key: key.get_base64() not in wanted):
            if not route.identities_only or key.get_base64() in wanted:
                yield f"agent key {key.comment or key.fingerprint}", key
        yield from self._from_files(route.default_identities)

    def _from_files(self, paths: tuple[str, ...]) -> Iterator[tuple[str, paramiko.PKey]]:
        for path in dict.fromkeys(paths):
            try:
                with _loading:
                    key = _load(path, os.stat(path).st_mtime_ns, self._passphrase)
            except OSError as error:
                self._outcomes.append(f"{path}: {error.strerror}")
            except (
                ValueError,
                TypeError,
                UnsupportedAlgorithm,
                UnknownKeyType,
                paramiko.SSHException,
            ) as error:
                locked = any(word in str(error).lower() for word in ("password", "encrypted", "checksum"))
                cause = (
                    "needs its passphrase; add it to an agent with ssh-add"
                    if locked
                    else "left to ssh to read"
                )
                self._outcomes.append(f"{path}: {cause}")
            else:
                yield path, key

    def _agent_keys(self, cleanup: ExitStack) -> tuple[paramiko.AgentKey, ...]:
        if not self._route.agent_socket:
            return ()
        connection = cleanup.enter_context(socket.socket(socket.AF_UNIX))
        connection.settimeout(60)
        agent = AgentSSH()
        try:
            connection.connect(self._route.agent_socket)
            agent._connect(connection)  # type: ignore[attr-defined]
        except (OSError, paramiko.SSHException) as error:
            self._outcomes.append(f"agent at {self._route.agent_socket}: {error}")
            return ()
        return agent.get_keys()


@cache
def _load(path: str, _version: int, passphrase: str | None) -> paramiko.PKey:
    try:
        return paramiko.PKey.from_path(path)
    except (TypeError, ValueError):
        if passphrase is None:
            raise
        return paramiko.PKey.from_path(path, passphrase.encode())  # type: ignore[arg-type]


def _public_half(path: str) -> str:
    public = Path(path if path.endswith(".pub") else f"{path}.pub")
    return public.read_text(errors="replace") if public.is_file() else ""
