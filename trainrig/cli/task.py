"""A Fabric task that runs once, calls the API, and ends in a message and an exit code, not a traceback."""

from __future__ import annotations

import inspect
import os
import re
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fabric import Task
from invoke import Exit

from trainrig.cli.exit_codes import BROKEN_PIPE, FAILED, INTERRUPTED, MISUSE

if TYPE_CHECKING:
    from trainrig.api import Project

_HELP = {
    "hosts": "Cluster host names or SSH destinations, separated by commas. With no value: every host.",
    "name": "Which cluster, when this project has several.",
    "provider": "The project's inventories/NAME.yaml, else the shipped one, such as local or aws.",
    "inventory": "Use this inventory file.",
    "rehearse": "Use a stand-in cloud on this computer. No account is needed, and nothing is paid.",
    "yes": "Answer yes to every question.",
    "json": "Print the result as JSON.",
    "keep": "Leave the machines up after a failure.",
    "wait": "With no capacity, keep asking for as long as limits.lifetime.",
    "no_setup": "Use the hosts as they are.",
    "no_preflight": "Rent a TPU without first checking the job on this computer's CPU.",
    "interactive": "Give the job your terminal, so that breakpoint() works. Ctrl-] detaches.",
    "detach": "Return as soon as the job has started.",
    "controller": "With --detach: rented, none, or an SSH host of yours that has its own cloud login.",
    "resume": "Continue this run (an id, or 'latest') or grid from its checkpoint, with its own code.",
    "label": "A few words that tell this run from others in `runs`.",
    "new_code": "With --resume: use the project as it is now.",
    "devices": "Take only some cards of each host: a count (2), or card numbers (0,2 or 3,).",
    "queue": "Wait in the hosts' queue if they are busy.",
    "grid": "NAME=VALUE,VALUE: one run for each combination, with {NAME} in the command. Repeatable.",
    "set": "KEY=VALUE: override an inventory key, such as limits.lifetime=2h. Repeatable.",
    "gpu": "Short for --set machines.gpu=..., such as T4 or A10G:4.",
    "count": "Short for --set machines.count=...",
    "budget": "Short for --set limits.budget=...",
    "env": "NAME=VALUE: short for --set job.env.NAME=VALUE. Repeatable.",
}
# Every task that reads an inventory takes these. Each flag's value completes a KEY=VALUE.
_OVERRIDES = {
    "set": "",
    "gpu": "machines.gpu=",
    "count": "machines.count=",
    "budget": "limits.budget=",
    "env": "job.env.",
}
_REPEATABLE = ("grid", "set", "env", "forward")
_START_EARLY = ("train", "tune", "setup", "push", "pull", "exec")
"""These tasks connect to every host that `--hosts` names."""
_CREATED_HOST = re.compile(r"host-\d+")
"""Such a name may be that of a cluster's machine, and mean another to SSH."""
_SHORT = {"forward": "L"}


@dataclass(frozen=True)
class CommandLine:
    """What the command line holds besides a task's own flags."""

    program: str = "trainrig"
    hosts: str | None = None
    command: tuple[str, ...] = ()
    ssh_config: str | None = None
    identities: tuple[str, ...] = ()
    passphrase: str | None = field(default=None, repr=False)
    connect_seconds: float | None = None
    debug: bool = False
    dry: bool = False

    @property
    def host_names(self) -> list[str]:
        return [name.strip() for name in (self.hosts or "").split(",") if name.strip()]


class RigTask(Task):  # type: ignore[misc]
    line = CommandLine()

    def __init__(self, body: Callable[..., int | None], takes_command: bool, flags: dict[str, str]) -> None:
        own = [p for p in list(inspect.signature(body).parameters.values())[1:] if p.name != "command"]
        self._own, self._takes_command = [parameter.name for parameter in own], takes_command
        added = _OVERRIDES if "inventory" in self._own else ()
        keyword = inspect.Parameter.KEYWORD_ONLY
        # Every task takes --yes, so that a script can pass it to all of them.
        yes = [] if "yes" in self._own else [inspect.Parameter("yes", keyword, default=False)]
        self._signature = inspect.Signature(
            [*own, *(inspect.Parameter(n, keyword, default=None) for n in added), *yes]
        )
        self._described = {name: (flags.get(name) or _HELP[name]) for name in self._signature.parameters}
        optional = ["hosts"] if "hosts" in self._own else []
        name = body.__name__.rstrip("_")
        # Automatic short flags would turn `down -d` into `down --discard`.
        super().__init__(body, name=name, optional=optional, iterable=_REPEATABLE, auto_shortflags=False)

    def argspec(self, body: Callable[..., object]) -> inspect.Signature:
        return self._signature

    def arg_opts(self, name: str, default: object, taken_names: set[str]) -> Any:
        options = super().arg_opts(name, default, taken_names)
        if name in _SHORT:
            options |= {"names": [name, _SHORT[name]], "kind": list, "default": []}
        return options

    def get_arguments(self, ignore_unknown_help: bool | None = None) -> Any:
        """Invoke uses up the descriptions each time that it is asked."""
        self.help = dict(self._described)
        return super().get_arguments(ignore_unknown_help)

    def refuse_misuse(self, line: CommandLine, is_last: bool) -> None:
        """Fabric takes these for its own, and would run the task as if they were not there."""
        if line.dry and "dry_run" not in self._own:
            raise Exit(
                f"`{self.name}` has no dry run, so nothing was done. `plan` shows what `up` would do.", MISUSE
            )
        if is_last and line.command and not self._takes_command:
            raise Exit(f"`{self.name}` takes no command after `--`, so nothing was done.", MISUSE)
        if is_last and line.hosts and "hosts" not in self._own:
            raise Exit(f"`{self.name}` takes no --hosts, so nothing was done.", MISUSE)

    def __call__(self, context: Any, *arguments: Any, **flags: Any) -> None:
        flags = {**dict(zip(self._own, arguments, strict=False)), **flags}
        line = replace(self.line, hosts=flags.get("hosts") or self.line.hosts)
        own = {name: value for name, value in flags.items() if name in (*self._own, "command")}
        if self._takes_command:
            own.setdefault("command", line.command)
        if line.dry:
            own["dry_run"] = True
        self.times_called += 1
        _treat_signals_as_ctrl_c()
        # A named cluster and a resumed run may have SSH flags of their own on record.
        is_early = line.hosts and self.name in _START_EARLY and not (flags.get("name") or flags.get("resume"))
        with _starting_early(line) if is_early else nullcontext():
            call_api(line, flags, lambda project: self.body(project, **own))


