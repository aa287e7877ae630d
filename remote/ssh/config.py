"""The user's SSH config, as their own `ssh -G` resolves it."""

from __future__ import annotations

import os
import pwd
import subprocess
from collections.abc import Sequence
from pathlib import Path

from trainrig.remote.errors import RemoteError

Settings = dict[str, list[str]]
"""The values of each keyword, which is in lower case."""

_RESOLVE_SECONDS = 120  # `Match exec` may run anything, such as a certificate's renewal.


def account_folder() -> Path | None:
    """The `.ssh` that OpenSSH would use, if it is not the one in `$HOME`.

    OpenSSH takes the home folder from the password database. We take `$HOME` whenever that has a `.ssh`.
    """
    try:
        theirs = Path(pwd.getpwuid(os.getuid()).pw_dir, ".ssh")
    except KeyError:
        return None
    ours = Path.home() / ".ssh"
    return theirs if ours != theirs and ours.is_dir() else None


def config_arguments(config_file: Path | None) -> list[str]:
    if config_file and not config_file.exists():
        raise RemoteError(f"The SSH config {config_file} does not exist.")
    if not config_file and account_folder():
        own = Path.home() / ".ssh/config"
        config_file = own if own.exists() else Path(os.devnull)
    return ["-F", str(config_file)] if config_file else []


def resolve(alias: str, arguments: Sequence[str]) -> Settings:
    try:
        done = subprocess.run(
            ["ssh", "-G", "-T", *arguments, alias],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_RESOLVE_SECONDS,
        )
    except FileNotFoundError:
        config = arguments[1] if "-F" in arguments[:1] else Path.home() / ".ssh/config"
        if os.path.isfile(config):
            raise RemoteError(f"Reading {config} needs `ssh`.", "Install OpenSSH's client.") from None
        return {}
    except subprocess.TimeoutExpired:
        raise RemoteError(f"`ssh -G {alias}` does not end.", "Check `Match exec` in your config.") from None
    if done.returncode:
        said = "\n".join(f"  {line}" for line in done.stderr.decode(errors="replace").splitlines())
        raise RemoteError(
            f"ssh refuses your SSH config:\n{said}", "Correct it, or name another with -S FILE."
        )
    settings: Settings = {}
    for line in os.fsdecode(done.stdout).splitlines():
        keyword, _, value = line.partition(" ")
        settings.setdefault(keyword, []).append(value)
    return settings
