import json
import re
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest

from trainrig.inventories.errors import InventoryError
from trainrig.inventories.loader import load_inventory, parse_inventory
from trainrig.inventories.overrides import as_json, format_override, parse_override

FILE = """provider: aws
machines: {type: g5.xlarge, regions: [us-east-1], count: 3, tags: &shared {A: b}}
limits:
job: {env: *shared}
"""


def with_set(*texts, file=FILE):
    stored = json.dumps(dict(map(parse_override, texts)))
    return parse_inventory(file, "f", json.loads(stored))


@pytest.mark.parametrize(
    ("key", "text"),
    [
        ("machines.count", "2"),
        ("machines.count", ""),
        ("machines.spot", "No"),
        ("machines.security_groups", "[a, 'b c']"),
        ("machines.regions", "a"),
        ("machines.image", "null"),
        ("machines.image", "'null'"),
        ("limits.lifetime", "1h30m"),
        ("stack.tensorflow", "2.20"),
        ("stack.tensorflow", '"2.20"'),
        ("job.command", "python 'a b.py' --lr=1e-4"),
        ("job.command", "[x, null, 0755]"),
        ("job.env", "{A: null, B: no}"),
        ("job.launcher", "MPI"),
    ],
)
def test_a_value_means_what_it_would_in_the_file(key, text):
    section, name = key.split(".")
    in_file = parse_inventory(f"provider: aws\n{section}:\n  {name}: {text}\n")
    assert with_set(f"{key}={text}", file="provider: aws") == in_file


@pytest.mark.parametrize(
    "text", ["", "null", "a: b #c", "[1, 2]", '{"a": 1}', "'quoted'", " x=y ", "*", "a\nb"]
)
def test_a_variable_arrives_as_typed(text):
    inventory = with_set(f"job.env.X={text}")
    assert (inventory.job.env, inventory.machines.tags) == ({"A": "b", "X": text}, {"A": "b"})


def test_text_that_yaml_would_cut_or_refuse_stays_whole():
    assert with_set("ssh.proxy_command=nc %h: %p #1").ssh.proxy_command == "nc %h: %p #1"
    assert with_set("job.command='a b.py' --x").job.command == ("a b.py", "--x")
    assert with_set("job.data.sets/v1.2=s3://sets/c").job.data == {"sets/v1.2": "s3://sets/c"}


def test_other_values_stay_unless_they_are_the_alternative():
    machines = with_set("machines={gpu: 'A10G:4', count: ~}", "limits.budget=5").machines
    assert (machines.gpu, machines.type, machines.count, machines.regions) == (
        "A10G:4",
        (),
        1,
        ("us-east-1",),
    )


def test_python_values(tmp_path):
    (path := tmp_path / "a.yaml").write_text(FILE)
    overrides = {
        "machines.count": 2,
        "machines.spot": False,
        "limits.lifetime": timedelta(hours=2),
        "job.command": ("python", Path("a/b.py"), 0.1),
        "job.env.A": None,
        "machines.regions": np.array(["eu-west-1", "eu-west-2"]),
    }
    inventory = load_inventory(path, overrides)
    assert inventory.machines.regions == ("eu-west-1", "eu-west-2")
    assert (inventory.machines.count, inventory.machines.spot, inventory.limits.lifetime) == (2, False, 7200)
    assert (inventory.job.command, inventory.job.env) == (("python", "a/b.py", "0.1"), {})
    assert load_inventory(path, json.loads(json.dumps(as_json(overrides)))) == inventory
    for value, expected in [(4, "'4' is not a duration"), (object(), "not an inventory value")]:
        with pytest.raises(InventoryError, match=f"override limits.lifetime: .*{expected}"):
            load_inventory(path, {"limits.lifetime": value})


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["machines.count"], "'machines.count' is not KEY=VALUE"),
        (["machines.count=two"], "override machines.count: machines.count must be a whole number, not 'two'"),
        (["machines.cont="], "override machines.cont: unknown key 'machines.cont'. Did you mean 'count'?"),
        (["count=2"], "override count: unknown key 'count'. Did you mean 'machines.count'?"),
        (["machines.count.x=2"], "override machines.count.x: unknown key"),
        (["machines=2"], "override machines: machines must be"),
        (["job.env.A-B=c"], "override job.env.A-B: job.env.A-B: 'A-B' is not a variable name"),
        (["job.command=[a, b"], "override job.command:1: "),
        (["machines.gpu=T4", "machines.type=a"], "override machines.gpu: machines: `type` and `gpu` both"),
        (["provider=ssh"], "override provider: `provider: ssh` rents nothing"),
    ],
)
def test_a_mistake_names_the_override(texts, expected):
    with pytest.raises(InventoryError, match=re.escape(expected)):
        with_set(*texts)


@pytest.mark.parametrize("body", ["machines: [a]", "machines: {disk_gb: 1}"])
def test_a_mistake_in_the_file_still_names_the_file(body):
    with pytest.raises(InventoryError, match=r"^f:2: machines"):
        with_set("machines.count=2", file=f"provider: aws\n{body}")


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("machines.count", "2"),
        ("machines.type", ["g5.xlarge", "it's"]),
        ("machines.gpu", None),
        ("machines", {"count": "2", "gpu": None}),
        ("cloud.profile", "null"),
        ("cloud.profile", "'quoted' é"),
        ("job.env.A", "[as typed]"),
    ],
)
def test_a_formatted_override_reads_back_the_same(key, value):
    assert parse_override(format_override(key, value)) == (key, value)
