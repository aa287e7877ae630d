"""Which cards of the user's own machine a stack is for."""

from dataclasses import replace

import pytest

from tests.images.stacks import Sandbox, own_machine, rented, stack_for
from trainrig.images.stack import StackError
from trainrig.inventories.vocabulary import Accelerator, Gpu

A100 = Gpu("20b0", "NVIDIA A100-SXM4-40GB", "8.0", "GPU-a1", 40960)
OTHER_A100 = replace(A100, uuid="GPU-a2")
P100 = Gpu("15f8", "Tesla P100-PCIE-16GB", "6.0", "GPU-b1", 16384)
P400 = Gpu("1cb3", "Quadro P400", "6.1", "GPU-c1", 2048)
T1000 = Gpu("1ff0", "NVIDIA T1000 8GB", "7.5", "GPU-d1", 8192)
GT710 = Gpu("128b")


def chosen(gpus, env=None, **login):
    target = own_machine(*gpus)
    return stack_for(replace(target, facts=replace(target.facts, **login)), job={"env": env or {}})


@pytest.mark.parametrize(
    ("gpus", "model", "count"),
    [
        ((P400, A100, OTHER_A100), "A100", 2),
        ((T1000, P100), "P100", 1),
        ((GT710, Gpu("1eb8")), "T4", 1),
        ((P400,), "Quadro P400", 1),
        ((T1000, T1000), "NVIDIA T1000 8GB", 2),
        ((A100, P100), "P100", 2),
        ((replace(A100, mig=True), replace(OTHER_A100, mig=True)), "A100", 1),
    ],
)
def test_every_card_counts_but_a_display_card(gpus, model, count):
    assert chosen(gpus).accelerator == Accelerator("gpu", model, count)


@pytest.mark.parametrize(
    ("named", "order", "model", "count"),
    [
        ("0", None, "A100", 1),
        ("0", "PCI_BUS_ID", "Quadro P400", 1),
        ("1, 0", None, "A100", 2),
        ("GPU-a2,GPU-b", None, "P100", 2),
        ("0,7,1", None, "A100", 1),
        ("MIG-0f", None, "A100", 1),
    ],
)
def test_cuda_visible_devices_is_read_as_cuda_reads_it(named, order, model, count):
    stack = chosen((P400, P100, A100, OTHER_A100), cuda_visible_devices=named, cuda_device_order=order)
    assert stack.accelerator == Accelerator("gpu", model, count)


@pytest.mark.parametrize("named", ["", "-1"])
def test_hiding_every_card_gives_the_cpu_stack(named):
    assert chosen((A100,), {"CUDA_VISIBLE_DEVICES": named}).label.startswith("CPU stack")


def test_a_name_that_fits_no_card_is_refused():
    with pytest.raises(StackError, match="'4', which names none"):
        chosen((A100,), {"CUDA_VISIBLE_DEVICES": "4"})


def test_the_jobs_variable_outranks_the_logins():
    stack = chosen((A100, OTHER_A100), {"CUDA_VISIBLE_DEVICES": "0,1"}, cuda_visible_devices="0")
    assert stack.accelerator.count == 2


def test_jobs_do_not_see_the_display_card_and_the_label_says_so(tmp_path):
    stack = chosen((P400, A100, OTHER_A100))
    assert "without the display card Quadro P400" in stack.label
    assert Sandbox(tmp_path, tmp_path / "cache").job(stack, 'echo "$CUDA_VISIBLE_DEVICES"') == "GPU-a1,GPU-a2"


def test_every_rented_card_must_work():
    assert stack_for(rented("T4", 4), job={"env": {"CUDA_VISIBLE_DEVICES": "0"}}).accelerator.count == 4
