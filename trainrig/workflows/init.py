"""`init`: an inventory, a fabfile and a Makefile for the user's own project."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from pathlib import Path

from trainrig.cluster.declarations import find_declarations
from trainrig.cluster.keras import uses_keras
from trainrig.cluster.poetry import poetry_extras
from trainrig.cluster.project_checks import describe_ignored, describe_requirements
from trainrig.cluster.project_files import ProjectFiles
from trainrig.cluster.pyproject import Package, package_at
from trainrig.cluster.requirements import read_requirements
from trainrig.cluster.workspace import is_too_wide, list_project
from trainrig.context import Context
from trainrig.images.requirements import frameworks, lines
from trainrig.images.stack import expected_target, resolve_stack
from trainrig.inventories.errors import TrainrigError, did_you_mean
from trainrig.inventories.files import write_atomically
from trainrig.inventories.json_schema import json_schema
from trainrig.inventories.loader import SHIPPED
from trainrig.inventories.providers import PROVIDERS
from trainrig.inventories.schema import Inventory, StackRequest
from trainrig.remote.sync.tree import Tree

_STARTER = Path(__file__).parents[1] / "starter"
_SCHEMA = "trainrig.schema.json"
_NO_TENSORFLOW = "tensorflow: none"


def init(context: Context) -> Path:
    """Returns the inventory. It overwrites nothing but its own schema, which follows the version."""
    provider, project = (context.provider or "local").lower(), context.project
    if provider not in PROVIDERS:
        raise TrainrigError(f"There is no provider '{provider}'.", did_you_mean(provider, PROVIDERS))
    inventory = f"# yaml-language-server: $schema={_SCHEMA}\n" + (SHIPPED / f"{provider}.yaml").read_text()
    code = Tree({}) if is_too_wide(context.project) else list_project(context)
    stack, notes = _inspect(context, provider, code)
    if _NO_TENSORFLOW in stack:
        # The built-in trainer needs TensorFlow.
        script = _main_script(ProjectFiles(context.project, code))
        command = f"command: [python, {_scalar(script)}]" if script else "# command: [python, train.py]"
        inventory = re.sub(r"command: .*", lambda _: command, inventory)
    if uses_keras(code):
        inventory = inventory.replace(
            "\njob:", f"\njob:\n{'  keras: true':<37}# each model.fit saves and resumes"
        )
    if stack:
        keys = "".join(f"\n  {line}" for line in stack)
        inventory = inventory.replace("\njob:", f"\nstack:{keys}\njob:")
    files = {
        f"inventories/{provider}.yaml": (inventory, ""),
        "fabfile.py": (
            (_STARTER / "fabfile.txt").read_text(),
            "For `fab`, add: from trainrig.tasks import ns",
        ),
        "Makefile": ((_STARTER / "tasks.mk").read_text(), "Every task also runs as `trainrig TASK`."),
    }
    for name, (text, advice) in files.items():
        path = project / name
        if path.exists() or path.is_symlink():
            is_ours = path.is_file() and b"trainrig" in path.read_bytes()
            context.note(f"Kept your {name}. {'' if is_ours else advice}".strip())
            continue
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
        context.note(f"Wrote {name}")
    write_atomically(project / "inventories" / _SCHEMA, json.dumps(json_schema(), indent=1) + "\n")
    context.note(f"Editors check the inventory against inventories/{_SCHEMA}")
    for note in notes:
        context.note(note)
    return project / f"inventories/{provider}.yaml"


def _inspect(context: Context, provider: str, code: Tree) -> tuple[list[str], list[str]]:
    """Returns the lines under `stack` that suit the project, and what to tell its owner."""
    if is_too_wide(context.project):
        return [], []
    files, notes, main = ProjectFiles(context.project, code), list(describe_ignored(code)), None
    try:
        found = list(find_declarations(files))
        if not (main := next(iter(found), None) or _other_declaration(files)):
            return [], notes
        trial = Inventory(provider=provider, stack=StackRequest(requirements=main))
        requirements = read_requirements(trial, context.project, code)
        has_tensorflow = any((line.package or "").startswith("tensorflow") for line in lines(requirements))
        others = () if has_tensorflow else frameworks(requirements)
        request = StackRequest(requirements=main, tensorflow="none" if others else None)
        _refuse_impossible(trial.model_copy(update={"stack": request}), requirements)
    except TrainrigError as error:
        return [], [*notes, f"`stack.requirements` is not set{f' to {main}' if main else ''}. {error}"]
    notes += describe_requirements(requirements, code)
    if unread := [path for path in found[1:] if path != "pyproject.toml" or main == "requirements.txt"]:
        notes.append(f"Hosts install {main}, and not {', '.join(unread)}.")
    if main.endswith(("pyproject.toml", "uv.lock", "poetry.lock")):
        package = package_at(files, main)
        if extras := [*package.extras, *poetry_extras(package)]:
            notes.append(f"No extra is installed ({', '.join(extras)}). Name one like {main}[{extras[0]}].")
    if others:
        notes.append(
            f"The project uses {' and '.join(others)}, so it needs no TensorFlow: `stack.tensorflow: none`."
        )
    return [f"requirements: {_scalar(main)}", *([_NO_TENSORFLOW] if others else [])], notes


def _refuse_impossible(inventory: Inventory, requirements: Mapping[str, str]) -> None:
    """Raises what `plan` would for a version of TensorFlow or Python that no stack has."""
    resolve_stack(inventory, expected_target(None, "24.04", None), requirements)


def _other_declaration(files: ProjectFiles) -> str | None:
    """Returns the script with inline metadata, or the package that has no dependencies but itself."""
    if (script := _main_script(files)) and package_at(files, script).toml:
        return script
    package = Package(files, ".")
    is_package = package.name != "trainrig" and (package.get("project") or package.is_installable)
    return next((name for name in ("pyproject.toml", "setup.py") if is_package and name in files), None)


def _main_script(files: ProjectFiles) -> str | None:
    scripts = [
        path for path in files.code.files if re.fullmatch(r"(?!setup|fabfile|test|conf)[^/]*\.py", path)
    ]
    return next((name for name in ("train.py", "main.py") if name in scripts), None) or (
        scripts[0] if len(scripts) == 1 else None
    )


def _scalar(text: str) -> str:
    return text if re.fullmatch(r"[\w./-]+", text) else json.dumps(text)
