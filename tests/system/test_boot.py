"""One real boot, from `up` to power-off. The stand-in for AWS takes the launch, and QEMU is the machine.

It is no rehearsal: the commands treat the machine as they treat a rented one. The tests run in order.
"""

import base64
import json
import os
import time
from contextlib import ExitStack
from dataclasses import dataclass, replace
from unittest import mock

import boto3
import pytest
from moto.server import ThreadedMotoServer

from tests.images.stacks import rented, stack_for, step_of
from tests.support.rehearsal import eventually
from tests.support.rig import Rig
from tests.system.machines import Machine
from tests.system.network import loopback_only
from tests.system.qemu import HOST_FROM_GUEST, guest_image, running_guest
from trainrig.inventories.schema import Inventory
from trainrig.provision.rehearsal.client import stand_in

pytestmark = [pytest.mark.system, pytest.mark.timeout(1800)]

S3_PORT = 9000
GUEST_VARIABLES = {
    "AWS_ACCESS_KEY_ID": "tests",
    "AWS_SECRET_ACCESS_KEY": "tests",
    "AWS_ENDPOINT_URL": f"http://{HOST_FROM_GUEST}:{S3_PORT}",
    "AWS_EC2_METADATA_DISABLED": "true",
    "TRAINRIG_NOTICE_URL": "http://127.0.0.1:9",
}
VENDOR_DATA = {
    "write_files": [
        {"path": "/run/first-boot"},
        {
            "path": "/etc/environment",
            "append": True,
            "content": "".join(f"{name}={value}\n" for name, value in GUEST_VARIABLES.items()),
        },
    ],
    # cloud-init goes on until set-up has had to wait for it.
    "runcmd": [
        "until grep -qsr --include '*.log' 'for cloud-init' ~ubuntu/.trainrig/hosts; do sleep 2; done"
    ],
}


@dataclass(frozen=True)
class Boot:
    rig: Rig
    said: str
    first_host_key: str
    login: Machine
    """Plain OpenSSH, with the keys in the cluster's record."""
    qemu: object
    console: object


def serve_data(undo):
    server = ThreadedMotoServer("127.0.0.1", S3_PORT, verbose=False)
    server.start()
    undo.callback(server.stop)
    s3 = boto3.Session("tests", "tests").client("s3", "us-east-1", endpoint_url=f"http://127.0.0.1:{S3_PORT}")
    s3.create_bucket(Bucket="datasets")
    s3.put_object(Bucket="datasets", Key="digits/labels", Body=b"3 1 4\n")


def login_to(host, folder):
    (folder / "known_hosts").write_text("".join(f"{host.address} {key}\n" for key in host.host_keys))
    (folder / "ssh_config").write_text(
        f"Host guest\n  HostName {host.address}\n  User {host.user}\n"
        f"  IdentityFile {host.key_file}\n"
        f"  BatchMode yes\n  UserKnownHostsFile {folder}/known_hosts\n  StrictHostKeyChecking yes\n"
    )
    return Machine("guest", host.address, 22, folder / "ssh_config")


@pytest.fixture(scope="module")
def boot(tmp_path_factory):
    image, folder = guest_image(), tmp_path_factory.mktemp("boot")
    with loopback_only(), ExitStack() as undo:
        undo.enter_context(mock.patch.dict(os.environ, TRAINRIG_REHEARSAL=str(folder / "stand-in")))
        undo.callback((cloud := stand_in()).stop)
        undo.callback((rig := Rig(folder)).close)
        cloud.configure(boots_hosts=False)
        serve_data(undo)
        key = cloud.access().key
        rig.env |= {
            **dict.fromkeys(["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"], key),
            "AWS_ENDPOINT_URL_S3": f"http://127.0.0.1:{S3_PORT}",
            "TRAINRIG_CALLER_URL": cloud.caller_url,
        }
        inventory = rig.inventory(
            "aws",
            cloud={"endpoint": cloud.url},
            machines={"type": "g4dn.xlarge", "regions": ["us-east-1"], "role": "reader"},
            job={"data": {"data": "s3://datasets/digits"}, "storage": "none"},
        )
        cloud.seed_account(Inventory.model_validate_json(inventory.read_text()))

        up = rig.start("up", "--yes")
        eventually(lambda: up.process.poll() is not None or any(c.hosts for c in rig.clusters()), 180)
        assert up.process.poll() is None, up.text
        launch = [call for call in cloud.calls() if call.launch][-1]
        user_data = base64.b64decode(launch.parameters["UserData"]).decode()
        (host,) = rig.clusters()[0].hosts
        qemu = undo.enter_context(
            running_guest(image, folder / "guest", host.address, user_data, VENDOR_DATA)
        )
        print(said := up.ends(seconds=1500).text)
        first_key = json.loads(user_data.partition("\n")[2])["ssh_keys"]["ed25519_public"]
        login = login_to(rig.clusters()[0].hosts[0], folder)
        yield Boot(rig, said, first_key, login, qemu, folder / "guest/console")


def test_the_first_login_is_refused_and_retried_while_the_machine_boots(boot):
    boot.login.run("test -e /var/lib/login-refused")
    assert "first-boot: waiting for cloud-init" in boot.said


def test_the_host_key_from_the_user_data_is_replaced_for_good(boot):
    (pinned,) = boot.rig.clusters()[0].hosts[0].host_keys
    assert pinned.split()[1] != boot.first_host_key.split()[1]
    assert boot.login.run("cat /etc/ssh/ssh_host_*.pub").split() == pinned.split()


def test_set_up_reboots_once_for_the_driver_and_goes_on(boot):
    before, after = boot.said.split("[host-0] rebooting")
    assert "driver: a reboot is needed" in before and "driver: ok" in after
    assert boot.console.read_text(errors="replace").count("reboot: Restarting system") == 1


def test_the_deadline_is_proved_before_set_up_and_the_proof_can_fail(boot):
    assert boot.said.index("deadline: ok") < boot.said.index("first-boot: ")
    proof = step_of(stack_for(replace(rented("T4"), has_deadline=True)), "deadline").script
    boot.login.run("systemctl is-active trainrig-deadline.timer; sudo systemctl stop trainrig-deadline.timer")
    outcome = boot.login.bash(proof)
    boot.login.run("sudo systemctl start trainrig-deadline.timer")
    assert outcome.status == "failed" and "timer is not active" in outcome.output


def test_packages_go_on_the_nvme_disk_which_is_mounted_again_after_the_reboot(boot):
    disks = boot.login.run("cd .trainrig/cache; df --output=source environments/ storage/").split()[1:]
    assert disks[0] == "/dev/nvme0n1" != disks[1]
    assert boot.login.run("sudo findmnt --fstab --evaluate -no SOURCE /mnt/trainrig") == "/dev/nvme0n1"


def test_a_jobs_data_goes_on_the_blank_nvme_disk(boot):
    job = boot.rig.start("train", "--", "sh", "-c", "cat data/labels; df --output=source data/").ends(
        seconds=600
    )
    assert "[host-0] 3 1 4" in job.text and "[host-0] /dev/nvme0n1" in job.text


def test_the_machine_powers_off_at_its_deadline_and_no_sooner(boot):
    began = time.monotonic()
    boot.login.run("echo $(($(date +%s) + 25)) >.trainrig/deadline")
    assert boot.qemu.wait(300) == 0
    assert time.monotonic() - began > 24
    assert "reboot: Power down" in boot.console.read_text(errors="replace")
    boot.rig("down", "--discard", "--yes")
    assert boot.rig.clusters() == []
