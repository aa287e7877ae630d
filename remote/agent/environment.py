"""The variables that commands see: the login's, then the stack's, then the job's own."""

from __future__ import annotations

import os
import select
import subprocess

from . import paths
from .facts import installed_stack
from .project import with_code
from .wire import AgentError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .protocol import InstalledStack


def stack_environment(project: str) -> dict[str, str]:
    return environment_of(installed_stack(project))


def environment_of(stack: InstalledStack | None) -> dict[str, str]:
    env = {**os.environ, "TRAINRIG_CACHE": paths.CACHE, "PYTHONUNBUFFERED": "1"}
    if stack and _has_commands(stack.spec.activate):
        env = _after_sourcing(stack.spec.activate, env)
    # Last on the path: `trainrig-trainer`, and a `python` for machines that only have `python3`.
    env["PATH"] = f"{env.get('PATH', os.defpath)}:{_commands()}"
    return {**env, **(stack.spec.env if stack else {})}


def _has_commands(script: str) -> bool:
    return any(line.strip()[:1] not in ("", "#") for line in script.split("\n"))


def _after_sourcing(script: str, env: dict[str, str]) -> dict[str, str]:
    command = ["bash", "--norc", "-c", 'eval "$1" >&2 && exec env -0', "activate", script]
    done = subprocess.run(command, env=env, stdin=subprocess.DEVNULL, capture_output=True)
    if done.returncode:
        raise AgentError(f"the stack cannot be activated: {os.fsdecode(done.stderr).strip()}")
    return dict(os.fsdecode(entry).split("=", 1) for entry in done.stdout.split(b"\0") if b"=" in entry)


def _commands() -> str:
    folder = f"{os.path.dirname(paths.ENTRY)}/agent/bin"
    for name in os.listdir(folder):
        if not os.access(f"{folder}/{name}", os.X_OK):
            os.chmod(f"{folder}/{name}", 0o755)
    return folder


def with_trainer(env: dict[str, str], library: str, workdir: str) -> dict[str, str]:
    env = with_code(env, workdir)
    search = [env.get("PYTHONPATH"), f"{library}/trainer/large/alias", f"{library}/trainer/fit/alias"]
    # A project's own `trainer` folder keeps the name, even one with no __init__.py.
    if not any(os.path.lexists(f"{workdir}/{name}") for name in ("trainer", "trainer.py")):
        search.append(library)
    return {**env, "TRAINRIG_TRAINER": f"{library}/trainer", "PYTHONPATH": ":".join(filter(None, search))}


def with_keras(env: dict[str, str]) -> dict[str, str]:
    """For `job.keras`. It comes last, because `job.env` may have replaced PYTHONPATH."""
    if env.get("TRAINRIG_KERAS") != "1":
        return env
    package = f"{env['TRAINRIG_TRAINER']}/fit"
    search = [f"{package}/site", env.get("PYTHONPATH"), f"{package}/alias"]
    return {**env, "PYTHONPATH": ":".join(filter(None, search))}


def spawn(command: list[str], env: dict[str, str], cwd: str) -> subprocess.Popen[bytes]:
    """Start a command in a session of its own, with both of its outputs on one pipe."""
    return subprocess.Popen(
        command,
        env={**env, "PWD": cwd},
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        bufsize=0,
        start_new_session=True,
    )


def spawn_failure(command: list[str], error: OSError) -> tuple[int, str]:
    """The exit code that a shell would give, and what to tell the user."""
    if isinstance(error, FileNotFoundError):
        return 127, f"trainrig: {command[0]}: command not found (or the interpreter on its #! line is not)\n"
    return 126, f"trainrig: {command[0]}: {error.strerror}. A script needs `chmod +x` and a #! line.\n"


def next_output(process: subprocess.Popen[bytes], wait: float) -> bytes | None:
    """Output that arrives within `wait` seconds. Empty at the end of the stream, and None for silence."""
    assert process.stdout
    return (
        os.read(process.stdout.fileno(), 1 << 16)
        if select.select([process.stdout], [], [], wait)[0]
        else None
    )
