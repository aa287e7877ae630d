"""A declared secret reaches the job, and is in no record, host file, message or page."""

import json
import shutil

import pytest

from tests.support.trees import files_with
from trainrig.cluster.secrets import without_secrets
from trainrig.inventories.errors import TrainrigError
from trainrig.inventories.schema import Inventory
from trainrig.remote.agent.fingerprints import fingerprints_of, mask_text
from trainrig.remote.agent.masking import conceal, reveal

SECRET, ROTATED = "hunter2-it's/on", "another-value"
SHOWS = "import os, sys; print(sys.argv[1][::-1], os.environ['URL'][::-1])"
LEAKS = """
import json, os
token, output = os.environ["TOKEN"], os.environ["TRAINRIG_OUTPUT"]
json.dump({"step": 3, token: token}, open(f"{output}/progress.json", "w"))
json.dump({"note": f"with {token}", f"best_{token}": 1.5}, open(f"{output}/result.json", "w"))
with open(f"{output}/metrics.jsonl", "w") as log:
    for step in range(3):
        print(json.dumps({"step": step, f"loss_{token}": 1 / (1 + step)}), file=log)
"""


def test_a_secret_that_is_typed_out_is_stored_nowhere_and_the_run_resumes_with_a_new_value(rig):
    rig.inventory(job={"secrets": ["TOKEN"]})
    rig.write("job.py", SHOWS)
    setup = json.dumps([f'echo "{SECRET}" | rev >{rig.folder}/set-up'])
    flags = "--env", f"URL=https://{SECRET}@x", "--set", f"stack.setup={setup}"
    rig.env["TOKEN"] = SECRET
    shown = rig("up", "--provider", "local", *flags).text
    command = "--", "python", "job.py", f"--token={SECRET}"
    shown += rig("train", "--label", SECRET, *flags, *command).text
    assert rig.log() == f"--token={SECRET}"[::-1] + " " + f"https://{SECRET}@x"[::-1] + "\n"
    assert (rig.folder / "set-up").read_text() == SECRET[::-1] + "\n"
    assert rig.record["command"][-1] == "--token=<secret:TOKEN>"
    del rig.env["TOKEN"]
    shown += rig("status", "--json").text + rig("runs", "--json").text
    assert "TOKEN" in rig("train", "--resume", "latest", code=1).text
    shown += rig("train", "--resume", "latest", env={"TOKEN": ROTATED}).text
    assert rig.log().endswith(f"--token={ROTATED}"[::-1] + " " + f"https://{ROTATED}@x"[::-1] + "\n")
    shown += rig(
        "train", "--grid", f"t={SECRET},b", "--", "python", "job.py", "{t}", env={"TOKEN": SECRET}
    ).text
    assert next(rig.project.glob("runs/*-1/logs/*")).read_text().split()[0] == SECRET[::-1]
    assert "hunter2" not in shown and not files_with("hunter2", rig.folder) + files_with(ROTATED, rig.folder)
    undeclared = rig("train", "--resume", "latest", "--new-code", "--set", "job.secrets=[]", code=1)
    assert "needs the secret TOKEN" in undeclared.text


def test_what_a_job_writes_is_masked_in_a_shell_that_lacks_the_secret(rig, servers):
    servers.add("a")
    rig.inventory("ssh", hosts=["a"], job={"secrets": ["TOKEN"]})
    rig.write("job.py", LEAKS)
    rig("train", "--detach", "--", "python", "job.py", env={"TOKEN": SECRET})
    shutil.rmtree(rig.project / "runs")  # The host alone now knows the run.
    shown = rig("logs", "--follow", "--hosts", "a").text
    status = rig("status", "--json", env={"TOKEN": ROTATED})
    assert status.json["clusters"][0]["job"]["progress"] == {"step": 3, "***": "***"}
    shown += status.text + rig("status").text
    rig("runs", "--compare")
    pages = [(rig.project / "runs" / name).read_text() for name in ("compare.html", "latest/report.html")]
    assert all("loss_***" in page and "best_***" in page and '"points": [[0, 1.0]' in page for page in pages)
    assert "with ***" in pages[1] and "hunter2" not in shown + "".join(pages)


def test_placeholders_stand_for_whole_values_and_are_not_replaced_again():
    secrets = {"SHORT": "secret", "LONG": "secret-longer", "FLAG": "1"}
    text = conceal("secret-longer secret 1", secrets)
    assert text == conceal(text, secrets) == "<secret:LONG> <secret:SHORT> 1"
    assert reveal(text, secrets) == "secret-longer secret 1"


def test_fingerprints_find_every_form_and_are_not_repeated():
    known = fingerprints_of([secret := 'pa"ss/wörd'], [])
    assert fingerprints_of([secret], known) == known
    assert mask_text(f"{secret} {json.dumps(secret)} pa\ud800", known) == '*** "***" pa\ud800'


def test_a_login_in_a_mirrors_address_is_refused(monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter2")
    stack = {"mirrors": {"pypi": "https://me:hunter2@127.0.0.1/simple"}}
    inventory = Inventory.model_validate({"provider": "local", "stack": stack, "job": {"secrets": ["TOKEN"]}})
    with pytest.raises(TrainrigError, match=r"`stack\.mirrors\.pypi` holds the secret TOKEN"):
        without_secrets(inventory, inventory)
