"""Jobs under the real supervisor, with this computer's copy of them, and no SSH in between."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.rehearsal import eventually
from trainrig.remote.agent import paths, processes, tasks
from trainrig.remote.agent.protocol import SIZE_LIMIT, HostJob, Storage, UploadOutput
from trainrig.remote.agent.records import write_record
from trainrig.remote.agent.wire import dumps, encode, loads
from trainrig.remote.buckets import upload
from trainrig.remote.errors import Unreachable
from trainrig.remote.sync.snapshots import SnapshotCopy

SUPERVISE = """
import sys
from trainrig.remote.agent import paths, protocol, run_code, supervisor, tasks, turn, wire
paths.RUNS, job = sys.argv[1], wire.loads(sys.argv[2])
folder = paths.attempt_folder(job.run, job.attempt)
paths.JOB_LOCK, run = f"{folder}/job.lock", f"{paths.RUNS}/{job.run}"
paths.HOST = f"{run}/pushed"
code = run_code.RunCode(job.project, run)
tasks.start(folder, supervisor.Supervisor(job, run, folder, None, turn.Turn(job, folder, False), code).run)
"""


class Link:
    """Stands in for a session. It can be slow, and it can be cut."""

    host = SimpleNamespace(name="host")

    def __init__(self):
        self.bytes_passed, self.bytes_a_second, self.cut_at = 0, float("inf"), float("inf")

    def call(self, function, *args, **kwargs):
        self._carry(len(dumps([args, kwargs])))
        self._carry(len(reply := dumps(function(*args, **kwargs))))
        return loads(reply)

    call_once = call

    def retry(self, attempt):
        return attempt()

    def download(self, consume, function, *args):
        def send(header, block=b""):
            self._carry(len(encode(header, block)))
            consume([(header, block)])

        return function(SimpleNamespace(send=send), *args)

    def _carry(self, count):
        time.sleep(count / self.bytes_a_second)
        self.bytes_passed += count
        if self.bytes_passed > self.cut_at:
            raise Unreachable("cut")


class Run:
    def __init__(self, folder, name):
        self.name, self.attempt, self.link = name, 0, Link()
        self.there, self.here = Path(paths.RUNS, name), folder / name
        self.output, self.work = self.here / "output", self.here / "work"
        self.here.mkdir()
        self.copy = self.new_copy()

    def new_copy(self):
        return SnapshotCopy(self.output, self.work, self.here / "notes")

    @property
    def folder(self):
        return paths.attempt_folder(self.name, self.attempt)

    @property
    def task(self):
        return f"runs/{self.name}/attempt-{self.attempt}"

    @property
    def log(self):
        return Path(self.folder, "log").read_text()

    def start(self, command, project=None, **settings):
        """A string is a shell script, which may `await NAME` until the test calls `allow`."""
        self.attempt += 1
        if isinstance(command, str):
            wait = f'await() {{ echo "at $1"; until [ -e "{self.here}/$1" ]; do sleep 0.05; done; }}\n'
            command = ["bash", "-c", wait + command]
        subprocess.run(["rm", "-rf", pushed := self.there / "pushed/p/copy"], check=True)
        for folder in (pushed, self.there / "output"):
            folder.mkdir(parents=True, exist_ok=True)
        for name, text in (project or {}).items():
            (pushed / name).write_text(text)
        job = HostJob(
            self.name, self.attempt, "p", list(map(str, command)), 0, "host", {}, {}, False, 5, 5, **settings
        )
        write_record(f"{self.folder}/job.json", {"attempt": self.attempt})
        root = Path(__file__).parents[2]
        subprocess.run([sys.executable, "-S", "-c", SUPERVISE, paths.RUNS, dumps(job)], check=True, cwd=root)
        return self

    def reaches(self, name):
        eventually(lambda: f"at {name}\n" in self.log)

    def allow(self, name):
        (self.here / name).touch()

    def update(self):
        self.copy.update(self.link, self.task, SIZE_LIMIT)
        return self.files()

    def files(self):
        found = [path for root in (self.output, self.work) for path in root.rglob("*") if path.is_file()]
        return {str(path.relative_to(self.here)): path.read_bytes() for path in found}

    def await_snapshot(self, path, content):
        def has_it():
            return self.update().get(path) == content and not self.copy.index.files[path].get("loose")

        eventually(has_it)

    def stop(self, grace=20):
        tasks.request_stop(self.folder, "notice", grace)

    def wait(self):
        eventually(lambda: tasks.state_of(self.folder).state == "ended")
        assert "Traceback" not in self.log, self.log

    def complete(self, limit=SIZE_LIMIT):
        self.wait()
        self.left_out = self.copy.complete(self.link, self.task, limit)
        return self.files()

    def restorable(self):
        tree = self.new_copy().to_restore()
        return {path: Path(file.source).read_bytes() for path, file in tree.files.items() if "/" in path}

    def uploader(self, bucket):
        return upload._Uploads(
            bucket, UploadOutput(str(self.there), self.folder, Storage(bucket.url), 0, "host")
        )

    def kill(self):
        """As when the machine vanishes: the supervisor goes first, so that it sees nothing."""
        for pid in processes.other_pids():
            with suppress(OSError):
                if os.readlink(f"/proc/{pid}/fd/2") == f"{self.folder}/log":
                    os.kill(pid, signal.SIGKILL)
        processes.kill_process_tree(self.folder, None, grace=0)


@pytest.fixture
def runs(tmp_path, monkeypatch):
    if not os.path.isdir("/proc/self"):
        pytest.skip("open files are seen through /proc")
    monkeypatch.setattr(paths, "HOST", f"{tmp_path}/host")
    monkeypatch.setattr(paths, "RUNS", f"{tmp_path}/host/runs")
    made = []

    def new(name="run"):
        made.append(Run(tmp_path, name))
        return made[-1]

    yield new
    for run in made:
        run.kill()


@pytest.fixture
def run(runs):
    return runs()
