"""A user's project, with our commands run in it as real processes."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import textwrap
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.rehearsal import eventually
from trainrig.provision import ledger
from trainrig.provision.loopback.hosts import shared_cache, stop_host
from trainrig.remote.agent.records import is_locked

BIN = Path(sys.executable).parent
NO_STACK = {"tensorflow": "none"}
WAITS = (
    "import os, time; print('started', flush=True)\nwhile not os.path.exists({gate!r}): time.sleep(0.05)\n"
)


class Command:
    def __init__(self, words, cwd, env, stdin):
        self._out, self._err = tempfile.TemporaryFile(), tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            list(map(str, words)),
            cwd=cwd,
            env=env,
            stdin=stdin,
            stdout=self._out,
            stderr=self._err,
            start_new_session=True,
            # A test runner in the background ignores SIGINT, and its children would too.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )

    @property
    def stdout(self):
        return _content(self._out)

    @property
    def text(self):
        return self.stdout + _content(self._err)

    @property
    def json(self):
        return json.loads(self.stdout)

    def shows(self, text, times=1, seconds=120):
        with suppress(AssertionError):
            eventually(lambda: self.process.poll() is not None or self.text.count(text) >= times, seconds)
        assert self.text.count(text) >= times, self.text
        return self

    def ends(self, code=0, seconds=240):
        try:
            found = self.process.wait(seconds)
        except subprocess.TimeoutExpired:
            pytest.fail(f"still running:\n{self.text}")
        assert code in (found, None), f"exit code {found}:\n{self.text}"
        assert "--debug to see" not in self.text, self.text
        return self

    def signal(self, number):
        self.process.send_signal(number)
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()


def _content(file):
    return os.pread(file.fileno(), 1 << 28, 0).decode(errors="replace")


class Rig:
    def __init__(self, folder):
        self.folder, self.project, self.home = folder, folder / "my project", folder / "home"
        self.state, self.gate = folder / "state", folder / "gate"
        (self.home / ".ssh").mkdir(parents=True)
        self.write("fabfile.py", "from trainrig.tasks import ns\n")
        self.env = {"HOME": self.home, "TRAINRIG_HOME": self.state, "TRAINRIG_CACHE": folder / "cache"}
        self._commands = []

    def share_installed_stacks(self):
        """For tests that need TensorFlow on a host, which is installed once for all of them."""
        self.env["TRAINRIG_CACHE"] = shared_cache()

    def write(self, name, text):
        path = self.project / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def inventory(self, provider="local", file=None, **sections):
        text = json.dumps({"provider": provider, "stack": NO_STACK, **sections}, indent=1)
        return self.write(f"inventories/{file or provider}.yaml", text)

    def waiting_job(self, then=""):
        """A job that prints 'started', and does the rest once the gate is opened."""
        self.write("job.py", WAITS.format(gate=str(self.gate)) + textwrap.dedent(then))
        return "--", "python", "job.py"

    def start(self, *words, program="fab", cwd=None, env=None, stdin=subprocess.DEVNULL):
        merged = {**os.environ, **self.env, **(env or {})}
        merged = {name: str(value) for name, value in merged.items() if not name.startswith("MAKE")}
        executable = BIN / program if (BIN / program).exists() else program
        self._commands.append(Command([executable, *words], cwd or self.project, merged, stdin))
        return self._commands[-1]

    def __call__(self, *words, code=0, **options):
        return self.start(*words, **options).ends(code)

    def at_terminal(self, *words, answer):
        ours, theirs = os.openpty()
        os.write(ours, f"{answer}\n".encode())
        try:
            return self(*words, code=None, stdin=theirs)
        finally:
            os.close(ours)
            os.close(theirs)

    @property
    def latest(self):
        return self.project / "runs/latest"

    @property
    def record(self):
        return json.loads((self.latest / "run.json").read_text())

    def log(self, host="host-0"):
        return (self.latest / f"logs/{host}.log").read_text()

    def clusters(self):
        paths = self.state.glob("clusters/*/cluster.json")
        return [cluster for path in paths if (cluster := ledger.read_record(path))]

    def local_hosts(self):
        return sorted(path.parent for path in self.state.glob("local/*/server.json"))

    def await_end_on_host(self, home):
        """Waits until the latest run's supervisor has ended, without fetching anything."""
        (attempt,) = home.glob(f".trainrig/hosts/*/runs/{self.record['id']}/attempt-1")
        eventually(lambda: (attempt / "end.json").exists() and not is_locked(f"{attempt}/alive"), 60)

    def close(self):
        for command in self._commands:
            command.kill()
        for folder in self.local_hosts():
            stop_host(folder)


@pytest.fixture
def rig(tmp_path):
    rig = Rig(tmp_path)
    yield rig
    rig.close()
