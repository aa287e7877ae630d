"""An SSH config for the machines that we created, which the user's own config can `Include`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from trainrig.inventories.files import write_atomically
from trainrig.inventories.vocabulary import Host
from trainrig.provision.cluster import Cluster

FILE = "ssh_config"
_KNOWN_HOSTS = "ssh_known_hosts"


def write(folder: Path, clusters: Sequence[Cluster]) -> None:
    pins, entries = [], []
    for cluster in clusters:
        # A name that two projects share stays with the cluster that had it first.
        is_first = next(other for other in clusters if other.name.lower() == cluster.name.lower()) is cluster
        for rank, host in enumerate(cluster.hosts):
            unique = f"trainrig-{cluster.id}-{rank}"
            named = [cluster.name] * (rank == 0) + [f"{cluster.name}.{host.name}"] if is_first else []
            if host.host_keys:
                pins += [f"{unique} {key}\n" for key in host.host_keys]
                entries.append(_entry([*named, unique], host, folder / _KNOWN_HOSTS))
    write_atomically(folder / _KNOWN_HOSTS, "".join(pins), private=True)
    header = "# trainrig rewrites this file whenever its machines change.\n"
    write_atomically(folder / FILE, "\n".join([header, *entries]), private=True)


def quoted(path: Path | str) -> str:
    return '"' + str(path).replace("\\", "\\\\").replace('"', '\\"') + '"'


def _entry(aliases: list[str], host: Host, known_hosts: Path) -> str:
    settings = {
        "HostName": host.address,
        "Port": host.port,
        "User": host.user and quoted(host.user),
        "IdentityFile": host.key_file and quoted(host.key_file.replace("%", "%%")),
        "IdentitiesOnly": "yes",
        "HostKeyAlias": aliases[-1],
        "UserKnownHostsFile": quoted(str(known_hosts).replace("%", "%%")),
        "StrictHostKeyChecking": "yes",
        "UpdateHostKeys": "no",
        "CheckHostIP": "no",
        "ForwardAgent": "no",
        # A master could outlive the machine that the name stood for.
        "ControlPath": "none",
        "ProxyJump": host.jump,
        "ProxyCommand": "none" if host.user_space else host.proxy_command,
    }
    lines = (f"  {key} {' '.join(str(value).splitlines())}\n" for key, value in settings.items() if value)
    return f"Host {' '.join(aliases)}\n{''.join(lines)}"
