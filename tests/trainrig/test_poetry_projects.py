"""Projects that Poetry, PDM, Pipenv and pip have locked."""

import pytest

from tests.images.packages import commit_source
from tests.images.stacks import rented
from tests.support.dependencies import PDM, PIPENV, POETRY_1, POETRY_2
from trainrig.inventories.errors import TrainrigError

BACKEND = '[build-system]\nrequires = ["poetry-core"]\nbuild-backend = "poetry.core.masonry.api"\n'
HEAD = '[tool.poetry]\nname = "toy-own"\nversion = "1.0"\ndescription = ""\nauthors = []\n'
SOURCES = """
[[tool.poetry.source]]
name = "main"
url = "URL/main"
priority = "primary"
[[tool.poetry.source]]
name = "cuda"
url = "URL/cuda"
priority = "explicit"
"""
GROUPS = """
[tool.poetry.group.dev.dependencies]
toy-lint = "*"
[tool.poetry.group.train.dependencies]
toy-git = {git = "URL/git/.git", branch = "main"}
"""
OWN_TABLES = f"""{HEAD}
[tool.poetry.dependencies]
python = "^3.10"
toy-plain = "^2.0"
toy-burn = {{version = "1.0", source = "cuda"}}
toy-plot = {{version = "*", optional = true}}
toy-mac = {{version = "*", platform = "win32"}}
toy-lib = {{path = "lib"}}
[tool.poetry.extras]
plots = ["toy-plot"]
"""
STANDARD_TABLES = """
[project]
name = "toy-own"
version = "1.0"
requires-python = ">=3.10"
dependencies = ["toy-plain (>=2.0,<3.0)", "toy-burn", "toy-mac ; sys_platform == 'win32'", "toy-lib"]
optional-dependencies = {plots = ["toy-plot"]}
[tool.poetry.dependencies]
toy-burn = {source = "cuda"}
toy-lib = {path = "lib"}
"""


@pytest.mark.parametrize(
    ("tables", "poetry"),
    [
        pytest.param(OWN_TABLES, None, marks=pytest.mark.chaos),
        pytest.param(OWN_TABLES, POETRY_1, marks=pytest.mark.system),
        pytest.param(OWN_TABLES, POETRY_2, marks=pytest.mark.system),
        pytest.param(STANDARD_TABLES, None, marks=pytest.mark.system),
        pytest.param(STANDARD_TABLES, POETRY_2, marks=pytest.mark.system),
    ],
    ids=["own", "own-lock-1", "own-lock-2", "standard", "standard-lock-2"],
)
def test_a_host_gets_what_poetry_would_install(repo, tables, poetry):
    repo.publish("main", "toy_plain", "3.0")
    repo.publish("main", "toy_mac", "1.0")
    (repository := repo.served / "git").mkdir()
    metadata = "Metadata-Version: 2.2\nName: toy-git\nVersion: 1.0\nRequires-Dist: toy-below\n"
    (repository / "PKG-INFO").write_text(metadata)
    commit_source(repository, "toy_git", "first commit")
    repo.write("pyproject.toml", tables + GROUPS + SOURCES + BACKEND)
    repo.write("lib/pyproject.toml", HEAD.replace("own", "lib") + BACKEND)
    for module in ("toy_own", "lib/toy_lib"):
        repo.write(f"{module}/__init__.py", "VALUE = 'own'")
    if poetry:
        repo.tool(poetry, "lock")
        repo.publish("main", "toy_below", "9.0")
        commit_source(repository, "toy_git", "after the lock")
    expected = {"toy_own": "own", "toy_lib": "own", "toy_git": "first commit", "toy_burn": "cuda 1.0"}
    expected |= {"toy_plain": "main 2.0", "toy_below": "main 1.0"}
    assert repo.install("pyproject.toml") == expected
    named = "poetry.lock" if poetry else "pyproject.toml"
    assert repo.install(f"{named}[plots,dev]") == expected | {
        "toy_plot": "main 1.0",
        "toy_lint": "main 1.0",
    }
    if poetry:
        repo.write("pyproject.toml", tables.replace("2.0", "2.5") + SOURCES + BACKEND)
        with pytest.raises(TrainrigError, match=r"(?s)poetry.lock is out of date.*toy-plain.*`poetry lock`"):
            repo.check(named)


@pytest.mark.parametrize("mode", ["", "package-mode = false\n"])
@pytest.mark.parametrize(
    ("tensorflow", "python"),
    [("~2.20", ">=3.11,<3.12"), ("~2.20 || ~2.30", "~3.9 || ~3.11"), ("2.20.0", "3.11.*")],
)
def test_poetrys_ranges_choose_tensorflow_and_python(repo, mode, tensorflow, python):
    table = f'[tool.poetry.dependencies]\npython = "{python}"\ntensorflow = "{tensorflow}"\n'
    repo.write("pyproject.toml", HEAD + mode + table + BACKEND)
    versions = repo.stack("pyproject.toml", rented("T4")).versions
    assert (versions["tensorflow"], versions["python"]) == ("2.20.0", "3.11")
    with pytest.raises(TrainrigError, match=rf"^pyproject.toml:{9 if mode else 8} asks for tensorflow"):
        repo.stack("pyproject.toml", rented("T4"), tensorflow="2.22")


