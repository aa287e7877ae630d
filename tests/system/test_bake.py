"""What an image would hold. A copy of the machine's overlay stands for the cloud's snapshot."""

import subprocess
from contextlib import ExitStack, closing, contextmanager

import pytest

from tests.support.rig import Rig
from tests.system.first_boot import Launch, boot, cloud_init_layer
from tests.system.machines import ubuntu_machine
from tests.system.network import bridged_namespaces
from trainrig.inventories.vocabulary import Host
from trainrig.remote.session import Session
from trainrig.remote.ssh.route import SshOptions
from trainrig.workflows.bake import disk_cleared

pytestmark = pytest.mark.system

WORK = "only-in-code-and-results"


class Source:
    """A rented machine that has replaced its first host key and run a job."""

    def __init__(self, folder, power_on, power):
        self.disk, self.launch, self.power_on = folder / "disk", Launch(folder, "first"), power_on
        self.power = power
        machine = self.power.enter_context(power_on(self.disk))
        login = self.launch.boot(machine)
        self.launch.host_key = login.run("trainrig-host-key new; trainrig-host-key activate")
        self.login = self.launch.way_into(machine)
        rig = Rig(folder)
        rig.inventory("ssh")
        rig.write("job.sh", f'echo {WORK} | tee "$TRAINRIG_OUTPUT/result"')
        rig("train", "--hosts", "first", "-S", self.login.ssh_config, "--", "sh", "job.sh")
        keys = [(self.launch.folder / "host").read_text(), self.login.run("sudo cat /etc/trainrig/host-key")]
        self.private = [WORK, str(self.launch.deadline), self.launch.login_key.split()[1]]
        self.private += [key.splitlines()[4] for key in keys]

    @contextmanager
    def baking(self):
        host = Host(name="first", address="first")
        with (
            closing(Session(host, SshOptions(config_file=self.login.ssh_config))) as session,
            disk_cleared(session),
        ):
            yield

    def found_on(self, disk):
        search = ["grep", "--recursive", "--quiet", "--fixed-strings", "--devices=skip", "-e"]
        return [text for text in self.private if subprocess.run([*search, text, disk]).returncode == 0]

    def snapshot(self, name):
        subprocess.run(["cp", "-a", self.disk, self.disk.with_name(name)], check=True)
        return self.disk.with_name(name)

    def deadline(self):
        """The deadline is read by a new login, and the machine's own check must see no reason to end it."""
        return int(self.login.run("sudo trainrig-deadline; cat .trainrig/deadline"))


@pytest.fixture(params=["22.04", "24.04"])
def source(request, tmp_path):
    base = cloud_init_layer(request.param)
    with bridged_namespaces(1) as (place,), ExitStack() as power:

        def power_on(disk):
            return ubuntu_machine(request.param, keep_in=disk, on_top_of=base, place=place)

        yield Source(tmp_path, power_on, power)


def test_an_image_holds_no_key_deadline_code_or_result(source, tmp_path):
    assert source.found_on(source.disk) == source.private
    files = "sudo find /etc/ssh /etc/trainrig .ssh /var/lib/cloud -type f -printf '%p %u %m %s\\n' | sort"
    before = source.login.run(files)
    with source.baking():
        assert source.deadline() == source.launch.deadline
        ours, foreign = source.snapshot("ours"), source.snapshot("foreign")
    assert source.found_on(ours) == []
    assert source.login.run(files) == before
    source.power.close()

    second = Launch(tmp_path, "second", seconds=7200)
    with source.power_on(ours) as machine:
        said = second.boot(machine).run(
            "cat .trainrig/deadline .ssh/authorized_keys; ls /var/lib/trainrig* || :"
        )
    assert said.splitlines()[:2] == [str(second.deadline), second.login_key]
    assert "No such file" in said and source.found_on(ours) == []

    with source.power_on(foreign) as machine:
        boot(machine, "i-foreign", f"#cloud-config\nssh_authorized_keys: ['{second.login_key}']\n")
        second.host_key = machine.run(
            "sudo trainrig-deadline >/dev/null 2>&1; cat /etc/ssh/ssh_host_ed25519_key.pub"
        )
        assert second.way_into(machine).run("ls -d /etc/trainrig .trainrig/deadline 2>/dev/null || :") == ""


def test_an_unfinished_bake_and_a_reboot_leave_the_machine_its_keys_and_deadline(source):
    later = source.launch.deadline + 600
    source.login.run(f"echo {later} >.trainrig/deadline")
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt), source.baking():
            raise KeyboardInterrupt
        assert source.found_on(source.disk) == []
        assert source.deadline() == later
    source.power.close()

    with source.power_on(source.disk) as machine:
        source.launch.boot(machine)
        assert source.deadline() == later
        assert source.login.run("sudo find /etc/ssh /etc/trainrig .ssh .trainrig -lname '/run/*'") == ""
