"""Reading the project's dependency files, and running uv on them."""

from __future__ import annotations

import hashlib
import json
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainrig.images.requirements import directive
from trainrig.inventories.encoding import decode_text
from trainrig.inventories.errors import TrainrigError
from trainrig.remote.agent.files import file_digest
from trainrig.remote.sync.tree import FOLDER, Tree


@dataclass(frozen=True)
class ProjectFiles:
    """The project as it is sent, which for a resumed run is its snapshot."""

    root: Path
    code: Tree

    def __contains__(self, path: str) -> bool:
        return path in self.code.files

    def source(self, path: str) -> Path:
        file = self.code.files.get(path)
        return Path(file.source) if file and file.link is None else self.root / path

    def read(self, path: str) -> str:
        """Returns clean text, however the file was saved."""
        try:
            text = decode_text(self.source(path).read_bytes())
        except OSError as error:
            raise TrainrigError(
                f"Cannot read {self.root / path}: {error.strerror}.", "Check `stack.requirements`."
            ) from None
        except UnicodeError:
            raise TrainrigError(f"{path} is not a text file.", "Save it as UTF-8.") from None
        return "".join(f"{line}\n" for line in text.splitlines())

    def digest(self, paths: list[str], *more: object) -> str:
        files = [self.code.files[path] for path in sorted(paths)]
        parts = [(file.path, file.link or file.stat == FOLDER or file_digest(file.source)) for file in files]
        text = json.dumps([parts, more], sort_keys=True, default=str)
        return directive("digest", hashlib.sha256(text.encode()).hexdigest()[:16])


def parse_toml(text: str, path: str) -> dict[str, Any]:
    import tomli

    try:
        return tomli.loads(text)
    except tomli.TOMLDecodeError as error:
        raise TrainrigError(f"{path} is not valid TOML: {error}.") from None


def run_uv(
    *arguments: str, cwd: Path, timeout: float, **variables: str | None
) -> subprocess.CompletedProcess[str]:
    """A variable whose value is None is unset."""
    from uv import find_uv_bin

    command = [find_uv_bin(), "--no-python-downloads", "--color", "never", *arguments]
    wanted = {**os.environ, "UV_SYSTEM_CERTS": "1", "UV_NO_WRAP": "1", **variables}
    env = {name: value for name, value in wanted.items() if value is not None}
    return subprocess.run(
        command, cwd=cwd, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=timeout
    )