def test_a_supplemental_source_serves_only_what_pypi_lacks_and_scripts_need_no_package(repo):
    repo.publish("cpu", "toy_plain", "5.0")
    repo.publish("cpu", "toy_rare", "1.0")
    table = '[tool.poetry.dependencies]\ntoy-plain = "*"\ntoy-rare = "*"\n'
    source = '[[tool.poetry.source]]\nname = "cpu"\nurl = "URL/cpu"\npriority = "supplemental"\n'
    repo.write("pyproject.toml", HEAD + table + source + BACKEND)
    expected = {"toy_plain": "main 2.0", "toy_below": "main 1.0", "toy_rare": "cpu 1.0"}
    assert repo.install("pyproject.toml") == expected


def test_poetrys_lock_decides_the_versions_and_groups(repo):
    repo.publish("main", "toy_plain", "2.5")
    repo.write("pyproject.toml", f'{HEAD}[tool.poetry.dependencies]\ntoy-plain = "^2.0"\n')
    entry = '[[package]]\nname = "toy-{}"\nversion = "{}"\ngroups = ["{}"]\n'
    locked = [("plain", "2.0", "main"), ("below", "1.0", "main"), ("lint", "1.0", "dev")]
    repo.write("poetry.lock", "".join(entry.format(*each) for each in locked))
    assert repo.install("poetry.lock") == {"toy_plain": "main 2.0", "toy_below": "main 1.0"}


@pytest.mark.system
def test_only_poetry_2_says_which_machine_gets_which_version(repo):
    repo.publish("main", "toy_below", "2.0")
    table = """[tool.poetry.dependencies]
python = "^3.10"
toy-below = [{version = "2.0", platform = "win32"}, {version = "1.0", markers = "sys_platform != 'win32'"}]
"""
    repo.write("pyproject.toml", HEAD + table + SOURCES)
    repo.tool(POETRY_1, "lock")
    with pytest.raises(TrainrigError, match=r"(?s)several versions of toy-below.*with Poetry 2"):
        repo.check("poetry.lock")
    repo.tool(POETRY_2, "lock")
    assert repo.install("poetry.lock") == {"toy_below": "main 1.0"}


def follow_remedy(repo, name, tool):
    """Runs the command that the refusal gives."""
    with pytest.raises(TrainrigError, match="can install what") as refusal:
        repo.check(name)
    command, _, redirected = refusal.value.remedy.split("`")[1].partition(" > ")
    printed = repo.tool(tool, *command.split()[1:])
    if redirected:
        repo.write(redirected, printed)
    repo.publish("main", "toy_below", "9.0")
    assert repo.install("requirements.txt") == {"toy_plain": "main 2.0", "toy_below": "main 1.0"}


@pytest.mark.system
def test_pdm_is_refused_with_an_export_that_works_and_its_pylock_is_read(repo):
    repo.write(
        "pyproject.toml",
        """
        [project]
        dependencies = ["toy-plain"]
        requires-python = ">=3.10"
        optional-dependencies = {plots = ["toy-plot"]}
        [[tool.pdm.source]]
        name = "pypi"
        url = "URL/main"
        """,
    )
    repo.tool(PDM, "lock", "--group", ":all")
    repo.tool(PDM, "export", "--format", "pylock", "--output", "pylock.toml")
    assert set(repo.install("pylock.toml")) == {"toy_plain", "toy_below"}
    assert set(repo.install("pylock.toml[plots]")) == {"toy_plain", "toy_below", "toy_plot"}
    repo.tool(PDM, "lock", "--group", "default")
    with pytest.raises(TrainrigError, match="Only PDM"):
        repo.check("pdm.lock")
    follow_remedy(repo, "pyproject.toml", PDM)


@pytest.mark.system
def test_pipenv_is_refused_with_an_export_that_works(repo):
    source = '[[source]]\nname = "main"\nurl = "URL/main"\nverify_ssl = false\n'
    repo.write("Pipfile", f'{source}[packages]\ntoy-plain = "*"\n')
    repo.tool(PIPENV, "lock")
    follow_remedy(repo, "Pipfile.lock", PIPENV)


@pytest.mark.system
def test_pips_lock_is_installed_and_one_from_another_platform_is_refused(repo):
    repo.tool("pip==26.0", "lock", "toy-plain")
    repo.publish("main", "toy_below", "9.0")
    assert repo.install("pylock.toml") == {"toy_plain": "main 2.0", "toy_below": "main 1.0"}
    wheel = repo.served / "main/toy-below/toy_below-1.0-py3-none-any.whl"
    wheel.rename(wheel.with_name(foreign := wheel.name.replace("any", "win_amd64")))
    repo.write("pylock.toml", (repo.folder / "pylock.toml").read_text().replace(wheel.name, foreign))
    with pytest.raises(TrainrigError, match=r"(?s)^pylock.toml:\d+.* cannot be installed"):
        repo.check("pylock.toml")
