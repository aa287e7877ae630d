"""Rewrites a command line so that Fabric's parser reads it as the user meant it."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

_HOST_FLAGS = ("--hosts", "-H")


@dataclass(frozen=True)
class Arguments:
    words: list[str]
    """For Fabric, without `--hosts` and without anything after `--`."""
    hosts: list[str]
    command: list[str]
    """What follows `--`, the paths of `cp`, and the names of runs."""
    tasks: list[str]
    every_host: bool = False
    """`--hosts` was given with no value."""


def split_arguments(
    argv: Sequence[str], task_names: Collection[str], valued_flags: Collection[str]
) -> Arguments:
    """`--hosts` may stand anywhere, and without a value it means every host, as its absence does."""
    pending = list(argv)
    words: list[str] = []
    hosts: list[str] = []
    tasks: list[str] = []
    paths: list[str] = []
    every_host = False
    while pending and (word := pending.pop(0)) != "--":
        flag, equals, value = word.partition("=")
        if flag in _HOST_FLAGS and equals:
            hosts.append(value)
        elif word in _HOST_FLAGS:
            if pending and not pending[0].startswith("-") and pending[0] not in task_names:
                hosts.append(pending.pop(0))
            else:
                every_host = True
        elif word.startswith("-H"):
            hosts.append(word[2:])
        elif word in valued_flags and pending and not pending[0].startswith("-"):
            # Joined, so that `--name train` is not taken for a second task.
            words += [f"{word}={pending.pop(0)}"] if word.startswith("--") else [word, pending.pop(0)]
        elif tasks and not word.startswith("-") and _is_operand(tasks[-1], word in task_names):
            paths.append(word)
        else:
            words.append(word)
            tasks += [word] if word in task_names else []
    return Arguments(words, hosts, [*paths, *pending], tasks, every_host and not hosts)


def _is_operand(task: str, names_a_task: bool) -> bool:
    """Another task may follow `board`. After the others, a file or label may be called anything."""
    return task in ("cp", "runs") or (task == "board" and not names_a_task)
