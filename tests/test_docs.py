"""What the docs name exists, and what exists is in the docs."""

import re
import shlex
from pathlib import Path

import pytest

from trainer.options import _parser
from trainrig.inventories.loader import parse_inventory
from trainrig.inventories.schema import Inventory, Section
from trainrig.tasks import ns

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("examples/*/README.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def keys(section=Inventory, prefix=""):
    for name, field in section.model_fields.items():
        if Section in getattr(field.annotation, "__mro__", ()):
            yield from keys(field.annotation, f"{prefix}{name}.")
        else:
            yield prefix + name


def flags_of(task):
    return {f"--{argument.name.replace('_', '-')}" for argument in task.get_arguments()}


def snippets(page):
    parts = page.read_text().replace("\\\n", " ").split("```")
    inline = [span for prose in parts[::2] for span in re.findall(r"`([^`]+)`", prose)]
    return inline + [line for block in parts[1::2] for line in block.splitlines()]


@each_page
def test_documented_commands_and_flags_exist(page):
    makefiles = (ROOT / "Makefile").read_text() + (ROOT / "trainrig/starter/tasks.mk").read_text()
    targets = {name for line in re.findall(r"^\.PHONY:(.*)", makefiles, re.M) for name in line.split()}
    for snippet in snippets(page):
        if not re.match(r"(trainrig|fab|make|trainrig-trainer|python -m trainer) [-a-z]", snippet):
            continue
        program, *words = shlex.split(snippet, comments=True)
        words = words[: words.index("--")] if "--" in words else words
        flags = {word.partition("=")[0] for word in words if word.startswith("--")} - {"--help"}
        if program == "make":
            assert words[0] in targets, snippet
        elif "trainer" in (program[-7:], *words[1:2]):
            assert flags <= _parser()._option_string_actions.keys(), snippet
        elif names := [word for word in words if not word.startswith("-")]:
            assert flags <= flags_of(ns[names[0]]), snippet


@each_page
def test_documented_keys_inventories_and_links_exist(page):
    text, known = page.read_text(), list(keys())
    for key in re.findall(r"`((?:machines|cloud|ssh|limits|stack|job)\.[a-z_.]+)[`:]", text):
        assert any(name == key or name.startswith(f"{key}.") for name in known), key
    for block in re.findall(r"```yaml\n(.*?)```", text, re.S):
        parse_inventory(block if "provider:" in block else f"provider: local\n{block}")
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / target).exists(), target


def test_every_task_key_and_page_is_documented():
    commands, reference = ((ROOT / f"docs/{name}.md").read_text() for name in ("commands", "inventory"))
    assert [name for name in ns.tasks if f"| `{name}` |" not in commands] == []
    assert [key for key in keys() if f"`{key}`" not in reference] == []
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"docs/{page.name}" not in readme] == []
