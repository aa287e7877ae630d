"""What keeps a command quick, checked without a clock."""

import dataclasses
import subprocess
import sys
import zlib

import pytest

from trainrig.cli import bytecode
from trainrig.remote import bundle
from trainrig.remote.agent.wire import BANNER
from trainrig.remote.parallel import on_each

FABFILE = """from invoke import MockContext, task

@task
def check(c):
    double = MockContext(run="mocked")
    print(c.config.colour, double.run("x").stdout, double.run.call_count)
"""


def test_a_train_imports_nothing_slow_that_it_does_not_use(rig, servers):
    servers.add("a")
    rig.inventory("ssh", hosts=["a"])
    done = rig("train", "--", "true", program="trainrig", env={"PYTHONPROFILEIMPORTTIME": "1"})
    loaded = {line.rpartition("|")[2].strip() for line in done.text.splitlines() if "import time:" in line}
    assert "trainrig.jobs.submit" in loaded
    assert not loaded & {
        "asyncio",
        "unittest",
        "yaml",
        "rich",
        "numpy",
        "boto3",
        "trainrig.provision.planning",
    }


def test_what_is_put_off_still_works_for_a_fabfile(rig):
    rig.write("fabfile.py", FABFILE)
    rig.write("fabric.yaml", "colour: green\n")
    assert rig("check", program="trainrig").stdout.strip() == "green mocked 1"


def test_the_agent_is_packed_once_for_all_hosts(monkeypatch):
    packed, compress = [], zlib.compress
    monkeypatch.setattr(zlib, "compress", lambda *given: packed.append(1) or compress(*given))
    bundle._pack.cache_clear()
    assert len(set(on_each(lambda _: bundle.agent_launch(), range(16)))) == len(packed) == 1


def test_the_agent_is_sent_once_and_another_python_compiles_it_once(tmp_path):
    command, payload = bundle.agent_launch()
    command = command.replace("python3", f"{sys.executable} -O -v", 1)  # -O has bytecode files of its own.

    def compiled(sent):
        done = subprocess.run(command, shell=True, input=sent, env={"HOME": tmp_path}, capture_output=True)
        assert (done.returncode, done.stdout) == (0, bundle.WANTED * bool(sent) + BANNER)
        return [line for line in done.stderr.splitlines() if b"created" in line and bytes(tmp_path) in line]

    assert compiled(payload) and not compiled(b"")


@pytest.mark.parametrize("damage", [None, lambda stored: stored[:-9], lambda stored: b"other" + stored])
def test_dataclasses_come_from_the_bytecode_cache_unless_it_is_damaged(tmp_path, monkeypatch, damage):
    path, compiled = tmp_path / "cache", []

    def counting(*given, **options):
        compiled.append(given)
        return compile(*given, **options)

    def define(default):
        cache = bytecode.BytecodeCache(path)
        monkeypatch.setattr(dataclasses, "exec", cache.exec, raising=False)
        point = dataclasses.make_dataclass("Point", [("x", int, default)], frozen=True)
        cache.save()
        return point

    first = define(1)
    if damage:
        path.write_bytes(damage(path.read_bytes()))
    monkeypatch.setattr(bytecode, "compile", counting, raising=False)
    second = define(2)
    assert bool(compiled) == bool(damage)
    assert (repr(first()), repr(second())) == ("Point(x=1)", "Point(x=2)")
    assert first(2) != second(2) == second()
