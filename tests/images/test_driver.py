"""The driver and first-boot steps, against stand-in commands."""

import sys
from dataclasses import replace

import pytest

from tests.images.stacks import own_machine, rented, stack_for
from tests.images.stand_in_machine import StandInMachine
from trainrig.images.stack import driver_question
from trainrig.inventories.vocabulary import Gpu

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these steps run only on Linux")

WORKING = {"installed": "550.1", "nvidia": "550.1"}
OWN_T4 = own_machine(Gpu("1eb8"))
AGREED = replace(OWN_T4, may_change_driver=True)


@pytest.fixture
def machine(tmp_path):
    return lambda target=None, **state: StandInMachine(tmp_path, target or rented("T4"), state)


def test_a_working_driver_is_kept_without_root(machine):
    host = machine(**WORKING, no_sudo="")
    outcome = host.run()
    assert (outcome.status, outcome.output) == ("ok", ":: driver 550.1, Tesla T4\n")
    assert host.calls("apt") == []


@pytest.mark.parametrize(("model", "series"), [("T4", "580-server-open"), ("P100", "580-server")])
def test_a_bare_machine_gets_prebuilt_modules_and_no_reboot(machine, model, series):
    host = machine(rented(model))
    assert host.run().status == "changed"
    assert host.installed() == [
        "nvidia-utils-580-server",
        f"nvidia-headless-no-dkms-{series}",
        f"linux-modules-nvidia-{series}-6.8.0-1021-aws",
    ]
    assert host.calls("apt-mark hold")
    assert host.run().status == "ok"


def test_without_prebuilt_modules_the_driver_is_compiled(machine):
    host = machine(unavailable="linux-modules-nvidia")
    assert host.run().status == "changed"
    assert host.installed()[1:] == ["nvidia-headless-580-server-open", "linux-headers-6.8.0-1021-aws"]


def test_without_headers_a_rented_machine_gets_a_newer_kernel(machine):
    host = machine(unavailable="6.8.0-1021")
    assert host.run().status == "reboot"
    assert "linux-modules-nvidia-580-server-open-aws" in host.installed()
    host.reboot()
    assert host.run().code == 0


def test_a_version_mismatch_takes_a_reboot_and_no_install(machine):
    host = machine(installed="580.2", nvidia="580.1")
    assert host.run().status == "reboot"
    assert host.run().status == "reboot", "a declined reboot is asked for again"
    host.reboot()
    assert host.run().code == 0
    assert host.installed() == []


def test_an_idle_nouveau_is_unloaded(machine):
    host = machine(nouveau="")
    assert host.run().status == "changed"
    assert "blacklist nouveau" in (host.state / "trainrig-nouveau.conf").read_text()


def test_all_work_is_done_before_the_one_reboot_for_nouveau(machine):
    host = machine(nouveau="", nouveau_busy="")
    assert host.run().status == "reboot"
    assert host.calls("update-initramfs")
    before = host.installed()
    host.reboot()
    assert host.run().code == 0
    assert host.installed() == before != []


def test_an_old_driver_is_replaced_on_a_rented_machine(machine):
    host = machine(installed="470.1", nvidia="470.1")
    assert host.run().status == "reboot"
    host.reboot()
    assert "driver 580" in host.run().output


def test_a_second_reboot_is_never_asked_for(machine):
    host = machine(broken="")
    assert host.run().status == "reboot"
    host.reboot()
    outcome = host.run()
    assert outcome.status == "failed"
    assert "even after a reboot" in outcome.output


@pytest.mark.parametrize(
    ("target", "state", "said"),
    [
        (rented("T4"), {"cards": ""}, "no NVIDIA card"),
        (rented("T4", 4), WORKING, "only these of the machine's 4 GPUs"),
        (OWN_T4, {"no_sudo": ""}, "cannot use sudo"),
        (OWN_T4, {"installed": "470.1", "nvidia": "470.1"}, "driver is 470.1"),
        (AGREED, {"unavailable": "6.8.0-1021"}, "neither driver modules nor headers"),
        (own_machine(Gpu("1eb8"), os_id="debian", os_version="12"), {}, "only on Ubuntu"),
    ],
)
def test_what_cannot_be_fixed_fails_before_anything_is_installed(machine, target, state, said):
    host = machine(target, **state)
    outcome = host.run()
    assert (outcome.status, host.installed()) == ("failed", [])
    assert said in outcome.output
    assert driver_question(outcome.output) is None


@pytest.mark.parametrize(
    ("state", "asked"),
    [
        ({}, "install its branch 580, as nvidia-smi fails (nvidia-smi: command not found)"),
        ({"nouveau": ""}, "install its branch 580"),
        ({"installed": "550.1"}, "load NVIDIA's driver"),
        ({**WORKING, "nvswitch": ""}, "fabric manager"),
    ],
)
def test_an_own_machines_driver_changes_only_after_a_yes(machine, state, asked):
    host = machine(OWN_T4, **state)
    outcome = host.run()
    assert (outcome.status, outcome.changed) == ("failed", False)
    assert asked in driver_question(outcome.output)
    assert [call for word in ("apt", "modprobe", "tee", "enable") for call in host.calls(word)] == []
    host.stack = stack_for(AGREED)
    assert host.run().status == "changed"


def test_another_package_does_not_bring_a_driver_to_an_own_machine(machine):
    host = machine(OWN_T4, **WORKING, plan="Inst libnvidia-compute-580 (580.1 Ubuntu)")
    host.stack = stack_for(OWN_T4, job={"launcher": "mpi"})
    assert "apt would do to install openmpi-bin" in driver_question(host.run("openmpi").output)
    assert host.installed() == host.calls("dpkg") == []


def test_nvswitch_gets_the_fabric_manager_of_the_drivers_branch(machine):
    host = machine(**WORKING, nvswitch="")
    assert [host.run().status, host.run().status] == ["changed", "ok"]
    assert host.installed() == ["nvidia-fabricmanager-550"]


def test_a_held_lock_is_awaited_in_plain_sight(machine):
    outcome = machine(locked=3).run()
    assert outcome.status == "changed"
    assert ":: waiting for apt's lock (0 s). Could not get lock" in outcome.output


def test_a_lock_that_is_never_released_ends_at_the_deadline(machine):
    host = machine(locked=1000)
    outcome = host.run()
    assert outcome.status == "failed"
    assert "still locked after 600 s" in outcome.output
    assert "process 77" in outcome.output.splitlines()[-2]


def test_a_failed_update_is_tried_again(machine):
    host = machine(offline=2)
    assert host.run().status == "changed"
    assert len(host.calls(" update ")) == 3


@pytest.mark.parametrize(("polls", "status"), [(3, "ok"), (1000, "failed")])
def test_cloud_init_is_awaited_up_to_a_deadline(machine, polls, status):
    outcome = machine(booting=polls).run("first-boot")
    assert outcome.status == status
    assert ":: waiting for cloud-init" in outcome.output
