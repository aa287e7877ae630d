"""The step that works ahead while CUDA downloads, with real uv and a stack of tiny packages."""

import subprocess
from dataclasses import replace
from zipfile import ZipFile

import pytest

from benchmarks.package_index import PackageIndex
from tests.images.packages import write_source, write_wheel
from tests.images.stacks import Sandbox, stack_for, step_of, this_machine
from tests.support.rig import BIN
from trainrig.images import matrix
from trainrig.inventories.vocabulary import Accelerator

TARGET = replace(this_machine(), accelerator=Accelerator("gpu", "T4", 1), user_space=False)
pytestmark = pytest.mark.skipif(TARGET.platform != ("Linux", "x86_64"), reason="GPU stacks need Linux x86_64")


class Host:
    """Has TensorFlow, which needs `below`, and does not have CUDA yet."""

    def __init__(self, folder, index, requirements, **job):
        self.index, self.sandbox = index, Sandbox(folder / "home", folder / "cache", {"TOKEN": "secret"})
        self.stack = stack_for(TARGET, requirements, job=job, mirrors={"pypi": f"{index.url}/simple"})
        uv = self.sandbox.cache / f"uv/{matrix.UV_VERSION}/uv"
        uv.parent.mkdir(parents=True)
        uv.symlink_to(BIN / "uv")
        self.run("python")
        (self.environment,) = self.sandbox.cache.glob("environments/*")
        self.install("below==1.0", "tensorboard", *(name for name in self.stack.pins if "tensorflow" in name))

    def install(self, *names):
        options = ["--python", self.environment, "--no-cache", "--no-index", "-f", self.index.folder]
        subprocess.run([BIN / "uv", "pip", "install", "-q", *options, *names], check=True)

    def run(self, step):
        """Returns the packages that the step has downloaded."""
        self.index.sent.clear()
        outcome = self.sandbox.bash(step_of(self.stack, step).script)
        assert outcome.code == 0, outcome.output
        return sorted(wheel.name.partition("-")[0] for wheel in self.index.sent)

    def packages(self):
        return sorted(path.name for path in self.environment.glob("lib/*/site-packages/*.dist-info"))


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheels")
    others = [
        ("pip", matrix.PIP),
        ("tensorboard", "1.0"),
        ("below", "1.0"),
        ("below", "2.0"),
        ("side", "1.0"),
    ]
    for name, version in [*others, *stack_for(TARGET).pins.items()]:
        write_wheel(folder, name.replace("-", "_"), version, requires=["below"] * (name == "tensorflow"))
    with ZipFile(
        write_wheel(folder, "top", "1.0", requires=["below", "side", "nvidia-cudnn-cu12"]), "a"
    ) as wheel:
        wheel.writestr("optional/__init__.py", "")
    with PackageIndex(folder, 1e9, 0) as index:
        yield index
        index.shutdown()


def test_it_fetches_just_what_the_requirements_will_add_and_changes_no_package(index, tmp_path):
    host = Host(tmp_path, index, "top\n./library\n")
    write_source(host.sandbox.project / "library", "library", "own")
    (packages,) = host.environment.glob("lib/*/site-packages")
    (packages / "tensorflow.py").write_text("import optional\n")
    before = host.packages()
    assert host.run("prefetch") == ["side", "top"]
    assert host.packages() == before
    assert list(packages.glob("__pycache__/tensorflow.*.pyc")) and not (packages / "optional").exists()

    host.install(*host.stack.pins)
    assert host.run("requirements") == []
    assert {"top-1.0.dist-info", "library-1.0.dist-info", "below-1.0.dist-info"} <= set(host.packages())
    said = host.sandbox.job(host.stack, "python -v -c 'import optional'")
    assert f"matches {packages}/optional/__init__.py" in said


def test_a_conflict_is_left_for_the_requirements_step_to_report(index, tmp_path):
    host = Host(tmp_path, index, "top>1\n")
    assert host.run("prefetch") == []
    assert "cannot be installed" in host.sandbox.bash(step_of(host.stack, "requirements").script).output


def test_an_address_with_a_secret_stays_out_of_the_cache(index, tmp_path):
    address = f"{index.url.replace('//', '//me:${TOKEN}@')}/files/side-1.0-py3-none-any.whl"
    assert Host(tmp_path, index, f"side @ {address}\n", secrets=["TOKEN"]).run("prefetch") == []
