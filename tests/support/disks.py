"""Small file systems of a real kind. Mounting them takes root, so without it the test is skipped."""

import os
import shutil
import subprocess

import pytest

from trainrig.remote.agent import overflow


@pytest.fixture
def mount(tmp_path):
    mounted = []

    def mount(folder, kind, megabytes):
        folder.mkdir(parents=True, exist_ok=True)
        if os.geteuid() or not shutil.which(f"mkfs.{kind}" if kind != "tmpfs" else "mount"):
            pytest.skip(f"needs root and {kind}")
        source = ["-t", "tmpfs", "-o", f"size={megabytes}m,nr_inodes=2000", "tmpfs"]
        if kind != "tmpfs":
            with open(image := tmp_path / f"disk-{len(mounted)}", "wb") as file:
                file.truncate(megabytes << 20)
            subprocess.run([f"mkfs.{kind}", "-q", image], check=True)
            source = ["-o", "loop", image]
        if subprocess.run(["mount", *source, folder]).returncode:
            pytest.skip(f"cannot mount {kind}")
        mounted.append(folder)

    yield mount
    for folder in mounted:
        subprocess.run(["umount", "--lazy", folder], check=True)
    overflow.discard(str(tmp_path))
