"""What is said about the project: what is installed, whether it can be, and what is not sent."""

from __future__ import annotations

import os
import posixpath
import re
import subprocess
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from textwrap import indent

from trainrig.cluster.requirements import EXPORTS, run_uv
from trainrig.context import Context
from trainrig.formats import counted
from trainrig.images import requirements as reading
from trainrig.images.requirements import Line
from trainrig.images.stack import Stack, StackError, Target
from trainrig.inventories.errors import TrainrigError
from trainrig.inventories.schema import Inventory
from trainrig.remote.sync.tree import Tree, scan_project

_RESOLVE_SECONDS = 90
_GLIBC = {"22.04": "2_35", "24.04": "2_39"}
_FIND_LINKS = re.compile(r"(?:-f|--find-links)[\s=]*(?!\w+://)(.+)")
_NOT_FOUND = re.compile(r"no such file|not ?found|not exist|(not|n.t) find|no files|no module", re.I)
_NOT_DATA = re.compile(
    r"(^|/)(\.[^/]*|__pycache__|build|dist|v?env|node_modules|htmlcov|[^/]*\.(egg-info|py[co]|so|log))(/|$)"
)


class Unchecked(Exception):
    """This computer cannot tell whether the requirements would install."""


def describe_requirements(requirements: Mapping[str, str], code: Tree) -> Iterator[str]:
    lines = list(reading.lines(requirements))
    names = list(dict.fromkeys(line.package for line in lines if line.package))
    own = list(dict.fromkeys(line.local.path for line in lines if line.local and line.local.editable))
    if names:
        main = next(iter(requirements))
        yield f"Installs {counted(len(names), 'package')} from {main}: {_some(names, 12)}."
    if own:
        places = [path if path != "." else "the project's top folder" for path in own]
        yield f"Installs your own code from {_some(places)}. Each run imports it from its own snapshot."
    if "pyproject.toml" in requirements:
        for lock in sorted(EXPORTS.keys() & code.files.keys()):
            yield f"{lock} is not used. Run `{EXPORTS[lock]}`, and name that in `stack.requirements`."
    if any("uv.lock:" in line.place and line.text.startswith("nvidia-") for line in lines):
        yield "Where the stack brings NVIDIA's libraries for the card, they replace those in uv.lock."


def describe_setup(lines: Sequence[str]) -> Iterator[str]:
    if any(
        re.search(r"pip3? install (?!.*(-e|--editable))(.* )?[\"']?\.([\s\[/]|$)", line) for line in lines
    ):
        yield "`pip install .` under `stack.setup` makes a copy that later edits do not reach. Add `-e`."


def describe_ignored(code: Tree, mentioned_in: str | None = None) -> Iterator[str]:
    """Git-ignored paths that a job might read, or only those whose name is in a text."""
    paths = sorted((p for p in code.ignored if not _NOT_DATA.search(p)), key=lambda p: (p[-1] != "/", p))
    if mentioned_in is not None:
        paths = [
            p for p in paths if re.search(rf"(?<![\w.-]){re.escape(p.rstrip('/'))}(?![\w-])", mentioned_in)
        ]
    if paths:
        first = f"!/{paths[0]}"
        rule = f"the lines `{first}` and `{first}**`" if first.endswith("/") else f"the line `{first}`"
        yield (
            f"Not sent, because Git ignores it: {_some(paths)}. "
            f"To send {paths[0]}, add {rule} to .trainrigignore. Large data is better in `job.data`."
        )


def explain_missing_files(context: Context, logs: Iterable[Path]) -> None:
    """After a failure: a job that could not find something may have been looking for an ignored file."""
    errors: list[str] = []
    for log in filter(Path.is_file, logs):
        with log.open("rb") as file:
            file.seek(max(0, log.stat().st_size - 16384))
            errors += filter(_NOT_FOUND.search, file.read().decode(errors="replace").splitlines())
    with suppress(TrainrigError):
        for note in describe_ignored(scan_project(context.project), "\n".join(errors)) if errors else ():
            context.warn(note)


