"""Jobs under the real supervisor, with this computer's copy of them, and no SSH in between."""

import os
import shutil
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
from trainrig.remote.agent.facts import free_port
from trainrig.remote.agent.protocol import SIZE_LIMIT, HostJob, PeerGroup, Storage, UploadOutput
from trainrig.remote.agent.records import write_record
from trainrig.remote.agent.wire import dumps, encode, loads
from trainrig.remote.buckets import upload
from trainrig.remote.buckets.snapshots import BucketSnapshots
from trainrig.remote.errors import Unreachable
from trainrig.remote.launchers import _key_and_certificate
from trainrig.remote.snapshots import restore
from trainrig.remote.snapshots.choice import best_snapshots
from trainrig.remote.snapshots.store import store_of
from trainrig.remote.sync.download import Download
from trainrig.remote.sync.snapshots import SnapshotCopy

SUPERVISE = """
import sys
from trainrig.remote.agent import paths, protocol, run_code, storage, supervisor, tasks, turn, wire
paths.RUNS, job = sys.argv[1], wire.loads(sys.argv[2])
folder = paths.attempt_folder(job.run, job.attempt)
paths.JOB_LOCK, run = f"{folder}/job.lock", f"{paths.RUNS}/{job.run}"
paths.HOST = f"{run}/pushed"
storage.Uploader = lambda *_: None  # The test is the uploader.
code = run_code.RunCode(job.project, run)
tasks.start(folder, supervisor.Supervisor(job, run, folder, None, turn.Turn(job, folder, False), code).run)
"""


class Link:
    """Stands in for a session with the host that has this folder of the run. It can be slow, or be cut."""

    host = SimpleNamespace(name="host")

    def __init__(self, run):
        self.run, self.bytes_passed, self.bytes_a_second, self.cut_at = run, 0, float("inf"), float("inf")

    def call(self, function, _, *args):
        self._carry(len(dumps(args)))
        self._carry(len(reply := dumps(function(self.run, *args))))
        return loads(reply)

    call_once = call

    def retry(self, attempt):
        return attempt()

    def download(self, consume, function, _, *args):
        def frames():
            for header, block in store_of(self.run).frames(*args):
                self._carry(len(encode(header, block)))
                yield header, block

        consume(frames())

    def _carry(self, count):
        time.sleep(count / self.bytes_a_second)
        self.bytes_passed += count
        if self.bytes_passed > self.cut_at:
            raise Unreachable("cut")


def files_below(root):
    found = (path for top in ("output", "work") for path in (root / top).rglob("*") if path.is_file())
    return {str(path.relative_to(root)): path.read_bytes() for path in found}


