"""From card, system and request to versions and steps."""

import re
from dataclasses import replace

import pytest
from packaging.requirements import Requirement

from tests.images.stacks import own_machine, rented, stack_for, step_of
from trainrig.images import matrix
from trainrig.images.cards import PCI_FAMILIES, PCI_MODELS, card_found, card_named
from trainrig.images.locks import FOLDER, read_lock
from trainrig.images.stack import StackError, Target, expected_target
from trainrig.inventories.vocabulary import Accelerator, Gpu, HostFacts

MAC = Target(HostFacts("Darwin", "arm64", "macos", "15.1", "3.13"), user_space=True)


def names(stack):
    return [step.name for step in stack.steps]


def text_of(stack):
    return stack.activate + "".join(step.script for step in stack.steps)


@pytest.mark.parametrize(
    ("model", "driver", "cudnn"),
    [
        ("P100", "580 proprietary", "9.10.2.21"),
        ("V100", "580 proprietary", "9.10.2.21"),
        ("T4", "580 open", "9.29.0.40"),
        ("NVIDIA A10", "580 open", "9.29.0.40"),
        ("L40S", "580 open", "9.29.0.40"),
    ],
)
def test_the_card_decides_driver_and_cudnn(model, driver, cudnn):
    stack = stack_for(rented(model))
    assert (stack.versions["driver"], stack.versions["cudnn"]) == (driver, cudnn)
    assert f"nvidia-cudnn-cu12=={cudnn}\n" in step_of(stack, "cuda").script


@pytest.mark.parametrize(
    ("target", "wanted", "installed"),
    [
        (rented("T4"), None, "tensorflow==2.22.0"),
        (rented("T4"), "2.21", "tensorflow==2.21.0"),
        (own_machine(), "2.20.0", "tensorflow-cpu==2.20.0"),
        (own_machine(arch="aarch64"), None, "tensorflow==2.22.0"),
        (MAC, None, "tensorflow==2.22.0"),
        (rented("v5litepod-8", 8, "22.04"), None, "tensorflow-tpu==2.19.1\nlibtpu==0.0.10"),
    ],
)
def test_the_build_of_tensorflow_fits_the_machine(target, wanted, installed):
    assert f"\n{installed}\n" in step_of(stack_for(target, tensorflow=wanted), "tensorflow").script


@pytest.mark.parametrize(
    ("target", "request_", "said"),
    [
        (rented("K80"), {}, "capability 3.7.*\n.*P100"),
        (own_machine(Gpu("13f2")), {}, "M60.*\n.*cuda: none"),
        (rented("A11G"), {}, "Did you mean 'A10G'"),
        (rented("T4"), {"tensorflow": "2.15"}, 'nearest fit is `tensorflow: "2.20"`'),
        (rented("T4"), {"tensorflow": "3.0"}, '"2.22"'),
        (rented("T4"), {"tensorflow": "latest"}, '"2.22"'),
        (rented("T4"), {"cuda": "none"}, "T4 unused"),
        (rented("v6e-8", 8), {"tensorflow": "2.22"}, 'TPUs run only 2.19.1.*\n.*"2.19"'),
        (rented("v6e-8", 8), {"tensorflow": "2.20"}, "2.20.0, the last one, crashes.*libtpu"),
        (rented("v6e-8", 8), {"requirements": "tensorflow>=2.20"}, "requirements.txt:1.*crashes"),
        (rented("v6e-8", 8), {"horovod": True}, "not run on TPUs"),
        (own_machine(), {"horovod": True, "tensorflow": "none"}, "built against TensorFlow"),
        (own_machine(Gpu("1eb8"), arch="aarch64"), {}, "for Linux x86_64"),
        (own_machine(Gpu("1eb8"), os_id="rocky"), {"cuda": "apt"}, "cuda: wheels"),
        (own_machine(arch="ppc64le"), {}, "No stack runs on Linux ppc64le"),
        (replace(MAC, facts=replace(MAC.facts, arch="x86_64")), {}, "Intel Macs"),
        (replace(rented("K80"), user_space=True), {}, "capability 3.7"),
    ],
)
def test_what_does_not_fit_is_refused_with_a_way_out(target, request_, said):
    with pytest.raises(StackError, match=said):
        stack_for(target, **request_)


