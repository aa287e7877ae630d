"""`init` writes, and the commands rent, only what can work."""

import pytest

import trainrig
from trainrig.cluster.job_checks import check_job
from trainrig.cluster.workspace import read_workspace
from trainrig.inventories.errors import TrainrigError
from trainrig.inventories.loader import load_inventory
from trainrig.options import make_context

PROJECT = '[project]\nname = "own"\nversion = "1"\n'
CONDA = "name: own\ndependencies:\n  - python=3.11\n  - pandas\n"
SCRIPT = '# /// script\n# dependencies = ["pandas"]\n# ///\n'
READ = {
    "requirements.txt": "pandas",
    "requirements/base.txt": "pandas",
    "requirements.lock": "pandas==2.2.0",
    "Requirements.txt": "pandas",
    "requirements-gpu.in": "pandas",
    "pyproject.toml": f'{PROJECT}dependencies = ["pandas"]',
    "setup.py": "from setuptools import setup\nsetup(name='own', install_requires=read())",
    "setup.cfg": "[options]\ninstall_requires = pandas",
    "pylock.toml": 'lock-version = "1.0"\n[[packages]]\nname = "pandas"\nversion = "2.2.0"',
    "train.py": SCRIPT,
}
NOT_READ = [
    ("environment.yml", CONDA, "names on PyPI"),
    ("conda-lock.yml", "package:\n- name: pandas\n", "names on PyPI"),
    ("pixi.toml", '[dependencies]\npandas = "*"', "names on PyPI"),
    ("pyproject.toml", f'{PROJECT}[tool.pixi.dependencies]\npandas = "*"', "names on PyPI"),
    ("Pipfile", '[packages]\npandas = "*"', "pipenv requirements"),
    ("pdm.lock", "", "pdm export"),
]


def check(rig, command="python train.py", provider="aws", **overrides):
    """Returns the warnings."""
    events = []
    options = {"project": rig.project, "provider": provider, "on_event": events.append}
    context = make_context(None, options)
    inventory = load_inventory(context.inventory_path(), {"stack": overrides})
    check_job(context, read_workspace(context, inventory), command.split())
    return [str(event) for event in events]


def init(rig):
    events = []
    path = trainrig.Project(project=rig.project, provider="aws", on_event=events.append).init()
    return load_inventory(path), str(events)


@pytest.mark.parametrize("name", READ)
def test_a_file_that_the_inventory_does_not_name_is_refused_until_init_names_it(rig, name):
    rig.write(name, READ[name])
    with pytest.raises(TrainrigError, match=rf"(?s)^{name} declares.*`stack.requirements: {name}`"):
        check(rig)
    assert check(rig, "trainrig-trainer") == check(rig, requirements="none") == []
    for said in (check(rig, provider="ssh"), check(rig, setup=["pip install pandas"])):
        assert f"{name} declares" in said[0]
    assert init(rig)[0].stack.requirements == name
    assert check(rig) == []


@pytest.mark.parametrize(("name", "text", "remedy"), NOT_READ)
def test_another_tools_file_is_refused_with_the_remedy_and_init_does_not_name_it(rig, name, text, remedy):
    rig.write("pyproject.toml", PROJECT)
    rig.write(name, text)
    inventory, said = init(rig)
    assert inventory.stack.requirements is None and remedy in said
    for stack in ({}, {"requirements": name}):
        with pytest.raises(TrainrigError, match=remedy):
            check(rig, **stack)


def test_the_commands_refuse_before_renting_and_only_warn_where_the_job_is_not_known_yet(rig, spot):
    rig.write("environment.yml", CONDA)
    spot.inventory(job={"command": ["python", "train.py"]})
    for task in ("plan", "up", "run"):
        assert "environment.yml declares dependencies" in rig(task, "--rehearse", code=1).text
    spot.assert_empty()
    spot.inventory()
    assert "environment.yml declares dependencies" in rig("plan", "--rehearse").text


def test_the_trainer_needs_the_projects_packages_only_for_the_projects_code(rig):
    rig.write("requirements.txt", "pandas")
    assert check(rig, "trainrig-trainer --model cnn") == []
    with pytest.raises(TrainrigError, match=r"requirements\.txt declares"):
        check(rig, "trainrig-trainer --model net.py:build")


def test_a_file_beside_the_script_counts_for_that_script_alone(rig):
    rig.write("ml/requirements.txt", "pandas")
    for name in ("ml/src/train.py", "web/app.py"):
        rig.write(name, "")
    assert check(rig, "python web/app.py") == []
    with pytest.raises(TrainrigError, match=r"`stack.requirements: ml/requirements.txt`"):
        check(rig, "python ./ml/src/train.py")


def test_init_tells_of_extras(rig):
    rig.write("pyproject.toml", f'{PROJECT}optional-dependencies = {{gpu = ["pandas"]}}')
    assert "like pyproject.toml[gpu]" in init(rig)[1]


def test_files_that_declare_nothing_for_the_job_refuse_nothing(rig):
    rig.write("requirements.txt", "# To launch\ntrainrig[aws]\n")
    rig.write("requirements-dev.txt", "pytest")
    rig.write("pyproject.toml", "[tool.ruff]\n")
    rig.write("setup.py", "setup(extras_require=None)")
    rig.write("env.yaml", "gravity: 9.8")
    assert check(rig) == []


@pytest.mark.parametrize(
    ("command", "stack", "said"),
    [
        ("poetry run python train.py", {}, "Leave `poetry run` out"),
        ("trainrig-trainer", {"tensorflow": "none"}, "needs TensorFlow"),
        ("uv run x.py", {"tensorflow": "none", "requirements": "none"}, "only when they install"),
        ("uv run --extra gpu x.py", {}, r"pyproject.toml\[gpu\]"),
        ("uv run --all-extras x.py", {}, r"pyproject.toml\[gpu\]"),
        ("uv run train.py", {}, "`stack.requirements: train.py`"),
    ],
)
def test_a_command_that_would_fail_on_the_host_is_refused(rig, command, stack, said):
    rig.write("pyproject.toml", f'{PROJECT}optional-dependencies = {{gpu = ["pandas"]}}')
    rig.write("train.py", SCRIPT)
    with pytest.raises(TrainrigError, match=said):
        check(rig, command, **{"requirements": "pyproject.toml", **stack})
    assert check(rig, "uv run --extra=gpu train.py --group b", requirements="pyproject.toml[gpu]") == []


@pytest.mark.parametrize(("script", "command"), [("fit it.py", ("python", "fit it.py")), ("lib/a.py", ())])
def test_init_gives_a_torch_project_no_tensorflow_command(rig, script, command):
    rig.write("requirements.txt", "torch")
    rig.write(script, "import torch")
    said = rig("init", "--provider", "aws").text
    inventory = load_inventory(rig.project / "inventories/aws.yaml")
    assert (inventory.stack.tensorflow, inventory.job.command) == ("none", command)
    assert ("run --provider aws -- python" in said) == (not command)
    refused = rig("run", "--rehearse", *(["--", "trainrig-trainer"] if command else []), code=1).text
    assert ("needs TensorFlow" if command else "nothing to run") in refused


def test_init_does_not_name_requirements_that_no_stack_fits(rig):
    rig.write("requirements.txt", "tensorflow==2.13.0")
    inventory, said = init(rig)
    assert inventory.stack.requirements is None and "requirements.txt:1 asks for tensorflow==2.13.0" in said
