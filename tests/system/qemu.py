"""A virtual machine that really boots: Ubuntu's kernel, systemd and cloud-init, under QEMU."""

import hashlib
import json
import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.images.stacks import stack_for, step_of
from tests.system.machines import CERTIFICATES, INHERITED, outer_certificates
from tests.system.network import ip
from tests.system.ubuntu import CACHE, apt_sources, bare_ubuntu
from trainrig.images.stack import expected_target

RELEASE = "24.04"
BUILD = Path(__file__).with_name("build-guest.sh")
HOST_FROM_GUEST = "10.0.2.2"
"""QEMU leads this address to the loopback of the namespace that it runs in."""


def guest_image():
    """A folder with `disk` and `kernel`. It holds the S3 client, and is built anew when that changes."""
    stack = stack_for(expected_target(None, RELEASE), tensorflow="none", job={"storage": "s3://runs"})
    steps = {name: step_of(stack, name).script for name in ("python", "storage")}
    key = hashlib.sha256(f"{BUILD.read_text()}{stack.fingerprint}".encode()).hexdigest()[:12]
    if (image := CACHE / "guest" / key).exists():
        return image
    shutil.rmtree(image.parent, ignore_errors=True)
    partial = image.with_name("partial")
    partial.mkdir(parents=True)
    with tempfile.TemporaryDirectory(prefix="guest-", dir=CACHE) as folder:
        root = Path(folder, "root")
        subprocess.run(["cp", "-a", bare_ubuntu(RELEASE), root], check=True)
        _install(root, steps)
        shutil.copy(root / "boot/vmlinuz", partial / "kernel")
        subprocess.run(["mkfs.ext4", "-q", "-d", root, partial / "disk", "4G"], check=True)
    return partial.rename(image)


def _install(root, steps):
    (root / "tmp/steps").mkdir()
    files = {
        "etc/resolv.conf": Path("/etc/resolv.conf").read_text(),
        "etc/apt/sources.list": apt_sources(RELEASE),
        "etc/apt/apt.conf.d/90tests": f'Acquire::https::CaInfo "{CERTIFICATES}"; Acquire::Languages none;',
        "etc/dpkg/dpkg.cfg.d/tests": "force-unsafe-io\n",
        CERTIFICATES[1:]: outer_certificates(),
        **{f"tmp/steps/{name}": script for name, script in steps.items()},
    }
    for name, text in files.items():
        (root / name).write_text(text)
    env = {name: os.environ[name] for name in INHERITED if name in os.environ}
    env |= {"PATH": "/usr/sbin:/usr/bin", "SSL_CERT_FILE": CERTIFICATES}
    isolated = ["unshare", "--mount", "--pid", "--kill-child", f"--root={root}", "--mount-proc"]
    subprocess.run(
        [*isolated, "bash", "-c", BUILD.read_text()], env=env, stdin=subprocess.DEVNULL, check=True
    )
    (root / "etc/resolv.conf").write_text("")


@contextmanager
def running_guest(image, folder, address, user_data, vendor_data):
    """Answers SSH at `address`, and has a blank NVMe disk. The process ends when the guest powers off."""
    assert [link["ifname"] for link in json.loads(ip("-json link show up"))] == ["lo"]
    (seed := folder / "seed").mkdir(parents=True)
    (seed / "meta-data").write_text("instance-id: i-guest\n")
    (seed / "user-data").write_text(user_data)
    (seed / "vendor-data").write_text(f"#cloud-config\n{json.dumps(vendor_data)}\n")
    subprocess.run(
        ["genisoimage", "-quiet", "-o", folder / "seed.iso", "-V", "cidata", "-r", "-J", seed], check=True
    )
    with (folder / "nvme").open("w") as blank:
        blank.truncate(32 << 30)
    # Emulation is slow, so the kernel skips its self-tests and its defences against other tenants.
    kernel = "root=/dev/vda rw console=ttyS0 loglevel=4 mitigations=off cryptomgr.notests raid=noautodetect"
    options = [
        ("-accel", "tcg"),
        ("-machine", "q35,sata=off,smbus=off,i8042=off"),
        ("-m", "1536"),
        ("-display", "none"),
        ("-serial", f"file:{folder}/console"),
        ("-kernel", image / "kernel"),
        (
            "-append",
            f"{kernel} init_on_alloc=0 systemd.show_status=error systemd.default_timeout_start_sec=600",
        ),
        ("-drive", f"file={image}/disk,format=raw,if=virtio,snapshot=on"),
        ("-drive", f"file={folder}/seed.iso,format=raw,if=virtio,readonly=on"),
        ("-drive", f"file={folder}/nvme,format=raw,if=none,id=data,cache=unsafe"),
        ("-device", "nvme,drive=data,serial=data"),
        ("-device", "virtio-rng-pci"),
        ("-nic", f"user,model=virtio-net-pci,ipv6=off,hostfwd=tcp:{address}:22-:22"),
    ]
    # Starved of CPU, systemd times out and freezes.
    command = [
        "nice",
        "-n",
        "-10",
        "qemu-system-x86_64",
        "-nodefaults",
        *(w for pair in options for w in pair),
    ]
    process = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)
    try:
        # Where Linux shares the CPU among sessions, a process's own priority counts only within its session.
        with suppress(OSError):
            Path(f"/proc/{process.pid}/autogroup").write_text("-10")
        yield process
    finally:
        process.kill()
        process.wait()
        print((folder / "console").read_text(errors="replace")[-6000:])
