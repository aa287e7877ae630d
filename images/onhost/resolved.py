"""Records what the user's requirements resolved to, so that other hosts install the same."""

from __future__ import annotations

import json
import os
import re
import shutil
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

GIT_ADDRESS = re.compile(r"git\+\w+://[^\s#;]+")


def _origin(package: metadata.Distribution) -> Any:
    return json.loads(package.read_text("direct_url.json") or "{}")


def _texts(folder: str) -> Iterator[tuple[Path, str]]:
    """Links lead to the project's other files."""
    paths = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return ((path, path.read_text("utf-8")) for path in paths if not path.is_symlink())


def _split_revision(address: str) -> tuple[str, str]:
    """An "@" after the host starts the revision; one before it ends the login."""
    scheme, _, rest = address.partition("://")
    host, _, path = rest.partition("/")
    path, _, revision = path.partition("@")
    return f"{scheme}://{host}/{path}", revision


def _repository(address: str) -> tuple[str | None, str]:
    parts = urlsplit(os.path.expandvars(address))
    return parts.hostname, parts.path.rstrip("/").removesuffix(".git")


def _commits(folder: str) -> dict[str, str]:
    """Each git address as the user wrote it, `${TOKEN}` and all, and the same at its exact commit."""
    installed = {
        (_repository(origin["url"]), git.get("requested_revision", "")): git["commit_id"]
        for origin in map(_origin, metadata.distributions())
        if (git := origin.get("vcs_info"))
    }
    commits = {}
    for _, text in _texts(folder):
        for address in GIT_ADDRESS.findall(text):
            repository, revision = _split_revision(address)
            if commit := installed.get((_repository(repository), os.path.expandvars(revision))):
                commits[address] = f"{repository}@{commit}"
    return commits


def _other_commits(folder: str) -> list[str]:
    """Requirements for the git packages that uv found by itself, as in `tool.uv.sources`."""
    named = {_repository(_split_revision(address)[0]) for address in _commits(folder)}
    found = []
    for package in metadata.distributions():
        origin = _origin(package)
        if "vcs_info" in origin and _repository(origin["url"]) not in named:
            inside = f"#subdirectory={origin['subdirectory']}" if origin.get("subdirectory") else ""
            found.append(f"{package.name} @ git+{origin['url']}@{origin['vcs_info']['commit_id']}{inside}")
    return sorted(found)


def record(destination: str, folder: str) -> None:
    versions = {package.name: package.version for package in metadata.distributions() if not _origin(package)}
    partial = Path(folder).with_name("resolved.json")
    resolved = {"versions": versions, "commits": _commits(folder), "overrides": _other_commits(folder)}
    partial.write_text(json.dumps(resolved, indent=1, sort_keys=True))
    Path(destination).parent.mkdir(parents=True, exist_ok=True)
    partial.replace(destination)


def replay(source: str, folder: str, overrides: str) -> None:
    """Prints the versions, and ties git addresses to their commits: in `folder`, or else in `overrides`."""
    resolved = json.loads(Path(source).read_text())
    Path(overrides).write_text("".join(f"{line}\n" for line in resolved.get("overrides", ())), "utf-8")
    for path, text in _texts(folder):
        pinned = GIT_ADDRESS.sub(lambda match: resolved["commits"].get(match[0], match[0]), text)
        path.write_text(pinned, "utf-8")
    for name, version in resolved["versions"].items():
        print(f"{name}=={version}")


def scrub(*variables: str) -> None:
    """Installers note where a package came from, secrets included."""
    for package in metadata.distributions():
        for file in package.files or ():
            if file.name == "direct_url.json":
                text = file.read_text()
                for name in variables:
                    if secret := os.environ.get(name):
                        text = text.replace(secret, f"${{{name}}}").replace(quote(secret, ""), f"${{{name}}}")
                Path(file.locate()).write_text(text)


def _versions() -> dict[str, str]:
    return {package.name: package.version for package in metadata.distributions()}


def list_versions() -> None:
    print(json.dumps(_versions()))


def report(before: str) -> None:
    now = _versions()
    for name, version in json.loads(before).items():
        if now.get(name) != version:
            print(f":: the requirements moved {name} from {version} to {now.get(name)}")


def adopt_bytecode(folder: str) -> None:
    """Takes what was compiled in another install of the same wheels. Python ignores what does not match."""
    packages = Path(sysconfig.get_path("purelib"))
    for compiled in list(Path(folder).rglob("__pycache__")):
        with suppress(OSError):
            compiled.rename(packages / compiled.relative_to(folder))
    shutil.rmtree(folder, ignore_errors=True)


COMMANDS: dict[str, Any] = {
    "record": record,
    "replay": replay,
    "scrub": scrub,
    "list": list_versions,
    "report": report,
    "adopt-bytecode": adopt_bytecode,
}

if __name__ == "__main__":
    COMMANDS[sys.argv[1]](*sys.argv[2:])
