"""Running the user's own `ssh`, with the same guarantees as our own connections."""

from __future__ import annotations

import math
import re
import shlex
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from trainrig.remote.errors import HostKeyRefused, LoginRefused, RemoteError, Unreachable
from trainrig.remote.ssh.config import account_folder
from trainrig.remote.ssh.host_keys import strictness
from trainrig.remote.ssh.masters import prompt_lock
from trainrig.remote.ssh.route import Route

_PINNED_ALIAS = "trainrig-host"
_BATCH = "-oBatchMode=yes"
_IDLE_SECONDS = 60
"""How long our ControlMaster waits for its next use, also after trainrig was killed."""
_HOST_KEY_REFUSED = re.compile("Host key verification failed|revoked", re.IGNORECASE)
_LOGIN_REFUSED = re.compile(r"Permission denied \(|Too many authentication failures")


def command(
    route: Route, scratch: Path, options: Sequence[str], control_path: str | None, jump: Sequence[str] | None
) -> list[str]:
    """Up to and including the destination. Pinned keys are written below `scratch`."""
    settings = {"StrictHostKeyChecking": strictness(route), "RemoteCommand": "none"}
    if settings["StrictHostKeyChecking"] == "yes":
        settings["NoHostAuthenticationForLocalhost"] = "no"  # It would let a changed key in.
    identities = route.identities
    if account_folder():
        identities = (*identities, *route.default_identities) or ("none",)
        settings["UserKnownHostsFile"] = " ".join(map(_path, route.known_hosts))
        settings["ControlPath"] = _path(route.control_path or "none")
    if route.pinned_keys:
        (scratch / "known_hosts").write_text("".join(f"{_PINNED_ALIAS} {key}\n" for key in route.pinned_keys))
        settings |= {
            "HostName": _literal(route.hostname),
            "HostKeyAlias": _PINNED_ALIAS,
            "UserKnownHostsFile": _path(str(scratch / "known_hosts")),
            "IdentitiesOnly": "yes",
            "ForwardAgent": "no",
            "ControlPath": "none",
        }
    if control_path:
        settings |= {"ControlPath": _path(control_path), "ControlMaster": "no"}
    # In place of ProxyJump, which would pass none of these settings on to the jump host.
    if proxy := shlex.join(jump) if jump else route.proxy_command:
        settings["ProxyCommand"] = _literal(proxy)
    return [
        *("ssh", *route.arguments, *options),
        *(f"-o{keyword}={value}" for keyword, value in settings.items()),
        *(f"-oIdentityFile={_path(path)}" for path in identities if "%" not in path or Path(path).exists()),
        route.alias,
    ]


def jump_options(target: Route, options: Sequence[str]) -> list[str]:
    return ["-W", f"[{target.hostname}]:{target.port}", *([_BATCH] if _BATCH in options else [])]


def master_options(route: Route, path: str, shared: bool, stall_seconds: float) -> list[str]:
    """With these, `ssh` exits once it has logged in, and leaves a ControlMaster at `path`."""
    return [
        *("-N", "-oClearAllForwardings=yes", "-oLogLevel=ERROR"),
        *(f"-oServerAliveInterval={math.ceil(stall_seconds / 3)}", "-oServerAliveCountMax=3"),
        f"-oConnectTimeout={math.ceil(route.connect_seconds)}",
        f"-oControlPath={_path(path)}",
        *([] if shared else ["-oControlMaster=yes", f"-oControlPersist={_IDLE_SECONDS}"]),
    ]


def log_in(route: Route, build: Callable[..., list[str]], can_prompt: bool, seconds: float) -> None:
    """All hosts try at once in silence. Those that need an answer then take turns at the terminal."""
    try:
        _run(route, build(_BATCH), seconds)
    except (LoginRefused, HostKeyRefused):
        if not can_prompt:
            raise
        with prompt_lock:
            _run(route, build(), None)


def _run(route: Route, words: list[str], seconds: float | None) -> None:
    # Not a pipe, which the ControlMaster and its proxy would hold open.
    with tempfile.TemporaryFile() as errors:
        try:
            null = subprocess.DEVNULL
            if not subprocess.call(words, stdin=null, stdout=null, stderr=errors, timeout=seconds):
                return
        except subprocess.TimeoutExpired:
            raise Unreachable(f"{route.name}: ssh did not log in to {route} in {seconds:.0f} s.") from None
        errors.seek(0)
        raise _failure(route, errors.read().decode(errors="replace"))


def _failure(route: Route, said: str) -> RemoteError:
    lines = ["".join(filter(str.isprintable, line)) for line in said.splitlines() if line.strip("@ ")]
    quoted = "".join(f"\n  ssh: {line.removeprefix('ssh: ')}" for line in lines[-8:])
    if _HOST_KEY_REFUSED.search(said):
        state = "has changed" if "HAS CHANGED" in said else "is not trusted"
        return HostKeyRefused(
            f"{route.name}: the host key of {route}, or of a host on the way, {state}.{quoted}",
            f"`ssh {route.alias}` shows the key.",
        )
    if _LOGIN_REFUSED.search(said):
        return LoginRefused(
            f"{route.name}: cannot log in as {route}.{quoted}",
            "Check the user name, and that the key is in its authorized_keys. `-i FILE` names another.\n"
            "A password or a second factor needs a terminal, SSH_ASKPASS or a live ControlMaster.",
        )
    return Unreachable(f"{route.name}: cannot reach {route}.{quoted}")


def _literal(text: str) -> str:
    return text.replace("%", "%%")


def _path(path: str) -> str:
    return '"' + _literal(path).replace("\\", "\\\\").replace('"', '\\"') + '"'