def _some(names: Sequence[str], most: int = 5) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def resolve_for_host(project: Path, inventory: Inventory, stack: Stack, target: Target) -> None:
    """Has uv resolve the requirements beside the stack's pins, for the host's platform and Python."""
    python = stack.versions["python"]
    lines = [line for line in reading.lines(stack.requirements) if line.applies(target, python)]
    for line in lines:
        _check_paths(line, target)
    with TemporaryDirectory(prefix="trainrig-resolve-") as folder:
        for path, text in stack.requirements.items():
            copy = Path(folder, "files", reading.file_name(path))
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_text(_for_this_computer(project, path, text), "utf-8")
        main = next(iter(stack.requirements))
        arguments = [str(Path(folder, "files", reading.file_name(main))), *_platform(target, python)]
        Path(folder, "pins.txt").write_text("".join(f"{pin}\n" for pin in _pins(stack)))
        arguments += [str(Path(folder, "pins.txt")), "--no-sources"]
        variables = {"UV_INDEX_STRATEGY": reading.index_strategy(stack.requirements), "UV_HTTP_RETRIES": "1"}
        known = (os.environ.get(name) for name in ("UV_DEFAULT_INDEX", "UV_INDEX_URL", "PIP_INDEX_URL"))
        if index := inventory.stack.mirrors.pypi or next(filter(None, known), None):
            variables["UV_DEFAULT_INDEX"] = index
        try:
            done = run_uv(
                "pip", "compile", "-q", *arguments, cwd=project, timeout=_RESOLVE_SECONDS, **variables
            )
        except subprocess.TimeoutExpired:
            raise Unchecked(f"uv had no answer after {_RESOLVE_SECONDS} seconds") from None
    if done.returncode:
        said = done.stderr.replace(f"{folder}/files/", "").strip()
        for name in inventory.job.secrets:
            said = said.replace(os.environ.get(name) or "\0", f"${{{name}}}")
        raise _refusal(said, lines, main, f"{' '.join(target.platform)} with Python {python}")


def _check_paths(line: Line, target: Target) -> None:
    """Paths inside the project have been made relative by now."""
    if any(name not in os.environ for name in re.findall(r"\$\{(\w+)\}", line.text)):
        raise Unchecked(f"{line.place} uses a variable that this shell has not set")
    if not line.local or "${" in line.text or f"{line.local.path}/".startswith("./"):
        return
    path = line.local.path.removeprefix("file://")
    if not (target.user_space and os.path.isabs(path) and os.path.exists(path)):
        raise StackError(
            f"{line.place} installs {line.local.path}, which is outside the project and so not on the host.",
            "Name a version instead, or move the package into the project. "
            "`pip list --format=freeze` writes versions in place of paths.",
        )


def _for_this_computer(project: Path, path: str, text: str) -> str:
    def change(line: Line) -> str | None:
        if links := _FIND_LINKS.fullmatch(line.text):
            return (
                f"--find-links {(project / posixpath.dirname(path) / os.path.expandvars(links[1])).as_uri()}"
            )
        # Building would write into the project. The dependencies that it declares are among the lines.
        return "" if line.local and not line.local.path.endswith(".whl") else None

    return reading.rewrite({path: text}, change)[path]


def _platform(target: Target, python: str) -> list[str]:
    flags = ["--python", sys.executable, "--python-version", python]
    if target.user_space:
        return flags
    return [*flags, "--python-platform", f"x86_64-manylinux_{_GLIBC[target.facts.os_version]}"]


def _pins(stack: Stack) -> Iterator[str]:
    """One build stands for TensorFlow's three. Horovod is left out, as resolving it would compile it."""
    build = "tensorflow-tpu" if "libtpu" in stack.pins else "tensorflow"
    for name, version in stack.pins.items():
        if name == build or name not in (*reading.TENSORFLOW_PACKAGES, "horovod", "libtpu"):
            yield f"{name}=={version}"


def _refusal(said: str, lines: Sequence[Line], main: str, host: str) -> Exception:
    error = said[max(said.find("error:"), 0) :]
    unparsed = re.search(r"Couldn't parse requirement|Unexpected '|Expected ", error)
    if not unparsed and (
        "No solution found" not in error or re.search(r"\b40[13]\b|network was disabled", error)
    ):
        reason = error.removeprefix("error: ").partition("\n")[0]
        is_offline = "Failed to fetch" in error or "network" in error
        return Unchecked(f"{'no package index could be reached' if is_offline else 'uv stopped'} ({reason})")
    cause = error.partition("\nhint:")[0]
    if unparsed:
        shown = {row.strip() for row in cause.splitlines()}
        blamed = [line for line in lines if line.text and line.text in shown]
    else:
        words = {reading.canonical(word) for word in re.findall(r"\w(?:[\w.-]*\w)?", cause)}
        blamed = [line for line in lines if line.package in words]
    places = _some(list(dict.fromkeys(line.place for line in blamed))) or main
    return StackError(
        f"{places} cannot be installed on {host}:\n{indent(error, '    ')}",
        'Correct or remove the line, or limit it with a marker like `; sys_platform == "darwin"`. '
        "`stack.python` and `stack.tensorflow` choose other versions.",
    )
