"""TensorFlow's real GPU build on a pretend driver, which shows copies, calls and memory, but no values."""

import json
import re
import shlex
from pathlib import Path

import pytest

from tests.images.stacks import step_of
from tests.system import pretend_cuda
from tests.system.gpu_stacks import gpu_stack, install_gpu_stack
from tests.trainer.runs import ROOT
from trainrig.remote.agent.facts import choose_ports

pytestmark = pytest.mark.system

ROWS = 100
BATCH_BYTES = ROWS * 28 * 28  # the whole data set is 50 times that
DEEP = f"--model={pretend_cuda.SOURCES}/models.py:deep"
#: Put before verify's last lines, this lets it go on though the results are wrong.
IGNORE_RESULTS = """
checked_step = run_step
def run_step(strategy, *, xla):
    import ctypes
    counters = [ctypes.c_uint64.in_dll(ctypes.CDLL("libcuda.so.1"), name)
                for name in ("cudnn_calls", "blas_calls", "nccl_allreduces")]
    before = [counter.value for counter in counters]
    checked_step(strategy, xla=xla)
    print("calls", xla, *(counter.value - start for counter, start in zip(counters, before)))
"""


@pytest.fixture(scope="module")
def sandbox(tmp_path_factory):
    return install_gpu_stack(tmp_path_factory.mktemp("home"))


@pytest.fixture(scope="module")
def driver(sandbox, tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    nvidia = sandbox.job(gpu_stack(), 'echo "$VIRTUAL_ENV"/lib/*/site-packages/nvidia')
    pretend_cuda.build(Path(nvidia), folder)
    return folder


@pytest.fixture(scope="module")
def on_cards(sandbox, driver):
    """Runs a script that activates a stack."""

    def run(script, cards=1, **env):
        settings = {
            "PRETEND_GPUS": cards,
            "XLA_FLAGS": pretend_cuda.XLA_FLAGS,
            "TRAINRIG_ACCELERATOR": "gpu",
            "TRAINRIG_ACCELERATOR_COUNT": cards,
            "PYTHONPATH": ROOT,
            **env,
        }
        exports = "".join(f"export {name}={shlex.quote(str(value))}\n" for name, value in settings.items())
        # The stack puts NVIDIA's libraries first on the path, and the pretend ones have to come before them.
        script = re.sub(
            r"(?m)^unset trainrig_folder$", rf'LD_LIBRARY_PATH="{driver}:$LD_LIBRARY_PATH"', script
        )
        return sandbox.bash(f"unset CUDA_VISIBLE_DEVICES\n{exports}{script}")

    return run


@pytest.fixture(scope="module")
def probe(on_cards, tmp_path_factory):
    """What one training step does on each rank. `launchers` are started side by side."""

    def run(*arguments, launchers=("",), stack=None, **settings):
        folder = tmp_path_factory.mktemp("probe")
        trainer = ["--data=mnist-sample", f"--batch-size={ROWS}", "--peer-timeout=200", *arguments]
        command = shlex.join(["python", f"{pretend_cuda.SOURCES}/probe.py", str(folder), *trainer])
        starts = "".join(f"{launcher} {command} & ranks+=($!)\n" for launcher in launchers)
        waits = 'for rank in "${ranks[@]}"; do wait "$rank" || code=$?; done; exit "${code:-0}"'
        outcome = on_cards(f"{(stack or gpu_stack()).activate}\n{starts}{waits}", **settings)
        assert outcome.code == 0, outcome.output[-6000:]
        reports = [json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))]
        print(arguments, *reports, sep="\n")
        assert all(report["device"] == "GPU" and report["kernel_launches"] for report in reports)
        return [report | {"log": outcome.output} for report in reports]

    return run


@pytest.fixture(scope="module")
def broken_xla(tmp_path_factory):
    """Settings under which XLA's autotuner finds nothing that compiles."""
    ptxas = tmp_path_factory.mktemp("toolkit") / "bin/ptxas"
    ptxas.parent.mkdir()
    ptxas.write_text('#!/bin/sh\n[ "$1" = --version ] && exec "$CUDA_DIR/bin/ptxas" --version\nexit 1\n')
    ptxas.chmod(0o755)
    return {"XLA_FLAGS": f"--xla_gpu_enable_command_buffer= --xla_gpu_cuda_data_dir={ptxas.parents[1]}"}


def crossing(report):
    return report["bytes_to_device"] + report["bytes_to_host"]


def verify_script(cards, *, ignore_results):
    script = step_of(gpu_stack(cards), "verify").script
    main = '\nif __name__ == "__main__":'
    return script.replace(main, IGNORE_RESULTS + main) if ignore_results else script


@pytest.fixture
def stamp(sandbox):
    path = Path(sandbox.job(gpu_stack(), 'echo "$VIRTUAL_ENV"/done/verify'))
    path.unlink(missing_ok=True)
    yield path
    path.unlink(missing_ok=True)


def test_verify_refuses_a_card_that_computes_wrongly(on_cards, stamp):
    outcome = on_cards(verify_script(1, ignore_results=False))
    assert outcome.status == "failed" and not stamp.exists()
    assert re.search(r"Device 0 computed .* not \[288.0, 864.0, 864.0\]", outcome.output), outcome.output


