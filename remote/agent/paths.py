"""Where things are on a host."""

from __future__ import annotations

import os
import sys

ROOT = os.path.expanduser("~/.trainrig")
CACHE = os.environ.get("TRAINRIG_CACHE") or f"{ROOT}/cache"
DEADLINE = f"{ROOT}/deadline"
CLOUD = f"{ROOT}/cloud"

SSH_ADDRESS, SSH_PORT = (os.environ.get("SSH_CONNECTION") or "- - 127.0.0.1 22").split()[2:4]
# Machines may share a home folder. Macs do not, and a Mac's name changes with its network.
_MACHINE = "mac" if sys.platform == "darwin" else os.uname().nodename
# A loopback host has a home of its own, and a new port each time that it starts.
_NAME = "loopback" if "TRAINRIG_LOOPBACK_HOST" in os.environ else f"{_MACHINE}-{SSH_PORT}"
HOST = f"{ROOT}/hosts/{_NAME}"
RUNS = f"{HOST}/runs"
FAULT = f"{HOST}/fault.json"
JOB_LOCK = f"{HOST}/job.lock"
SETUP_LOCK = f"{CACHE}/setup.lock"
TRANSFER_LOCK = f"{HOST}/transfer.lock"
IDLE = f"{HOST}/idle.json"
LATEST_JOB = f"{HOST}/job.json"

ENTRY = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + "/entry.py"


def attempt_folder(run: str, attempt: int) -> str:
    return f"{RUNS}/{run}/attempt-{attempt}"


def about_code(run: str) -> str:
    return f"{HOST}/code/{run}.json"


def port_lock(port: int) -> str:
    return f"{HOST}/ports/{port}"


def locate(name: str) -> str:
    """The folder that the laptop calls `name`."""
    top, _, rest = name.partition("/")
    return f"{CACHE}/{rest}" if top == "cache" else f"{HOST}/{name}"
