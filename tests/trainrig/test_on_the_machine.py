"""`ssh-config`, `ssh -L`, `cp`, `exec` into a pipe, and `train --interactive`."""

import io
import os
import shutil
import signal
import socket
import subprocess
import sys
import termios
from dataclasses import replace

import pytest

from tests.support.rehearsal import eventually
from trainrig.api import Project
from trainrig.cli.arguments import split_arguments
from trainrig.inventories.errors import TrainrigError
from trainrig.provision import ledger
from trainrig.provision.facts import Started
from trainrig.provision.loopback.hosts import start_host, stop_host
from trainrig.provision.loopback.keys import generate_key
from trainrig.remote.agent import copying
from trainrig.remote.agent.facts import free_port
from trainrig.remote.agent.wire import AgentError
from trainrig.remote.sync.tree import scan_project

needs_openssh = pytest.mark.skipif(not shutil.which("ssh"), reason="needs OpenSSH")
EVERY_BYTE = bytes(range(256)) + b"\r\n\x1b[31m no newline"


@pytest.fixture
def host(rig, servers, monkeypatch):
    monkeypatch.setenv("HOME", str(rig.home))
    rig.inventory("ssh", hosts=["a"])
    return servers.add("a", openssh=True, settings="KexAlgorithms curve25519-sha256@libssh.org")


@pytest.mark.skipif(not (shutil.which("ssh") and shutil.which("rsync")), reason="needs OpenSSH and rsync")
def test_ssh_config_serves_other_tools_follows_a_new_machine_and_goes_with_down(rig, monkeypatch):
    for name, value in {**rig.env, "TRAINRIG_HOME": rig.folder / "my 100% state"}.items():
        monkeypatch.setenv(name, str(value))
    rig.inventory(name="box")
    project, own = Project(project=rig.project), rig.folder / "config"

    def tool(program, *words):
        config = ["-e", f"ssh -F {own}"] if program == "rsync" else ["-F", own]
        return subprocess.run(
            [program, *config, *words],
            cwd=rig.project,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )

    def change_host(**fields):
        (rental,) = ledger.reload(cluster.record).serving
        ledger.record(cluster.record, Started({rental.name: (replace(rental.hosts[0], **fields),)}))

    own.write_text(f"{project.ssh_config().include}\nHost *\n  StrictHostKeyChecking no\n")
    with project.up(setup=False) as cluster:
        assert tool("scp", "fabfile.py", "box:one").returncode == 0
        assert tool("rsync", "box.host-0:one", "back").returncode == 0
        assert (rig.project / "back").read_text() == (rig.project / "fabfile.py").read_text()
        first, key = cluster.hosts[0], generate_key()
        (rig.folder / "key").touch(0o600)
        (rig.folder / "key").write_text(key.private)
        new = start_host(rig.folder / "new", key.public)
        try:
            change_host(port=new.port, key_file=str(rig.folder / "key"))
            assert "Host key verification failed" in tool("ssh", "box", "true").stderr
            change_host(host_keys=(new.host_key,))
            assert tool("ssh", "box", "pwd").stdout == f"{new.home}\n"
        finally:
            change_host(**vars(first))
            stop_host(rig.folder / "new")
    assert "hostname box\n" in tool("ssh", "-G", "box").stdout
    assert not list((rig.home / ".ssh").iterdir())


@needs_openssh
def test_a_port_is_forwarded_on_loopback_until_the_command_is_stopped(rig, host):
    def is_listening(address):
        with socket.socket() as probe:
            return probe.connect_ex((address, here)) == 0

    with socket.create_server(("127.0.0.1", 0)) as service:
        here = free_port()
        forwarding = rig.start("ssh", "-L", f"{here}:{service.getsockname()[1]}").shows("Forwarding")
        eventually(lambda: is_listening("127.0.0.1"))
        service.accept()[0].close()
        with socket.create_connection(("127.0.0.1", here)) as client, service.accept()[0] as served:
            served.sendall(b"hello")
            assert client.recv(5) == b"hello"
    assert not is_listening("127.0.0.2")
    forwarding.signal(signal.SIGTERM).ends(130)
    assert not is_listening("127.0.0.1")


@needs_openssh
@pytest.mark.parametrize("text", ["0.0.0.0:80:localhost:80", "*:80:a:80", "70000", "80:", "x"])
def test_a_forward_that_is_not_on_loopback_or_no_port_is_refused(rig, text):
    with pytest.raises(TrainrigError, match="not a port to forward"):
        Project(project=rig.project).ssh(forward=[text])


def test_cp_copies_either_way_with_names_as_typed(rig, host, monkeypatch):
    monkeypatch.chdir(rig.project)
    project, odd, content = Project(), "a b$(x)*:'\udcff", EVERY_BYTE * 5000
    (rig.project / "train/empty").mkdir(parents=True)
    (rig.project / "train" / odd).write_bytes(content)
    rig.write("train/run.sh", "").chmod(0o755)
    (rig.project / "train/link").symlink_to("run.sh")
    assert "[a] copied 4 files" in rig("cp", "train", "fabfile.py", ":~/in/").stdout
    assert (host.home / "in/train" / odd).read_bytes() == content
    project.cp("a:in/train", "back")
    back = rig.project / "back"
    assert (back / odd).read_bytes() == content and (back / "empty").is_dir()
    assert os.access(back / "run.sh", os.X_OK) and os.readlink(back / "link") == "run.sh"
    for sources, destination, message in [
        (":absent", "back/" + odd, "No such file"),
        ("absent", ":", "does not exist"),
        ("fabfile.py", ":no/folder", "there is no folder"),
        ("fabfile.py", "back", "from this computer to hosts"),
        (":in", "a:out", "from this computer to hosts"),
    ]:
        with pytest.raises(TrainrigError, match=message):
            project.cp(sources, destination)
    assert (back / odd).read_bytes() == content


