"""`init`: an inventory, a fabfile and a Makefile for the user's own project."""

from __future__ import annotations

import json
from pathlib import Path

from trainrig.cluster.keras import uses_keras
from trainrig.cluster.project_checks import describe_ignored, describe_requirements
from trainrig.cluster.pyproject import Package, ProjectFiles
from trainrig.cluster.requirements import EXPORTS, read_requirements
from trainrig.cluster.workspace import is_too_wide, list_project
from trainrig.context import Context
from trainrig.images.requirements import frameworks, lines
from trainrig.inventories.errors import TrainrigError, did_you_mean
from trainrig.inventories.files import write_atomically
from trainrig.inventories.json_schema import json_schema
from trainrig.inventories.loader import SHIPPED
from trainrig.inventories.providers import PROVIDERS
from trainrig.inventories.schema import Inventory, StackRequest
from trainrig.remote.sync.tree import Tree

_STARTER = Path(__file__).parents[1] / "starter"
_SCHEMA = "trainrig.schema.json"


def init(context: Context) -> Path:
    """Returns the inventory. It overwrites nothing but its own schema, which follows the version."""
    provider, project = (context.provider or "local").lower(), context.project
    if provider not in PROVIDERS:
        raise TrainrigError(f"There is no provider '{provider}'.", did_you_mean(provider, PROVIDERS))
    inventory = f"# yaml-language-server: $schema={_SCHEMA}\n" + (SHIPPED / f"{provider}.yaml").read_text()
    code = Tree({}) if is_too_wide(context.project) else list_project(context)
    stack, notes = _inspect(context, code)
    if uses_keras(code):
        inventory = inventory.replace(
            "\njob:", f"\njob:\n{'  keras: true':<37}# each model.fit saves and resumes"
        )
    if stack:
        keys = "".join(f"\n  {key}: {value}" for key, value in stack.items())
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


def _inspect(context: Context, code: Tree) -> tuple[dict[str, str], list[str]]:
    """The `stack` keys that suit the project, and what to tell its owner."""
    if is_too_wide(context.project):
        return {}, []
    notes = list(describe_ignored(code))
    if not (main := _requirements_file(ProjectFiles(context.project, code))):
        if found := [name for name in EXPORTS if (context.project / name).is_file()]:
            notes.append(
                f"uv cannot install {found[0]}. Run `{EXPORTS[found[0]]}`, and set `stack.requirements`."
            )
        return {}, notes
    stack, trial = {"requirements": main}, Inventory(provider="local", stack=StackRequest(requirements=main))
    try:
        requirements = read_requirements(trial, context.project, code)
    except TrainrigError as error:
        return stack, [*notes, str(error)]
    notes += describe_requirements(requirements, code)
    has_tensorflow = any((line.package or "").startswith("tensorflow") for line in lines(requirements))
    if (others := frameworks(requirements)) and not has_tensorflow:
        stack["tensorflow"] = "none"
        notes.append(
            f"The project uses {' and '.join(others)}, so it needs no TensorFlow: `stack.tensorflow: none`."
        )
    return stack, notes


def _requirements_file(files: ProjectFiles) -> str | None:
    """The most exact account of the dependencies."""
    for name in ("uv.lock", "requirements.txt"):
        if files.source(name).is_file():
            return name
    package = Package(files, ".")
    declares = package.text("pyproject.toml") and (package.get("project") or package.is_installable)
    return "pyproject.toml" if declares else None