def test_verify_uses_cudnn_cublas_and_nccl_with_and_without_xla(on_cards, stamp):
    outcome = on_cards(verify_script(2, ignore_results=True), cards=2)
    assert outcome.code == 0 and stamp.exists(), outcome.output
    calls = re.findall(r"^calls (\w+) (\d+) (\d+) (\d+)", outcome.output, re.M)
    assert [xla for xla, *_ in calls] == ["False", "True"]
    for _, cudnn, blas, nccl in calls:  # forward and two gradients, on each card
        assert int(cudnn) >= 6 and int(blas) >= 2 and int(nccl) == 2, calls
    assert "an allreduce on 2 GPU devices" in outcome.output


def test_verify_keeps_to_a_jobs_own_cards(on_cards, stamp):
    outcome = on_cards(verify_script(2, ignore_results=True), cards=2, TRAINRIG_DEVICES="1")
    assert outcome.code == 0 and stamp.read_text().startswith("gpu 1 1 "), outcome.output
    assert "on 1 GPU device" in outcome.output


def test_verify_lets_jobs_start_when_only_xla_fails_and_says_how(on_cards, stamp, broken_xla):
    outcome = on_cards(verify_script(1, ignore_results=True), **broken_xla)
    assert outcome.code == 0 and not stamp.exists(), outcome.output
    assert ":: XLA failed: " in outcome.output
    assert "--no-xla --no-fused-update" in outcome.output


def test_an_autotuner_failure_leads_to_advice_that_works(on_cards, probe, broken_xla, tmp_path):
    command = f"python -m trainer --model=cnn --data=mnist-sample --output={tmp_path}"
    outcome = on_cards(f"{gpu_stack().activate}\n{command}", **broken_xla)
    advice = re.search(r"To train without it, add (.*)\.", outcome.output)
    assert outcome.code == 1 and advice, outcome.output
    (report,) = probe("--model=cnn", *advice[1].split(), **broken_xla)
    assert report["cudnn_calls"] > 0
    assert BATCH_BYTES <= crossing(report) < 1.1 * BATCH_BYTES


def test_on_the_one_card_that_a_job_names_the_compiled_loop_copies_no_data(probe):
    (report,) = probe("--model=cnn", cards=2, CUDA_VISIBLE_DEVICES="1")
    assert (report["layout"], report["speed"]["xla"], report["speed"]["input"]) == ("one", True, "resident")
    assert report["cudnn_calls"] > 0 and crossing(report) < 0.1 * BATCH_BYTES


def test_two_cards_share_one_batch_and_use_nccl(probe):
    (report,) = probe(cards=2)
    assert (report["layout"], report["replicas"]) == ("mirrored", 2)
    assert report["nccl_allreduces"] >= 2
    assert 0 < crossing(report) < 1.1 * BATCH_BYTES


def test_two_hosts_exchange_gradients_through_nccl(probe):
    cluster = {"worker": [f"127.0.0.1:{port}" for port in choose_ports(2)]}
    configs = [{"cluster": cluster, "task": {"type": "worker", "index": index}} for index in range(2)]
    first, second = probe(launchers=[f"TF_CONFIG={shlex.quote(json.dumps(config))}" for config in configs])
    for report in (first, second):
        assert (report["layout"], report["ranks"]) == ("multi-worker", [0, 1])
        assert report["nccl_allreduces"] >= 1
        assert 0 < crossing(report) < 0.6 * BATCH_BYTES  # half a batch each; the gradients are five batches


def test_horovod_gives_each_card_one_batch_and_uses_nccl(nccl_horovod, probe):
    _, stack = nccl_horovod
    mpirun = (
        "mpirun -np 2 --allow-run-as-root --oversubscribe --bind-to none --mca pml ob1 --mca btl self,vader"
    )
    first, second = probe(launchers=[mpirun], stack=stack, cards=2)
    for report in (first, second):
        assert (report["layout"], report["ranks"]) == ("horovod", [0, 1])
        assert report["nccl_allreduces"] >= 1
        assert BATCH_BYTES <= crossing(report) < 1.1 * BATCH_BYTES


@pytest.fixture(scope="module")
def plain_peak(probe):
    (report,) = probe(DEEP, "--no-xla")
    assert BATCH_BYTES <= crossing(report) < 1.1 * BATCH_BYTES
    return report["peak_bytes"]


def test_swapping_lowers_the_peak(probe, plain_peak):
    (report,) = probe(DEEP, "--large-model", "--no-recompute")
    assert report["peak_bytes"] < 0.6 * plain_peak
    assert report["bytes_to_host"] > plain_peak - report["peak_bytes"]


def test_on_a_slow_link_a_plan_recomputes_and_moves_only_the_batch(probe, plain_peak):
    (report,) = probe(DEEP, "--large-model", PRETEND_LINK_MB_PER_S=100)
    assert report["peak_bytes"] < 0.8 * plain_peak
    assert crossing(report) < 1.1 * BATCH_BYTES, report["log"]


def test_on_a_link_as_fast_as_memory_the_same_plan_swaps(probe):
    (report,) = probe(DEEP, "--large-model")
    assert re.search(r"swap \d+ tensors? to the host", report["log"]), report["log"]
