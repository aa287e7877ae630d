"""What is said about the project: what is installed, whether it can be, and what is not sent."""

from __future__ import annotations

import os
import posixpath
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from textwrap import indent

from trainrig.cluster.project_files import run_uv
from trainrig.context import Context
from trainrig.formats import counted
from trainrig.images import requirements as reading
from trainrig.images.requirements import Line
from trainrig.images.stack import Stack, StackError, Target
from trainrig.images.uv_inputs import UvInputs, uv_inputs
from trainrig.inventories.errors import TrainrigError
from trainrig.inventories.schema import Inventory
from trainrig.remote.agent.files import size_of
from trainrig.remote.sync.tree import FOLDER, Tree, scan_project

_RESOLVE_SECONDS = 90
_LARGEST_COPY = 1 << 18
_COPY = "/PROJECT"
_IMPOSSIBLE = re.compile(
    r"No solution found|conflicting (URLs|indexes)|is incompatible with|Distribution not found"
)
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
    if any(line.is_locked and line.text.startswith("nvidia-") for line in lines):
        yield "Where the stack brings NVIDIA's libraries for the card, they replace the locked ones."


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


def resolve_for_host(
    project: Path, inventory: Inventory, stack: Stack, target: Target, code: Tree | None = None
) -> None:
    """Has uv resolve the requirements beside the stack's pins, for the host's platform and Python."""
    python, main = stack.versions["python"], next(iter(stack.requirements))
    lines = [line for line in reading.lines(stack.requirements) if line.applies(target, python)]
    for line in lines:
        _check_paths(line, target)
    if not any(line.text for line in lines):
        return
    inputs = uv_inputs(stack.requirements)
    with TemporaryDirectory(prefix="trainrig-resolve-") as name:
        folder = Path(name).resolve()
        # Builds write among the sources, and on a host they find only what is sent, without .git.
        copy = _copy_project(code or scan_project(project, ("runs",)), folder / "project")
        arguments = ["pip", "install", "--dry-run", "-q", *_write_inputs(inputs, stack, folder, copy)]
        arguments += ["--target", str(folder / "target"), *_platform(target, python)]
        variables = _variables(inventory, inputs, folder)
        try:
            done = run_uv(*arguments, cwd=copy, timeout=_RESOLVE_SECONDS, **variables)
        except subprocess.TimeoutExpired:
            raise Unchecked(f"uv had no answer after {_RESOLVE_SECONDS} seconds") from None
    if done.returncode:
        said = done.stderr.replace(f"{folder}/files/", "").replace(str(folder / "project"), _COPY).strip()
        for name in inventory.job.secrets:
            said = said.replace(os.environ.get(name) or "\0", f"${{{name}}}")
        raise _refusal(said, lines, main, f"{' '.join(target.platform)} with Python {python}")


def _write_inputs(inputs: UvInputs, stack: Stack, folder: Path, project: Path) -> list[str]:
    """Returns the arguments that name the files."""
    texts = {
        f"files/{path}": _with_absolute_links(project, path, text) for path, text in inputs.files.items()
    }
    texts["pins.txt"] = "".join(f"{pin}\n" for pin in _pins(stack))
    texts["uv/uv.toml"] = inputs.build_settings
    for path, text in texts.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text, "utf-8")
    paths = [*(folder / "files" / path for path in inputs.requirements), *inputs.sources]
    overrides = [f"--overrides={(folder / 'files' / inputs.overrides).as_uri()}"] if inputs.overrides else []
    # A host has the stack already, so the project's own index need not offer it.
    pins = f"--{'constraints' if inputs.has_own_index else 'requirements'}={(folder / 'pins.txt').as_uri()}"
    return [*(f"--requirements={path}" for path in paths), *overrides, pins, *inputs.flags]


def _variables(inventory: Inventory, inputs: UvInputs, folder: Path) -> dict[str, str | None]:
    """Returns those that the requirements step sets on a host."""
    known = (os.environ.get(name) for name in ("UV_DEFAULT_INDEX", "UV_INDEX_URL", "PIP_INDEX_URL"))
    mirror = inventory.stack.mirrors.pypi or next(filter(None, known), None)
    return {
        "UV_HTTP_RETRIES": "1",
        "UV_INDEX_STRATEGY": inputs.index_strategy or None,
        "UV_INDEX_URL": None,
        "UV_DEFAULT_INDEX": None if inputs.has_own_index else mirror,
        reading.PYPI_VARIABLE: mirror or "https://pypi.org/simple",
        **({"XDG_CONFIG_DIRS": str(folder)} if inputs.build_settings else {}),
    }


def _copy_project(code: Tree, copy: Path) -> Path:
    """Large files, which no build rewrites, are linked."""
    copy.mkdir()
    for path, file in code.files.items():
        (copy / path).parent.mkdir(parents=True, exist_ok=True)
        if file.link is not None:
            (copy / path).symlink_to(file.link)
        elif file.stat == FOLDER:
            (copy / path).mkdir(exist_ok=True)
        elif size_of(file.stat) > _LARGEST_COPY:
            (copy / path).symlink_to(file.source)
        else:
            with suppress(FileNotFoundError):  # It has been deleted since the listing.
                shutil.copy(file.source, copy / path)
    return copy


def _check_paths(line: Line, target: Target) -> None:
    """Paths inside the project have been made relative by now."""
    if set(re.findall(r"\$\{(\w+)\}", line.text)) - {*os.environ, reading.PYPI_VARIABLE}:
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


def _with_absolute_links(project: Path, path: str, text: str) -> str:
    def change(line: Line) -> str | None:
        if links := _FIND_LINKS.fullmatch(line.text):
            return (
                f"--find-links {(project / posixpath.dirname(path) / os.path.expandvars(links[1])).as_uri()}"
            )
        return None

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
    unparsed = re.search(r"Couldn't parse requirement|Unexpected '|Expected |Failed to parse", error)
    # A setup.py may need what only the host has, such as a card. Other builds fail alike everywhere.
    unbuilt = re.search(rf"(?s)Failed to build `[^`]*{_COPY}.*build backend returned an error", error)
    if unbuilt and not re.search(r"setuptools\.build_meta|maturin|scikit_build|mesonpy", error):
        return StackError(
            f"Your package cannot be built from the files that are sent:\n{indent(error, '    ')}",
            "Hosts get neither .git nor ignored files. Correct the package, or name a requirements file "
            "that does not install it.",
        )
    if not unparsed and (
        not _IMPOSSIBLE.search(error) or re.search(r"\b40[13]\b|network was disabled", error)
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
