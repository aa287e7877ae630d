"""Bare Ubuntu root file systems, built once and kept in the user's cache folder."""

import os
import shutil
import subprocess
from pathlib import Path

import platformdirs

from trainrig.inventories.files import file_lock

CACHE = Path(os.environ.get("TRAINRIG_TEST_CACHE") or platformdirs.user_cache_dir("trainrig-tests"))
# Over HTTPS, because Debian has no copy of Ubuntu's signing keys for debootstrap to check.
MIRROR = os.environ.get("TRAINRIG_TEST_UBUNTU_MIRROR", "https://archive.ubuntu.com/ubuntu")
CODENAMES = {"22.04": "jammy", "24.04": "noble"}
PACKAGES = "openssh-server,sudo,python3,ca-certificates,iproute2"

FIRST_USER = """
useradd --create-home --shell /bin/bash --password '*' ubuntu
echo 'ubuntu ALL=(ALL) NOPASSWD:ALL' >/etc/sudoers.d/ubuntu
printf '#!/bin/sh\\nexit 101\\n' >/usr/sbin/policy-rc.d
chmod +x /usr/sbin/policy-rc.d
rm -f /etc/ssh/ssh_host_* /etc/resolv.conf /var/cache/apt/archives/*.deb
"""


def bare_ubuntu(release):
    root = CACHE / "ubuntu" / release
    root.parent.mkdir(parents=True, exist_ok=True)
    with file_lock(root.with_name(f"{release}.lock")):
        return root if root.exists() else _bootstrap(release, root)


def _bootstrap(release, root):
    partial = root.with_name(f"{release}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    # All of Ubuntu's releases share this script, and an older debootstrap lacks their newer names.
    script = "/usr/share/debootstrap/scripts/gutsy"
    options = ["--variant=minbase", f"--include={PACKAGES}"]
    bootstrap = ["debootstrap", *options, CODENAMES[release], partial, MIRROR, script]
    subprocess.run(["unshare", "--mount", *bootstrap], check=True)
    subprocess.run(["chroot", partial, "/bin/sh", "-ec", FIRST_USER], check=True)
    return partial.rename(root)


def apt_sources(release):
    suites = [f"{CODENAMES[release]}{pocket}" for pocket in ("", "-updates", "-security")]
    return "".join(f"deb {MIRROR} {suite} main restricted universe\n" for suite in suites)
