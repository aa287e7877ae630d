"""The user's requirements and set-up lines, run for real with uv and without TensorFlow."""

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.images.packages import TOKEN, commit_source, serving, write_source, write_wheel
from tests.images.stacks import Sandbox, stack_for, step_of, this_machine
from trainrig import images


@pytest.fixture(scope="module")
def target():
    return this_machine()


@pytest.fixture(scope="module")
def uv_folder(tmp_path_factory, target):
    folder = tmp_path_factory.mktemp("first")
    sandbox = Sandbox(folder / "home", folder / "cache")
    sandbox.bash(step_of(stack_for(target, "#", tensorflow="none"), "python").script)
    return sandbox.cache / "uv"


@pytest.fixture
def host(tmp_path, uv_folder):
    """Makes hosts that have uv already, and awkward paths."""

    def make(name="a", **env):
        sandbox = Sandbox(tmp_path / f"{name}'s home", tmp_path / f"{name}'s cache", env)
        shutil.copytree(uv_folder, sandbox.cache / "uv", symlinks=True, copy_function=os.link)
        return sandbox

    return make


def value_of(sandbox, stack, module):
    return sandbox.job(stack, f"python -c 'import {module}; print({module}.VALUE)'")


def hand_over(stack, first, second):
    shares = step_of(stack, "requirements").shares
    shutil.copytree(first.cache / shares, second.cache / shares)


def test_a_replacement_gets_the_versions_of_the_first_host(host, target, tmp_path):
    wheels = tmp_path / "wheels"
    write_wheel(wheels, "top", "1.0", requires=["below"])
    write_wheel(wheels, "below", "1.0")
    files = {
        "deps/main.txt": f"--no-index\n-f {wheels}\n-r more/it.txt\n",
        "deps/more/it.txt": "top  # it's $(é)",
    }
    stack = stack_for(target, files, tensorflow="none")
    first, replacement, stranger = host("a"), host("b"), host("c")
    assert first.set_up(stack) == {"python": "changed", "requirements": "changed"}
    assert first.set_up(stack) == {"python": "ok", "requirements": "ok"}

    write_wheel(wheels, "below", "2.0")
    hand_over(stack, first, replacement)
    replacement.set_up(stack)
    stranger.set_up(stack)
    assert [value_of(each, stack, "below") for each in (first, replacement, stranger)] == [
        "1.0",
        "1.0",
        "2.0",
    ]


def test_private_requirements_are_locked_and_leave_no_secret(host, target, tmp_path):
    served = tmp_path / "served"
    commit_source(served / "private", "private", "first commit")
    wheel = write_wheel(served, "signed", "1.0")
    first, replacement = host("a", TOKEN=TOKEN), host("b", TOKEN=TOKEN)
    with serving(served) as address:
        text = (
            f"private @ git+http://me:${{TOKEN}}@{address}/private/.git@main\n"
            f"signed @ http://{address}/{wheel.name}?key=${{TOKEN}}\n"
        )
        stack = stack_for(target, text, tensorflow="none", job={"secrets": ["TOKEN"]})
        first.set_up(stack)
        commit_source(served / "private", "private", "second commit")
        hand_over(stack, first, replacement)
        replacement.set_up(stack)
    assert value_of(replacement, stack, "private") == "first commit"
    assert value_of(replacement, stack, "signed") == "1.0"
    search = subprocess.run(["grep", "-rlF", TOKEN, first.cache, first.home], capture_output=True, text=True)
    assert (search.returncode, search.stdout) == (1, "")


def test_a_package_in_the_project_follows_the_projects_copy(host, target, tmp_path):
    stack = stack_for(target, "./library\n", tensorflow="none")
    first = host()
    second = Sandbox(tmp_path / "second home", first.cache)
    for sandbox, value in ((first, "one"), (second, "two")):
        write_source(sandbox.project / "library", "library", value)
        sandbox.set_up(stack)
        assert value_of(sandbox, stack, "library") == value


