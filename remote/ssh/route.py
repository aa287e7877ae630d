"""Everything needed to log in to a host, gathered from the host, the command line and the SSH config."""

from __future__ import annotations

import getpass
import os
import re
import socket
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from trainrig.inventories.destinations import split_destination
from trainrig.inventories.vocabulary import Host
from trainrig.remote.errors import RemoteError
from trainrig.remote.ssh.config import Settings, account_folder, config_arguments, resolve
from trainrig.remote.ssh.masters import Masters

_MAX_HOPS = 8
_DEFAULT_KEYS = ["~/.ssh/id_ed25519", "~/.ssh/id_ecdsa", "~/.ssh/id_rsa"]
_ALGORITHMS = ("ciphers", "macs", "kexalgorithms", "hostkeyalgorithms")
# Paramiko would ignore these. Each has the values that ask for nothing special.
_OPENSSH_ONLY = {
    "addressfamily": ("any",),
    "bindaddress": (),
    "bindinterface": (),
    "certificatefile": (),
    "knownhostscommand": ("none",),
    "nohostauthenticationforlocalhost": ("no",),
    "pkcs11provider": ("none",),
    "proxyusefdpass": ("no",),
    "pubkeyauthentication": ("yes", "true"),
    "revokedhostkeys": ("none",),
    "verifyhostkeydns": ("no", "false"),
}


@dataclass(frozen=True)
class SshOptions:
    """What the command line says about SSH."""

    config_file: Path | None = None
    identities: tuple[str, ...] = ()
    passphrase: str | None = field(default=None, repr=False)
    connect_seconds: float | None = None
    ask: Callable[[str], bool] | None = None
    """Puts a question to the user, where there is a terminal."""
    masters: Masters = field(default_factory=Masters, repr=False, compare=False)

    def absolute(self) -> SshOptions:
        """Returns them with paths that hold in any folder."""
        return replace(
            self,
            config_file=self.config_file and self.config_file.expanduser().absolute(),
            identities=tuple(str(Path(key).expanduser().absolute()) for key in self.identities),
        )


@dataclass(frozen=True)
class Route:
    name: str
    hostname: str
    port: int
    user: str
    identities: tuple[str, ...]
    """The key files that were named."""
    default_identities: tuple[str, ...]
    """Those of OpenSSH's usual key files that exist, if none was named."""
    identities_only: bool
    agent_socket: str | None
    pinned_keys: tuple[str, ...]
    key_alias: str | None
    known_hosts: tuple[str, ...]
    """The user's files. The first is where a newly accepted key is written."""
    global_known_hosts: tuple[str, ...]
    hash_known_hosts: bool
    strict: str
    connect_seconds: float
    jump: Route | None
    proxy_command: str | None
    algorithms: Mapping[str, list[str]]
    """Those that the config allows, by keyword."""
    alias: str
    arguments: tuple[str, ...]
    """With these, `ssh` reads the config for `alias` as we did."""
    needs_openssh: bool
    control_path: str | None
    control_persists: bool
    """The config has `ssh` leave a ControlMaster at `control_path` for later commands."""

    def __str__(self) -> str:
        return f"{self.user}@{self.hostname}:{self.port}"


def parse_destination(text: str) -> tuple[str | None, str, int | None]:
    if not (parts := split_destination(text)):
        raise RemoteError(f"'{text}' is not an SSH destination.", "Write an alias, host or user@host:port.")
    return parts


