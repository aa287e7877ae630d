"""Finding out whether a job's trouble comes from its GPUs or from a lack of memory."""

from __future__ import annotations

import re
import subprocess
import time
from contextlib import suppress

from . import gpus
from .records import read_text

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

_XID = r"(?i)NVRM: Xid \(PCI:([0-9a-f:]+)[^)]*\): (\d+),"
_OF_THE_MACHINE = {46, 48, 62, 64, 74, 79, 95, 109, 110, 119, 120, 140, 143}
"""NVIDIA's catalogue asks for a reset, a reboot or a repair after these."""
_OF_THE_JOB = {13, 31, 94}
_GPU_MEMORY = (
    rb"CUDA out of memory|CUDA_ERROR_OUT_OF_MEMORY|CUDA error: out of memory|memory space hbm"
    rb"|RESOURCE_EXHAUSTED: Out of memory|OOM when allocating .*(?:GPU|TPU)"
)
_HOST_MEMORY = (
    rb"(?m)^[\w.]*MemoryError\b|OOM when allocating .*CPU|std::bad_alloc"
    rb"|DefaultCPUAllocator: (?:can't|not enough)"
)
_RECENT_SECONDS = 30


class Faults:
    """Create it before the job starts, since only what is new since then is the job's."""

    def __init__(self, env: Mapping[str, str], may_sudo: bool) -> None:
        self._env, self._may_sudo = env, may_sudo
        self._buses = gpus.bus_ids(env)
        self._old = set(self._xid_lines()) if self._buses else set()
        self._missing = 0
        self._kills, self._killed_at = _oom_kills(), 0.0

    @property
    def has_cards(self) -> bool:
        return bool(self._buses)

    def of_the_machine(self, is_last_look: bool = False) -> str:
        """Describes a fault that no restart would mend, if there is one."""
        self._count_kills()
        if codes := [code for code in self._xids() if code in _OF_THE_MACHINE]:
            return f"the GPU reported Xid {codes[0]}, which NVIDIA counts as a fault of the machine"
        for _ in range(1 + is_last_look) if self._buses else ():
            # One missing answer may come from a driver that is busy.
            self._missing = 0 if set(self._buses) <= set(gpus.bus_ids({})) else self._missing + 1
        return "a GPU has vanished from the machine" if self._missing > 1 else ""

    def cause_of_failure(self, last_output: bytes) -> tuple[str, str] | None:
        """Returns the kind of event and its text, if the cause is known."""
        self._count_kills()
        if re.search(_GPU_MEMORY, last_output):
            return "memory", "the GPU ran out of memory. Use a smaller batch, or a card with more memory"
        if time.time() - self._killed_at < _RECENT_SECONDS or re.search(_HOST_MEMORY, last_output):
            remedy = "Hold less data or fewer workers in memory, or use a machine with more"
            return "memory", f"the host ran out of memory. {remedy}"
        if codes := [code for code in self._xids() if code in _OF_THE_JOB]:
            return "fault", f"the GPU reported Xid {codes[0]}, which usually comes from the job itself"
        return None

    def _count_kills(self) -> None:
        if (kills := _oom_kills()) > self._kills:
            self._kills, self._killed_at = kills, time.time()

    def _xids(self) -> list[int]:
        found = (
            (re.search(_XID, line) for line in self._xid_lines() if line not in self._old)
            if self._buses
            else ()
        )
        return [int(xid[2]) for xid in found if xid and xid[1].lower() in self._buses]

    def _xid_lines(self) -> list[str]:
        """Ubuntu lets only root read the kernel's log, and the members of `adm` its journal."""
        journal = ["journalctl", "--dmesg", "--quiet", "--no-pager", "--output=short-monotonic"]
        for command in (["dmesg"], ["sudo", "-n", "dmesg"] if self._may_sudo else journal):
            with suppress(OSError, subprocess.SubprocessError):
                log = subprocess.run(
                    command, stdin=subprocess.DEVNULL, capture_output=True, check=True, timeout=20
                )
                return [
                    line for line in log.stdout.decode(errors="replace").splitlines() if "NVRM: Xid" in line
                ]
        return []


def _oom_kills() -> int:
    found = re.search(r"^oom_kill (\d+)", read_text("/proc/vmstat"), re.M)
    return int(found[1]) if found else 0
