"""What a project's packaging files say, as lines of a requirements file."""

from __future__ import annotations

import hashlib
import json
import posixpath
import re
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import cached_property
from pathlib import Path
from typing import Any

from trainrig.images.requirements import PLACE, Line, canonical, directive
from trainrig.inventories.encoding import decode_text
from trainrig.inventories.errors import TrainrigError
from trainrig.remote.agent.files import file_digest
from trainrig.remote.sync.tree import FOLDER, Tree

_BUILD_TOOLS = ("setuptools", "hatch", "poetry", "flit", "pdm", "uv", "maturin", "scikit-build", "meson")
_BUILD_INPUT = re.compile(
    r"setup\.(py|cfg)$|requirements[^/]*\.(txt|in)$"
    r"|.*(\.(c|cc|cpp|cu|cuh|h|hpp|pyx|pxd|rs|f90)|CMakeLists\.txt|meson\.build|Cargo\.toml)$"
)
# The host has no .git, so plug-ins that read the version from it are told.
_VERSION_VARIABLES = {
    "setuptools[-_]scm|use_scm_version|hatch-vcs|flit[-_]scm": "SETUPTOOLS_SCM_PRETEND_VERSION_FOR_{name}",
    "poetry-dynamic-versioning": "POETRY_DYNAMIC_VERSIONING_BYPASS",
    "uv-dynamic-versioning": "UV_DYNAMIC_VERSIONING_BYPASS",
    """source *= *["']scm""": "PDM_BUILD_SCM_VERSION",
}


@dataclass(frozen=True)
class ProjectFiles:
    """The project as it is sent, which for a resumed run is its snapshot."""

    root: Path
    code: Tree

    def source(self, path: str) -> Path:
        file = self.code.files.get(path)
        return Path(file.source) if file and file.link is None else self.root / path

    def read(self, path: str) -> str:
        """Clean text, however it was saved."""
        try:
            text = decode_text(self.source(path).read_bytes())
        except (OSError, UnicodeDecodeError) as error:
            cause = error.strerror if isinstance(error, OSError) else "it is not text"
            raise TrainrigError(
                f"Cannot read {self.root / path}: {cause}.", "Check `stack.requirements`."
            ) from None
        return "".join(f"{line}\n" for line in text.splitlines())

    def digest(self, paths: list[str], *more: object) -> str:
        files = [self.code.files[path] for path in sorted(paths)]
        parts = [(file.path, file.link or file.stat == FOLDER or file_digest(file.source)) for file in files]
        text = json.dumps([parts, more], sort_keys=True, default=str)
        return directive("digest", hashlib.sha256(text.encode()).hexdigest()[:16])