def find_route(host: Host, options: SshOptions, hops: int = 0) -> Route:
    given_user, alias, given_port = parse_destination(host.address)
    given_user, given_port = host.user or given_user, host.port or given_port
    login = [*(["-l", given_user] if given_user else []), *(["-p", str(given_port)] if given_port else [])]
    config, settings = _read_config(host, alias, login, options)

    def value(keyword: str, default: str = "") -> str:
        return settings.get(keyword, [default])[0]

    hostname, port = value("hostname", alias), given_port or int(value("port", "22"))
    user = given_user or value("user") or getpass.getuser()
    tokens = {"h": hostname, "n": alias, "k": value("hostkeyalias", alias), "p": str(port), "r": user}

    def paths(keyword: str, default: str = "none") -> tuple[str, ...]:
        # `ssh -G` joins them with spaces, and quotes none.
        words = re.split(r" (?=[/~])", value(keyword, default))
        return tuple(_in_home(word) for word in words if word != "none")

    keys = settings.get("identityfile", _DEFAULT_KEYS)
    are_defaults = set(_DEFAULT_KEYS) <= set(keys)
    keys = [_in_home(os.path.expandvars(_expand(key, tokens))) for key in keys if key != "none"]
    named = (host.key_file,) if host.key_file else (*options.identities, *([] if are_defaults else keys))
    own_route = bool(host.jump or host.proxy_command)
    jump = host.jump if own_route else value("proxyjump")
    proxy = host.proxy_command if own_route else value("proxycommand")
    agent = value("identityagent", "SSH_AUTH_SOCK")
    if agent == "SSH_AUTH_SOCK" or agent.startswith("$"):
        agent = os.environ.get(agent.removeprefix("$"), "none")
    timeout = value("connecttimeout")
    return Route(
        name=host.name,
        hostname=hostname,
        port=port,
        user=user,
        identities=named,
        default_identities=() if named else tuple(filter(os.path.exists, keys)),
        identities_only=value("identitiesonly") == "yes",
        agent_socket=None if host.key_file or agent == "none" else _in_home(agent),
        pinned_keys=host.host_keys,
        key_alias=value("hostkeyalias") or None,
        known_hosts=paths("userknownhostsfile", "~/.ssh/known_hosts ~/.ssh/known_hosts2") or (os.devnull,),
        global_known_hosts=paths("globalknownhostsfile", "/etc/ssh/ssh_known_hosts"),
        hash_known_hosts=value("hashknownhosts") == "yes",
        strict=value("stricthostkeychecking", "ask"),
        connect_seconds=options.connect_seconds or (int(timeout) if timeout.isdigit() else 0) or 20,
        jump=_jump_route(_expand(jump, tokens), alias, options, hops) if jump and jump != "none" else None,
        proxy_command=_expand(proxy, tokens) if proxy and proxy != "none" else None,
        algorithms={keyword: value(keyword).split(",") for keyword in _ALGORITHMS if keyword in settings},
        alias=alias,
        arguments=(*config, *login),
        needs_openssh=any(k in settings and value(k) not in usual for k, usual in _OPENSSH_ONLY.items())
        or "publickey" not in value("preferredauthentications", "publickey"),
        control_path=next(iter(paths("controlpath")), None),
        control_persists=value("controlmaster") == "auto" and value("controlpersist", "no") != "no",
    )


def _read_config(host: Host, alias: str, login: list[str], options: SshOptions) -> tuple[list[str], Settings]:
    """For a machine that we created, the config supplies only the proxy and the time-out, if it can."""
    config = config_arguments(options.config_file)
    if not host.host_keys:
        return config, resolve(alias, [*config, *login])
    if not host.user_space:
        with suppress(RemoteError):
            found = resolve(alias, [*config, *login])
            return config, {
                k: found[k] for k in ("connecttimeout", "proxyjump", "proxycommand") if k in found
            }
    return ["-F", os.devnull], {}


def _jump_route(chain: str, alias: str, options: SshOptions, hops: int) -> Route:
    earlier, _, last = chain.rpartition(",")
    if hops >= _MAX_HOPS:
        raise RemoteError(f"The jump hosts for {alias} form a loop.", "Check ProxyJump in your SSH config.")
    return find_route(Host(name=last, address=last, jump=earlier or None), options, hops + 1)


def _expand(text: str, tokens: Mapping[str, str]) -> str:
    """`ssh -G` leaves the tokens in key files and proxies."""
    if "%" not in text:
        return text
    here = socket.gethostname()
    local = {"%": "%", "d": str(Path.home()), "u": getpass.getuser(), "l": here, "L": here.partition(".")[0]}
    return re.sub("%(.)", lambda token: {**local, **tokens}.get(token[1], token[0]), text)


def _in_home(path: str) -> str:
    if (theirs := account_folder()) and Path(path).is_relative_to(theirs):
        return str(Path.home() / ".ssh" / Path(path).relative_to(theirs))
    return os.path.expanduser(path)
