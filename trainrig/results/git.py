"""The Git commit that a project was at when a run began."""

from __future__ import annotations

import subprocess
from pathlib import Path

from trainrig.results.record import GitState

_STATUS = (
    "git",
    "--no-optional-locks",
    "status",
    "--porcelain=v2",
    "--branch",
    "--no-ahead-behind",
    "--",
    ".",
)
_SECONDS = 2
_COMMIT = b"# branch.oid "


def git_state(project: Path) -> GitState | None:
    """None outside Git, before the first commit, and when Git is missing, refuses or is slow."""
    if not any((folder / ".git").exists() for folder in (project, *project.parents)):
        return None
    try:
        done = subprocess.run(
            _STATUS, cwd=project, stdin=subprocess.DEVNULL, capture_output=True, timeout=_SECONDS, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return None
    lines = done.stdout.splitlines()
    commit = next((line.removeprefix(_COMMIT).decode() for line in lines if line.startswith(_COMMIT)), "")
    return GitState(commit, any(not line.startswith(b"#") for line in lines)) if commit.isalnum() else None