def test_an_unknown_ubuntu_is_refused():
    with pytest.raises(StackError, match=r"Ubuntu 20\.04"):
        expected_target(None, "20.04")


@pytest.mark.parametrize(
    ("gpu", "capability"),
    [
        (Gpu(name="Tesla P100-PCIE-16GB"), 6.0),
        (Gpu(name="NVIDIA A10G"), 8.6),
        (Gpu(name="NVIDIA GeForce RTX 4090", compute_capability="8.9"), 8.9),
        (Gpu("1db1"), 7.0),
        (Gpu("1b06"), 6.1),
        (Gpu("2204", "NVIDIA GeForce RTX 3090", "[N/A]"), 8.6),
    ],
)
def test_a_card_is_known_by_name_or_by_pci_id(gpu, capability):
    assert card_found(gpu).capability == capability


def test_the_pci_ranges_agree_with_the_known_cards():
    for pci_id, model in PCI_MODELS.items():
        lowest = next(row[2] for row in PCI_FAMILIES if int(pci_id, 16) >= row[0])
        assert int(lowest) == int(card_named(model).capability), model


def test_an_own_machine_needs_all_its_cards_and_suits_the_oldest():
    stack = stack_for(own_machine(Gpu("1eb8"), Gpu("15f8")))
    assert stack.accelerator == Accelerator("gpu", "P100", 2)
    assert stack.versions["cudnn"] == "9.10.2.21"


def test_cuda_none_leaves_an_old_card_alone():
    stack = stack_for(own_machine(Gpu("102d")), cuda="none")
    assert (stack.accelerator, names(stack)) == (None, ["python", "tensorflow", "verify"])


@pytest.mark.parametrize("model", ["T4", "v5litepod-8"])
def test_a_rehearsed_machine_gets_a_cpu_stack_without_root(model):
    stack = stack_for(replace(rented(model), user_space=True), horovod=model == "T4")
    assert stack.label.startswith("user-space CPU stack")
    assert stack.accelerator is None
    assert not re.search(r"sudo -n|apt-get|exit 194|TPU_NAME=|nvidia-smi", text_of(stack))


def test_a_python_that_tensorflow_lacks_is_replaced():
    assert stack_for(own_machine(python="3.14")).versions["python"] == "3.14"
    assert stack_for(own_machine(python="3.14"), tensorflow="2.21").versions["python"] == "3.12"
    assert stack_for(own_machine(python="3.8")).versions["python"] == "3.12"


def test_no_tensorflow_means_no_steps():
    assert names(stack_for(MAC, tensorflow="none")) == []
    assert names(stack_for(own_machine(Gpu("102d")), tensorflow="none", setup=["true"])) == ["setup"]


def test_a_rented_card_gets_its_driver_even_without_tensorflow():
    assert names(stack_for(rented("T4"), tensorflow="none")) == ["first-boot", "driver"]


def test_downloads_overlap_and_the_users_part_comes_last():
    stack = stack_for(rented("T4"), "six", horovod=True, setup=["true"], job={"storage": "oss://runs"})
    for index, step in enumerate(stack.steps):
        assert set(step.needs) <= set(names(stack)[:index])
    assert step_of(stack, "cuda").needs == step_of(stack, "tensorflow").needs == ("python",)
    assert step_of(stack, "python").needs == ()
    assert step_of(stack, "prefetch").needs == ("tensorflow",)
    assert "horovod" in step_of(stack, "requirements").needs
    assert names(stack)[-3:] == ["requirements", "setup", "verify"]
    assert [step.name for step in stack.steps if step.shares] == ["horovod", "requirements"]


def test_the_planned_and_the_real_machine_share_a_fingerprint():
    planned = rented("T4", region="us-east-1")
    facts = replace(planned.facts, gpus=(Gpu("1eb8", "Tesla T4", "7.5"),), boot_id="b00t")
    real = replace(planned, facts=facts, region="cn-north-1")
    assert stack_for(planned).fingerprint == stack_for(real, mirrors={"pypi": "http://mirror"}).fingerprint
    assert stack_for(planned).fingerprint == stack_for(rented("A10G", 4)).fingerprint


