"""What a package's pyproject.toml, setup.cfg or setup.py declares, or a script's inline metadata.

uv reads these files itself. They are read here to choose a stack that fits, and to find the project's own
packages.
"""

from __future__ import annotations

import ast
import configparser
import posixpath
import re
import subprocess
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import cached_property
from typing import Any

from trainrig.cluster.project_files import ProjectFiles, parse_toml
from trainrig.images.requirements import PLACE, Line, canonical, directive, split_lines
from trainrig.inventories.errors import TrainrigError

_BUILD_TOOLS = ("setuptools", "hatch", "poetry", "flit", "pdm", "uv", "maturin", "scikit-build", "meson")
_BUILD_INPUT = re.compile(
    r"setup\.(py|cfg)$|requirements[^/]*\.(txt|in)$"
    r"|.*(\.(c|cc|cpp|cu|cuh|h|hpp|pyx|pxd|rs|f90)|CMakeLists\.txt|meson\.build|Cargo\.toml)$"
)
# The host has no .git, so plug-ins that read the version from it are told.
_VERSION_VARIABLES = {
    "setuptools[-_]scm|use_scm_version|hatch-vcs|flit[-_]scm": "SETUPTOOLS_SCM_PRETEND_VERSION",
    "poetry-dynamic-versioning": "POETRY_DYNAMIC_VERSIONING_BYPASS",
    "uv-dynamic-versioning": "UV_DYNAMIC_VERSIONING_BYPASS",
    """source *= *["']scm""": "PDM_BUILD_SCM_VERSION",
}
_INLINE_METADATA = re.compile(r"^# /// script\n((?:#(?: .*)?\n)+)# ///$", re.M)


def extras_of(text: str) -> list[str]:
    """Returns the names in the first pair of brackets, as in `name[a,b]`."""
    found = re.match(r"[^\[;@]*\[([^\]]*)\]", text)
    return [canonical(name) for name in re.findall(r"[\w.-]+", found[1])] if found else []


