"""Runs one command of a job: copies its output, signals it, and ends its child processes."""

from __future__ import annotations

import os
import signal
import time

from . import processes
from .environment import next_output, spawn, spawn_failure
from .masking import Mask

TYPE_CHECKING = False
if TYPE_CHECKING:
    import subprocess
    from collections.abc import Callable

    from ..snapshots.supervise import Results
    from .peers import Peers
    from .protocol import HostJob, StopRequest

TICK = 0.1
STRAGGLER_SECONDS = 3.0
TERMINATED = 143
_DRAIN_SECONDS = 1.0
_LONGEST_DELAY = 20.0
"""SIGTERM waits for a save that is under way for this long, or for a third of the job's time to save."""
_KEPT_OUTPUT = 1 << 16


def write_log(data: bytes) -> None:
    """A detached task's standard error is its log. A full disk must not end the job."""
    try:
        while data:
            data = data[os.write(2, data) :]
    except OSError:
        return


class Command:
    def __init__(
        self,
        job: HostJob,
        folder: str,
        results: Results,
        peers: Peers | None,
        stop_request: Callable[[], StopRequest | None],
    ) -> None:
        self._job, self._folder, self._results, self._stop_request = job, folder, results, stop_request
        self._peers = peers
        self._mask = Mask(job.secrets.values())
        self.stop: StopRequest | None = None
        self.on_output: Callable[[bytes], None] = lambda _: None
        self.on_failure: Callable[[], None] = lambda: None
        self.last_output = b""
        self.signalled_at = 0.0
        """When a shutdown signalled the job ahead of us."""
        self.is_signalled = self.is_killed = self.died_of_signal = False
        self._asked_at = self._checked_at = 0.0
        self._group: int | None = None
        self._has_left_none = False
        """The command and all that it started have ended, so the processes need no further listing."""
        self._spared: dict[int, float] = {}

    def pids(self) -> set[int]:
        return set() if self._has_left_none else processes.process_tree(self._folder, self._group)

    def run(self, words: list[str], env: dict[str, str], cwd: str) -> int:
        try:
            with processes.marking_children(self._folder):
                process = self._spawn(words, env, cwd)
        except OSError as error:
            code, message = spawn_failure(words, error)
            write_log(self._mask.whole(os.fsencode(message)))
            return code
        self._group = process.pid
        while process.poll() is None:
            self._copy_output(process)
            self.check()
        self.died_of_signal = process.returncode == -signal.SIGTERM
        if process.returncode and not self.died_of_signal:
            self._results.recorder().note_failure()
        self._await_stragglers(process)
        # torchrun waits for its workers to save, and then exits with 1.
        self.died_of_signal |= self.is_signalled and b"got signal: 15" in self.last_output
        return processes.exit_code(process.returncode)

    def await_stop(self) -> None:
        """Waits on a host whose processes the first host's mpirun starts, and reports on."""
        while not (self.stop and self.is_signalled):
            time.sleep(TICK)
            self.check()
        processes.kill_process_tree(self._folder, None, self.stop.kill_at - time.time())

    def check(self, at_once: bool = False) -> None:
        """Acts on a stop request."""
        if (now := time.time()) - self._checked_at < TICK and not at_once:
            return
        self._checked_at, self.stop = now, self._stop_request()
        if not self.stop:
            return
        self._asked_at = self._asked_at or now
        if not self.is_signalled:
            delay = 0 if self.signalled_at else min(_LONGEST_DELAY, (self.stop.kill_at - self._asked_at) / 3)
            may_wait = now < self._asked_at + delay and bool(self.pids())
            if not (may_wait and self._awaits_first_host(self.stop)):
                self.is_signalled = self._results.recorder().signal(
                    self._terminate, may_wait, self.signalled_at
                )
            if self.is_signalled and self._peers and not self._job.rank and self.stop.reason != "peer":
                self._peers.say("signal", 0)
        elif now >= self.stop.kill_at and (pids := self.pids()):
            self.is_killed = True
            processes.send(pids, signal.SIGKILL)
        elif self._spared:
            self._terminate_spared()

    def _awaits_first_host(self, stop: StopRequest) -> bool:
        """Only the first host knows whether any rank is saving, and a save may need them all."""
        if not (self._peers and self._job.rank) or stop.reason == "peer":
            return False
        return not (self._peers.count("signal") or self._peers.is_cut_off())

    def _spawn(self, words: list[str], env: dict[str, str], cwd: str) -> subprocess.Popen[bytes]:
        if terminal := self._job.terminal:
            from .terminal import spawn_on_terminal

            return spawn_on_terminal(words, env, cwd, self._folder, terminal)
        return spawn(words, env, cwd)

    def _await_stragglers(self, process: subprocess.Popen[bytes]) -> None:
        """Under a shell wrapper, the program that is saving a checkpoint outlives the one that we started."""
        if self.signalled_at:
            self.check(at_once=True)
        if not self.stop and process.returncode:
            self.on_failure()
        stragglers = self.pids()
        if not self.stop:
            processes.send(stragglers, signal.SIGTERM)
        kill_at = time.time() + STRAGGLER_SECONDS
        while stragglers and time.time() < (self.stop.kill_at if self.stop else kill_at):
            self._copy_output(process)
            if self.stop:
                self.check()
            stragglers = self.pids()
        self._has_left_none = not stragglers
        if stragglers:
            self.is_killed = self.stop is not None
            processes.kill_process_tree(self._folder, process.pid, grace=0)
        while data := next_output(process, 0):
            self._take(data)
        write_log(self._mask.feed(b""))

    def _copy_output(self, process: subprocess.Popen[bytes]) -> None:
        data = next_output(process, TICK)
        if data:
            self._take(data)
        elif data == b"":
            time.sleep(0.002 if process.returncode is None else 0.02)

    def _take(self, data: bytes) -> None:
        write_log(self._mask.feed(data))
        self.last_output = (self.last_output + data)[-_KEPT_OUTPUT:]
        self.on_output(data)

    def _terminate(self) -> None:
        """Without its `tee`, a job would die of a broken pipe before it had saved. So that is spared."""
        targets = self._sigterm_targets()
        self._spared = dict.fromkeys(processes.fed_by_others(targets), time.time())
        processes.terminate_paused(targets - self._spared.keys())

    def _terminate_spared(self) -> None:
        """Ends those that go on although their input has ended."""
        pids, now = self.pids(), time.time()
        fed = processes.fed_by_others(pids)
        fed_at = {pid: now if pid in fed else at for pid, at in self._spared.items() if pid in pids}
        self._spared = {pid: at for pid, at in fed_at.items() if now - at < _DRAIN_SECONDS}
        processes.send(fed_at.keys() - self._spared.keys(), signal.SIGTERM)

    def _sigterm_targets(self) -> set[int]:
        """mpirun would follow a SIGTERM with SIGKILL within a second, so only its ranks get ours."""
        pids = self.pids()
        if not self._job.mpi:
            return pids
        ranks = pids & processes.with_variable("TRAINRIG_MPI_RANK=1")
        return ranks or (pids if self._job.rank == 0 else set())
