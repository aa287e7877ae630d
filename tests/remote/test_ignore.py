"""What we send is compared with what Git itself would add."""

import os
import subprocess
import tempfile
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from trainrig.remote.sync.tree import FOLDER, scan_project

NAMES = ["a", "b", "ab", "a.py", "B.PY", ".x", "é", "a b", "#c", "!d", "[a]", "a*", "1"]
PIECES = [
    "a",
    "b",
    "*",
    "**",
    "?",
    "/",
    "/",
    ".py",
    "[a-b]",
    "[!a]",
    "[[:digit:]]",
    "\\#c",
    "\\!d",
    "é",
    " ",
    "\\ ",
    "\\*",
    "[",
]
paths = st.lists(st.sampled_from(NAMES), min_size=1, max_size=3).map("/".join)
rule = st.tuples(
    st.sampled_from(["", "", "!", "/"]), st.lists(st.sampled_from(PIECES), min_size=1, max_size=4)
)
rules = st.lists(rule.map(lambda parts: parts[0] + "".join(parts[1])), max_size=5)


@pytest.fixture(autouse=True, scope="module")
def no_personal_rules():
    with pytest.MonkeyPatch.context() as patch:
        for name in ("GIT_CONFIG_GLOBAL", "XDG_CONFIG_HOME"):
            patch.setenv(name, os.devnull)
        yield


def git(folder, *words):
    done = subprocess.run(["git", *words], cwd=folder, capture_output=True, check=True)
    return os.fsdecode(done.stdout)


def create(folder, files):
    for name, text in files.items():
        try:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text, newline="")
        except OSError:
            continue  # The name is already that of a file or a folder.


def sent(folder):
    return {path for path, file in scan_project(folder).files.items() if file.stat != FOLDER}


@settings(max_examples=150)
@given(st.lists(paths, min_size=4, max_size=25), rules, rules, st.sampled_from(["\n", "\r\n"]))
@example(["a/b", "a/ab", "b/a"], ["a/", "!a/b"], [], "\n")
@example(["a/b/a.py", "a/1", "a.py"], ["*", "!*/", "!*.py"], ["b/"], "\n")
def test_generated_rules_agree_with_git(files, top, inner, newline):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        git(folder, "init", "--template=")
        create(folder, {".gitignore": newline.join(top), "a/.gitignore": newline.join(inner) + newline})
        create(folder, dict.fromkeys(files, ""))
        assert sent(folder) == set(
            git(folder, "ls-files", "-z", "--others", "--exclude-standard").split("\0")[:-1]
        )


def test_rules_from_above_the_project_and_tracked_files_count(tmp_path):
    git(tmp_path, "init")
    files = ["x.log", "kept.log", "x.tmp", "x.py", "data/big", "data/tracked"]
    create(tmp_path, {".gitignore": "*.log\n/sub/data\n", ".git/info/exclude": "*.tmp"})
    create(tmp_path / "sub", dict.fromkeys(files, ""))
    git(tmp_path, "add", "-f", "sub/kept.log", "sub/data/tracked")
    assert sent(tmp_path / "sub") == {"kept.log", "x.py", "data/tracked"}


def test_our_own_file_has_the_last_word_and_some_folders_never_go(tmp_path):
    create(tmp_path, dict.fromkeys(["data/x", "notes.md", "runs/1/x", ".venv/x", "src/runs/x"], ""))
    create(tmp_path, {".gitignore": "data/\n"})
    (tmp_path / ".trainrigignore").write_text(
        "!data/\r\n*.md\r\n.*\r\n!runs\r\n", encoding="utf-16", newline=""
    )
    assert sent(tmp_path) == {"data/x", "src/runs/x"}
