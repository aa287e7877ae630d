"""Deciding whether a host's key is the right one. Fabric by itself accepts any."""

from __future__ import annotations

import base64
import hmac
import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import paramiko

from trainrig.remote.errors import HostKeyRefused
from trainrig.remote.ssh.masters import prompt_lock
from trainrig.remote.ssh.route import Route

_ACCEPTS_NEW = ("accept-new", "no", "off", "false")


@dataclass
class KnownKeys:
    trusted: dict[str, str] = field(default_factory=dict)
    """Each key, and where it is recorded."""
    revoked: set[str] = field(default_factory=set)
    has_authority: bool = False
    """A certificate authority vouches for the host, which only OpenSSH can check."""


def key_line(key: paramiko.PKey) -> str:
    return f"{key.get_name()} {key.get_base64()}"


def known_keys(route: Route) -> KnownKeys:
    known = KnownKeys({" ".join(key.split()[:2]): "the cluster's state" for key in route.pinned_keys})
    for path in () if route.pinned_keys else (*route.known_hosts, *route.global_known_hosts):
        try:
            lines = Path(path).read_text(errors="replace").splitlines()
        except OSError:
            continue
        for number, line in enumerate(lines, 1):
            words = line.split()
            marker = words.pop(0) if line.lstrip().startswith("@") else None
            if len(words) < 3 or words[0].startswith("#") or not _names_host(words[0], _known_as(route)):
                continue
            if marker == "@revoked":
                known.revoked.add(" ".join(words[1:3]))
            elif marker == "@cert-authority":
                known.has_authority = True
            elif marker is None:
                known.trusted[" ".join(words[1:3])] = f"{path}:{number}"
    return known


def strictness(route: Route) -> str:
    """The `StrictHostKeyChecking` under which `ssh` refuses what we would. Its "no" lets a changed key in."""
    if known_keys(route).trusted:
        return "yes"
    return "accept-new" if route.strict in _ACCEPTS_NEW else route.strict


class Verifier(paramiko.MissingHostKeyPolicy):
    """Paramiko is given no keys of its own, so it brings every one here."""

    def __init__(self, route: Route, ask: Callable[[str], bool] | None) -> None:
        self._route, self._ask = route, ask
        self._known = known_keys(route)

    def prefer_known_types(self, transport: paramiko.Transport) -> None:
        """A server has keys of several types, and should show one that we can check."""
        types = {key.split()[0] for key in self._known.trusted}
        types |= {"rsa-sha2-512", "rsa-sha2-256"} if "ssh-rsa" in types else set()
        options = transport.get_security_options()
        options.key_types = sorted(options.key_types, key=lambda name: name not in types)

    def missing_host_key(self, client: paramiko.SSHClient, hostname: str, key: paramiko.PKey) -> None:
        route, shown = self._route, f"{key.algorithm_name} key {key.fingerprint}"
        if key_line(key) in self._known.revoked:
            raise HostKeyRefused(f"{route.name}: its {shown} is marked as revoked in your known hosts.")
        if key_line(key) in self._known.trusted:
            return
        if self._known.trusted:
            place = next(iter(self._known.trusted.values()))
            forget = shlex.join(["ssh-keygen", "-f", place.rpartition(":")[0], "-R", _known_as(route)])
            raise HostKeyRefused(
                f"{route.name}: the host key of {route} has changed. Its {shown} is not the one in {place}.",
                "Another machine answers at that address, or someone is intercepting the connection."
                + ("" if route.pinned_keys else f" If you know that it was reinstalled: {forget}"),
            )
        with prompt_lock:
            if key_line(key) not in known_keys(route).trusted:
                self._accept_unknown(key, shown)

    def _accept_unknown(self, key: paramiko.PKey, shown: str) -> None:
        route = self._route
        problem = f"{route.name}: {_known_as(route)} is not a known host. It shows the {shown}."
        asked = route.strict == "ask" and self._ask is not None and self._ask(f"{problem} Trust it?")
        if not asked and route.strict not in _ACCEPTS_NEW:
            raise HostKeyRefused(
                problem,
                "If that is right, log in once with ssh, or set `StrictHostKeyChecking accept-new` for it.",
            )
        path = Path(route.known_hosts[0])
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        ends_open = path.is_file() and path.read_bytes()[-1:] not in (b"", b"\n")
        name = paramiko.HostKeys.hash_host(_known_as(route)) if route.hash_known_hosts else _known_as(route)
        with path.open("a") as file:
            file.write("\n" * ends_open + f"{name} {key_line(key)}\n")


def _known_as(route: Route) -> str:
    hostname = route.hostname.lower()
    return route.key_alias or (hostname if route.port == 22 else f"[{hostname}]:{route.port}")


def _names_host(names: str, host: str) -> bool:
    if not names.startswith("|1|"):
        return _matches(names.split(","), host)
    try:
        salt, digest = map(base64.b64decode, names[3:].split("|"))
    except ValueError:
        return False
    return hmac.digest(salt, host.encode(), "sha1") == digest


def _matches(patterns: list[str], name: str) -> bool:
    """OpenSSH's pattern lists: `*` and `?` are wild, and one match of a `!` pattern rules a name out."""

    def fits(pattern: str) -> bool:
        if "*" not in pattern and "?" not in pattern:  # Compiling each line of a long file would be slow.
            return pattern.lower() == name.lower()
        regex = re.escape(pattern).replace(r"\*", ".*").replace(r"\?", ".")
        return bool(re.fullmatch(regex, name, re.IGNORECASE))

    hits = [pattern for pattern in patterns if fits(pattern.removeprefix("!"))]
    return bool(hits) and not any(pattern.startswith("!") for pattern in hits)