@dataclass(frozen=True)
class Package:
    """A folder of the project with a pyproject.toml or a setup.py."""

    files: ProjectFiles
    folder: str

    def path(self, name: str) -> str:
        return posixpath.normpath(posixpath.join(self.folder, name))

    def text(self, name: str) -> str:
        return self.files.read(self.path(name)) if self.files.source(self.path(name)).is_file() else ""

    @cached_property
    def toml(self) -> dict[str, Any]:
        import tomli

        try:
            return tomli.loads(self.text("pyproject.toml"))
        except tomli.TOMLDecodeError as error:
            raise TrainrigError(f"{self.path('pyproject.toml')} is not valid TOML: {error}.") from None

    def get(self, *keys: str) -> Any:
        value: Any = self.toml
        for key in keys:
            value = value.get(key) if isinstance(value, dict) else None
        return value

    @cached_property
    def name(self) -> str:
        if name := self.get("project", "name") or self.get("tool", "poetry", "name"):
            return canonical(name)
        found = re.search(r"""\bname *= *["']?([\w.-]+)""", self.text("setup.cfg") + self.text("setup.py"))
        return canonical(found[1]) if found else ""

    @property
    def is_installable(self) -> bool:
        """Otherwise the file only lists dependencies, as for a folder of scripts."""
        if False in (self.get("tool", "uv", "package"), self.get("tool", "poetry", "package-mode")):
            return False
        in_src = any(fnmatch(path, "src/*/__init__.py") for path in self._contents())
        return bool(self.get("build-system") or self.text("setup.py") or (self.get("project") and in_src))

    @property
    def can_be_editable(self) -> bool:
        """A build backend of the project's own may know nothing of editable installs."""
        return not self.get("build-system", "backend-path")

    def python_range(self) -> Iterator[str]:
        if wanted := self.get("project", "requires-python"):
            yield directive("python", wanted) + self._place("requires-python")

    def build_directives(self) -> Iterator[str]:
        """An edit to the code changes none of these, unless the code is compiled or copied."""
        tools = {k: v for k, v in (self.get("tool") or {}).items() if k.startswith(_BUILD_TOOLS)}
        inputs = [path for path in self._contents() if _BUILD_INPUT.match(path) or not self.can_be_editable]
        yield self.files.digest(
            list(map(self.path, inputs)), self.get("project"), self.get("build-system"), tools
        )
        text = "".join(map(self.text, ("pyproject.toml", "setup.py", "setup.cfg")))
        for sign, variable in _VERSION_VARIABLES.items():
            if re.search(sign, text):
                name = variable.format(name=self.name.upper().replace("-", "_"))
                yield directive("env", name, self._tagged_version())

    def dependencies(self, extras: str = "") -> Iterator[Line]:
        """Those that are written out, each with the source that `tool.uv.sources` gives it."""
        wanted, seen = [None, *re.findall(r"[\w.-]+", extras)], set()
        optional = {canonical(k): v for k, v in (self.get("project", "optional-dependencies") or {}).items()}
        while wanted:
            if (extra := wanted.pop(0)) in seen:
                continue
            seen.add(extra)
            texts = optional.get(canonical(extra)) if extra else self.get("project", "dependencies")
            for text in texts or ():
                line = Line(re.sub(r"\{root:uri\}|file:///\$\{PROJECT_ROOT\}", f"./{self.folder}", text), "")
                named_extras = "".join(re.findall(r"^[\w.\s-]+(\[[^\]]*\])", text))
                if line.package == self.name:
                    wanted += re.findall(r"[\w.-]+", named_extras)
                    continue
                place = self._place(text)
                for sourced in self._with_sources(line, named_extras):
                    yield Line(sourced + place, place.removeprefix(PLACE))

    def _with_sources(self, line: Line, extras: str) -> Iterator[str]:
        owners = (self, Package(self.files, "."))
        for owner in owners:
            for name, sources in (owner.get("tool", "uv", "sources") or {}).items():
                if canonical(name) == line.package:
                    for source in sources if isinstance(sources, list) else [sources]:
                        yield from owner._from_source(line, extras, source)
                    return
        yield line.text

    def _from_source(self, line: Line, extras: str, source: dict[str, Any]) -> Iterator[str]:
        markers = " and ".join(f"({marker})" for marker in (line.marker, source.get("marker")) if marker)
        only = f" ; {markers}" if markers else ""
        if "path" in source:
            yield f"./{self.path(source['path'])}{extras}{only}"
        elif source.get("workspace"):
            folders = (posixpath.dirname(p) for p in self.files.code.files if p.endswith("pyproject.toml"))
            members = (Package(self.files, folder or ".") for folder in folders)
            yield from (f"./{each.folder}{extras}{only}" for each in members if each.name == line.package)
        elif "git" in source or "url" in source:
            url = source.get("url") or f"git+{source['git'].removeprefix('git+')}"
            url += "".join(f"@{source[key]}" for key in ("rev", "tag", "branch") if key in source)
            url += f"#subdirectory={source['subdirectory']}" if "subdirectory" in source else ""
            yield f"{line.package}{extras} @ {url}{only}"
        else:
            indexes = self.get("tool", "uv", "index") or ()
            yield from (
                f"--extra-index-url {i['url']}" for i in indexes if i.get("name") == source.get("index")
            )
            yield line.text

    def _contents(self) -> list[str]:
        prefix = "" if self.folder == "." else f"{self.folder}/"
        return [path.removeprefix(prefix) for path in self.files.code.files if path.startswith(prefix)]

    def _place(self, text: str) -> str:
        rows = self.text("pyproject.toml").replace("\\", "").splitlines()
        pattern = re.compile(rf"""^[^#]*["']{re.escape(text)}["']|^{re.escape(text)} *=""")
        number = next((number for number, row in enumerate(rows, 1) if pattern.search(row)), 1)
        return f"{PLACE}{self.path('pyproject.toml')}:{number}"

    def _tagged_version(self) -> str:
        """The last tag alone, so that a commit costs no new environment."""
        tag = ""
        with suppress(OSError):
            command = ["git", "describe", "--tags", "--abbrev=0", "--match", "*[0-9]*"]
            tag = subprocess.run(
                command, cwd=self.files.root / self.folder, capture_output=True, text=True
            ).stdout
        version = re.search(r"(\d+(\.\d+)*)((a|b|rc)\d+)?$", tag.strip())
        return f"{version[0] if version else 0}+snapshot"
