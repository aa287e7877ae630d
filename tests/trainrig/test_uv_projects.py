"""What uv, pip and setuptools declare is what a host gets."""

import shutil

import pytest

from tests.images.packages import commit_source
from tests.images.stacks import Sandbox, rented, step_of
from tests.support.sampling import sampled
from trainrig.images.stack import StackError
from trainrig.inventories.errors import TrainrigError

PLAIN = {"toy_plain": "main 2.0", "toy_below": "main 1.0"}
HATCH = '[build-system]\nrequires = ["hatchling"]\nbuild-backend = "hatchling.build"\n'
INDEXES = "".join(
    f'[[tool.uv.index]]\nname = "{name}"\nurl = "URL/{name}"\nexplicit = true\n' for name in ("cpu", "cuda")
)


def pyproject(dependencies, rest="", name="toy-own"):
    return f'[project]\nname = "{name}"\nversion = "1"\ndependencies = {dependencies}\n{rest}\n'


def lock(repo, *flags):
    repo.uv("lock", "--default-index", f"{repo.url}/main", *flags)


@sampled("file", ["pyproject.toml", "uv.lock", "pylock.toml"], quick="uv.lock")
def test_a_marker_chooses_the_index_and_an_explicit_one_serves_nothing_else(repo, file):
    sources = """[tool.uv.sources]
toy-burn = [{index = "cpu", marker = "os_name != 'posix'"}, {index = "cuda", marker = "os_name == 'posix'"}]
"""
    repo.write("pyproject.toml", pyproject(["toy-burn", "toy-plain"], sources + INDEXES))
    if file != "pyproject.toml":
        lock(repo)
        repo.uv("export", "--frozen", "--output-file", "pylock.toml")
        repo.publish("main", "toy_below", "9.0")
    assert repo.install(file) == {"toy_burn": "cuda 1.0", **PLAIN}


@pytest.mark.parametrize(
    ("locked", "package"),
    [
        (False, False),
        (True, False),
        *(pytest.param(each, True, marks=pytest.mark.system) for each in (False, True)),
    ],
)
def test_extras_and_groups_are_chosen_in_brackets(repo, locked, package):
    rest = """[project.optional-dependencies]
cpu = ["toy-burn"]
cuda = ["toy-burn"]
[dependency-groups]
dev = ["toy-lint"]
plots = ["toy-plot"]
train = [{include-group = "base"}]
base = ["toy-plain"]
[tool.uv]
default-groups = ["dev", "train"]
conflicts = [[{extra = "cpu"}, {extra = "cuda"}]]
sources = {toy-burn = [{index = "cpu", extra = "cpu"}, {index = "cuda", extra = "cuda"}]}
"""
    repo.write("pyproject.toml", pyproject([], rest + INDEXES + (HATCH if package else "")))
    repo.write("toy_own/__init__.py", "VALUE = 'own'")
    if locked:
        lock(repo)
    own = {"toy_own": "own"} if package else {}
    assert repo.install("pyproject.toml") == PLAIN | own
    more = {"toy_burn": "cuda 1.0", "toy_plot": "main 1.0"}
    assert repo.install("pyproject.toml[CUDA, plots]") == PLAIN | own | more
    with pytest.raises(TrainrigError, match=r"(?s)no extra or dependency group named 'cdua'.*'cuda'"):
        repo.check("pyproject.toml[cdua]")


