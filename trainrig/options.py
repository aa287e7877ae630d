"""The options that the API takes, and the `Context` that they make."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypedDict

from trainrig.arguments import host_names
from trainrig.cluster.select import find_project
from trainrig.context import Ask, Context
from trainrig.events import Event
from trainrig.inventories.errors import TrainrigError
from trainrig.inventories.overrides import as_json
from trainrig.remote.ssh.route import SshOptions


class Options(TypedDict, total=False):
    """What `Project` and the module's functions take. Most are the flags of the same name."""

    project: str | Path | None
    """The project's folder. By default, the nearest one with a fabfile or a cluster."""
    provider: str | None
    overrides: Mapping[str, object]
    """Inventory values by dotted key, like {"machines.count": 2}."""
    name: str | None
    hosts: Sequence[str]
    rehearse: bool
    yes: bool
    ask: Ask | None
    """Answers questions. Without it or `yes`, a question raises Declined."""
    on_event: Callable[[Event], object] | None
    verbose: bool
    """Print events as the command line does."""
    ssh_config: str | Path | None
    identities: Sequence[str | Path]
    passphrase: str | None
    connect_seconds: float | None


def make_context(inventory: str | Path | None, options: Options) -> Context:
    if unknown := options.keys() - Options.__annotations__.keys():
        raise TypeError(f"There is no option {unknown.pop()!r}.")
    if inventory and options.get("provider"):
        raise TrainrigError("--provider and --inventory both choose the inventory.", "Keep one of them.")
    folder, config, overrides = (
        options.get("project"),
        options.get("ssh_config"),
        options.get("overrides", {}),
    )
    base = Path(folder).expanduser().absolute() if folder else Path.cwd()
    ssh = SshOptions(
        config_file=Path(config) if config else None,
        identities=tuple(map(str, options.get("identities", ()))),
        passphrase=options.get("passphrase"),
        connect_seconds=options.get("connect_seconds"),
        ask=options.get("ask"),
    )
    context = Context(
        project=find_project(base if folder else None),
        ask=options.get("ask"),
        yes=options.get("yes", False),
        inventory=base / Path(inventory).expanduser() if inventory else None,
        provider=options.get("provider"),
        overrides=as_json(overrides or {}),
        name=options.get("name") or (str(overrides["name"]) if overrides and overrides.get("name") else None),
        hosts=host_names(options.get("hosts", ())),
        rehearse=options.get("rehearse", False),
        ssh=ssh.absolute(),
    )
    listeners = [listener] if (listener := options.get("on_event")) else []
    if options.get("verbose"):
        from trainrig.terminal.events import EventPrinter

        listeners.append(EventPrinter())
    return replace(context, emit=lambda event: [listen(event) for listen in listeners])
