"""The agent's requests, over SSH."""

import ast
import select
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.cards import Cards
from tests.support.rehearsal import eventually
from trainrig.inventories.vocabulary import Host, Step
from trainrig.remote.agent import gpus, jobs, limits, monitor, processes, trees
from trainrig.remote.agent.network import interface_of
from trainrig.remote.agent.protocol import HostJob, PeerGroup, StackSpec
from trainrig.remote.agent.wire import dumps, loads
from trainrig.remote.errors import RemoteError
from trainrig.remote.host_info import gather_facts
from trainrig.remote.session import Session
from trainrig.remote.ssh.route import SshOptions
from trainrig.remote.sync.mirror import Mirror
from trainrig.remote.sync.push import compare, push
from trainrig.remote.sync.tree import Tree, scan_folder
from trainrig.remote.tasks import LogReader, run_steps

ROOT = Path(__file__).parents[2]
NVIDIA_SMI = """#!/usr/bin/env python3
import sys
columns = "pci.device_id name compute_cap uuid memory.total mig.mode.current utilization.gpu memory.used"
for card in (
    ["0x1CB310DE", "Quadro P400", "6.1", "GPU-aa11", "2048", "[N/A]", "3", "200"],
    ["0x20B010DE", "A100", "8.0", "GPU-bb22", "40960", "Disabled", "90", "30000"],
    ["0x20B010DE", "A100", "8.0", "GPU-cc33", "40960", "Enabled", "[N/A]", "10"],
):
    print(", ".join(card[columns.split().index(name)] for name in sys.argv[1].split("=")[1].split(",")))
"""


@pytest.fixture
def host(rig, servers, monkeypatch):
    monkeypatch.setenv("HOME", str(rig.home))
    server = servers.add("a")
    server.session = Session(Host("a", "a"), SshOptions())
    yield server
    server.session.close()


def job(command, rank=0, env=None, peers=None, secrets=None):
    command = ["sh", "-c", command]
    return HostJob(f"run-{rank}", 1, "p", command, rank, "a", env or {}, secrets or {}, False, 1, 1, peers)


def start(session, spec):
    push(session, "p/copy", Tree({}), compare(session, "p/copy", Tree({})))
    assert session.call(jobs.start, spec, Tree({}).version)


def output_of(session, spec):
    start(session, spec)
    log = bytearray()
    reader = LogReader(session, f"runs/{spec.run}/attempt-1", log.extend)
    while (state := reader.poll()).state == "running":
        pass
    assert state.exit_code == 0
    return log.decode().strip()


def peers(session):
    (port,) = gather_facts(session, "p", free_ports=1).free_ports
    return PeerGroup("127.0.0.1", port, "token", "127.0.0.1", "{}")


def test_a_message_arrives_as_itself_and_shows_no_secret():
    spec = job(
        "true", env={"$": "HostJob"}, secrets={"A": "hidden"}, peers=PeerGroup("a", 1, "hidden", "b", None)
    )
    assert loads(dumps([spec])) == [spec] and "hidden" not in repr(spec)


def test_the_agent_parses_as_python_38_and_starts_without_slow_imports():
    for path in (*ROOT.glob("remote/agent/*.py"), *ROOT.glob("remote/snapshots/*.py")):
        ast.parse(path.read_text(), feature_version=(3, 8))
    package = "import sys; sys.modules['r'] = type(sys)('r'); sys.modules['r'].__path__ = ['.']; "
    code = package + "import r.agent.serve, r.agent.jobs, r.snapshots.record; print(*sys.modules)"
    loaded = subprocess.check_output(
        [sys.executable, "-S", "-c", code], cwd=ROOT / "remote", env={}, text=True
    )
    assert not {"typing", "dataclasses", "pathlib"} & set(loaded.split())


def test_the_agent_imports_under_a_real_python_38():
    candidates = [shutil.which("python3.8"), *Path.home().glob(".pyenv/versions/3.8*/bin/python")]
    works = (
        each
        for each in filter(None, candidates)
        if not subprocess.run([each, "-V"], capture_output=True).returncode
    )
    if not (python := next(works, None)):
        pytest.skip("needs Python 3.8")
    modules = [
        f"r.{path.parent.name}.{path.stem}"
        for name in ("agent", "snapshots")
        for path in ROOT.glob(f"remote/{name}/*.py")
    ]
    package = "import sys; sys.modules['r'] = type(sys)('r'); sys.modules['r'].__path__ = ['.']; import "
    subprocess.run([python, "-SB", "-c", package + ", ".join(modules)], cwd=ROOT / "remote", check=True)


def test_one_process_drives_a_tpu_slice(host):
    run_steps(host.session, "p", [], {}, print, StackSpec("f", "export TRAINRIG_TPU_WORKER=0", {}))
    script, env = 'echo "ran $TRAINRIG_WORLD_SIZE ${TF_CONFIG-none}"', {"TRAINRIG_WORLD_SIZE": "2"}
    assert output_of(host.session, job(script, 0, env, peers(host.session))) == "ran 1 none"
    other = output_of(host.session, job(script, 1, env, peers(host.session)))
    assert other.startswith("trainrig: the job runs on the first host") and "ran" not in other


@pytest.mark.skipif(sys.platform != "linux", reason="NCCL is for Linux")
@pytest.mark.parametrize(
    ("env", "expected"), [({}, "lo {}"), ({"NCCL_SOCKET_IFNAME": "ib", "TF_CONFIG": "x"}, "ib x")]
)
def test_nccl_uses_the_hosts_shared_network_unless_told_otherwise(host, env, expected):
    assert (
        output_of(host.session, job('echo $NCCL_SOCKET_IFNAME "$TF_CONFIG"', 0, env, peers(host.session)))
        == expected
    )
    assert interface_of("192.0.2.1") == interface_of("2001:db8::1") == ""


