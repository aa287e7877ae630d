"""Tasks that start, follow and stop jobs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from trainrig.cli import exit_codes
from trainrig.cli.task import task

if TYPE_CHECKING:
    from trainrig.api import Project
    from trainrig.handles import Run


@task(takes_command=True, profile="Trace some steps of the trainer or a Keras `fit`, and say what to try.")
def train(
    project: Project,
    hosts: str | None = None,
    name: str | None = None,
    provider: str | None = None,
    inventory: str | None = None,
    yes: bool = False,
    no_setup: bool = False,
    detach: bool = False,
    resume: str | None = None,
    new_code: bool = False,
    json: bool = False,
    interactive: bool = False,
    profile: bool = False,
    label: str | None = None,
    command: Sequence[str] = (),
) -> int:
    """Set up if stale, push, run the job, stream its logs and fetch its results.

    Anything after `--` replaces the inventory's `job.command`. Exits with the job's code.
    """
    if interactive and json:
        from inventories.errors import TrainrigError

        raise TrainrigError("--interactive and --json both need standard output.", "Keep one of them.")
    return _finish(
        project.train(
            command,
            wait=not detach,
            resume=resume,
            new_code=new_code,
            setup=not no_setup,
            interactive=interactive,
            profile=profile,
            label=label,
        )
    )


@task(
    run="Which run. Default: the latest.",
    follow="Stay until the job ends, fetch its results and exit with its code.",
    interactive="Follow a job that was started with --interactive, and give it your terminal again.",
)
def logs(
    project: Project,
    hosts: str | None = None,
    name: str | None = None,
    run: str | None = None,
    follow: bool = False,
    interactive: bool = False,
) -> int:
    """Show a run's logs."""
    from trainrig.terminal import output

    output.end_with_reader()
    shown = project.find_run(run).logs(follow, interactive=interactive)
    if follow or interactive:
        return _finish(shown)
    for problem in shown.outcome.problems:
        output.error(problem)
    return exit_codes.FAILED if shown.outcome.problems else 0


@task(grace="How long the job has before it is killed. Default: 60s.")
def stop(
    project: Project,
    hosts: str | None = None,
    name: str | None = None,
    grace: str | None = None,
    json: bool = False,
) -> int:
    """Ask the job to checkpoint and end, then fetch its results."""
    from trainrig.handles import seconds
    from trainrig.terminal import output

    limit = None if grace is None else seconds(grace, "--grace")
    if (running := project.running()) is None:
        output.say("No job is running.")
        output.report_json(None)
        return 0
    _finish(running.stop(limit))
    return exit_codes.FAILED if running.outcome.problems else 0


@task(
    takes_command=True,
    name="What to call the cluster. Runs under different names go side by side.",
    reclaim_after="With --rehearse: reclaim the machine this long into the job, such as 20s.",
)
def run(
    project: Project,
    provider: str | None = None,
    inventory: str | None = None,
    rehearse: bool = False,
    yes: bool = False,
    keep: bool = False,
    no_preflight: bool = False,
    detach: bool = False,
    resume: str | None = None,
    new_code: bool = False,
    reclaim_after: str | None = None,
    json: bool = False,
    name: str | None = None,
    label: str | None = None,
    wait: bool = False,
    command: Sequence[str] = (),
) -> int:
    """Launch, train and remove, recovering from reclaims.

    Anything after `--` replaces the inventory's `job.command`. If this process dies, the same command
    takes the run up again. A reclaimed machine is replaced only while this process is awake.
    """
    ended = project.run(
        command,
        wait=not detach,
        resume=resume,
        new_code=new_code,
        keep=keep,
        preflight=not no_preflight,
        reclaim_after=reclaim_after,
        wait_for_capacity=wait,
        label=label,
    )
    return _finish(ended)


@task(takes_command=True, minutes="The time limit.")
def tune(
    project: Project,
    hosts: str | None = None,
    name: str | None = None,
    provider: str | None = None,
    inventory: str | None = None,
    yes: bool = False,
    no_setup: bool = False,
    minutes: str | None = None,
    json: bool = False,
    command: Sequence[str] = (),
) -> int:
    """Find the fastest settings of the trainer or a Keras script on the cluster's hardware."""
    return _finish(project.tune(command, minutes=minutes, setup=not no_setup))


def _finish(run: Run) -> int:
    from trainrig.terminal.runs import show_outcome

    show_outcome(run.files, run.outcome)
    return exit_codes.of_run(run.outcome)
