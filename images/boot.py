"""The user data of a rented machine: its login, its first host key and its deadline."""

from __future__ import annotations

import json

from trainrig.images.rendering import render
from trainrig.inventories.boot import BootRequest


def render_boot(request: BootRequest) -> str:
    """A cloud-config where a host key must be in place before sshd starts, and else a plain script."""
    script = boot_script(request)
    if request.host_key is None:
        return script
    config = {
        "ssh_deletekeys": True,
        "ssh_keys": {"ed25519_private": request.host_key, "ed25519_public": request.host_key_public},
        "ssh_pwauth": False,
        "disable_root": request.user != "root",
        "bootcmd": [["bash", "-c", script]],
    }
    # JSON is YAML, and has one way to quote.
    return f"#cloud-config\n{json.dumps(config, indent=1)}\n"


def boot_script(request: BootRequest) -> str:
    return render("boot/boot.sh.j2", request=request)
