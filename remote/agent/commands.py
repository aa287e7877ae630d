"""Runs one command, which ends with the connection. It is never sent twice, as it may have had an effect."""

from __future__ import annotations

import os
import select
import signal
import subprocess
import sys

from . import paths, processes
from .environment import spawn_failure, stack_environment, with_trainer
from .masking import Mask, reveal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .channel import Channel


def run(
    channel: Channel,
    project: str,
    command: list[str],
    env: dict[str, str],
    secrets: list[str],
    apart: bool = False,
) -> int:
    """`secrets` names the variables of `env` whose values must not be shown.

    With `apart`, standard error comes in frames of its own.
    """
    cwd, inherited = _workdir_and_env(project)
    values = {name: env[name] for name in secrets}
    env = {name: reveal(value, values) for name, value in env.items()}
    try:
        process = subprocess.Popen(
            [reveal(word, values) for word in command],
            env={**inherited, **env, "PWD": cwd},
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE if apart else subprocess.STDOUT,
            start_new_session=True,
        )
    except OSError as error:
        code, message = spawn_failure(command, error)
        channel.send({"stderr": apart}, os.fsencode(message))
        return code
    masks = {pipe: Mask(values.values()) for pipe in (process.stdout, process.stderr) if pipe}
    try:
        reading = list(masks)
        while reading:
            # A background process may keep a pipe open after the command has ended.
            has_ended = process.poll() is not None
            ready = select.select(reading, [], [], 0.5)[0]
            if has_ended and not ready:
                break
            if not ready:
                channel.send({"stderr": False})  # Silence is no stall.
            for pipe in ready:
                if data := os.read(pipe.fileno(), 1 << 16):
                    channel.send({"stderr": pipe is process.stderr}, masks[pipe].feed(data))
                else:
                    reading.remove(pipe)
        for pipe, mask in masks.items():
            channel.send({"stderr": pipe is process.stderr}, mask.feed(b""))
        return processes.exit_code(process.wait())
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGTERM)


def working_folder(project: str) -> str:
    copy = f"{paths.locate(project)}/copy"
    return copy if os.path.isdir(copy) else os.path.expanduser("~")


def _workdir_and_env(project: str) -> tuple[str, dict[str, str]]:
    cwd = working_folder(project)
    return cwd, with_trainer(stack_environment(project), paths.locate("lib"), cwd)


def main() -> None:
    """For a login with a terminal: PROJECT [COMMAND...], by default the user's shell."""
    _, project, *command = sys.argv
    cwd, env = _workdir_and_env(project)
    command = command or [env.get("SHELL", "/bin/sh")]
    os.chdir(cwd)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, {**env, "PWD": cwd})
    except OSError as error:
        code, message = spawn_failure(command, error)
        sys.stderr.write(message)
        sys.exit(code)