@pytest.mark.chaos
@pytest.mark.parametrize("direction", ["up", "down"])
@pytest.mark.parametrize("mishap", ["cut", "killed", "damaged"])
def test_a_large_copy_goes_on_where_it_was_cut(rig, servers, direction, mishap):
    server, content = servers.add("a"), os.urandom(24_000_000)
    source, target = (rig.project, server.home)[:: 1 if direction == "up" else -1]
    (source / "big").write_bytes(content)
    (source / "big").chmod(0o444)
    command = "cp", *(("big", "a:~/") if direction == "up" else ("a:~/big", "."))
    if mishap == "killed":  # The host never learns that the connection has gone.
        server.relay.stall_at = 20_000_000
        copying = rig.start(*command)
        eventually(lambda: server.relay.stall_at is None)
        eventually(lambda: sum(each.stat().st_size for each in target.glob(".trainrig-p*")) > 4_000_000)
        copying.kill()
    else:
        server.relay.cut_at = 20_000_000
        rig(*command, code=1)
    (kept,), is_damaged = target.glob(".trainrig-partial-*"), mishap == "damaged"
    assert not (target / "big").exists() and kept.name not in scan_project(rig.project).files
    size, before = kept.stat().st_size, server.relay.bytes_passed
    kept.write_bytes(bytes(size)) if is_damaged else None
    rig(*command)
    assert (target / "big").read_bytes() == content and (target / "big").stat().st_mode & 0o777 == 0o444
    assert (server.relay.bytes_passed - before < len(content) - size / 2) != is_damaged
    assert not list(target.glob(".trainrig-partial-*"))


def test_the_paths_of_cp_may_be_named_like_tasks():
    given = split_arguments(["cp", "--name", "x", "down", "--", "-f", ":"], {"cp", "down"}, {"--name"})
    assert (given.tasks, given.command) == (["cp"], ["down", "-f", ":"])


def test_a_copy_that_is_cut_short_or_leaves_its_folder_changes_nothing(tmp_path):
    (tmp_path / "new").write_text("new")
    (tmp_path / "old").write_text("old")
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder/up").symlink_to("..")
    (entry, _), *rest = copying.read([str(tmp_path / "new")])
    with pytest.raises(AgentError, match="cut short"):
        copying.write(iter([(entry, b""), rest[0]]), str(tmp_path / "old"), ["new"])
    for parts in (["..", "old"], ["up", "old"], [str(tmp_path / "old")]):
        with pytest.raises(AgentError, match="outside"):
            copying.write(iter([({**entry, "parts": parts}, b""), *rest]), str(tmp_path / "folder"), ["."])
    assert (tmp_path / "old").read_text() == "old" and len(list(tmp_path.iterdir())) == 3


def test_exec_on_one_host_passes_bytes_through_and_keeps_errors_apart(rig, host):
    (host.home / "bytes").write_bytes(EVERY_BYTE * 1000)
    script = "cat ~/bytes; printf aside >&2; exit 3"
    command = [sys.executable, "-m", "trainrig", "exec", "--", script]
    done = subprocess.run(command, cwd=rig.project, stdin=subprocess.DEVNULL, capture_output=True)
    assert (done.returncode, done.stdout) == (3, EVERY_BYTE * 1000) and done.stderr.endswith(b"aside")
    out, errors = io.BytesIO(), io.BytesIO()
    (result,) = Project(project=rig.project).exec(["no-such", "program"], streams=(out, errors))
    assert (result.exit_code, out.getvalue()) == (127, b"") and b"not found" in errors.getvalue()


def test_breakpoint_works_and_waits_while_the_user_is_away(rig, host):
    rig.write("job.py", "import sys\nanswer = 6\nbreakpoint()\nprint('got', answer, sys.stdout.isatty())\n")
    ours, theirs = os.openpty()
    modes = termios.tcgetattr(theirs)
    try:
        first = rig.start("train", "--interactive", "--no-setup", "--", "python", "job.py", stdin=theirs)
        first.shows("(Pdb) ")
        os.write(ours, b"answer *= 7\r")
        first.shows("(Pdb) ", times=2).signal(signal.SIGINT).ends(130)
        assert termios.tcgetattr(theirs) == modes
        second = rig.start("logs", "--interactive", stdin=theirs).shows("(Pdb) ", times=2)
        os.write(ours, b"\x03")
        second.shows("KeyboardInterrupt")
        os.write(ours, b"continue\r")
        second.ends(0)
    finally:
        os.close(ours)
        os.close(theirs)
    assert "got 42 True\n" in rig.log("a") and rig.record["status"] == "succeeded"


@needs_openssh
def test_a_forward_in_the_config_that_is_taken_does_not_block_ours(rig, host, servers):
    with socket.create_server(("127.0.0.1", 0)) as taken, socket.create_server(("127.0.0.1", 0)) as service:
        held, there, here = taken.getsockname()[1], service.getsockname()[1], free_port()
        servers.append("config", f"  LocalForward 127.0.0.1:{held} localhost:{there}\n")
        forwarding = rig.start("ssh", "-L", f"{here}:{there}", "--", "echo in; sleep 60").shows("in\n")
        with socket.create_connection(("127.0.0.1", here)) as client, service.accept()[0] as served:
            served.sendall(b"hello")
            assert client.recv(5) == b"hello"
        forwarding.signal(signal.SIGTERM).ends(130)
        assert f"Cannot listen on port {held}" in rig("ssh", "-L", held, "--", "true", code=1).text
