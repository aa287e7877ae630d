"""Finding and ending the processes that a job or step started, and no others."""

from __future__ import annotations

import os
import resource
import signal
import sys
import time
from contextlib import contextmanager, suppress

from . import paths
from .records import list_folder, read_text

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

MARK = "TRAINRIG_TASK"
_RLIMIT_LOCKS = 10
_EXITING = 0x4  # PF_EXITING.
_KERNEL_THREAD = 0x00200000  # PF_KTHREAD. Most of a large machine's processes are these.


def _read(pid: int, name: str) -> bytes:
    """Nothing for a process that is gone or not ours. Every process is read, so this spares a file object."""
    content = b""
    try:
        descriptor = os.open(f"/proc/{pid}/{name}", os.O_RDONLY)
        try:
            while block := os.read(descriptor, 1 << 16):
                content += block
        finally:
            os.close(descriptor)
    except OSError:
        return b""
    return content


def environment_of(pid: int) -> list[bytes]:
    return content.split(b"\0") if (content := _read(pid, "environ")) else []


def is_ours(pid: int) -> bool:
    """Tells whether the process is an agent, or one of the helpers that an agent starts."""
    words = os.fsdecode(_read(pid, "cmdline")).rstrip("\0").split("\0")
    is_helper = any(word.startswith(paths.ROOT) and word.endswith("/entry.py") for word in words)
    return is_helper or words[-1].endswith("agent.serve")


def other_pids() -> list[int]:
    return [int(name) for name in list_folder("/proc") if name.isdigit() and int(name) != os.getpid()]


def _table() -> dict[int, tuple[int, int]]:
    """Parent and group of each live process."""
    if not os.path.isdir("/proc/self"):
        import subprocess

        rows = map(str.split, subprocess.getoutput("ps -A -o pid= -o ppid= -o pgid= -o stat=").splitlines())
        return {int(pid): (int(up), int(group)) for pid, up, group, state in rows if state[0] != "Z"}
    table = {}
    for pid in other_pids():
        if fields := _read(pid, "stat").rpartition(b")")[2].split(maxsplit=7):
            state, parent, group, _, _, _, flags, _ = fields
            if state != b"Z" and not int(flags) & _KERNEL_THREAD:
                table[pid] = (int(parent), int(group))
    return table


def with_variable(entry: str) -> set[int]:
    wanted = os.fsencode(entry)
    return {pid for pid in other_pids() if wanted in environment_of(pid)}


@contextmanager
def marking_children(mark: str) -> Iterator[None]:
    """Marks the processes that this block starts, and all their descendants, for `process_tree`.

    The mark is a value of RLIMIT_LOCKS, which Linux passes on to every child and does not enforce. Unlike a
    variable, a group or a parent, it survives `env -i`, `setsid`, a double fork and the supervisor's death.
    """
    if sys.platform != "linux":
        yield
        return
    soft, hard = resource.getrlimit(_RLIMIT_LOCKS)
    with suppress(ValueError):  # An administrator has lowered the hard limit.
        resource.setrlimit(_RLIMIT_LOCKS, (_limit_for(mark), hard))
    try:
        yield
    finally:
        resource.setrlimit(_RLIMIT_LOCKS, (soft, hard))


def _limit_for(mark: str) -> int:
    """The mark modulo a large prime."""
    return int.from_bytes(os.fsencode(mark), "big") % 4_111_111_111_111_111_139 + (1 << 32)


def _limit_of(pid: int) -> int | None:
    if sys.platform == "linux":
        with suppress(OSError):
            return resource.prlimit(pid, _RLIMIT_LOCKS)[0]
    return None


def process_tree(mark: str, group: int | None) -> set[int]:
    """The process group, those that left it but carry the mark, and all their descendants."""
    table, entry, limit = _table(), os.fsencode(f"{MARK}={mark}"), _limit_for(mark)
    found = {
        pid
        for pid, (_, its) in table.items()
        if its == group or _limit_of(pid) == limit or entry in environment_of(pid)
    }
    while children := {pid for pid, (parent, _) in table.items() if parent in found} - found:
        found |= children
    return found


def send(pids: set[int], number: int) -> None:
    for pid in pids:
        try:
            os.kill(pid, number)
        except (ProcessLookupError, PermissionError):
            continue


def terminate_paused(pids: set[int]) -> None:
    """Sends SIGTERM to each main thread that takes it, as the kernel does for a process that runs.

    In a paused one, any thread may take it, and then a Python main thread that sleeps or waits is not woken.
    """
    try:
        import ctypes

        tgkill = ctypes.CDLL(None).tgkill
    except (ImportError, AttributeError):
        send(pids, signal.SIGTERM)
        return
    for pid in pids:
        if _has_sigterm(pid, "SigBlk") or not are_alive({pid}) or tgkill(pid, pid, signal.SIGTERM):
            send({pid}, signal.SIGTERM)


