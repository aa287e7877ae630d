"""Launch metadata, kept in a cluster's folder: how it was asked for, and which runs it has had."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from trainrig.cluster.secrets import without_secrets
from trainrig.context import Context
from trainrig.provision import ledger
from trainrig.provision.cluster import Cluster
from trainrig.remote.agent.records import read_record
from trainrig.remote.ssh.route import SshOptions

FORMAT = 2
"""Format 1 has no `overrides`."""


@dataclass(frozen=True)
class LaunchMetadata:
    inventory: str = ""
    ssh: Mapping[str, Any] = field(default_factory=dict)
    overrides: Mapping[str, object] = field(default_factory=dict)


def read_metadata(cluster: Cluster) -> LaunchMetadata:
    stored = read_record(str(ledger.folder(cluster) / "origin.json")) or {}
    return LaunchMetadata(stored.get("inventory", ""), stored.get("ssh", {}), stored.get("overrides", {}))


def save_metadata(context: Context, cluster: Cluster) -> None:
    earlier = read_metadata(cluster)
    ssh = stored_ssh_flags(ssh_options(context, earlier.ssh))
    overrides = {**earlier.overrides, **context.overrides, **({"name": cluster.name} if context.name else {})}
    metadata = LaunchMetadata(
        str(context.inventory_path()), ssh, without_secrets(overrides, cluster.inventory)
    )
    text = json.dumps({"format": FORMAT, **asdict(metadata)}, default=str)
    ledger.write_private(ledger.folder(cluster) / "origin.json", text)


def ssh_options(context: Context, stored: Mapping[str, Any]) -> SshOptions:
    """`-S` and `-i` as given now, else as given earlier."""
    config = context.ssh.config_file or stored.get("config")
    identities = context.ssh.identities or tuple(stored.get("identities", ()))
    return replace(context.ssh, config_file=Path(config) if config else None, identities=identities)


def stored_ssh_flags(options: SshOptions) -> dict[str, Any]:
    config = options.config_file
    return {"config": config and str(config), "identities": list(options.identities)}


def note_run(cluster: Cluster, run_id: str) -> None:
    """`runs/` may be deleted, and `down` must still know that results can be on the hosts."""
    (ledger.folder(cluster) / f"run-{run_id}").touch()


def note_login(cluster: Cluster, host: str, host_time: float) -> None:
    """So that `down` looks for files that were made in `trainrig ssh`."""
    logins = {host: host_time, **first_logins(cluster)}
    ledger.write_private(ledger.folder(cluster) / "logins.json", json.dumps(logins))


def first_logins(cluster: Cluster) -> dict[str, float]:
    """For each host, by its clock."""
    return read_record(str(ledger.folder(cluster) / "logins.json")) or {}


def runs_started_on(cluster: Cluster) -> set[str]:
    return {path.name.removeprefix("run-") for path in ledger.folder(cluster).glob("run-*")}
