"""What a job runs, and the run folder that keeps a snapshot of it."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from inventories.errors import TrainrigError
from inventories.schema import Inventory
from remote.agent.protocol import Terminal
from trainrig.cluster.workspace import Workspace, read_workspace
from trainrig.context import Context
from trainrig.results.code import load_code, save_code
from trainrig.results.git import git_state
from trainrig.results.record import RunRecord
from trainrig.results.runs import RunFolder, create_run, linked_as_latest, new_run_id


@dataclass(frozen=True)
class JobOptions:
    command: tuple[str, ...] = ()
    """Empty for the inventory's, or that of the run to resume."""
    resume: str | None = None
    new_code: bool = False
    setup: bool = True
    wait: bool = True
    interactive: bool = False
    profile: bool = False
    label: str | None = None

    def __post_init__(self) -> None:
        if self.new_code and not self.resume:
            raise TrainrigError("--new-code applies to --resume only.")
        if self.interactive and not self.wait:
            raise TrainrigError("--interactive and --detach exclude each other.", "Keep one of them.")


@dataclass(frozen=True)
class JobSpec:
    workspace: Workspace
    command: tuple[str, ...]
    terminal: Terminal | None = None
    """For the first host of an interactive job."""
    profile: bool = False
    """Trace a Keras script's first `fit`."""
    label: str | None = None
    """Unset, a resumed run keeps its own."""

    @property
    def inventory(self) -> Inventory:
        return self.workspace.inventory


def is_trainer(command: Sequence[str], workspace: Workspace) -> bool:
    """`python -m trainer` is the user's own program when their project has one of that name."""
    if tuple(command[1:3]) == ("-m", "trainer"):
        return not {"trainer.py", "trainer/__main__.py"} & workspace.code.files.keys()
    return tuple(command[:1]) == ("trainrig-trainer",)


def new_spec(
    context: Context, inventory: Inventory, command: Sequence[str], label: str | None = None
) -> JobSpec:
    if not (command := command or inventory.job.command):
        raise TrainrigError("There is nothing to run.", "Set `job.command`, or give a command after `--`.")
    return JobSpec(read_workspace(context, inventory), tuple(command), label=label)


def resumed_spec(context: Context, inventory: Inventory, run: RunFolder, options: JobOptions) -> JobSpec:
    """The run's own code, stack and job, unless the user asked for new ones."""
    if (record := run.read()).discarded:
        raise TrainrigError(f"The results of run {run.id} were discarded.", "Start a new run.")
    code = None if options.new_code else load_code(run, context.project)
    if code and record.inventory:
        then = Inventory.model_validate(record.inventory)
        given = [key for key in context.overrides if key.startswith(("stack.", "job."))]
        if given and (then.job, then.stack.model_copy(update={"setup": inventory.stack.setup})) != (
            inventory.job,
            inventory.stack,
        ):
            context.warn(f"Run {run.id} keeps its own `stack` and `job`, whatever {given[0]} says now.")
        inventory = inventory.model_copy(update={"stack": then.stack, "job": then.job})
    elif not options.new_code:
        context.note(
            f"This computer has no copy of the code of run {run.id}, so the project is used as it is."
            + (f" The run began at commit {record.git}." if record.git else "")
        )
    command = options.command or tuple(record.command)
    return JobSpec(read_workspace(context, inventory, code), command, label=options.label)


def save_spec(
    context: Context, spec: JobSpec, run: RunFolder | None, new_code: bool
) -> tuple[RunFolder, JobSpec]:
    """Creates the run or reopens it. The spec that is returned reads its code from the run's snapshot."""
    earlier = linked_as_latest(context.project)
    run = run or create_run(context.project, RunRecord(new_run_id(), list(spec.command)))
    git = None
    if new_code or not (run.private / "code.json").exists():
        with ThreadPoolExecutor(1) as pool:
            git = pool.submit(git_state, context.project)
            code = save_code(run, spec.workspace.code, earlier)
        spec = replace(spec, workspace=replace(spec.workspace, code=code))
    with run.edit() as record:
        record.command, record.inventory = list(spec.command), spec.inventory.model_dump(mode="json")
        record.label, record.git = spec.label or record.label, git.result() if git else record.git
    return run, spec
