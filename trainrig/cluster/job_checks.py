"""Refuses a job that the hosts could not run as the project means it, before it costs anything.

Where nothing is rented, or where `stack.setup` or `machines.image` may supply what is missing, it only warns.
"""

from __future__ import annotations

import posixpath
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath

from trainrig.cluster.declarations import find_declarations, other_tool
from trainrig.cluster.project_files import ProjectFiles
from trainrig.cluster.pyproject import Script, extras_of, package_at
from trainrig.cluster.requirements import requirements_file
from trainrig.cluster.workspace import Workspace, is_trainer
from trainrig.context import Context
from trainrig.images.requirements import TENSORFLOW_PACKAGES, canonical, lines
from trainrig.inventories.errors import TrainrigError
from trainrig.inventories.providers import REGISTRY

_RUNNERS = ("poetry", "pipenv", "pdm", "hatch", "rye", "conda", "mamba", "micromamba", "pixi")


def check_launch(context: Context, workspace: Workspace) -> None:
    """Checks for `plan` and `up`, whose machines may yet get another command than the inventory's."""
    files, command = ProjectFiles(context.project, workspace.code), workspace.inventory.job.command
    if _runs_own_code(workspace, command):
        _report(context, workspace, _unnamed(files, workspace, command))
    elif problem := next(_unnamed(files, workspace, command), None):
        context.warn(str(problem))


def check_job(context: Context, workspace: Workspace, command: Sequence[str]) -> None:
    files = ProjectFiles(context.project, workspace.code)
    if _runs_own_code(workspace, command):
        _report(context, workspace, _unnamed(files, workspace, command))
    _report(context, workspace, _missing_program(workspace, command))
    _report(context, workspace, _missing_packages(files, workspace, command))


def _report(context: Context, workspace: Workspace, problems: Iterator[TrainrigError]) -> None:
    inventory = workspace.inventory
    if problem := next(problems, None):
        if REGISTRY[inventory.provider].rents and not (inventory.stack.setup or inventory.machines.image):
            raise problem
        context.warn(str(problem))


def _runs_own_code(workspace: Workspace, command: Sequence[str]) -> bool:
    """The built-in trainer runs the project's code only through an argument like FILE.py:FUNC."""
    return any(".py:" in word for word in command) if is_trainer(command, workspace) else bool(command)


def _script(command: Sequence[str]) -> str:
    return next((posixpath.normpath(word) for word in command if word.endswith(".py")), "")


def _script_with_metadata(files: ProjectFiles, command: Sequence[str]) -> str | None:
    """Returns the script that the command runs, if its inline metadata has dependencies."""
    script = _script(command)
    has_some = (
        script in files
        and isinstance(package := package_at(files, script), Script)
        and package.get("project", "dependencies")
    )
    return script if has_some else None


def _unnamed(files: ProjectFiles, workspace: Workspace, command: Sequence[str]) -> Iterator[TrainrigError]:
    if workspace.inventory.stack.requirements:
        return
    try:
        # The script's own folder comes first, and the project's top folder last.
        folders = PurePosixPath(script).parents if (script := _script(command)) in files else (".",)
        found = (path for folder in folders for path in find_declarations(files, str(folder)))
        path = _script_with_metadata(files, command) or next(found, None)
    except TrainrigError as error:
        yield TrainrigError(error.message, "Correct it, or set `stack.requirements: none`.")
        return
    if path:
        tool = other_tool(files, path)
        remedy = f"{tool[1]}, and name that file there." if tool else f"Set `stack.requirements: {path}`."
        yield TrainrigError(
            f"{path} declares dependencies, and hosts would not get them: `stack.requirements` is not set.",
            f"{remedy} If the job needs none of them, set `stack.requirements: none`.",
        )


def _missing_program(workspace: Workspace, command: Sequence[str]) -> Iterator[TrainrigError]:
    request, program = workspace.inventory.stack, command[0]
    installed = {line.package for line in lines(workspace.requirements)}
    if program in _RUNNERS and program not in installed:
        yield TrainrigError(
            f"The command starts with {program}, which hosts do not have.",
            f"Leave `{program} run` out: the job runs in an environment that holds `stack.requirements`.",
        )
    if (request.tensorflow or "").lower() != "none":
        return
    if program == "trainrig-trainer" and not installed & {*TENSORFLOW_PACKAGES}:
        yield TrainrigError(
            "The command is the built-in trainer, which needs TensorFlow, and `stack.tensorflow` is none.",
            "Put your own command in `job.command`, or give it after `--`.",
        )
    if program == "uv" and not (workspace.requirements or request.python):
        yield TrainrigError(
            "The command starts with uv, which hosts have only when they install something.",
            "Set `stack.requirements`, or `stack.python`.",
        )


def _missing_packages(
    files: ProjectFiles, workspace: Workspace, command: Sequence[str]
) -> Iterator[TrainrigError]:
    """`uv run` installs nothing on a host, so set-up must have installed what it would."""
    if list(command[:2]) != ["uv", "run"] or not (main := requirements_file(workspace.inventory)):
        return
    if (script := _script_with_metadata(files, command)) and script != main.removesuffix(".lock"):
        installed = {line.package for line in lines(workspace.requirements)}
        if {line.package for line in package_at(files, script).dependencies()} - installed:
            yield TrainrigError(
                f"{script} declares dependencies that {main} lacks.", f"Set `stack.requirements: {script}`."
            )
    package, chosen = package_at(files, main), extras_of(workspace.inventory.stack.requirements or "")
    every = {"--all-extras": package.extras, "--all-groups": package.groups, "--dev": ["dev"]}
    wanted, words = list(chosen), iter(command[2:])
    for word in words:
        flag, _, value = word.partition("=")
        if flag in ("--extra", "--group", "--only-group"):
            wanted += map(canonical, (value or next(words, "")).split(","))
        elif flag.endswith(".py") or flag in ("python", "-m"):
            break
        wanted += every.get(flag, ())
    if missing := [name for name in wanted if name not in chosen]:
        declaring = main if main.endswith((".lock", "pyproject.toml")) else "pyproject.toml"
        yield TrainrigError(
            f"The command asks uv for '{missing[0]}', which set-up does not install.",
            f'Set `stack.requirements: "{declaring}[{",".join(dict.fromkeys(wanted))}]"`.',
        )