class Run:
    """Each rank has a run folder of its own, which stands for its host's disk."""

    def __init__(self, folder, name, ranks=1):
        self.name, self.attempt, self.here = name, 0, folder / name
        self.output, self.work = self.here / "output", self.here / "work"
        self.here.mkdir()
        self.copy, self._used = self.new_copy(), []
        self.move(ranks)

    def move(self, ranks=None):
        """Goes on with empty disks."""
        self.names = [f"{self.name}-{len(self._used)}-{rank}" for rank in range(ranks or len(self.names))]
        self.links, self.there = list(map(Link, self.names)), Path(paths.RUNS, self.names[0])
        self.link = self.links[0]
        self._used.append(self.names)

    def new_copy(self):
        return SnapshotCopy(self.output, self.work, self.here / "notes")

    @property
    def folders(self):
        return [paths.attempt_folder(name, self.attempt) for name in self.names]

    @property
    def log(self):
        return "".join(Path(folder, "log").read_text() for folder in self.folders)

    def start(self, command, project=None, env=None, **settings):
        """A string is a shell script, which may `await NAME` until the test calls `allow`."""
        self.attempt += 1
        self.download = Download(self.copy, self.name, self.attempt, settings.get("size_limit", SIZE_LIMIT))
        if isinstance(command, str):
            wait = f'await() {{ echo "at $1"; until [ -e "{self.here}/$1" ]; do sleep 0.05; done; }}\n'
            command = ["bash", "-c", wait + command]
        peers = PeerGroup(
            "127.0.0.1", free_port(), os.urandom(8).hex(), "", None, 0, 0, _key_and_certificate()
        )
        settings = {"peers": peers if len(self.names) > 1 else None, "ranks": len(self.names), **settings}
        starting = []
        for rank, (name, folder) in enumerate(zip(self.names, self.folders, strict=True)):
            shutil.rmtree(pushed := Path(paths.RUNS, name, "pushed/p/copy"), ignore_errors=True)
            for each in (pushed, Path(paths.RUNS, name, "output")):
                each.mkdir(parents=True, exist_ok=True)
            for file, text in (project or {}).items():
                (pushed / file).write_text(text)
            words, own = list(map(str, command)), {**(env or {}), "RANK": str(rank)}
            job = HostJob(name, self.attempt, "p", words, rank, f"h{rank}", own, {}, False, 5, 5, **settings)
            write_record(f"{folder}/job.json", {"attempt": self.attempt, "started": time.time()})
            supervise = [sys.executable, "-S", "-c", SUPERVISE, paths.RUNS, dumps(job)]
            starting.append(subprocess.Popen(supervise, cwd=Path(__file__).parents[2]))
        assert not any(process.wait() for process in starting)
        return self

    def reaches(self, name, times=None, seconds=30):
        eventually(lambda: self.log.count(f"at {name}\n") == (times or len(self.names)), seconds)

    def allow(self, name):
        (self.here / name).touch()

    def update(self):
        self.download.update(dict(enumerate(self.links)))
        return self.files()

    def files(self):
        return files_below(self.here)

    def best(self):
        """Returns rank 0's part of the best snapshot that is here."""
        return next((snapshot[0] for snapshot in best_snapshots(self.copy.store.parts())), None)

    def await_snapshot(self, path, content):
        def has_it():
            is_shown = self.update().get(path) == content
            return is_shown and (best := self.best()) and best.cut and path in self.copy.store.files(best)

        eventually(has_it)

    def stop(self, grace=20):
        tasks.request_stop(self.folders[0], "notice", grace)

    def wait(self):
        eventually(lambda: all(tasks.state_of(folder).state == "ended" for folder in self.folders))
        assert "Traceback" not in self.log, self.log

    def complete(self):
        self.wait()
        self.left_out = [
            name for r, link in enumerate(self.links) for name in self.download.complete(link, r)
        ]
        self.copy.keep_unfinished()
        return self.files()

    def restore(self, bucket=None):
        """Prepares the next attempt on empty disks, and returns what each rank gets."""
        self.move()
        copy, in_bucket = (
            self.new_copy(),
            BucketSnapshots(bucket).take_over(self.attempt + 1) if bucket else [],
        )
        self.plan = copy.plans(in_bucket)[0]
        for rank, name in enumerate(self.names):
            restore.prepare(name, self.plan, rank, len(self.names))
            if bucket:
                attempts = [part.attempt for part in in_bucket]
                BucketSnapshots(bucket).download(store_of(name), attempts, lambda n=name: restore.lacking(n))
            with copy.open():
                for _ in ("layers", "files"):
                    store_of(name).receive(copy.store.frames(restore.lacking(name)))
            assert not restore.check_out(name)
        copy.keep_unfinished(self.plan)
        return [files_below(Path(paths.RUNS, name, "restored")) for name in self.names]

    def restorable(self):
        return self.restore()[0]

    def storage(self, bucket):
        return Storage(bucket.url)

    def uploaders(self, bucket):
        tasks = (
            UploadOutput(f"{paths.RUNS}/{name}", folder, Storage(bucket.url), rank, f"h{rank}")
            for rank, (name, folder) in enumerate(zip(self.names, self.folders, strict=True))
        )
        return [upload.Uploads(bucket, task) for task in tasks]

    def kill(self, ranks=None):
        """As when the machines vanish: the supervisors go first, so that they see nothing."""
        folders = [self.folders[rank] for rank in ranks] if ranks else self.folders
        _kill(folders)

    def close(self):
        _kill(
            [
                str(f)
                for names in self._used
                for name in names
                for f in Path(paths.RUNS, name).glob("attempt-*")
            ]
        )


def _kill(folders):
    for pid in processes.other_pids():
        with suppress(OSError):
            if os.path.dirname(os.readlink(f"/proc/{pid}/fd/2")) in folders:
                os.kill(pid, signal.SIGKILL)
    for folder in folders:
        processes.kill_process_tree(folder, None, grace=0)


@pytest.fixture
def runs(tmp_path, monkeypatch):
    if not os.path.isdir("/proc/self"):
        pytest.skip("open files are seen through /proc")
    monkeypatch.setattr(paths, "HOST", f"{tmp_path}/host")
    monkeypatch.setattr(paths, "RUNS", f"{tmp_path}/host/runs")
    made = []

    def new(name="run", ranks=1):
        made.append(Run(tmp_path, name, ranks))
        return made[-1]

    yield new
    for run in made:
        run.close()


@pytest.fixture
def run(runs):
    return runs()