def task(takes_command: bool = False, **flags: str) -> Callable[[Callable[..., int | None]], RigTask]:
    """The function gets a `Project` and its flags, and returns an exit code. `flags` describes rare ones."""
    return lambda body: RigTask(body, takes_command, flags)


@contextmanager
def _project_imports_last() -> Iterator[None]:
    """`fab` puts the project first on the import path, where its `secrets.py` would shadow Python's."""
    before = sys.path.copy()
    # Sorting in place would leave it empty meanwhile, for other threads that import.
    sys.path[:] = sorted(before, key=lambda entry: os.path.isfile(os.path.join(entry, "fabfile.py")))
    try:
        yield
    finally:
        sys.path[:] = before


@_project_imports_last()
def _starting_early(line: CommandLine) -> AbstractContextManager[None]:
    from trainrig.remote.early import starting_early
    from trainrig.remote.ssh.route import SshOptions

    config = Path(line.ssh_config) if line.ssh_config else None
    options = SshOptions(config, line.identities, line.passphrase, line.connect_seconds)
    destinations = [name for name in line.host_names if not _CREATED_HOST.fullmatch(name)]
    return starting_early(destinations, options.absolute())


@_project_imports_last()
def call_api(line: CommandLine, flags: dict[str, Any], body: Callable[[Project], int | None]) -> None:
    from trainrig.terminal import output
    from trainrig.terminal.clusters import mention_billing

    output.configure(line.program, json=bool(flags.get("json")))
    project = None
    try:
        code = body(project := _open_project(line, flags))
    except KeyboardInterrupt:
        code = INTERRUPTED
    except BrokenPipeError:
        output.silence(sys.stdout)
        raise Exit(code=BROKEN_PIPE) from None
    except Exception as error:
        if line.debug:
            raise
        output.show_error(error, as_result=True)
        code = FAILED
    if code:
        if project:
            mention_billing(project.folder)
        raise Exit(code=code)


@contextmanager
def checking_host_keys(line: CommandLine) -> Iterator[None]:
    """Surrounds the user's own tasks, whose connections Fabric would open to any host."""
    with _project_imports_last():
        from trainrig.remote.errors import HostKeyRefused
        from trainrig.remote.ssh.fabric_host_keys import check_host_keys
        from trainrig.remote.ssh.route import SshOptions
        from trainrig.terminal import output

    config = Path(line.ssh_config).expanduser().resolve() if line.ssh_config else None
    check_host_keys(SshOptions(config, ask=output.ask if output.can_ask() else None))
    try:
        yield
    except HostKeyRefused as error:
        output.show_error(error, as_result=True)
        raise Exit(code=FAILED) from None


def _open_project(line: CommandLine, flags: dict[str, Any]) -> Project:
    from trainrig.api import Project
    from trainrig.inventories.errors import TrainrigError
    from trainrig.inventories.overrides import parse_override
    from trainrig.terminal import output

    if line.hosts and not line.host_names:
        raise TrainrigError("--hosts names no host.", "Name some, or give it no value for all.")
    settings = [
        f"{prefix}{value}"
        for flag, prefix in _OVERRIDES.items()
        if (given := flags.get(flag)) is not None
        for value in (given if isinstance(given, list) else [given])
    ]
    return Project(
        flags.get("inventory"),
        provider=flags.get("provider"),
        overrides=dict(map(parse_override, settings)),
        name=flags.get("name"),
        hosts=line.host_names,
        rehearse=bool(flags.get("rehearse")),
        yes=bool(flags.get("yes")),
        ask=output.ask if output.can_ask() else None,
        verbose=True,
        ssh_config=line.ssh_config,
        identities=line.identities,
        passphrase=line.passphrase,
        connect_seconds=line.connect_seconds,
    )


def _treat_signals_as_ctrl_c() -> None:
    """A closed terminal or a `kill` gets the same clean-up."""
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, signal.default_int_handler)
