"""The Git commit that a project was at when a run began."""

from __future__ import annotations

import hashlib
import os
import subprocess
from pathlib import Path

from trainrig.results.record import GitState

_SECONDS = 2
_COMMIT = b"# branch.oid "


def git_state(project: Path) -> GitState | None:
    """None outside Git, before the first commit, and when Git is missing, refuses or is slow."""
    if not any((folder / ".git").exists() for folder in (project, *project.parents)):
        return None
    lines = _git(
        project, "status", "--porcelain=v2", "--branch", "--no-ahead-behind", "-unormal", "."
    ).splitlines()
    commit = next((line.removeprefix(_COMMIT).decode() for line in lines if line.startswith(_COMMIT)), "")
    return GitState(commit, any(not line.startswith(b"#") for line in lines)) if commit.isalnum() else None


def committed_files(project: Path, commit: str) -> dict[str, str]:
    """The project's files in a commit, with their blob ids.

    Empty unless a branch or tag has the commit, since Git may drop any other.
    """
    if not (commit.isalnum() and _git(project, "for-each-ref", "--count=1", "--contains", commit)):
        return {}
    entries = (
        os.fsdecode(entry) for entry in _git(project, "ls-tree", "-r", "-z", commit).split(b"\0") if entry
    )
    return {path: details.split()[2] for details, _, path in (entry.partition("\t") for entry in entries)}


def is_blob(file: Path, blob_id: str) -> bool:
    """`git status` can be told to overlook an edit, so only the content tells."""
    content, digest = file.read_bytes(), hashlib.sha1 if len(blob_id) == 40 else hashlib.sha256
    return digest(b"blob %d\0%s" % (len(content), content)).hexdigest() == blob_id


def _git(project: Path, *words: str) -> bytes:
    command = ["git", "--no-optional-locks", *words]
    try:
        return subprocess.check_output(
            command, cwd=project, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL, timeout=_SECONDS
        )
    except (OSError, subprocess.SubprocessError):
        return b""