@pytest.mark.system
@pytest.mark.parametrize("locked", [False, True])
def test_a_workspace_and_a_git_source_reach_a_replacement_unchanged(repo, tmp_path, locked):
    commit_source(repo.served / "git", "toy_git", "first commit")
    sources = """[tool.uv.workspace]
members = ["libs/*"]
[tool.uv.sources]
toy-lib = {workspace = true}
toy-path = {path = "other"}
toy-git = {git = "URL/git/.git", branch = "main"}
"""
    repo.write("pyproject.toml", pyproject(["toy-lib[more]", "toy-path"], sources))
    more = '[project.optional-dependencies]\nmore = ["toy-plain"]\n'
    repo.write("libs/a/pyproject.toml", pyproject(["toy-git"], more + HATCH, "toy-lib"))
    repo.write("other/pyproject.toml", pyproject([], HATCH, "toy-path"))
    for module in ("libs/a/toy_lib", "other/toy_path"):
        repo.write(f"{module}/__init__.py", "VALUE = 'own'")
    if locked:
        lock(repo)
        commit_source(repo.served / "git", "toy_git", "after the lock")
    expected = {"toy_lib": "own", "toy_path": "own", "toy_git": "first commit", **PLAIN}
    assert repo.install("pyproject.toml") == expected

    commit_source(repo.served / "git", "toy_git", "later")
    repo.publish("main", "toy_plain", "3.0")
    repo.write("other/toy_path/__init__.py", "VALUE = 'edited'")
    assert repo.values(repo.host)["toy_path"] == "edited"
    replacement = Sandbox(tmp_path / "second", tmp_path / "second cache")
    (replacement.cache / "uv").symlink_to(repo.host.cache / "uv")
    shares = step_of(repo.installed, "requirements").shares
    shutil.copytree(repo.host.cache / shares, replacement.cache / shares)
    shutil.copytree(repo.folder, replacement.project, dirs_exist_ok=True)
    replacement.set_up(repo.installed)
    assert repo.values(replacement) == expected | {"toy_path": "edited"}
    if locked:
        assert repo.install("libs/a/pyproject.toml") == {"toy_lib": "own", "toy_git": "first commit"}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("requirements.txt", "--index-url URL/cuda\ntoy-burn\n"),
        ("ml/pyproject.toml", pyproject(["toy-burn"], '[[tool.uv.index]]\nurl = "URL/cuda"\ndefault = true')),
    ],
)
def test_a_mirror_does_not_replace_the_projects_own_index(repo, name, text):
    repo.write(name, text)
    assert repo.install(name) == {"toy_burn": "cuda 1.0"}


def test_overrides_and_constraints_count_and_an_edit_to_them_is_installed(repo):
    repo.publish("main", "toy_below", "2.0")
    settings = '[tool.uv]\noverride-dependencies = ["toy-plain==2.0"]\nconstraint-dependencies = {}'
    for limits, below in ((["toy-below<2"], "main 1.0"), ([], "main 2.0")):
        repo.write("pyproject.toml", pyproject(["toy-plain<1"], settings.format(limits)))
        assert repo.install("pyproject.toml") == PLAIN | {"toy_below": below}


def test_a_lock_that_is_stale_or_for_other_machines_is_refused(repo):
    repo.write("pyproject.toml", pyproject(["toy-plain"]))
    lock(repo)
    for dependencies, said in ((["toy-plain>2"], "it has 2.0"), (["toy-plot"], "no such package")):
        repo.write("pyproject.toml", pyproject(dependencies))
        with pytest.raises(TrainrigError, match=rf"(?s)out of date: pyproject.toml:4 .*{said}.*`uv lock`"):
            repo.check("uv.lock")
    only = """[tool.uv]\nenvironments = ["sys_platform == 'win32'"]"""
    repo.write("pyproject.toml", pyproject(["toy-plain"], only))
    lock(repo)
    with pytest.raises(StackError, match=r"uv.lock:1 is only for .*win32"):
        repo.check("uv.lock")


@pytest.mark.chaos
def test_hatch_vcs_is_told_the_version_and_no_other_build_is(repo):
    """The other package's build writes down what it is told."""
    backend = "import os; assert 'SETUPTOOLS_SCM_PRETEND_VERSION' not in os.environ\n"
    commit_source(repo.served / "git", "toy_git", "built")
    (path := repo.served / "git/backend.py").write_text(backend + path.read_text())
    git = ("git", "-c", "user.name=Test", "-c", "user.email=test@example.com")
    for words in ("commit -qam check", "update-server-info"):
        repo.run(*git, "-C", path.parent, *words.split())
    hatch = HATCH.replace('"hatchling"', '"hatchling", "hatch-vcs"') + (
        '[tool.hatch]\nversion.source = "vcs"\nbuild.hooks.vcs.version-file = "toy_own/_v.py"\n'
        '[tool.uv.sources]\ntoy-git = {git = "URL/git/.git"}\n'
    )
    text = pyproject(["toy-git"], hatch).replace('version = "1"', 'dynamic = ["version"]')
    repo.write("pyproject.toml", text)
    repo.write("toy_own/__init__.py", "from ._v import version as VALUE")
    for words in ("init -q", "add .", "commit -qm first", "tag v1.2"):
        repo.run(*git, *words.split())
    stack = repo.check("pyproject.toml")
    assert repo.run("git", "status", "--short") == ""
    shutil.rmtree(repo.folder / ".git")
    repo.installed = stack
    repo.host.set_up(stack)
    assert repo.values(repo.host) == {"toy_own": "1.2+snapshot", "toy_git": "built"}


