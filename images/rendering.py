"""The Jinja environment behind every script that goes on a machine."""

from __future__ import annotations

import shlex
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jinja2 import BytecodeCache, Environment


class Verbatim(str):
    """Text that is already shell, and is therefore not quoted."""


def _quote(value: object) -> str:
    from jinja2 import Undefined

    if isinstance(value, Verbatim):
        return value
    if isinstance(value, Undefined):
        return str(value)
    if isinstance(value, list | tuple):
        return " ".join(_quote(item) for item in value)
    return shlex.quote(str(value))


@cache
def _program(name: str) -> Verbatim:
    return Verbatim((Path(__file__).parent / "onhost" / f"{name}.py").read_text(encoding="utf-8").rstrip())


def compiled_templates() -> BytecodeCache | None:
    """Compiling takes longer than a short job. Settings are compiled in, so the name follows this file."""
    from jinja2 import FileSystemBytecodeCache

    try:
        return FileSystemBytecodeCache(pattern=f"trainrig-{Path(__file__).stat().st_mtime_ns}-%s.cache")
    except (OSError, RuntimeError):
        return None


@cache
def _environment() -> Environment:
    from jinja2 import Environment, FileSystemLoader, StrictUndefined

    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent / "templates"),
        bytecode_cache=compiled_templates(),
        undefined=StrictUndefined,
        finalize=_quote,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        # The default, "{#", is also how bash asks for a length.
        comment_start_string="{##",
    )
    environment.filters["verbatim"] = Verbatim
    environment.globals["program"] = _program
    return environment


def preload() -> None:
    """Jinja is imported on first use. A caller that is waiting for something else can get that done."""
    _environment()


def render(template: str, **values: object) -> str:
    """Each `{{ value }}` becomes one shell word, and a list several, unless marked `| verbatim`."""
    return _environment().get_template(template).render(**values)
