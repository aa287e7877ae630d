"""Reading a project's requirements, and resolving them for a host with the real uv."""

import textwrap

import pytest

from tests.images.packages import write_wheel
from tests.images.stacks import rented
from trainrig.cluster.project_checks import Unchecked, describe_setup, resolve_for_host
from trainrig.cluster.requirements import read_requirements
from trainrig.images.stack import StackError, resolve_stack
from trainrig.inventories.errors import TrainrigError
from trainrig.inventories.schema import Inventory

HOST = rented("T4", ubuntu="22.04")
PACKAGE = '[project]\nname = "own"\nversion = "1"\n{}\n[build-system]\nrequires = ["hatchling"]\n'


@pytest.fixture
def stack_of(tmp_path):
    """The first file is `stack.requirements`."""

    def make(files, resolve=False, **request):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(textwrap.dedent(text))
        request = {"requirements": next(iter(files)), "mirrors": {"pypi": "http://127.0.0.1:9"}, **request}
        inventory = Inventory.model_validate({"provider": "aws", "stack": request})
        stack = resolve_stack(inventory, HOST, read_requirements(inventory, tmp_path))
        if resolve:
            resolve_for_host(tmp_path, inventory, stack, HOST)
        return stack

    return make


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("windows==1.0", "no wheels with a matching platform"),
        ("plain==3.0", "no version of plain"),
        ("plain @ file:///opt/conda-bld/plain_1/work", "outside the project"),
        ("-e ../sibling", "outside the project"),
        ("-e absent", "no package there"),
        ("plain=1.0", "parse"),
    ],
)
def test_a_line_that_cannot_work_on_the_host_is_refused_by_place(stack_of, tmp_path, line, said):
    wheel = write_wheel(tmp_path / "wheels", "windows", "1.0")
    wheel.rename(str(wheel).replace("any.whl", "win_amd64.whl"))
    for name in ("plain", "fine"):
        write_wheel(tmp_path / "wheels", name, "1.0")
    files = {"main.txt": "--no-index\n-f wheels\n-r b.txt\n", "b.txt": "fine\nwindows ; os_name == 'nt'\n"}
    stack_of(files, resolve=True, tensorflow="none")
    files["b.txt"] += line
    with pytest.raises(TrainrigError, match=rf"(?s)^b.txt:3 .*{said}"):
        stack_of(files, resolve=True, tensorflow="none")


def test_an_index_out_of_reach_refuses_nothing(stack_of):
    with pytest.raises(Unchecked, match="no package index could be reached"):
        stack_of({"requirements.txt": "six\n"}, resolve=True)


def test_every_index_is_searched_as_pip_does(stack_of, tmp_path):
    for index, version in (("main", "1.0"), ("extra", "2.0")):
        wheel = write_wheel(tmp_path / index / "plain", "plain", version)
        wheel.with_name("index.html").write_text(f'<a href="{wheel.name}">{wheel.name}</a>')
    text = f"--extra-index-url {(tmp_path / 'extra').as_uri()}\nplain==1.0\n"
    mirrors = {"pypi": (tmp_path / "main").as_uri()}
    stack = stack_of({"requirements.txt": text}, resolve=True, tensorflow="none", mirrors=mirrors)
    assert "UV_INDEX_STRATEGY=unsafe-best-match" in stack.steps[-2].script


def test_markers_and_pyproject_choose_tensorflow_and_python(stack_of):
    def chosen(files, **request):
        versions = stack_of(files, **request).versions
        return versions["tensorflow"], versions["python"]

    assert chosen({"r.txt": 'tensorflow==2.21.0 ; python_version >= "3.10"'}) == ("2.21.0", "3.10")
    assert chosen({"r.txt": 'tensorflow==2.20.0 ; python_version == "3.11"'}) == ("2.20.0", "3.11")
    assert chosen({"r.txt": "six"}, python="3.13") == ("2.22.0", "3.13")
    with pytest.raises(StackError, match=r"^r.txt:1 asks for tensorflow==2.13.0"):
        chosen({"r.txt": 'tensorflow==2.13.0 ; python_version >= "3.10"'})
    toml = PACKAGE.format('requires-python = ">=3.11"\ndependencies = [\n"six",\n"tensorflow<2.22"]')
    assert chosen({"pyproject.toml": toml}) == chosen({"r.txt": "-e ."}) == ("2.21.0", "3.12")
    with pytest.raises(StackError, match=r"^pyproject.toml:7 asks for tensorflow<2.22"):
        chosen({"r.txt": "."}, tensorflow="2.22")
    with pytest.raises(StackError, match=r"3.10, but pyproject.toml:4 asks for Python >=3.11"):
        chosen({"r.txt": "."}, python="3.10")


def test_a_later_patch_release_is_taken_only_where_the_requirements_need_it(stack_of):
    def chosen(line, **request):
        return stack_of({"r.txt": line}, **request).versions["tensorflow"]

    assert chosen("tensorflow==2.22.1") == chosen("tensorflow-cpu~=2.22.1", tensorflow="2.22") == "2.22.1"
    assert chosen("tensorflow>=2.21.1") == chosen("tensorflow<=2.22.1") == "2.22.0"
    with pytest.raises(StackError, match=r"asks for tensorflow==2.22.1, but this stack pins 2.22.0"):
        chosen("tensorflow==2.22.1", tensorflow="2.22.0")


def test_a_set_up_line_that_would_copy_the_code_is_pointed_out():
    lines = ["pip install .", "uv pip install -q '.[gpu]'", "pip install -e .", "pip install six==1.16.0"]
    assert [bool(list(describe_setup([line]))) for line in lines] == [True, True, False, False]


def test_only_what_a_build_reads_makes_a_new_environment(stack_of, tmp_path):
    toml = PACKAGE.format('dependencies = ["six"]')
    files = {"r.txt": ".", "pyproject.toml": toml, "src/own/__init__.py": "", "src/own/fast.c": ""}
    same = [
        {"src/own/__init__.py": "edited"},
        {"pyproject.toml": f"# Moved down\n{toml}[tool.ruff]\n"},
        {"r.txt": f"own @ {tmp_path.as_uri()}"},
    ]
    other = [{"src/own/fast.c": "edited"}, {"pyproject.toml": toml.replace("six", "six<2")}]
    first = stack_of(files).fingerprint
    assert [stack_of(files | change).fingerprint == first for change in same + other] == [
        *[True] * 3,
        False,
        False,
    ]
