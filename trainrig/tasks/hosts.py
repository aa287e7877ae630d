"""Tasks that work on hosts which are already there."""

from __future__ import annotations

import sys
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from trainrig.cli.exit_codes import FAILED, UNKNOWN
from trainrig.cli.task import task

if TYPE_CHECKING:
    from trainrig.api import Project


@task(dry_run="Print the scripts, and run nothing.", force="Check every step, even if nothing has changed.")
def setup(
    project: Project,
    hosts: str | None = None,
    name: str | None = None,
    provider: str | None = None,
    inventory: str | None = None,
    yes: bool = False,
    dry_run: bool = False,
    force: bool = False,
    rehearse: bool = False,
) -> None:
    """Install and verify the stack."""
    from trainrig.terminal import output

    stacks = project.setup(dry_run=dry_run, force=force)
    hosts_by_steps: dict[tuple[tuple[str, str], ...], list[str]] = {}
    for host, stack in stacks.items() if dry_run else ():
        hosts_by_steps.setdefault(tuple((step.name, step.script) for step in stack.steps), []).append(host)
    for steps, names in hosts_by_steps.items():
        for step, script in steps:
            output.say(f"##### {step}, on {', '.join(names)}\n{script}")


@task(dry_run="List what would be sent or deleted, and change nothing.")
def push(
    project: Project,
    hosts: str | None = None,
    name: str | None = None,
    provider: str | None = None,
    inventory: str | None = None,
    yes: bool = False,
    json: bool = False,
    dry_run: bool = False,
) -> None:
    """Send what has changed in the project."""
    from trainrig.terminal import output

    result = project.push(dry_run=dry_run)
    if not any(change.send or change.delete for change in result.hosts.values()):
        output.say("Nothing has changed.")
    reports = []
    for host, change in result.hosts.items():
        report = {"name": host, "sent": len(change.send), "bytes": change.size, "deleted": len(change.delete)}
        if dry_run:
            paths = {"send": sorted(file.path for file in change.send), "delete": sorted(change.delete)}
            report.update(paths)
            if rows := [f"  {verb} {path}" for verb in paths for path in paths[verb]]:
                output.say("\n".join([f"On {host}, a push would:", *rows]))
        reports.append(report)
    if dry_run and result.ignored:
        output.say(
            "\n".join(["Git ignores these, so they are not sent:", *(f"  {p}" for p in result.ignored)])
        )
    output.report_json({"hosts": reports, "left_out": result.left_out, "ignored": result.ignored})


@task(run="Which run. Default: all that are not yet fetched.")
def pull(
    project: Project,
    hosts: str | None = None,
    name: str | None = None,
    provider: str | None = None,
    inventory: str | None = None,
    run: str | None = None,
    rehearse: bool = False,
    json: bool = False,
) -> int:
    """Fetch a run's results, from its hosts or its bucket."""
    from trainrig.formats import short_path
    from trainrig.terminal import output

    runs, reports = project.pull(run), []
    for each in runs:
        for problem in each.outcome.problems:
            output.error(problem)
        status, fetched = each.status, each.record.fetched
        extent = "complete" if fetched else "as far as they could be fetched"
        if not (fetched or status.is_active or each.outcome.problems):
            extent = "as far as they were copied before its machine went. The rest is lost"
        extent = "less those that were discarded" if each.record.discarded else extent
        output.say(f"Run {each.id} ({status}): results in {short_path(each.folder)}, {extent}")
        reports.append({"id": each.id, "status": status, "fetched": fetched, "folder": each.folder})
    output.report_json({"runs": reports})
    is_short = any(
        each.outcome.problems
        or (each.record.has_begun and not (each.record.fetched or each.status.is_active))
        for each in runs
    )
    return FAILED if is_short else 0


