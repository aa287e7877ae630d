"""What goes to the hosts from this computer: the project's files, its requirements and its secrets."""

from __future__ import annotations

import os
import posixpath
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from trainrig.cluster.addresses import inventories_with_addresses, with_addresses
from trainrig.cluster.connect import LIBRARY, ConnectionGroup
from trainrig.cluster.local_data import DataFolder, paths_in_project
from trainrig.cluster.requirements import read_requirements
from trainrig.context import Context
from trainrig.events import FilesSent
from trainrig.formats import counted, size
from trainrig.inventories.errors import TrainrigError
from trainrig.inventories.schema import Inventory
from trainrig.provision import ledger
from trainrig.provision.cluster import Cluster
from trainrig.remote.agent.files import file_digest, size_of
from trainrig.remote.agent.transfer import Outgoing
from trainrig.remote.session import Session
from trainrig.remote.sync.push import UNKNOWN, Difference, SharedFrames, compare, push, total_size
from trainrig.remote.sync.tree import Tree, scan_folder, scan_project

LARGE_BYTES = 500_000_000
MANY_FILES = 20_000
_DIGEST_COMMENT = "\n# Reads a file with the digest "
_LARGEST_SCRIPT = 1 << 20


@dataclass(frozen=True)
class Workspace:
    inventory: Inventory
    code: Tree
    requirements: Mapping[str, str] = field(default_factory=dict)
    secrets: Mapping[str, str] = field(default_factory=dict, repr=False)
    data: Mapping[str, DataFolder] = field(default_factory=dict)
    """This computer's folders of `job.data`, by their paths in the job. They are read only for a job."""

    @property
    def data_versions(self) -> dict[str, str]:
        return {path: folder.version for path, folder in self.data.items()}

    def on(self, cluster: Cluster | None) -> Workspace:
        """Returns it with `job.storage` filled in, if the cluster has a bucket of its own."""
        return replace(self, inventory=cluster.with_storage(self.inventory)) if cluster else self


def read_workspace(context: Context, inventory: Inventory, code: Tree | None = None) -> Workspace:
    """Checks all of it, before anything is rented or started."""
    secrets, inventory = _read_secrets(inventory), with_addresses(inventory)
    code = code or list_project(context, inventory)
    requirements = read_requirements(inventory, context.project, code)
    inventory, list_again = _with_script_digests(inventory, code), code.list_again

    def with_the_same_scripts() -> Tree:
        assert list_again
        if _with_script_digests(inventory, tree := list_again()) != inventory:
            raise TrainrigError("A file that `stack.setup` names has changed meanwhile.", "Try again.")
        return tree

    code = replace(code, list_again=with_the_same_scripts) if list_again else code
    return Workspace(inventory, code, requirements, secrets)


def is_trainer(command: Sequence[str], workspace: Workspace) -> bool:
    """`python -m trainer` is the user's own program when their project has one of that name."""
    if len(workspace.inventory.job.stages_of(command)) > 1:
        return False
    if tuple(command[1:3]) == ("-m", "trainer"):
        return not {"trainer.py", "trainer/__main__.py"} & workspace.code.files.keys()
    return tuple(command[:1]) == ("trainrig-trainer",)


def is_too_wide(project: Path) -> bool:
    return project in (Path.home().resolve(), Path(project.anchor))


def list_project(context: Context, inventory: Inventory | None = None) -> Tree:
    project = context.project
    if is_too_wide(project):
        raise TrainrigError(
            f"Everything in {project} would be sent to the hosts.", "Run this in your project's own folder."
        )
    state = ledger.home()
    own = ("runs", state.relative_to(project).as_posix()) if state.is_relative_to(project) else ("runs",)
    never = (*own, *(paths_in_project(project, inventory) if inventory else ()))

    # An inventory that is half edited may not show its addresses, so one that did stays out.
    with_secrets: set[str] = set()

    def scan() -> Tree:
        tree = scan_project(project, never)
        with_secrets.update(inventories_with_addresses(project, tree, Path(context.inventory or project)))
        for path in with_secrets:
            tree.files.pop(path, None)
        return tree

    def scan_again() -> Tree:
        tree = scan()
        gone = (f"{path} (it has gone meanwhile)" for path in sorted(first.files.keys() - tree.files.keys()))
        _warn_of_left_out(context, [*gone, *(each for each in tree.left_out if each not in first.left_out)])
        added = {path: file for path, file in tree.files.items() if path not in first.files}
        confirm_large_upload(context, Tree(added))
        return tree

    _warn_of_left_out(context, (first := scan()).left_out)
    return replace(first, list_again=scan_again)