def kill_process_tree(mark: str, group: int | None, grace: float) -> None:
    """Wait up to `grace` seconds for the processes to exit, then kill what remains."""
    kill_at = time.monotonic() + grace
    while (pids := process_tree(mark, group)) and time.monotonic() < kill_at + 5:
        if time.monotonic() >= kill_at:
            send(pids, signal.SIGKILL)
        time.sleep(0.05)


def files_being_written(root: str, pids: set[int]) -> dict[str, bool]:
    """Files below `root` that these processes hold open for writing, and whether they can only append."""
    prefix = os.path.realpath(root) + "/"
    writing: dict[str, bool] = {}
    for pid in pids:
        for descriptor, target, writes in _descriptors(pid):
            if writes and target.startswith(prefix):
                flags = _field(f"/proc/{pid}/fdinfo/{descriptor}", "flags")
                path = target[len(prefix) :]
                writing[path] = writing.get(path, True) and bool(int(flags or "0", 8) & os.O_APPEND)
    return writing


def are_alive(pids: set[int]) -> bool:
    """A process that is exiting has closed its files before it is gone, so it does not count."""
    return all((stat := _stat(pid)) and stat[0] != "Z" and not int(stat[6]) & _EXITING for pid in pids)


def cpu_seconds(pids: set[int]) -> float:
    """Returns the CPU time of these processes, with that of the children that they have waited for."""
    return sum(int(ticks) for pid in pids for ticks in _stat(pid)[11:15]) / os.sysconf("SC_CLK_TCK")


def is_python(pid: int) -> bool:
    try:
        return "python" in os.path.basename(os.readlink(f"/proc/{pid}/exe"))
    except OSError:
        return False


def files_mapped(root: str, pids: set[int]) -> set[str]:
    """Returns the files below `root` that these processes can change through memory."""
    prefix, mapped = os.fsencode(os.path.realpath(root)) + b"/", set()
    for maps in (_read(pid, "maps") for pid in pids):
        for fields in (line.split(maxsplit=5) for line in maps.splitlines()) if prefix in maps else ():
            if fields[1][1::2] == b"ws" and fields[-1].startswith(prefix):
                mapped.add(os.fsdecode(fields[-1][len(prefix) :]))
    return mapped


def fed_by_others(pids: set[int]) -> set[int]:
    """The later stages of a pipeline that SIGTERM would kill outright, such as `tee`."""
    pipes = {
        pid: {d: target for d, target, _ in _descriptors(pid) if target.startswith("pipe:")} for pid in pids
    }
    return {
        pid
        for pid, own in pipes.items()
        if "0" in own
        and any(own["0"] in (its.get("1"), its.get("2")) for other, its in pipes.items() if other != pid)
        and not _has_sigterm(pid, "SigCgt")
    }


class Paused:
    """Stops processes for the length of a `with` block. Not those on a terminal: a shell would notice."""

    def __init__(self, pids: set[int]) -> None:
        self._pids = {pid for pid in pids if (state := _stat(pid)) and state[0] != "T" and state[4] == "0"}

    def __enter__(self) -> None:
        send(self._pids, signal.SIGSTOP)
        give_up = time.monotonic() + 0.5
        while time.monotonic() < give_up and any(_stat(pid)[:1] in (["R"], ["S"]) for pid in self._pids):
            time.sleep(0.001)

    def __exit__(self, *_: object) -> None:
        send(self._pids, signal.SIGCONT)


def _stat(pid: int) -> list[str]:
    """State, parent, group, session, terminal and more."""
    return read_text(f"/proc/{pid}/stat").rpartition(")")[2].split()


def _field(file: str, name: str) -> str:
    return f"\n{read_text(file)}".partition(f"\n{name}:")[2].partition("\n")[0].strip()


def _has_sigterm(pid: int, mask: str) -> bool:
    """Tells whether SIGTERM is in one of the process's signal masks: SigBlk (blocked) or SigCgt (caught)."""
    return bool(int(_field(f"/proc/{pid}/status", mask) or "0", 16) >> (signal.SIGTERM - 1) & 1)


def _descriptors(pid: int) -> list[tuple[str, str, bool]]:
    """Number, target, and whether it is open for writing, which the link's own mode tells."""
    found = []
    for descriptor in list_folder(f"/proc/{pid}/fd"):
        try:
            link = f"/proc/{pid}/fd/{descriptor}"
            found.append((descriptor, os.readlink(link), bool(os.lstat(link).st_mode & 0o200)))
        except OSError:
            continue
    return found


def exit_code(returncode: int) -> int:
    """As a shell reports it: 128 plus the number of a fatal signal."""
    return returncode if returncode >= 0 else 128 - returncode
