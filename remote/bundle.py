"""Packs the agent: a command for the host's Python, and the bytes that it reads on first use."""

from __future__ import annotations

import hashlib
import marshal
import sys
import threading
import zlib
from functools import cache
from glob import glob
from importlib.machinery import SourceFileLoader
from importlib.util import MAGIC_NUMBER
from pathlib import Path

WANTED = b"\0trainrig-wanted"
_HERE = Path(__file__).parent
_FILES = ("entry.py", "agent/bin/*")
_MODULES = ("agent/*.py", "buckets/*.py", "snapshots/*.py")
_OLDEST_MARSHAL = 2
_NOT_PRECOMPILED = (
    "commands",
    "copying",
    "disks",
    "endings",
    "exchange",
    "fingerprints",
    "folders",
    "legacy",
    "machine",
    "metadata",
    "metrics",
    "monitor",
    "mpi",
    "network",
    "notify",
    "pruning",
    "ranking",
    "restore",
    "stacks",
    "storage",
    "tables",
    "terminal",
    "unattended",
)
_UNCHECKED_HASH = (1).to_bytes(4, "little") + bytes(8)
_lock = threading.Lock()


def agent_command() -> str:
    """Starts the agent. A host that lacks this version writes `WANTED` and reads `agent_payload`."""
    with _lock:  # Every host's thread asks at the same moment.
        version, bootstrap, _, _ = _sources()
    # These words mean the same to every login shell, fish and csh included.
    program = (
        f'import os,sys;__file__=os.path.expanduser("~/.trainrig/agent/{version}/entry.py");'
        "held=sys.hexversion>=0x03080000 and os.path.exists(__file__);"
        f'held or os.write(1,bytes(1)+b"{WANTED[1:].decode()}");'
        f'exec(open(__file__,"rb").read() if held else sys.stdin.buffer.read({len(bootstrap)}))'
    )
    return f"python3 -I -S -X utf8 -c '{program}' agent.serve"


def agent_payload() -> bytes:
    with _lock:
        return _pack()


@cache
def _sources() -> tuple[str, bytes, dict[str, bytes], dict[str, bytes]]:
    """The version, the bootstrap, the files that a host keeps as they are, and the modules."""
    files, modules = _read(_FILES), _read(_MODULES)
    modules["__init__.py"] = b""  # Ours imports a package that hosts do not get.
    version = hashlib.sha256(marshal.dumps([files, modules], _OLDEST_MARSHAL)).hexdigest()[:16]
    return version, (_HERE / "bootstrap.py").read_bytes(), files, modules


@cache
def _pack() -> bytes:
    _, bootstrap, files, modules = _sources()
    names = [
        name.removesuffix(".py").partition("/")
        for name in modules
        if name.startswith(("agent/", "snapshots/"))
    ]
    compiled = [_compiled(package, name) for package, _, name in names if name not in _NOT_PRECOMPILED]
    in_one = marshal.dumps([*modules.items(), *compiled], _OLDEST_MARSHAL)
    bundle = zlib.compress(marshal.dumps([*files.items(), ("modules", in_one)], _OLDEST_MARSHAL), 3)
    return b"%s%d\n%s" % (bootstrap, len(bundle), bundle)


def _read(patterns: tuple[str, ...]) -> dict[str, bytes]:
    names = sorted(name for pattern in patterns for name in glob(pattern, root_dir=_HERE))
    return {name: (_HERE / name).read_bytes() for name in names}


def _compiled(package: str, module: str) -> tuple[str, bytes]:
    """Compiling is a fifth of a host's first job. Another version of Python ignores this file."""
    code = SourceFileLoader(module, f"{_HERE}/{package}/{module}.py").get_code(module)
    name = f"{package}/__pycache__/{module}.{sys.implementation.cache_tag}.pyc"
    return name, MAGIC_NUMBER + _UNCHECKED_HASH + marshal.dumps(code)