def _warn_of_left_out(context: Context, descriptions: Sequence[str]) -> None:
    for description in descriptions[:10]:
        context.warn(f"Not sent: {description}")
    if len(descriptions) > 10:
        context.warn(f"Not sent: {len(descriptions) - 10} more of the kind")


def send_workspace(group: ConnectionGroup, workspace: Workspace, command: str = "") -> list[Difference]:
    """Sends the project, and the trainer if `command` may use it. Returns what each host lacked."""
    inventory, library = workspace.inventory, {}
    uses_trainer = inventory.job.keras or "trainer" in (command or " ".join(inventory.job.command))
    if uses_trainer or (inventory.stack.tensorflow or "").lower() != "none":
        library[LIBRARY] = scan_folder(
            Path(__file__).resolve().parents[2] / "trainer", "trainer/", without=b"__pycache__\n"
        )
    shared = SharedFrames() if len(group.sessions) > 1 else None
    lacked: dict[Session, Difference] = {}

    def send(code: Tree, session: Session) -> None:
        trees, earlier = {group.copy: code, **library}, lacked.get(session)
        held = dict.fromkeys(trees, UNKNOWN) if earlier else group.info[session].trees
        lacking = {name: compare(session, name, tree, held[name]) for name, tree in trees.items()}
        difference = lacking[group.copy] or Difference([], [])
        lacked[session] = earlier.followed_by(difference, code) if earlier else difference
        for name, tree in trees.items():
            for kept in push(session, name, tree, lacking[name], progress.part((session, name)), shared):
                group.context.warn(f"[{session.host.name}] {kept}")

    with group.context.progress("Sending the project") as progress:
        workspace.code.use(lambda code: group.each(partial(send, code)))
    differences = [lacked[session] for session in group.sessions]
    most = max(differences, key=lambda difference: len(difference.send) + len(difference.delete))
    if most.send or most.delete:
        group.context.emit(FilesSent(len(differences), len(most.send), most.size, len(most.delete)))
    return differences


def compare_hosts(group: ConnectionGroup, code: Tree) -> list[Difference | None]:
    return group.each(
        lambda session: compare(session, group.copy, code, group.info[session].trees[group.copy])
    )


def confirm_large_upload(context: Context, code: Tree, group: ConnectionGroup | None = None) -> None:
    """With a group, only what its hosts lack counts. Where nobody can be asked, it only warns."""
    files: Collection[Outgoing] = code.files.values()
    if group and _is_large(files):
        lacking = compare_hosts(group, code)
        files = {file for difference in lacking if difference for file in difference.send}
    if not _is_large(files):
        return
    sizes: Counter[str] = Counter()
    for file in files:
        sizes[file.path.partition("/")[0]] += size_of(file.stat)
    largest = ", ".join(f"{name} ({size(count)})" for name, count in sizes.most_common(3))
    context.warn(
        f"About to send {counted(len(files), 'file')}, {size(sizes.total())}. The largest parts: {largest}.\n"
        "To leave something out, name it in .trainrigignore. A folder that `job.data` names goes up once."
    )
    if context.ask:
        context.confirm("Send it?")


def _is_large(files: Collection[Outgoing]) -> bool:
    return len(files) > MANY_FILES or total_size(files) > LARGE_BYTES


def _with_script_digests(inventory: Inventory, code: Tree) -> Inventory:
    """A set-up line carries the digests of the project files that it names, so editing one runs it again."""
    lines = []
    for line in (line.partition(_DIGEST_COMMENT)[0] for line in inventory.stack.setup):
        named = (code.files.get(posixpath.normpath(word)) for word in re.findall(r"[^\s;&|<>()'\"]+", line))
        scripts = [f.source for f in named if f and f.link is None and 0 < size_of(f.stat) <= _LARGEST_SCRIPT]
        lines.append(line + "".join(f"{_DIGEST_COMMENT}{file_digest(script)[:12]}" for script in scripts))
    return inventory.model_copy(update={"stack": inventory.stack.model_copy(update={"setup": tuple(lines)})})


def _read_secrets(inventory: Inventory) -> dict[str, str]:
    if missing := [name for name in inventory.job.secrets if not os.environ.get(name)]:
        raise TrainrigError(
            f"`job.secrets` names {', '.join(missing)}, which this shell has not set.",
            f"Run `export {missing[0]}=...` first.",
        )
    return {name: os.environ[name] for name in inventory.job.secrets}
