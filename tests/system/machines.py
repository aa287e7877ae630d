"""Throw-away Ubuntu machines: a real sshd in a chroot, on an overlay, in namespaces of its own."""

import os
import shlex
import shutil
import ssl
import subprocess
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.images.stacks import Outcome
from tests.system.ubuntu import CACHE, apt_sources, bare_ubuntu
from trainrig.remote.agent.facts import free_port

CERTIFICATES = "/etc/ssl/outer-certificates.crt"
INHERITED = ("http_proxy", "https_proxy", "no_proxy", "PIP_INDEX_URL", "UV_DEFAULT_INDEX")
STEP_ENVIRONMENT = "export TRAINRIG_CACHE=~/.trainrig/cache TRAINRIG_CHANGED=/dev/shm/$USER.changed"


@dataclass(frozen=True)
class Machine:
    name: str
    address: str
    port: int
    ssh_config: Path
    """Reaches the machine by its name, with its host key known."""

    def bash(self, script):
        """Runs as `ubuntu`, the way that a set-up step does."""
        command = (
            f"{STEP_ENVIRONMENT}; rm -f $TRAINRIG_CHANGED; cat >/dev/shm/$USER.sh; "
            "bash /dev/shm/$USER.sh </dev/null 2>&1; code=$?; "
            "test ! -e $TRAINRIG_CHANGED || echo changed >&2; exit $code"
        )
        ssh = ["ssh", "-F", self.ssh_config, self.name, command]
        result = subprocess.run(ssh, input=script, capture_output=True, text=True)
        assert result.returncode != 255, result.stderr
        return Outcome(result.returncode, "changed" in result.stderr, result.stdout)

    def run(self, script):
        outcome = self.bash(f"set -euo pipefail\n{script}")
        assert outcome.code == 0, outcome.output[-6000:]
        return outcome.output.strip()

    def set_up(self, steps):
        statuses = {}
        for step in steps:
            outcome = self.bash(step.script)
            assert outcome.code == 0, f"{step.name}:\n{outcome.output[-6000:]}"
            statuses[step.name] = outcome.status
        return statuses

    def write(self, path, text):
        self.run(
            f"sudo mkdir -p {Path(path).parent}; printf %s {shlex.quote(text)} | sudo tee {path} >/dev/null"
        )


def layer(release, name):
    """A folder that keeps one machine's changes from run to run."""
    return CACHE / "layers" / f"{release}-{name}"


def cache_of(name):
    return CACHE / "stacks" / name


def forget_stacks(name, but=()):
    """Leaves a machine's cache with nothing but downloads."""
    for path in cache_of(name).glob("*"):
        if path.name not in ("uv", *but):
            shutil.rmtree(path) if path.is_dir() else path.unlink()


@contextmanager
def ubuntu_machine(release, name="bare", *, keep_in=None, on_top_of=None, place=None):
    """Without a `place` it listens on loopback and reaches package registries. With one, only its neighbours.

    Machines of one name have the same cache, from run to run.
    """
    lower = [*filter(None, [on_top_of]), bare_ubuntu(release)]
    folder = Path(tempfile.mkdtemp(prefix="machine-", dir=CACHE))
    address, port = (place.address, 22) if place else ("127.0.0.1", free_port())
    machine = Machine(name, address, port, folder / "ssh_config")
    _write_files(folder, machine, release, online=place is None)
    settings = {
        "PATH": os.environ["PATH"],
        "NAME": name,
        "FOLDER": folder,
        "LOWER": ":".join(map(str, lower)),
        "UPPER": keep_in or folder / "upper",
        "CACHE": cache_of(name),
        "APT_CACHE": CACHE / "apt" / release,
    }
    enter = ["nsenter", f"--net=/run/netns/{place.namespace}"] if place else []
    isolate = ["unshare", "--mount", "--pid", "--uts", "--ipc", "--kill-child"]
    with (folder / "log").open("w") as log:
        command = [*enter, *isolate, "bash", Path(__file__).with_name("start-host.sh")]
        process = subprocess.Popen(command, env=settings, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
    try:
        _await_sshd(process, folder / "log")
        yield machine
    finally:
        _stop(process)
        shutil.rmtree(folder)


def make_key(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "", "-f", path], check=True)
    return Path(f"{path}.pub").read_text().strip()


def outer_certificates():
    return Path(ssl.get_default_verify_paths().cafile or "/etc/ssl/certs/ca-certificates.crt").read_text()


def _write_files(folder, machine, release, online):
    host_key = make_key(folder / "files/etc/ssh/machine_key")
    variables = {"SSL_CERT_FILE": CERTIFICATES} | {
        key: os.environ[key] for key in INHERITED if key in os.environ
    }
    files = {
        "etc/ssh/sshd_config": (
            f"ListenAddress {machine.address}:{machine.port}\nHostKey /etc/ssh/machine_key\n"
            "AuthorizedKeysFile /etc/ssh/tester.pub .ssh/authorized_keys\nPasswordAuthentication no\n"
            "UsePAM yes\nSubsystem sftp internal-sftp\n"
            f"SetEnv {' '.join(f'{key}={value}' for key, value in variables.items())}\n"
        ),
        "etc/ssh/tester.pub": make_key(folder / "key"),
        "etc/hosts": f"127.0.0.1 localhost\n{machine.address} {machine.name}\n",
        "etc/resolv.conf": Path("/etc/resolv.conf").read_text() if online else "",
        "etc/apt/sources.list": apt_sources(release),
        "etc/apt/apt.conf.d/90tests": f'Acquire::https::CaInfo "{CERTIFICATES}"; Acquire::Languages none;',
        "etc/dpkg/dpkg.cfg.d/tests": "force-unsafe-io\n",
        CERTIFICATES[1:]: outer_certificates(),
    }
    for name, text in files.items():
        (folder / "files" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "files" / name).write_text(text)
    known_as = machine.address if machine.port == 22 else f"[{machine.address}]:{machine.port}"
    (folder / "known_hosts").write_text(f"{known_as} {host_key}\n")
    machine.ssh_config.write_text(
        f"Host {machine.name}\n  HostName {machine.address}\n  Port {machine.port}\n  User ubuntu\n"
        f"  IdentityFile {folder}/key\n  IdentitiesOnly yes\n  BatchMode yes\n"
        f"  UserKnownHostsFile {folder}/known_hosts\n  StrictHostKeyChecking yes\n"
    )


def _await_sshd(process, log):
    for _ in range(1200):
        if "Server listening" in log.read_text():
            return
        assert process.poll() is None, log.read_text()
        time.sleep(0.05)
    raise TimeoutError(log.read_text())


def _stop(process):
    """The end of a namespace's first process ends the rest, and unshare outlives them all."""
    if process.poll() is None:
        for first in psutil.Process(process.pid).children():
            first.kill()
    process.wait()
