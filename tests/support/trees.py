"""Searches folders that running processes still change. `Path.rglob` fails if a folder goes meanwhile."""

import os
from contextlib import suppress
from pathlib import Path


def below(top, pattern="*"):
    """Lists the files and folders below `top` whose paths end in `pattern`, without following links."""
    assert top.is_dir(), top
    paths = (Path(parent, name) for parent, folders, files in os.walk(top) for name in folders + files)
    return sorted(path for path in paths if path.match(pattern))


def contents(top):
    """Reads every file below `top`, and leaves out those that are deleted before their turn."""
    found = {}
    for path in filter(Path.is_file, below(top)):
        with suppress(FileNotFoundError):
            found[path] = path.read_bytes()
    return found


def files_with(text, *tops):
    return [path for top in tops for path, content in contents(top).items() if text.encode() in content]