def test_whatever_changes_the_install_changes_the_fingerprint():
    t4 = rented("T4")
    stacks = [
        stack_for(t4),
        stack_for(rented("P100")),
        stack_for(rented("T4", ubuntu="22.04")),
        stack_for(expected_target(None, "24.04")),
        stack_for(t4, tensorflow="2.21"),
        stack_for(t4, cuda="apt"),
        stack_for(t4, horovod=True),
        stack_for(t4, setup=["true"]),
        stack_for(t4, "six"),
        stack_for(t4, {"requirements.txt": "-r a.txt", "a.txt": "six"}),
        stack_for(t4, {"requirements.txt": "-r a.txt", "a.txt": "six<2"}),
        stack_for(t4, job={"launcher": "mpi"}),
        stack_for(t4, job={"storage": "s3://runs"}),
        stack_for(t4, job={"data": {"data": "gs://data"}}),
    ]
    assert len({stack.fingerprint for stack in stacks}) == len(stacks)


@pytest.mark.parametrize(
    ("provider", "region", "present", "absent"),
    [
        ("alibaba", "cn-hangzhou", ["mirrors.aliyun.com/pypi", "nvidia.cn", "nju.edu.cn"], ["tsinghua"]),
        ("aws", "cn-north-1", ["tsinghua.edu.cn/simple", "tsinghua.edu.cn/ubuntu"], ["aliyun"]),
        ("alibaba", "cn-hongkong", ["nvidia.com"], [".cn/", "aliyun"]),
    ],
)
def test_mainland_china_has_its_own_mirrors(provider, region, present, absent):
    text = text_of(stack_for(rented("T4", region=region), provider=provider, cuda="apt"))
    assert [name for name in present + absent if name in text] == present


def test_a_named_mirror_outranks_the_default():
    text = text_of(stack_for(rented("T4", region="cn-north-1"), mirrors={"pypi": "http://inside/simple/"}))
    assert "UV_DEFAULT_INDEX=http://inside/simple " in text
    assert "tsinghua.edu.cn/simple" not in text


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("tensorflow==2.15.0  # old", "tensorflow==2.15.0, but this stack pins 2.22.0"),
        ("TensorFlow[and-cuda] >=2.10, <2.16", "stack.tensorflow"),
        ("nvidia_cudnn_cu12>=9.11 \\\n --hash=sha256:00", "pins 9.10.2.21"),
        ("tensorflow=2.22", "not a version range"),
    ],
)
def test_a_requirement_against_the_pins_is_refused_by_line(line, said):
    with pytest.raises(StackError, match=rf"(?s)^more.txt:2\b.*{said}"):
        stack_for(rented("P100"), {"requirements.txt": "-r more.txt", "more.txt": f"six\n{line}\n"})


def test_requirements_choose_the_release_when_the_inventory_does_not():
    assert stack_for(rented("T4"), "tensorflow<2.22").versions["tensorflow"] == "2.21.0"
    assert stack_for(rented("T4"), "tensorflow<2; os_name == 'nt'").versions["tensorflow"] == "2.22.0"


def test_locks_hold_only_exact_versions():
    for path in FOLDER.glob("*.txt"):
        for pin in map(Requirement, read_lock(path.stem)):
            assert [specifier.operator for specifier in pin.specifier] == ["=="], pin


def test_locks_follow_the_matrix():
    for profile in matrix.GPU_PROFILES:
        pins = dict(line.split("==") for line in read_lock(f"cuda-{profile.name}"))
        assert (pins["nvidia-cudnn-cu12"], pins["nvidia-nccl-cu12"]) == (profile.cudnn, profile.nccl)
        assert pins["nvidia-cuda-runtime-cu12"].startswith(f"{profile.cuda}.")
    for release in (*matrix.RELEASES, *matrix.TPU_RELEASES):
        locked = {line.partition("==")[0]: line for line in read_lock(f"tensorflow-{release.series}")}
        for wanted in map(Requirement, release.companions):
            assert locked[wanted.name].split("==")[1].split()[0] in wanted.specifier
