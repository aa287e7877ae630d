"""Packs the agent: a command for the host's Python, and the bytes that it reads on first use."""

from __future__ import annotations

import hashlib
import marshal
import re
import sys
import threading
import zlib
from functools import cache
from glob import glob
from importlib.machinery import SourceFileLoader
from importlib.util import MAGIC_NUMBER
from pathlib import Path

WANTED = b"\0trainrig-wanted"
"""The host's Python version follows it, as three digits."""
_HERE = Path(__file__).parent
_FILES = ("entry.py", "agent/bin/*")
_MODULES = ("agent/*.py", "buckets/*.py", "snapshots/*.py")
_OLDEST_MARSHAL = 2
_RARELY_USED = re.compile(
    "buckets/|/(commands|copying|disks|endings|exchange|fingerprints|folders|legacy|machine|metadata|metrics"
    "|monitor|mpi|network|notify|pruning|ranking|restore|stacks|storage|tables|terminal|unattended)[.]py"
)
_UNCHECKED_HASH = (1).to_bytes(4, "little") + bytes(8)
_OWN_PYTHON = b"%d%02d" % sys.version_info[:2]
_lock = threading.Lock()


def agent_command() -> str:
    """Starts the agent. A host that lacks this version writes `WANTED` and reads `agent_payload`."""
    with _lock:  # Every host's thread asks at the same moment.
        version, bootstrap, _, _ = _sources()
    # These words mean the same to every login shell, fish and csh included.
    program = (
        f'import os,sys;__file__=os.path.expanduser("~/.trainrig/agent/{version}/entry.py");'
        "held=sys.hexversion>=0x03080000 and os.path.exists(__file__);"
        f'held or os.write(1,bytes(1)+b"{WANTED[1:].decode()}%d%02d"%sys.version_info[:2]);'
        f'exec(open(__file__,"rb").read() if held else sys.stdin.buffer.read({len(bootstrap)}))'
    )
    return f"python3 -I -S -X utf8 -c '{program}' agent.serve"


def agent_payload(python: bytes = _OWN_PYTHON) -> bytes:
    """Bytecode is of use only to our own version of Python, and is two thirds of the bytes."""
    with _lock:
        return _pack(python == _OWN_PYTHON)


@cache
def _sources() -> tuple[str, bytes, dict[str, bytes], dict[str, bytes]]:
    """The version, the bootstrap, the files that a host keeps as they are, and the modules."""
    files, modules = _read(_FILES), _read(_MODULES)
    modules["__init__.py"] = b""  # Ours imports a package that hosts do not get.
    version = hashlib.sha256(marshal.dumps([files, modules], _OLDEST_MARSHAL)).hexdigest()[:16]
    return version, (_HERE / "bootstrap.py").read_bytes(), files, modules


@cache
def _pack(with_bytecode: bool) -> bytes:
    """Each module is compressed by itself, so that a host unpacks only those that it imports."""
    _, bootstrap, files, modules = _sources()
    usual = [name for name, source in modules.items() if source and not _RARELY_USED.search(name)]
    compiled = map(_compiled, usual if with_bytecode else ())
    packed = [(name, zlib.compress(content, 3)) for name, content in (*modules.items(), *compiled)]
    kept = [*files.items(), ("modules", marshal.dumps(packed, _OLDEST_MARSHAL))]
    return b"%s%d\n%s" % (bootstrap, len(bundle := marshal.dumps(kept, _OLDEST_MARSHAL)), bundle)


def _read(patterns: tuple[str, ...]) -> dict[str, bytes]:
    names = sorted(name for pattern in patterns for name in glob(pattern, root_dir=_HERE))
    return {name: (_HERE / name).read_bytes() for name in names}


def _compiled(name: str) -> tuple[str, bytes]:
    """Compiling would be a fifth of a host's first job."""
    path = _HERE / name
    code = SourceFileLoader(path.stem, str(path)).get_code(path.stem)
    cached = Path(name).parent / "__pycache__" / f"{path.stem}.{sys.implementation.cache_tag}.pyc"
    return str(cached), MAGIC_NUMBER + _UNCHECKED_HASH + marshal.dumps(code)
