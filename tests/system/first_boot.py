"""Rented machines in miniature: the real cloud-init, knowing only NoCloud."""

import time

from tests.system.machines import Machine, layer, make_key, ubuntu_machine
from trainrig.images.boot import render_boot
from trainrig.inventories.boot import BootRequest

# In memory, as a cloud's metadata service is no part of the disk either.
SEED = "/run/seed"
ONLY_NOCLOUD = f"""
datasource_list: [NoCloud]
datasource: {{NoCloud: {{seedfrom: "file://{SEED}/"}}}}
network: {{config: disabled}}
preserve_hostname: true
growpart: {{mode: "off"}}
resize_rootfs: false
"""
SSH_PORT = 2222


def cloud_init_layer(release):
    folder = layer(release, "cloud-init")
    with ubuntu_machine(release, keep_in=folder) as builder:
        builder.run(
            "dpkg -s cloud-init 2>&1 | grep -c 'ok installed' || { sudo apt-get update && "
            "sudo DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends cloud-init; }"
        )
        builder.write("/etc/cloud/cloud.cfg.d/99-tests.cfg", ONLY_NOCLOUD)
    return folder


def seed(machine, instance, user_data):
    machine.write(f"{SEED}/meta-data", f"instance-id: {instance}\n")
    machine.write(f"{SEED}/user-data", user_data)


def boot(machine, instance, user_data):
    """Runs cloud-init and then, as a real boot does, an sshd with the usual files."""
    seed(machine, instance, user_data)
    machine.run(
        f"""
        sudo cloud-init init --local
        sudo cloud-init init
        sudo /usr/sbin/sshd -f /dev/null -o UsePAM=yes -o ListenAddress={machine.address}:{SSH_PORT}
        """
    )


class Launch:
    """The user data of one machine, and the way in that it gives."""

    def __init__(self, folder, name, user="ubuntu", seconds=3600):
        self.folder, self.name, self.user = folder / name, name, user
        self.login_key, self.host_key = make_key(self.folder / "login"), make_key(self.folder / "host")
        self.deadline = int(time.time()) + seconds
        request = BootRequest(
            cloud="aws",
            machine=name,
            user=user,
            authorized_key=self.login_key,
            deadline=self.deadline,
            host_key=(self.folder / "host").read_text(),
            host_key_public=self.host_key,
        )
        self.user_data = render_boot(request)

    def boot(self, machine):
        boot(machine, f"i-{self.name}", self.user_data)
        return self.way_into(machine)

    def way_into(self, machine):
        (self.folder / "known").write_text(f"[{machine.address}]:{SSH_PORT} {self.host_key}\n")
        (self.folder / "config").write_text(
            f"Host {self.name}\n  HostName {machine.address}\n  Port {SSH_PORT}\n  User {self.user}\n"
            f"  IdentityFile {self.folder}/login\n  IdentitiesOnly yes\n  BatchMode yes\n"
            f"  UserKnownHostsFile {self.folder}/known\n  StrictHostKeyChecking yes\n"
        )
        return Machine(self.name, machine.address, SSH_PORT, self.folder / "config")
