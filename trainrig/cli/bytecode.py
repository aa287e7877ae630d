"""A bytecode cache for the code that `dataclasses` and `typing` generate during imports.

Python caches modules, but compiles each dataclass's methods and each quoted annotation again in every
process, which is a sixth of a short command. This cache lies beside our own bytecode and is keyed by the
source text, so it cannot go stale.
"""

from __future__ import annotations

import atexit
import dataclasses
import marshal
import typing
from contextlib import suppress
from importlib.util import MAGIC_NUMBER, cache_from_source
from pathlib import Path
from types import CodeType
from typing import Any

from inventories.files import write_atomically

_MOST_ENTRIES = 5000


class BytecodeCache:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._code: dict[tuple[str, str, str], CodeType] = {}
        with suppress(OSError, EOFError, ValueError, TypeError):
            if (stored := path.read_bytes()).startswith(MAGIC_NUMBER):
                self._code = dict(marshal.loads(stored[len(MAGIC_NUMBER) :]))
        self._stored = len(self._code)

    def compile(self, source: Any, name: str, mode: str, *more: Any, **options: Any) -> Any:
        if more or options or not isinstance(source, str):
            return compile(source, name, mode, *more, **options)
        if (key := (source, name, mode)) not in self._code:
            self._code[key] = compile(source, name, mode, dont_inherit=True)
        return self._code[key]

    def exec(self, source: str | CodeType, *namespaces: Any, **options: Any) -> None:
        code = self.compile(source, "<string>", "exec") if isinstance(source, str) else source
        exec(code, *namespaces, **options)

    def save(self) -> None:
        if len(self._code) > self._stored:
            kept = dict(self._code) if len(self._code) <= _MOST_ENTRIES else {}
            with suppress(OSError):
                write_atomically(self._path, MAGIC_NUMBER + marshal.dumps(kept))


def cache_generated_code() -> None:
    """Only for a process of our own. Each name shadows the built-in function within that one module."""
    cache = BytecodeCache(Path(cache_from_source(str(Path(__file__).with_name("generated.py")))))
    vars(dataclasses)["exec"], vars(typing)["compile"] = cache.exec, cache.compile
    atexit.register(cache.save)