@pytest.mark.parametrize(
    ("env", "used"),
    [
        ({}, [200, 30000, 10]),
        ({"CUDA_VISIBLE_DEVICES": "GPU-bb"}, [30000]),
        ({"CUDA_VISIBLE_DEVICES": "MIG-1234"}, [10]),
        ({"CUDA_VISIBLE_DEVICES": "2,1,7,0", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, [10, 30000]),
        ({"CUDA_VISIBLE_DEVICES": ""}, []),
    ],
)
def test_the_probe_finds_all_cards_and_status_shows_the_jobs_own(rig, host, env, used):
    (program := host.home.parent / "bin/nvidia-smi").write_text(NVIDIA_SMI)
    program.chmod(0o755)
    found = [
        (gpu.pci_id, gpu.uuid, gpu.memory_mib, gpu.mig) for gpu in gather_facts(host.session, "p").facts.gpus
    ]
    assert found[1:] == [("20b0", "GPU-bb22", 40960, False), ("20b0", "GPU-cc33", 40960, True)]
    start(host.session, job(f"touch {rig.gate}; sleep 60", env=env))
    try:
        eventually(rig.gate.exists)
        assert [gpu.used_mib for gpu in host.session.call(monitor.status).gpus] == used
    finally:
        host.session.call(jobs.stop, "run-0", 1, "user", grace=0)


def test_only_a_machine_with_a_deadline_timer_ends_itself(host):
    with pytest.raises(RemoteError, match="no deadline timer"):
        host.session.call(limits.end_machine)
    (host.home / ".trainrig/cloud").write_text("aws\n")
    host.session.call(limits.end_machine)
    assert (host.home / ".trainrig/deadline").read_text() == "1"


def test_transfers_report_bytes_done_and_in_all(host, tmp_path):
    (tmp_path / "here").mkdir()
    (tmp_path / "here/data").write_bytes(bytes(size := 5 << 19))
    tree, sent, fetched, events = scan_folder(tmp_path / "here"), [], [], []
    push(host.session, "t", tree, compare(host.session, "t", tree), lambda *n: sent.append(n))
    assert list(host.session.call(trees.file_stats, "t")) == ["data"]
    Mirror(tmp_path / "back", tmp_path / "notes").complete(host.session, "t", lambda *n: fetched.append(n))
    assert sent == fetched == [(0, size), (1 << 20, size), (2 << 20, size), (size, size)]
    run_steps(host.session, "p", [Step("data", "echo ::bytes 3 9")], {}, events.append)
    assert [(event.done_bytes, event.total_bytes) for event in events if event.total_bytes] == [(3, 9)]


@pytest.mark.parametrize(
    ("types", "used_mib", "busy"),
    [(["G", "C+G"], 500, False), (["C+G", "C"], 500, True), (["C+G"], 9000, True), (["M+C"], 300, True)],
)
def test_a_desktop_does_not_make_a_card_busy(tmp_path, monkeypatch, types, used_mib, busy):
    (tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    Cards(tmp_path / "home", 2).use(1, types=types, used_mib=used_mib)
    assert gpus.cards_in_use() == ({1} if busy else set())


def test_a_log_streams_within_one_request_until_the_job_is_asked_to_stop(host):
    waits = "until [ -e ~/{} ]; do sleep 0.02; done"
    start(host.session, job(f"trap '' TERM; echo one; {waits.format('go')}; echo two; {waits.format('end')}"))
    heard, other = [], host.session.sibling()

    def hear(data):
        heard.append(data)
        (host.home / "go").touch() if data == b"one\n" else other.call(jobs.stop, "run-0", 1, "user", 60)

    state = LogReader(host.session, "runs/run-0/attempt-1", hear).poll(wait=600)
    (host.home / "end").touch()
    assert (heard, state.state, state.reason) == ([b"one\n", b"two\n"], "running", "user")


@pytest.mark.skipif(sys.platform != "linux", reason="needs tgkill")
@pytest.mark.parametrize("takes_it", ["the main thread", "a thread of its own"])
def test_sigterm_wakes_a_paused_job_whose_main_thread_waits(takes_it):
    script = """if True:
        import os, signal, sys, threading, time
        def answer(*_):
            os.write(1, b"heard\\n")
        def listen():
            while signal.sigwait([signal.SIGTERM]):
                answer()
        signal.signal(signal.SIGTERM, answer)
        if "own" in sys.argv[1]:
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
            threading.Thread(target=listen).start()
        for _ in range(30):
            threading.Thread(target=time.sleep, args=[600]).start()
        os.write(1, b"ready\\n")
        time.sleep(600)"""
    with subprocess.Popen(
        [sys.executable, "-c", script, takes_it], stdout=subprocess.PIPE, bufsize=0, start_new_session=True
    ) as job:
        try:
            assert job.stdout.readline() == b"ready\n"
            for _ in range(20):
                with processes.Paused({job.pid}):
                    processes.terminate_paused({job.pid})
                assert select.select([job.stdout], [], [], 20)[0] and job.stdout.readline() == b"heard\n"
        finally:
            job.kill()


def test_a_step_fails_although_its_event_cannot_be_written(host):
    """The step lets the set-up write no more, as a full disk would."""
    limits = "import resource, sys; resource.prlimit(int(sys.argv[1]), resource.RLIMIT_FSIZE, (150, 150))"
    script = f"echo {'x' * 300} >>$(dirname $0)/log; {sys.executable} -c '{limits}' $PPID; exit 1"
    (event,) = run_steps(host.session, "p", [Step("data", script)], {}, bool)
    assert event.outcome == "failed" and "x" * 300 in event.tail