@dataclass(frozen=True)
class Package:
    """A folder of the project with packaging files."""

    files: ProjectFiles
    folder: str
    manifest: str = "pyproject.toml"

    def path(self, name: str) -> str:
        return posixpath.normpath(posixpath.join(self.folder, name))

    def text(self, name: str) -> str:
        return self.files.read(self.path(name)) if self.files.source(self.path(name)).is_file() else ""

    @cached_property
    def toml(self) -> dict[str, Any]:
        return parse_toml(self.text(self.manifest), self.path(self.manifest))

    def get(self, *keys: str) -> Any:
        value: Any = self.toml
        for key in keys:
            value = value.get(key) if isinstance(value, dict) else None
        return value

    def named(self, *keys: str) -> dict[str, Any]:
        """Returns a table whose keys are the names of packages, extras or groups, in their canonical form."""
        return {canonical(name): value for name, value in (self.get(*keys) or {}).items()}

    @cached_property
    def uv_settings(self) -> dict[str, Any]:
        """Those of the project's top folder, which may be the workspace, apply unless it has its own."""
        above = Package(self.files, ".").uv_settings if self.folder != "." else {}
        own = parse_toml(self.text("uv.toml"), self.path("uv.toml"))
        return {**above, **(self.get("tool", "uv") or {}), **own}

    @cached_property
    def name(self) -> str:
        if name := self.get("project", "name") or self.get("tool", "poetry", "name"):
            return canonical(name)
        found = re.search(r"""\bname *= *["']?([\w.-]+)""", self.text("setup.cfg") + self.text("setup.py"))
        return canonical(found[1]) if found else ""

    @cached_property
    def uses_poetry(self) -> bool:
        """A project that has moved to uv may still have Poetry as its build backend."""
        has_tables = self.get("tool", "poetry") is not None and self.get("tool", "uv") is None
        return self.path("uv.lock") not in self.files and (
            has_tables or self.path("poetry.lock") in self.files
        )

    @property
    def is_installable(self) -> bool:
        """Otherwise the file only lists dependencies, as for a folder of scripts."""
        if False in (self.get("tool", "uv", "package"), self.get("tool", "poetry", "package-mode")):
            return False
        if self.uses_poetry and "poetry" in (self.get("build-system", "build-backend") or "poetry"):
            module = re.compile(rf"(src/)?{self.name.replace('-', '[_/]')}(\.py|/.+)", re.I)
            has_code = self.get("tool", "poetry", "packages") or any(map(module.fullmatch, self.contents()))
            return bool(has_code and self.get("build-system"))
        in_src = any(fnmatch(path, "src/*/__init__.py") for path in self.contents())
        builds = self.get("build-system") or self.text("setup.py") or self.get("tool", "uv", "package")
        return bool(builds or (self.get("project") and in_src))

    @property
    def can_be_editable(self) -> bool:
        """A build backend of the project's own may know nothing of editable installs."""
        return not self.get("build-system", "backend-path")

    @cached_property
    def extras(self) -> dict[str, list[str]]:
        return self.named("project", "optional-dependencies") or self._setuptools[1]

    @cached_property
    def groups(self) -> dict[str, list[Any]]:
        groups = self.named("dependency-groups")
        if older := self.get("tool", "uv", "dev-dependencies"):
            groups["dev"] = [*groups.get("dev", ()), *older]
        return groups

    def python_range(self) -> Iterator[str]:
        if wanted := self.get("project", "requires-python"):
            yield directive("python", wanted) + self.place("requires-python")
        elif wanted := self._setuptools[2]:
            yield directive("python", wanted) + self.place(wanted)

    def settings_digest(self, inputs: Sequence[str] = ()) -> str:
        """Changes with the tables that installers read, and with the files in `inputs`."""
        tools = {k: v for k, v in (self.get("tool") or {}).items() if k.startswith(_BUILD_TOOLS)}
        tables = [self.get(name) for name in ("project", "build-system", "dependency-groups")]
        return self.files.digest(list(map(self.path, inputs)), tables, tools, self.uv_settings)

    def build_directives(self) -> Iterator[str]:
        """An edit to the code changes none of these, unless the code is compiled or copied."""
        yield self.settings_digest(
            [path for path in self.contents() if _BUILD_INPUT.match(path) or not self.can_be_editable]
        )
        text = "".join(map(self.text, ("pyproject.toml", "setup.py", "setup.cfg")))
        for sign, variable in _VERSION_VARIABLES.items():
            if self.name and re.search(sign, text):
                yield directive("build", self.name, variable, self._tagged_version())

    def dependencies(self, extras: Sequence[str] = (), groups: Sequence[str] = ()) -> Iterator[Line]:
        """Yields those that are written out. One that `tool.uv.sources` finds in the project is a path."""
        pending = [("", ""), *(("extra", name) for name in extras), *(("group", name) for name in groups)]
        seen = set()
        while pending:
            if (part := pending.pop(0)) in seen:
                continue
            seen.add(part)
            for entry in self._listed(*part):
                if isinstance(entry, dict):
                    pending.append(("group", canonical(entry.get("include-group", ""))))
                    continue
                line = Line(re.sub(r"\{root:uri\}|file:///\$\{PROJECT_ROOT\}", f"./{self.folder}", entry), "")
                if line.package == self.name:
                    pending += [("extra", name) for name in extras_of(entry)]
                    continue
                place = self.place(entry)
                for text in self._own_sources(line, part) or [line.text]:
                    yield Line(text + place, place.removeprefix(PLACE))

    def _listed(self, kind: str, name: str) -> list[Any]:
        if kind:
            return (self.extras if kind == "extra" else self.groups).get(name, [])
        listed = self.get("project", "dependencies") or self._setuptools[0]
        if not isinstance(listed, list) or not all(isinstance(entry, str) for entry in listed):
            raise TrainrigError(
                f"{self.path(self.manifest)}: `dependencies` is not a list of requirements.",
                'Write it like dependencies = ["numpy>=2"]',
            )
        return listed

    def _own_sources(self, line: Line, part: tuple[str, str]) -> list[str]:
        """Returns a line for each source of the package that is a path or a member of the workspace."""
        owners = (self, Package(self.files, "."))
        owner = next((each for each in owners if line.package in each.named("tool", "uv", "sources")), None)
        sources = owner.named("tool", "uv", "sources")[line.package or ""] if owner else []
        extras, texts = f"[{','.join(names)}]" if (names := extras_of(line.text)) else "", []
        for source in sources if isinstance(sources, list) else [sources]:
            if any((kind, canonical(source[kind])) != part for kind in ("extra", "group") if kind in source):
                continue
            paths = [owner.path(source["path"])] if owner and "path" in source else []
            if source.get("workspace"):
                folders = (
                    posixpath.dirname(p) for p in self.files.code.files if p.endswith("pyproject.toml")
                )
                members = (Package(self.files, folder or ".") for folder in folders)
                paths = [member.folder for member in members if member.name == line.package]
            markers = " and ".join(f"({marker})" for marker in (line.marker, source.get("marker")) if marker)
            texts += [f"{posixpath.join('.', path)}{extras}{markers and f' ; {markers}'}" for path in paths]
        return texts

    @cached_property
    def _setuptools(self) -> tuple[list[str], dict[str, list[str]], str]:
        """Dependencies, extras and range of Pythons, as far as they can be read without a build."""
        config = configparser.ConfigParser(interpolation=None)
        values: dict[str, Any] = {}
        with suppress(configparser.Error, SyntaxError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            config.read_string(self.text("setup.cfg"))
            if "options" in config:
                values.update(config["options"])
            if "options.extras_require" in config:
                values["extras_require"] = dict(config["options.extras_require"])
            for node in ast.walk(ast.parse(self.text("setup.py"))):
                if isinstance(node, ast.keyword) and node.arg:
                    with suppress(ValueError, TypeError):
                        values[node.arg] = ast.literal_eval(node.value)
        if named := self.get("tool", "setuptools", "dynamic", "dependencies", "file"):
            values["install_requires"] = f"file: {named if isinstance(named, str) else ','.join(named)}"

        def listed(value: str | Sequence[str]) -> list[str]:
            text = value if isinstance(value, str) else "\n".join(value)
            if text.startswith("file:"):
                text = "".join(self.text(name.strip()) for name in text.removeprefix("file:").split(","))
            return [line.text for line in split_lines("", text) if line.text]

        extras = {
            canonical(name): listed(value) for name, value in (values.get("extras_require") or {}).items()
        }
        return listed(values.get("install_requires") or ""), extras, values.get("python_requires", "")

    def contents(self) -> list[str]:
        prefix = "" if self.folder == "." else f"{self.folder}/"
        return [path.removeprefix(prefix) for path in self.files.code.files if path.startswith(prefix)]

    @cached_property
    def _rows(self) -> list[tuple[str, str]]:
        return [
            (f"{self.path(name)}:{number}", row.removeprefix("# ") if name.endswith(".py") else row)
            for name in (self.manifest, "setup.cfg", "setup.py")
            for number, row in enumerate(self.text(name).replace("\\", "").splitlines(), 1)
        ]

    def place(self, text: str) -> str:
        """Returns the comment that names the line on which `text` is a key, or else a value."""
        word = re.escape(text)
        for pattern in (rf"""^["']?{word}["']? *=""", rf"""^[^#]*["']{word}["']|(^|=)\s*{word}\s*$"""):
            search = re.compile(pattern).search
            if place := next((place for place, row in self._rows if search(row)), None):
                return PLACE + place
        return PLACE + (self._rows[0][0] if self._rows else self.path(self.manifest))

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


class Script(Package):
    """A script, whose `# /// script` block stands for a pyproject.toml."""

    uses_poetry = is_installable = False

    def text(self, name: str) -> str:
        return super().text(name) if name == self.manifest else ""

    @cached_property
    def toml(self) -> dict[str, Any]:
        if not (block := _INLINE_METADATA.search(self.text(self.manifest))):
            return {}
        table = parse_toml(re.sub(r"(?m)^# ?", "", block[1]), f"The metadata in {self.path(self.manifest)}")
        return {"project": {"dependencies": [], **table}, "tool": table.get("tool", {})}


def package_at(files: ProjectFiles, path: str) -> Package:
    """Returns the script at `path`, or the package to which the file at `path` belongs."""
    folder, name = posixpath.split(path)
    if (script := name.removesuffix(".lock")).endswith(".py") and name != "setup.py":
        return Script(files, folder or ".", script)
    return Package(files, folder or ".")