def test_a_package_that_needs_an_ignored_file_is_refused(repo):
    text = pyproject([], f'{HATCH}[tool.hatch.version]\npath = "toy_own/version.py"')
    repo.write("pyproject.toml", text.replace('version = "1"', 'dynamic = ["version"]'))
    repo.write("toy_own/version.py", "__version__ = '1'")
    repo.check("pyproject.toml")
    repo.write(".gitignore", "version.py")
    with pytest.raises(StackError, match=r"(?s)cannot be built from the files that are sent.*version.py"):
        repo.check("pyproject.toml")


@pytest.mark.parametrize("locked", [False, True])
def test_uv_run_uses_the_jobs_environment_also_for_a_script_with_metadata(repo, locked):
    repo.write(
        "train.py",
        """\
        # /// script
        # dependencies = ["toy-burn", "toy-plain"]
        # [tool.uv]
        # sources = {toy-burn = {index = "cuda"}}
        # index = [{name = "cuda", url = "URL/cuda", explicit = true}]
        # ///
        import os, sys, toy_burn
        print(sys.prefix == os.environ["VIRTUAL_ENV"], *sys.argv[1:])
        """,
    )
    if locked:
        lock(repo, "--script", "train.py")
        repo.publish("main", "toy_below", "9.0")
    assert repo.install("train.py") == {"toy_burn": "cuda 1.0", **PLAIN}
    repo.write("pyproject.toml", pyproject(["toy-absent"]))
    for command in ("uv run train.py", "uv run --frozen python train.py", "uv run -m train"):
        assert repo.host.job(repo.installed, f"{command} 'a b'") == "True a b"
    assert not (repo.folder / ".venv").exists()


SETUP_PY = "from setuptools import setup\nsetup(name='toy-own', py_modules=['toy_own'], {})"
SETUP_CFG = "[options]\npython_requires = <3.14\ninstall_requires =\n    {}\n"


@pytest.mark.system
def test_setuptools_dependencies_are_installed_and_checked_also_when_computed(repo):
    repo.write("toy_own.py", "VALUE = 'own'")
    repo.write("setup.cfg", SETUP_CFG.format("toy-plain"))
    assert repo.install("setup.cfg") == PLAIN
    (repo.folder / "setup.cfg").unlink()
    repo.write("setup.py", SETUP_PY.format("install_requires=['toy-' + 'plain']"))
    assert repo.install("setup.py") == PLAIN | {"toy_own": "own"}
    repo.write("setup.py", SETUP_PY.format("install_requires=['toy-' + 'plain>5']"))
    with pytest.raises(StackError, match=r"(?s)cannot be installed.*toy-plain>5"):
        repo.check("setup.py")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("setup.py", SETUP_PY.format("install_requires=['tensorflow<2.21'], python_requires='<3.12'")),
        ("setup.cfg", SETUP_CFG.format("tensorflow<2.21").replace("3.14", "3.12")),
        ("a.py", '# /// script\n# requires-python = "<3.12"\n# dependencies = ["tensorflow<2.21"]\n# ///\n'),
        (
            "pyproject.toml",
            pyproject(["tensorflow"], 'requires-python = "<3.12"\n[tool.uv]\n')
            + 'constraint-dependencies = ["tensorflow<2.21"]',
        ),
    ],
)
def test_each_format_chooses_tensorflow_and_python(repo, name, text):
    repo.write(name, text)
    versions = repo.stack(name, rented("T4")).versions
    assert (versions["tensorflow"], versions["python"]) == ("2.20.0", "3.11")


@pytest.mark.parametrize("requirements", [None, "requirements.txt"])
def test_python_version_chooses_the_python_unless_the_inventory_does(repo, requirements):
    def chosen(text, **request):
        repo.write(".python-version", text)
        return repo.stack(requirements, rented("T4"), **request).versions["python"]

    repo.write("requirements.txt", "toy-plain")
    texts = ("3.11", "# Ours\ncpython@3.10.4\r\n", "my-environment")
    assert [chosen(text) for text in texts] == ["3.11", "3.10", "3.12"]
    assert chosen("3.8", python="3.13") == "3.13"
    with pytest.raises(StackError, match=r"(?s)^.python-version:1 asks for Python ==3.8.*stack.python"):
        chosen("3.8")
