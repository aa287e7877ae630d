"""Ordinary projects, from `init` to results, with their real build backends."""

import subprocess

import pytest

from tests.images.packages import write_wheel
from tests.support.rig import BIN, NO_STACK
from trainrig.images import matrix

PYPROJECT = """
    [project]
    name = "my-model"
    {version}
    requires-python = ">=3.10"
    dependencies = [{dependencies}]
    [project.scripts]
    fit = "my_model.train:main"
    [build-system]
    requires = [{requires}]
    build-backend = "{backend}"
"""
TRAIN = """
    import os, pathlib
    def main():
        pathlib.Path(os.environ["TRAINRIG_OUTPUT"], "result").write_text({result})
    if __name__ == "__main__":
        main()
"""


def git(folder, *words):
    settings = [
        "-c",
        "user.name=Test",
        "-c",
        "user.email=test@example.com",
        "-c",
        "protocol.file.allow=always",
    ]
    return subprocess.run(
        ["git", *settings, *words], cwd=folder, check=True, capture_output=True, text=True
    ).stdout


def commit(folder, *flags):
    for words in (["init", "-q"], ["add", *flags, "."], ["commit", "-qm", "Change"]):
        git(folder, *words)


def pyproject(requires='"hatchling"', backend="hatchling.build", dependencies="", version='version = "1.0"'):
    return PYPROJECT.format(requires=requires, backend=backend, dependencies=dependencies, version=version)


def result(rig):
    return (rig.latest / "output/result").read_text()


@pytest.fixture
def rig(rig):
    """Its hosts have uv already, so only small packages are downloaded."""
    uv = rig.folder / f"cache/uv/{matrix.UV_VERSION}/uv"
    uv.parent.mkdir(parents=True)
    uv.symlink_to(BIN / "uv")
    return rig


def init_without_tensorflow(rig):
    said = rig("init").text
    path = rig.project / "inventories/local.yaml"
    text = path.read_text()
    path.write_text(
        (text if "\nstack:" in text else f"{text}stack:\n").replace(
            "\nstack:", "\nstack:\n  tensorflow: none"
        )
    )
    return said


@pytest.mark.chaos
def test_a_uv_package_runs_as_locked_and_an_edit_costs_no_install(rig):
    write_wheel(rig.project / "wheels", "locked", "1.0")
    sources = '    [tool.uv]\n    find-links = ["wheels"]\n    sources = {helper = {path = "libs/helper"}}\n'
    rig.write("pyproject.toml", pyproject(dependencies='"iniconfig", "helper", "locked"') + sources)
    rig.write("libs/helper/pyproject.toml", pyproject().replace("my-model", "helper").replace("fit =", "x ="))
    rig.write("libs/helper/helper/__init__.py", "VALUE = 'first'")
    rig.write("src/my_model/__init__.py", "import iniconfig")
    both = "__import__('locked').VALUE + ' ' + __import__('helper').VALUE"
    rig.write("src/my_model/train.py", TRAIN.format(result=both))
    rig("lock", "--no-python-downloads", "--system-certs", "--python", BIN / "python", program="uv")
    write_wheel(rig.project / "wheels", "locked", "2.0")
    assert "Installs 2 packages from uv.lock: iniconfig, locked." in init_without_tensorflow(rig)
    commit(rig.project)

    rig("up")
    rig("train", "--", "python", "-m", "my_model.train")
    assert result(rig) == "1.0 first"
    assert git(rig.project, "status", "--short") == ""

    rig.write("libs/helper/helper/__init__.py", "VALUE = 'edited'")
    assert "Setting up" not in rig("train", "--", "fit").text
    assert result(rig) == "1.0 edited"


def test_a_poetry_export_runs_with_its_package_in_src(rig):
    rig.write("pyproject.toml", '[tool.poetry]\nname = "my-model"\nversion = "1.0"\n')
    only = 'python_version >= "3.10" and python_version < "4.0"'
    rig.write(
        "requirements.txt",
        f"""\
        pywin32==306 ; {only} and sys_platform == "win32"
        six==1.16.0 ; {only} \\
            --hash=sha256:1e61c37477a1626458e36f7b1d82aa5c9b094fa4802892072e49de9c60c4c926 \\
            --hash=sha256:8abb2f1d86890a2dfb989f9a77cfcfd3e47c2a354b01111771326f8aa26e0254
        """,
    )
    rig.write("src/my_model/train.py", TRAIN.format(result="__import__('six').__version__"))
    init_without_tensorflow(rig)
    rig("run", "--", "python", "-m", "my_model.train")
    assert result(rig) == "1.16.0"


def test_uv_run_runs_in_the_jobs_environment(rig):
    write_wheel(rig.project / "wheels", "locked", "1.0")
    settings = '[tool.uv]\nno-index = true\nfind-links = ["wheels"]\n'
    rig.write(
        "pyproject.toml", f'[project]\nname = "a"\nversion = "1"\ndependencies = ["locked"]\n{settings}'
    )
    rig.write("train.py", TRAIN.format(result="__import__('locked').__file__"))
    init_without_tensorflow(rig)
    rig("run", "--", "uv", "run", "train.py")
    assert result(rig).startswith(str(rig.folder / "cache/environments"))


