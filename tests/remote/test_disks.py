"""A rented machine's local disk. Files stand for disks, and the real tools probe, format and mount them."""

import os
import shutil
import subprocess
import threading
from types import SimpleNamespace

import pytest

from tests.images.packages import write_wheel
from tests.support.rig import BIN
from trainrig.cluster.setup import use_local_disks
from trainrig.remote.agent import disks, paths
from trainrig.remote.agent.records import take_lock

INSTANCE_STORE = "Amazon EC2 NVMe Instance Storage"


class Machine:
    def __init__(self, folder):
        self.folder, self.cache, self.mount, self.disks = folder, folder / "cache", folder / "mount", []

    def add(self, model="", content=b"", **listed):
        path = self.folder / f"disk-{len(self.disks)}"
        path.write_bytes(content)
        os.truncate(path, size := 24 << 30)
        blank = dict.fromkeys(["fstype", "pttype", "label", "mountpoint"])
        self.disks.append({**blank, "path": str(path), "size": size, "model": model, **listed})
        return path

    def unmount(self):
        if os.path.ismount(self.mount):
            subprocess.run(["umount", self.mount], check=True)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    if os.geteuid() or not (shutil.which("mkfs.ext4") and os.path.exists("/dev/loop-control")):
        pytest.skip("needs root, ext4 and loop devices")
    machine = Machine(tmp_path)
    for name, place in {"CACHE": machine.cache, "HOST": tmp_path, "SETUP_LOCK": tmp_path / "lock"}.items():
        monkeypatch.setattr(paths, name, str(place))
    monkeypatch.setattr(disks, "_MOUNT", str(machine.mount))
    monkeypatch.setattr(disks, "_FSTAB", str(tmp_path / "fstab"))
    monkeypatch.setattr(disks, "_disks", lambda: machine.disks)
    monkeypatch.setattr(disks, "_image_mounts_it", lambda: False)
    yield machine
    machine.unmount()


def test_packages_go_on_a_blank_disk_and_still_run_once_moved_for_an_image(machine):
    machine.add()
    assert str(machine.mount) in disks.place_stack()
    environment, wheel = machine.cache / "environments/key", write_wheel(machine.folder, "toy", "1.0")
    uv = [BIN / "uv", "-q", "--cache-dir", machine.cache / "uv/cache"]
    subprocess.run([*uv, "venv", "--no-project", "--python", BIN / "python", environment], check=True)
    subprocess.run([*uv, "pip", "install", "--no-index", "--python", environment, wheel], check=True)
    (module,) = environment.glob("lib/*/site-packages/toy.py")
    assert module.stat().st_dev == machine.mount.stat().st_dev and module.stat().st_nlink == 2

    disks.move_stack_to_root()
    machine.unmount()
    subprocess.run([environment / "bin/python", "-c", "import toy"], check=True)
    assert subprocess.run(["grep", "-rF", machine.mount, machine.cache]).returncode == 1
    assert disks.place_stack() == "" and not any(path.is_symlink() for path in machine.cache.iterdir())


def test_after_a_reboot_the_disk_keeps_its_files_and_after_a_stop_it_is_made_anew(machine):
    path = machine.add(INSTANCE_STORE, b"an unwritten block may hold anything")
    disks.place_stack()
    (kept := machine.cache / "environments/kept").touch()
    machine.unmount()
    machine.disks[0] |= {"fstype": "ext4", "label": "trainrig-local"}
    disks.place_stack()
    assert kept.exists()

    machine.unmount()
    path.unlink()
    machine.disks.clear()
    machine.add()
    disks.place_stack()
    assert list(kept.parent.iterdir()) == [] and kept.parent.stat().st_dev == machine.mount.stat().st_dev
    (line,) = (machine.folder / "fstab").read_text().strip().splitlines()
    assert line.split()[:2] == ["LABEL=trainrig-local", str(machine.mount)] and "nofail" in line


def test_no_disk_that_holds_anything_is_written_to(machine):
    unlisted = machine.add(INSTANCE_STORE)
    subprocess.run(["mkfs.ext4", "-q", unlisted], check=True)
    held = [
        unlisted,
        machine.add(content=bytes(5 << 20) + b"raw data"),
        machine.add(pttype="gpt"),
        machine.add(INSTANCE_STORE, fstype="LVM2_member"),
        machine.add(mountpoint=str(machine.folder)),
        machine.add("Amazon Elastic Block Store"),
    ]
    before = [path.stat().st_mtime_ns for path in held]
    assert (disks.place_stack(), disks.local_disk()) == ("", None)
    assert [path.stat().st_mtime_ns for path in held] == before and not machine.cache.exists()


def test_the_mount_that_awss_image_makes_is_waited_for(machine, monkeypatch):
    path, theirs = machine.add(INSTANCE_STORE), machine.folder / "dlami"
    theirs.mkdir()
    monkeypatch.setattr(disks, "_image_mounts_it", lambda: True)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100 << 30))
    mounted = {"fstype": "LVM2_member", "children": [{"mountpoint": str(theirs)}]}
    clock = SimpleNamespace(monotonic=lambda: 0, sleep=lambda _: machine.disks[0].update(mounted))
    monkeypatch.setattr(disks, "time", clock)
    disks.place_stack()
    assert (machine.cache / "environments").resolve().is_relative_to(theirs) and path.stat().st_blocks == 0


def test_a_disk_that_cannot_be_mounted_leaves_the_root_disk(machine):
    machine.add(fstype="ext4", label="trainrig-local")
    assert "packages go on the root disk" in disks.place_stack()
    assert disks.local_disk() is None and not machine.cache.exists()


def test_data_that_barely_fits_waits_for_what_set_up_leaves(tmp_path, monkeypatch):
    monkeypatch.setattr(paths, "SETUP_LOCK", str(tmp_path / "lock"))
    usage, lock = SimpleNamespace(free=100 << 30), take_lock(paths.SETUP_LOCK)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert disks.free_bytes("disk", 50 << 30) == 100 << 30

    def end_set_up():
        usage.free = 92 << 30
        os.close(lock)

    threading.Timer(0.05, end_set_up).start()
    assert disks.free_bytes("disk", 95 << 30) == 92 << 30


@pytest.mark.parametrize(
    ("rented", "machine_id", "user_space", "is_asked"),
    [(True, "i-1", False, True), (False, None, False, False), (True, "i-1", True, False)],
    ids=["rented", "the user's own", "rehearsed"],
)
def test_only_a_rented_machine_is_asked_to_use_its_disk(rented, machine_id, user_space, is_asked):
    calls = []

    class Session:
        host, call = SimpleNamespace(machine_id=machine_id, user_space=user_space), calls.append

    stack = SimpleNamespace(steps=[SimpleNamespace(name="python")])
    use_local_disks(SimpleNamespace(target=SimpleNamespace(rented=rented)), {Session(): stack})
    assert calls == [disks.place_stack] * is_asked
