import json
from pathlib import Path

import pytest
from jsonschema import Draft7Validator
from ruamel.yaml import YAML

from trainrig.inventories.errors import InventoryError
from trainrig.inventories.json_schema import DESCRIPTIONS, json_schema
from trainrig.inventories.loader import parse_inventory

ROOT = Path(__file__).parents[2]
VALIDATOR = Draft7Validator(json.loads(json.dumps(json_schema())))
SPELLINGS = """~|null||2|"2"|100|0.5|1e3|2.20|no|True|"yes"|0|AWS|Mpi|none|90m|1 hour 30 min|a|a b|10.0.0.0/8|s3://abc/d
|[]|[a, 1, true, null]|{}|{A: 1, B: }|{a: s3://abc}""".replace("\n", "").split("|")


def editor_accepts(text):
    return VALIDATOR.is_valid(YAML(typ="safe").load(text))


def test_the_shipped_inventories_are_valid():
    Draft7Validator.check_schema(json_schema())
    paths = [*ROOT.glob("inventories/*.yaml"), *ROOT.glob("examples/*/inventories/*.yaml")]
    assert paths and [path for path in paths if not editor_accepts(path.read_text())] == []


@pytest.mark.parametrize("key", DESCRIPTIONS)
def test_it_accepts_what_the_loader_accepts(key):
    nested = "".join(f"\n{'  ' * depth}{name}:" for depth, name in enumerate(key.split(".")))
    head = {"provider": "", "hosts": "provider: ssh"}.get(key, "provider: aws")
    loaded = 0
    for text in (f"{head}{nested} {value}" for value in SPELLINGS):
        try:
            parse_inventory(text)
        except InventoryError:
            continue
        loaded += 1
        assert editor_accepts(text), text
    assert loaded


@pytest.mark.parametrize(
    "body",
    [
        "machnes: {}",
        "machines: {count: 0}",
        "machines: {count: two}",
        "machines: {spot: maybe}",
        "limits: {lifetime: 4}",
        "job: {launcher: mip}",
        "job: {command: [{a: b}]}",
    ],
)
def test_it_finds_mistakes(body):
    assert not editor_accepts(f"provider: aws\n{body}")