@pytest.mark.chaos
def test_a_submodule_is_sent_and_ignored_data_is_explained(rig):
    (library := rig.folder / "library/data").mkdir(parents=True)
    (library / "labels.json").write_text("cat ")
    commit(library.parent)
    rig.write(".gitignore", "data/\n*.json\n")
    rig.write("data/train.json", "dog")
    rig.write(
        "job.py", TRAIN.format(result="open('lib/data/labels.json').read() + open('data/train.json').read()")
    )
    commit(rig.project)
    git(rig.project, "submodule", "add", library.parent, "lib")
    advice = "add the lines `!/data/` and `!/data/**` to .trainrigignore"
    assert advice in init_without_tensorflow(rig) and advice in rig("plan").text
    sent = rig("push", "--dry-run", "--json").json["hosts"][0]["send"]
    assert set(git(rig.project, "ls-files", "--recurse-submodules").split()) <= set(sent)

    rig("up")
    assert advice in rig("train", "--", "python", "job.py", code=1).text
    rig.write(".trainrigignore", "!/data/\n!/data/**\n")
    listed = rig("push", "--dry-run").text
    assert "  send .trainrigignore\n  send data/train.json\n" in listed and "job.py" not in listed
    rig("train", "--", "python", "job.py")
    assert result(rig) == "cat dog"


@pytest.mark.chaos
def test_each_run_imports_its_own_code_across_pushes_and_checkouts(rig, servers):
    """For a flat layout, setuptools installs an import hook. The build also writes a version file."""
    uv = servers.add("a").folder / f"cache/uv/{matrix.UV_VERSION}/uv"
    uv.parent.mkdir(parents=True)
    uv.symlink_to(BIN / "uv")
    text = pyproject(
        '"setuptools", "setuptools-scm"', "setuptools.build_meta", version='dynamic = ["version"]'
    )
    tools = '    [tool.setuptools]\n    packages = ["my_model"]\n'
    rig.write(
        "pyproject.toml", f'{text}{tools}    [tool.setuptools_scm]\n    version_file = "my_model/_v.py"\n'
    )
    rig.write("requirements.txt", ".\n")
    rig.write("my_model/__init__.py", "from ._v import version\nVALUE = 'A'")
    rig.inventory("ssh", stack={**NO_STACK, "requirements": "requirements.txt"})
    show = "import my_model; print(my_model.VALUE, my_model.version)"
    rig.waiting_job(show)
    commit(rig.project)
    git(rig.project, "tag", "v1.2")
    git(rig.folder, "clone", rig.project, other := rig.folder / "other")
    (other / "my_model/__init__.py").write_text("from ._v import version\nVALUE = 'B'")
    train = ("train", "--hosts", "a", "--", "python", "-I")

    job = rig.start(*train, "job.py").shows("started")
    rig.write("my_model/__init__.py", "from ._v import version\nVALUE = 'edited'")
    rig("push", "--hosts", "a")
    rig.gate.touch()
    assert "A 1.2+snapshot" in job.ends().text
    assert "B 1.2+snapshot" in rig(*train, "-c", show, cwd=other).text
    again = rig(*train, "-c", show).text
    assert "edited 1.2+snapshot" in again and "Setting up" not in again


def test_a_helper_from_set_up_lives_and_peers_bypass_the_proxy(rig):
    helper = f"while [ ! -e '{rig.gate}' ]; do echo busy; sleep 0.01; done; echo done && touch ~/alive"
    job = {"env": {"http_proxy": "http://127.0.0.1:9", "NO_PROXY": "inside"}}
    rig.inventory(machines={"count": 2}, stack={**NO_STACK, "setup": [f'nohup sh -c "{helper}" &']}, job=job)
    assert "##### setup, on cpu in local" in rig("setup", "--dry-run", "--provider", "local").text
    wait = f"touch '{rig.gate}'; for _ in $(seq 300); do [ -e ~/alive ] && break; sleep 0.1; done"
    rig("run", "--", "sh", "-c", f"{wait}; rm ~/alive && echo $no_proxy")
    assert rig.log("host-1").startswith("inside,127.0.0.1,127.0.0.1,")


@pytest.mark.chaos
def test_a_uv_export_imports_the_runs_own_code_after_a_reclaim(rig, spot):
    rig.write("pyproject.toml", pyproject(dependencies='"iniconfig"'))
    rig.write("src/my_model/__init__.py", "import iniconfig\nVALUE = 'its own'")
    uv = ("--no-python-downloads", "--system-certs", "--python", BIN / "python")
    rig("export", *uv, "--output-file", "requirements.txt", program="uv")
    spot.inventory(stack={**NO_STACK, "requirements": "requirements.txt"})
    assert "##### requirements" in rig("setup", "--dry-run", "--rehearse").text
    running = rig.start("run", "--rehearse", *rig.waiting_job("import my_model; print(my_model.VALUE)"))
    running.shows("started\n")
    rig.write("src/my_model/__init__.py", "VALUE = 'edited'")
    spot.reclaim()
    running.shows("started\n", times=2)
    rig.gate.touch()
    assert "[host-0] its own" in running.ends().text


def test_hosts_that_share_a_home_import_the_runs_own_code(rig, servers):
    first, second = (servers.add(alias, openssh=True) for alias in "ab")
    (second.home / ".trainrig").symlink_to(first.home / ".trainrig")
    (uv := first.home / f".trainrig/cache/uv/{matrix.UV_VERSION}/uv").parent.mkdir(parents=True)
    uv.symlink_to(BIN / "uv")
    rig.write("pyproject.toml", pyproject())
    rig.inventory("ssh", stack={**NO_STACK, "requirements": "pyproject.toml"})
    for value in ("first", "edited"):
        rig.write("src/my_model/__init__.py", f"VALUE = {value!r}")
        rig("train", "--hosts", "a,b", "--", "python", "-I", "-c", "import my_model; print(my_model.VALUE)")
        assert [rig.log("a"), rig.log("b")] == [f"{value}\n"] * 2
