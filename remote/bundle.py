"""Packs the agent: a command for the host's Python, and the bytes that this command reads."""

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

_HERE = Path(__file__).parent
_FILES = ("entry.py", "agent/bin/*")
_MODULES = ("agent/*.py", "buckets/*.py")
_OLDEST_MARSHAL = 2
_NOT_PRECOMPILED = (
    "commands",
    "copying",
    "limits",
    "machine",
    "metadata",
    "monitor",
    "mpi",
    "network",
    "peer_copy",
    "pruning",
    "restored",
    "storage",
    "terminal",
)
_UNCHECKED_HASH = (1).to_bytes(4, "little") + bytes(8)
_packing = threading.Lock()


def agent_launch() -> tuple[str, bytes]:
    with _packing:  # Every host's thread asks at the same moment.
        return _pack()


@cache
def _pack() -> tuple[str, bytes]:
    files, modules = _read(_FILES), _read(_MODULES)
    modules["__init__.py"] = b""  # Ours imports a package that hosts do not get.
    version = hashlib.sha256(marshal.dumps([files, modules], _OLDEST_MARSHAL)).hexdigest()[:16]
    names = [name[len("agent/") : -len(".py")] for name in modules if name.startswith("agent/")]
    compiled = [_compiled(name) for name in names if name not in _NOT_PRECOMPILED]
    files["modules"] = marshal.dumps([*modules.items(), *compiled], _OLDEST_MARSHAL)
    bundle = zlib.compress(marshal.dumps(list(files.items()), _OLDEST_MARSHAL), 1)
    bootstrap = (_HERE / "bootstrap.py").read_bytes()
    # These words mean the same to every login shell, fish and csh included.
    loader = f"'import sys;exec(sys.stdin.buffer.read({len(bootstrap)}))'"
    return f"python3 -I -S -X utf8 -c {loader} {version} {len(bundle)}", bootstrap + bundle


def _read(patterns: tuple[str, ...]) -> dict[str, bytes]:
    names = sorted(name for pattern in patterns for name in glob(pattern, root_dir=_HERE))
    return {name: (_HERE / name).read_bytes() for name in names}


def _compiled(module: str) -> tuple[str, bytes]:
    """Compiling is a fifth of a host's first job. Another version of Python ignores this file."""
    code = SourceFileLoader(module, f"{_HERE}/agent/{module}.py").get_code(module)
    name = f"agent/__pycache__/{module}.{sys.implementation.cache_tag}.pyc"
    return name, MAGIC_NUMBER + _UNCHECKED_HASH + marshal.dumps(code)