def test_wheels_in_the_project_are_found_from_the_requirements_folder(host, target):
    sandbox = host()
    write_wheel(sandbox.project / "wheels", "above", "1.0")
    write_wheel(sandbox.project / "deps/beside", "beside", "2.0")
    write_wheel(sandbox.project, "unrelated", "1.0")
    files = {"deps/main.txt": "--no-index\n-f ../wheels\n--find-links beside\nabove\nbeside\n"}
    stack = stack_for(target, files, tensorflow="none")
    sandbox.set_up(stack)
    assert [value_of(sandbox, stack, name) for name in ("above", "beside")] == ["1.0", "2.0"]


def test_a_failed_install_is_finished_by_the_next_run(host, target, tmp_path):
    (tmp_path / "wheels").mkdir()
    stack, sandbox = stack_for(target, f"--no-index\n-f {tmp_path}/wheels\nlate", tensorflow="none"), host()
    outcome = sandbox.attempt(stack)["requirements"]
    assert outcome.status == "failed"
    assert "requirements.txt cannot be installed" in outcome.output
    write_wheel(tmp_path / "wheels", "late", "1.0")
    assert sandbox.set_up(stack) == {"python": "ok", "requirements": "changed"}


def test_a_wrong_hash_is_refused(host, target, tmp_path):
    write_wheel(tmp_path / "wheels", "hashed", "1.0")
    text = f"--no-index\n-f {tmp_path}/wheels\nhashed==1.0 --hash=sha256:{'0' * 64}"
    outcome = host().attempt(stack_for(target, text, tensorflow="none"))["requirements"]
    assert outcome.status == "failed"
    assert "Hash mismatch" in outcome.output


def test_setup_lines_share_a_shell_and_run_once_on_each_host(target, tmp_path):
    lines = ["mkdir -p 'a b' && cd 'a b'", "word='it'\\''s {{ x }} $HOME'", 'echo "$word$UNSET" >>out']
    stack = stack_for(target, tensorflow="none", setup=lines)
    for name in ("a", "b"):
        sandbox = Sandbox(tmp_path / name, tmp_path / "cache")
        assert [sandbox.set_up(stack), sandbox.set_up(stack)] == [{"setup": "changed"}, {"setup": "ok"}]
        assert (sandbox.project / "a b" / "out").read_text() == "it's {{ x }} $HOME\n"


@pytest.mark.parametrize(("line", "code"), [("false && true", 1), ("false | cat", 1), ("exit 194", 194)])
def test_a_failing_setup_line_stops_the_rest(target, tmp_path, line, code):
    sandbox = Sandbox(tmp_path / "home", tmp_path / "cache")
    stack = stack_for(target, tensorflow="none", setup=[line, "touch later"])
    for _ in range(2):
        outcome = sandbox.attempt(stack)["setup"]
        assert outcome.status == "failed"
        assert outcome.output == f":: {line}\nThe last line shown from stack.setup ended with code {code}.\n"
    assert not (sandbox.project / "later").exists()


@pytest.mark.parametrize(("content", "said"), [(b"pinned", ""), (b"tampered", "wrong checksum")])
def test_downloads_from_a_private_index_are_checked(tmp_path, content, said):
    sha256 = hashlib.sha256(b"pinned").hexdigest()
    (tmp_path / "simple" / "tool").mkdir(parents=True)
    (tmp_path / "simple" / "tool" / "index.html").write_text(f'<a href="../../tool.whl#sha256={sha256}">')
    (tmp_path / "tool.whl").write_bytes(content)
    fetch = [
        sys.executable,
        Path(images.__file__).parent / "onhost" / "fetch.py",
        "tool",
        sha256,
        tmp_path / "out",
    ]
    with serving(tmp_path) as address:
        env = {**os.environ, "UV_DEFAULT_INDEX": f"http://me:{TOKEN}@{address}/simple"}
        result = subprocess.run(fetch, env=env, capture_output=True, text=True)
    assert said in result.stderr
    assert TOKEN not in result.stderr
    assert (tmp_path / "out").exists() == (not said)
