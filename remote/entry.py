"""Runs one module of this package on a host, under a name that no project shadows: entry.py MODULE [ARGS].

The modules lie beside it in one file, because making and opening a hundred would slow each start. A Python of
another version than the sender's compiles what it imports, and caches that as usual.
"""

from __future__ import annotations

import gc
import marshal
import os
import sys
import zlib
from importlib import import_module
from importlib.machinery import ModuleSpec, SourceFileLoader

_PACKAGE = "trainrig_remote"
_files: dict[str, bytes] = {}
_here = os.path.dirname(os.path.abspath(__file__))


class _Importer(SourceFileLoader):
    @classmethod
    def find_spec(cls, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, *parts = name.split(".")
        place = "/".join([_here, *parts])
        is_package = f"{place}/__init__.py" in _files
        file = f"{place}/__init__.py" if is_package else f"{place}.py"
        if package != _PACKAGE or file not in _files:
            return None
        spec = ModuleSpec(name, cls(name, file), origin=file, is_package=is_package)
        spec.has_location = True
        return spec

    def get_data(self, path: str) -> bytes:
        return zlib.decompress(_files[path]) if path in _files else super().get_data(path)

    def path_stats(self, path: str) -> dict[str, int | None]:
        """The folder is named after the sources, so bytecode that is cached in it is never stale."""
        return {"mtime": 0, "size": None}


if __name__ == "__main__":
    gc.set_threshold(50_000)  # Collections during the imports would find nothing, and delay every command.
    if (packed := globals().get("modules")) is None:  # The bootstrap passes what it has just received.
        with open(f"{_here}/modules", "rb") as stored:
            packed = stored.read()
    _files.update((f"{_here}/{name}", content) for name, content in marshal.loads(packed))
    sys.meta_path.insert(0, _Importer)
    import_module(f"{_PACKAGE}.{sys.argv.pop(1)}").main()
