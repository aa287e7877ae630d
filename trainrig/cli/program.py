"""Fabric's command-line program, with the defaults that would hurt our users changed."""

from __future__ import annotations

import atexit
import gc
import logging
import os
import sys
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fabric import Executor
from fabric import main as fabric_main
from invoke import Exit, ParseError, Parser

from trainrig import __version__
from trainrig.cli.arguments import split_arguments
from trainrig.cli.task import CommandLine, RigTask, call_api, checking_host_keys

if TYPE_CHECKING:
    from trainrig.api import Project

_EVERY_HOST = "*"


class RunOnce(Executor):  # type: ignore[misc]
    """Our tasks deal with all hosts themselves. The user's own tasks still run once for each."""

    def expand_calls(self, calls: list[Any], apply_hosts: bool = True) -> list[Any]:
        expanded = []
        for call in calls:
            is_ours = isinstance(getattr(call, "task", call), RigTask)
            expanded += super().expand_calls([call], apply_hosts and not is_ours)
        return expanded

    def normalize_hosts(self, hosts: Any) -> Any:
        every = hosts == [_EVERY_HOST]
        return super().normalize_hosts([c.original_host for c in self._connections("")] if every else hosts)

    def parameterize(self, call: Any, connection_init_kwargs: dict[str, Any]) -> Any:
        """A cluster's host is reached our way. Any other name is Fabric's to resolve."""
        parameterized = super().parameterize(call, connection_init_kwargs)
        host, by_fabric = connection_init_kwargs["host"], parameterized.make_context
        parameterized.make_context = lambda config: (
            next(iter(self._connections(host)), None) or by_fabric(config)
        )
        return parameterized

    def _connections(self, host: str) -> list[Any]:
        found: list[Any] = []

        def look_up(project: Project) -> None:
            if not host or any(h.name == host for cluster in project.clusters() for h in cluster.hosts):
                found.extend(project.connections(self.config))

        call_api(replace(RigTask.line, hosts=host), {}, look_up)
        return found


class Program(fabric_main.Fab):  # type: ignore[misc]
    argv: list[str]
    namespace: Any
    runs_our_tasks = False

    def parse_collection(self) -> None:
        super().parse_collection()
        if self.args.help.value is True:
            self.print_help()
            raise Exit

    def parse_tasks(self) -> None:
        """`trainrig` loads the project's fabfile only for a task that is not one of ours."""
        argv, here = self.argv, Path.cwd()
        try:
            self._parse_tasks()
        except ParseError as error:
            has_fabfile = any((folder / "fabfile.py").is_file() for folder in (here, *here.parents))
            if self.namespace is None or not has_fabfile or not str(error).startswith("No idea what"):
                raise
            self.namespace, self.argv = None, argv
            self.parse_core_args()
            self.parse_collection()
            self._parse_tasks()

    def _parse_tasks(self) -> None:
        contexts = self.collection.to_contexts()
        flags = [flag for context in (self.initial_context, *contexts) for flag in context.flags.items()]
        valued = [(name, each) for name, each in flags if each.takes_value and not each.optional]
        names = {name for name, _ in valued} | {f"-{n}" for _, a in valued for n in a.names if len(n) == 1}
        tasks = {name for task, others in self.collection.task_names.items() for name in (task, *others)}
        self._given = given = split_arguments(self.argv[1:], tasks, names)
        # The parser copies every task that it is given, twice.
        self._named = [context for context in contexts if {context.name, *context.aliases} & set(given.tasks)]
        self.runs_our_tasks = any(isinstance(self.collection[name], RigTask) for name in given.tasks)
        if self.runs_our_tasks:
            if "" in given.hosts:
                raise ParseError("--hosts has an empty value. Name some hosts, or give it no value for all.")
            self._parse_core_again(",".join(given.hosts))
            # Fabric turns bytecode off, and turns its own log on with --debug.
            sys.dont_write_bytecode = False
            logging.getLogger().setLevel(logging.WARNING)
        elif given.every_host and given.tasks and not any("hosts" in task.args for task in self._named):
            self._parse_core_again(_EVERY_HOST)
        super().parse_tasks()

    def _parse_core_again(self, hosts: str) -> None:
        self.argv = [self.argv[0], *([f"--hosts={hosts}"] if hosts else []), *self._given.words]
        self.parse_core_args()

    def _make_parser(self) -> Any:
        if not self.runs_our_tasks:
            return super()._make_parser()
        return Parser(initial=self.initial_context, contexts=self._named)

    def update_config(self) -> None:
        if self._runs_only_our_tasks():
            # Fabric's reader stops at lines that it does not know. We ask `ssh -G` instead.
            self.config._set(_given_explicit_object=True)
        super().update_config()

    def execute(self) -> None:
        args = self.args
        line = CommandLine(
            program=self.binary if self.binary in ("fab", "trainrig") else "trainrig",
            hosts=args.hosts.value,
            command=tuple(self._given.command),
            ssh_config=args["ssh-config"].value,
            identities=tuple(args.identity.value),
            passphrase=self.config.connect_kwargs.get("passphrase"),
            connect_seconds=args["connect-timeout"].value,
            debug=args.debug.value,
            dry=bool(self.config.run.dry),
        )
        for context in self.tasks:
            if isinstance(task := self.collection[context.name], RigTask):
                task.refuse_misuse(line, is_last=context is self.tasks[-1])
        RigTask.line = line
        with nullcontext() if self._runs_only_our_tasks() else checking_host_keys(line):
            if self.runs_our_tasks:
                _speed_up_imports()
                RunOnce(self.collection, self.config, self.core).execute(*self.tasks)
            else:
                self.executor_class = RunOnce
                super().execute()

    def _runs_only_our_tasks(self) -> bool:
        return self.runs_our_tasks and all(isinstance(self.collection[t.name], RigTask) for t in self.tasks)

    def print_version(self) -> None:
        print(f"trainrig {__version__}")

    def print_help(self) -> None:
        if self.namespace is None:
            super().print_help()
            return
        print(f"Usage: {self.binary} TASK [OPTIONS] [-- COMMAND...]\n\nTasks:\n")
        self.print_columns(
            [(name, task.__doc__.splitlines()[0]) for name, task in self.namespace.tasks.items()]
        )
        print("Options for any task:\n")
        self.print_columns(
            [
                ("--help", "Show the task's own options."),
                ("-S FILE", "Use this SSH config in place of ~/.ssh/config."),
                ("-i FILE", "Also try this SSH key."),
                ("--debug", "Show a traceback with errors."),
            ]
        )


def _speed_up_imports() -> None:
    """A command spends much of its life importing, which makes next to no garbage."""
    gc.freeze()
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    # Else pydantic reads the metadata of every installed package.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")


def adopt_running_fab() -> None:
    """Fabric offers no hook ahead of its parser, so the `fab` that is loading a fabfile becomes ours."""
    if type(fabric_main.program) is fabric_main.Fab:
        fabric_main.program.__class__ = Program
