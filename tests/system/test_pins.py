"""Every release installs, and nothing of the user's moves its pins in silence."""

import pytest

from tests.images.packages import write_wheel
from tests.images.stacks import Sandbox, stack_for, step_of, this_machine
from tests.system.ubuntu import CACHE
from trainrig.images import matrix

pytestmark = pytest.mark.system

# No index can hold a version with a "+", so the resolver cannot fall back on a stranger's package.
VERSION = "1.0+tests"
ADDON = f"--find-links wheels\naddon=={VERSION}\n"


@pytest.fixture
def sandbox(tmp_path):
    return Sandbox(tmp_path, CACHE / "user-space")


def install_afresh(sandbox, stack):
    """Returns the outcome of the last step before `verify`."""
    sandbox.job(stack, 'rm -rf "$VIRTUAL_ENV" "$TRAINRIG_CACHE/resolved"')
    *earlier, last = [sandbox.bash(step.script) for step in stack.steps[:-1]]
    assert [outcome.output for outcome in earlier if outcome.code] == []
    return last


@pytest.mark.parametrize("release", matrix.RELEASES[1:], ids=lambda release: release.series)
def test_an_older_release_installs_and_computes(sandbox, release):
    stack = stack_for(this_machine(), tensorflow=release.series)
    assert install_afresh(sandbox, stack).status == "changed"
    outcome = sandbox.bash(step_of(stack, "verify").script)
    assert f":: TensorFlow {release.version} ran a convolution" in outcome.output


def test_a_patch_release_that_the_requirements_pin_installs_and_computes(sandbox):
    stack = stack_for(this_machine(), "tensorflow==2.22.1\n")
    assert install_afresh(sandbox, stack).status == "changed"
    assert ":: TensorFlow 2.22.1 ran a convolution" in sandbox.bash(step_of(stack, "verify").script).output


def test_a_library_that_wants_tensorflow_accepts_the_cpu_build(sandbox):
    write_wheel(sandbox.project / "wheels", "addon", VERSION, requires=["tensorflow>=2.16", "six<1.17"])
    stack = stack_for(this_machine(), f"{ADDON}tensorflow[and-cuda]\n")
    outcome = install_afresh(sandbox, stack)
    assert outcome.status == "changed", outcome.output
    assert "moved six from 1.17.0 to 1.16.0" in outcome.output
    records = '"$VIRTUAL_ENV"/lib/*/site-packages'
    assert sandbox.job(stack, f"cat {records}/tensorflow-2*/INSTALLER") == "alias"
    assert "nvidia" not in sandbox.job(stack, f"ls {records}")


@pytest.mark.parametrize("needs", ["tensorflow<2.20", "protobuf<5"])
def test_a_library_that_conflicts_with_tensorflow_is_refused(sandbox, needs):
    write_wheel(sandbox.project / "wheels", "addon", VERSION, requires=[needs])
    outcome = install_afresh(sandbox, stack_for(this_machine(), ADDON))
    assert outcome.status == "failed"
    assert needs in outcome.output


@pytest.mark.parametrize("installer", ["pip", "uv pip"])
def test_a_setup_line_cannot_install_another_tensorflow(sandbox, installer):
    stack = stack_for(this_machine(), setup=[f"{installer} install tensorflow-cpu==2.21.0"])
    outcome = install_afresh(sandbox, stack)
    assert outcome.status == "failed"
    assert "tensorflow-cpu==2.22.0" in outcome.output


def test_a_setup_line_that_breaks_a_pin_is_caught_and_undone(sandbox):
    stack = stack_for(
        this_machine(), setup=["test -e once || { touch once; uv pip uninstall tensorflow-cpu; }"]
    )
    outcome = install_afresh(sandbox, stack)
    assert outcome.status == "failed"
    assert "tensorflow-cpu is missing, not 2.22.0" in outcome.output
    assert [sandbox.bash(step.script).status for step in stack.steps[:-1]] == ["changed"] * 3