@task(watch="Keep the view up to date.", all="Every project's clusters, with rate, spend and deadline.")
def status(
    project: Project,
    hosts: str | None = None,
    name: str | None = None,
    provider: str | None = None,
    inventory: str | None = None,
    watch: bool = False,
    json: bool = False,
    all: bool = False,
) -> None:
    """Show hosts, GPU use, the job, money spent and time left."""
    from trainrig.terminal import output
    from trainrig.terminal.clusters import mention_others
    from trainrig.terminal.money import describe_all
    from trainrig.terminal.status import describe_status

    def show(reports: list[dict[str, Any]]) -> bool:
        if watch and output.is_terminal():
            output.write_styled("\x1b[H\x1b[2J")
        if all and not json:
            output.say(describe_all(reports))
        elif not json:
            output.say("\n\n".join(map(describe_status, reports)) or "Nothing is up here.")
        output.report_json({"clusters": reports})
        mention_others(project.folder, [report.get("id", "") for report in reports])
        if watch and reports:
            time.sleep(2 if output.is_terminal() else 5)
        return watch

    output.end_with_reader()
    project.status(again=show, everywhere=all)


@task(
    takes_command=True,
    run="Which runs, separated by commas. Default: the latest.",
    port="Default: 6006, or the next free one.",
)
def board(
    project: Project, run: str | None = None, port: str | None = None, command: Sequence[str] = ()
) -> None:
    """Serve TensorBoard on loopback, updating while jobs run: board [RUN...]

    Each RUN is an id or its beginning, a grid's id, or a label.
    """
    from trainrig.inventories.errors import TrainrigError

    if port is not None and not (port.isdecimal() and int(port) < 65536):
        raise TrainrigError(f"--port {port} is not a port number.")
    project.board([*(run.split(",") if run else ()), *command], port=None if port is None else int(port))


@task(takes_command=True, forward="PORT or LOCAL_PORT:[HOST:]PORT: forward it to loopback here. Repeatable.")
def ssh(
    project: Project,
    hosts: str | None = None,
    name: str | None = None,
    provider: str | None = None,
    inventory: str | None = None,
    forward: Sequence[str] = (),
    command: Sequence[str] = (),
) -> int:
    """Open a shell on the first host, or on the one in --hosts."""
    from trainrig.terminal import output

    return project.ssh(command, terminal=output.can_ask(), forward=forward)


@task()
def ssh_config(project: Project) -> None:
    """Print SSH config entries for ssh, scp, rsync and editors."""
    from trainrig.terminal import output

    config = project.ssh_config()
    output.say(f"# Put this line at the top of ~/.ssh/config, once:\n#   {config.include}\n{config.text}")


@task(takes_command=True)
def cp(
    project: Project,
    hosts: str | None = None,
    name: str | None = None,
    provider: str | None = None,
    inventory: str | None = None,
    command: Sequence[str] = (),
) -> None:
    """Copy files and folders to or from hosts: cp SOURCE... DESTINATION

    Write the hosts' side as :PATH or HOST:PATH. A relative one starts in the project's copy.
    """
    from trainrig.formats import counted, size
    from trainrig.inventories.errors import TrainrigError
    from trainrig.terminal import output

    if len(command) < 2:
        raise TrainrigError("`cp` needs a source and a destination.", "For example: cp :notes.txt .")
    for copied in project.cp(command[:-1], command[-1]):
        output.say(f"[{copied.host}] copied {counted(copied.files, 'file')} ({size(copied.size)})")


@task(takes_command=True)
def exec_(
    project: Project,
    hosts: str | None = None,
    name: str | None = None,
    provider: str | None = None,
    inventory: str | None = None,
    json: bool = False,
    command: Sequence[str] = (),
) -> int:
    """Run one command on all hosts: exec -- COMMAND...

    A single argument goes to the shell, so it may hold pipes. Several arrive exactly as typed.
    On one host, output that does not go to a terminal passes through untouched.
    """
    from trainrig.terminal import output

    output.end_with_reader()
    streams = None if json or sys.stdout.isatty() else (sys.stdout.buffer, sys.stderr.buffer)
    results, reports = project.exec(command, capture=json, streams=streams), []
    codes = [UNKNOWN if result.exit_code is None else result.exit_code for result in results]
    for result, code in zip(results, codes, strict=True):
        report = {"name": result.host, "exit_code": code, "output": result.output.decode(errors="replace")}
        if result.error:
            output.show_error(result.error)
            report["error"] = str(result.error)
        elif code and len(results) > 1:
            output.say(f"{result.host} ended with code {code}")
        reports.append(report)
    output.report_json({"hosts": reports})
    return next(filter(None, codes), 0)
