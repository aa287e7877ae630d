"""Stalls, GPU faults, stages and a host's reboot, as the user sees them."""

import json
import subprocess
from contextlib import suppress

import psutil
import pytest

from tests.support.processes import has_ended
from tests.support.rehearsal import eventually
from trainrig.inventories.errors import TrainrigError
from trainrig.inventories.loader import parse_inventory

HANGS = """
import json, os, time
for step in (1, 2):
    with open(os.environ["TRAINRIG_OUTPUT"] + "/progress.json", "w") as file:
        json.dump({"step": step, "loss": float("nan") if step == 2 else 1, "examples_per_second": 900}, file)
    print("step", step, flush=True)
    while not os.path.exists(os.environ["GATE"]) or step == 2:
        time.sleep(0.05)
"""
SMI = """#!/bin/sh
[ -e "$HOME/vanished" ] && exit 15
case "$*" in *bus_id*) echo 00000000:00:1E.0 ;; *utilization*) echo "Tesla T4, 3, 100, 15000" ;; esac
"""


@pytest.mark.parametrize(
    ("job", "problem"),
    [
        ("stall: soon", "3: .*job.stall"),
        ("stall: 0s", "3: .*job.stall"),
        ("retries: -1", "3: .*job.retries"),
        ("stages:\n    a b: x", "4: .*a b"),
        ("stages:\n    a: ''", "4: .*job.stages.a"),
        ("stages: [a]", "3: .*job.stages"),
        ("marker: /done", "3: .*inside the project"),
        ("command: y\n  stages: {a: x}", "4: .*takes the place of"),
    ],
)
def test_bad_values_are_refused_with_their_line(job, problem):
    with pytest.raises(TrainrigError, match=problem):
        parse_inventory(f"provider: local\njob:\n  {job}")


@pytest.mark.chaos
def test_a_job_that_diverges_and_hangs_is_reported_everywhere_and_shows_no_stale_rate(rig, inbox):
    rig.inventory(job={"env": {"TRAINRIG_SILENCE_SECONDS": "12", "GATE": str(rig.gate)}, "notify": inbox.url})
    rig.write("job.py", HANGS)
    running = rig.start("run", "--", "python", "job.py").shows("step 1")
    assert "900 examples/s, last step" in rig("status").text
    rig.gate.touch()
    running.shows("has diverged").shows("seems stalled").shows("job.py:", seconds=200)
    status = rig("status").text
    assert "examples/s" not in status and "seems stalled" in status and "last step" in status
    eventually(lambda: {"divergence", "stall"} <= {body["event"] for _, body in inbox.requests})
    rig("stop")
    assert "Cause: the job seems stalled" in running.ends(None).text
    assert {"divergence", "stall"} <= rig.record["timings"].keys()


@pytest.mark.chaos
@pytest.mark.parametrize("fault", ["xid", "vanished"])
def test_a_faulty_machine_is_replaced_and_no_retry_is_charged(rig, spot, fault):
    spot.inventory(job={"retries": 1, "env": {"TRAINRIG_SILENCE_SECONDS": "20"}})
    rig("up", "--rehearse")
    (home,), first = spot.cloud.homes(spot.machine()), spot.machine()
    old = "[1.0] NVRM: Xid (PCI:0000:00:1e): 48, before the job\n"
    (home / "kernel.log").write_text(old)
    for name, text in (("nvidia-smi", SMI), ("dmesg", '#!/bin/sh\ncat "$HOME/kernel.log"')):
        (program := home.parent / "bin" / name).write_text(text)
        program.chmod(0o755)
    running = spot.start_run(500).shows("step 7")
    others = (
        "[2.0] NVRM: Xid (PCI:0000:00:1f): 79, another card\n[3.0] NVRM: Xid (PCI:0000:00:1e): 43, harmless\n"
    )
    (home / "kernel.log").write_text(old + others)
    eventually(lambda: list(home.glob(".trainrig/hosts/*/runs/*/attempt-1/usage.jsonl")))
    assert "warning" not in running.text
    (home / "kernel.log").write_text(
        old + "[4.0] NVRM: Xid (PCI:0000:00:1e): 79, pid=1, fallen\n" * (fault == "xid")
    )
    (home / fault).touch()
    running.shows("Xid 79" if fault == "xid" else "vanished").ends()
    assert spot.statuses() == ["faulted", "succeeded"] and spot.steps_taken() == list(range(1, 501))
    assert (
        first not in [machine.id for machine in spot.cloud.machines()]
        and "restart" not in rig.record["timings"]
    )
    assert json.loads((rig.latest / "hosts/host-0/usage.jsonl").read_text().splitlines()[0])["gpus"]
    rig("down")


@pytest.mark.chaos
def test_stages_come_through_a_reclaim(rig, spot):
    stages = {"prepare": "mkdir data", "train": "python chain.py 300", "evaluate": "ls -d data"}
    spot.inventory(job={"stages": stages})
    running = rig.start("run", "--rehearse").shows("step 7")
    assert "stage train, step" in rig("status").text
    spot.reclaim(notice=30)
    running.ends()
    spot.assert_finished(300)
    assert [entry["detail"] for entry in rig.record["timeline"] if entry["kind"] == "stage"] == [
        *("prepare finished", "train did not finish", "train finished", "evaluate finished")
    ]


@pytest.mark.chaos
@pytest.mark.parametrize("launcher", ["direct", "mpi"])
def test_stages_and_retries_work_on_several_hosts_and_in_a_grid(rig, launcher):
    stages = {"one": "sh -c 'echo {n} >n'", "two": "sh -c '[ $TRAINRIG_ATTEMPT = 2 ] && echo got $(cat n)'"}
    rig.inventory(machines={"count": 2}, job={"stages": stages, "retries": 1, "launcher": launcher})
    rig("up")
    rig("train")
    assert (rig.log("host-0") + rig.log("host-1")).count("got {n}") == 2
    rig("train", "--grid", "n=3,4")
    logs = "".join(path.read_text() for path in rig.project.glob("runs/2*/logs/*"))
    assert "got 3" in logs and "got 4" in logs


@pytest.mark.chaos
def test_stages_are_never_run_as_one_command(rig):
    """The first would take the others for its arguments, and succeed."""
    stages = {"one": "true", "two": "sh -c 'echo two ran; exit 7'"}
    rig.inventory(job={"stages": stages})
    rig("up")
    rig("train", code=7)
    assert "has stages" in rig("tune", code=1).text
    rig.inventory(job={"stages": {**stages, "three": "true"}})
    assert "two ran" in rig("train", "--resume", "latest", "--new-code", code=7).text


@pytest.mark.chaos
def test_a_keras_fit_that_compiles_validates_and_evaluates_for_long_is_no_stall(rig):
    rig.share_installed_stacks()
    rig.inventory(stack={}, job={"keras": True, "stall": "6s"})
    rig.write(
        "fit.py",
        """import keras, time, numpy as np
def spin(seconds):
    end = time.time() + seconds
    while time.time() < end: pass
class Slow(keras.callbacks.Callback):
    def on_train_batch_begin(self, batch, logs=None): spin(1.2 if batch or self.epoch else 9)
    def on_test_batch_begin(self, batch, logs=None): spin(0.5 if self.epoch else 9 * (not batch))
    def on_epoch_begin(self, epoch, logs=None): self.epoch = epoch
    def on_epoch_end(self, epoch, logs=None): self.model.stop_training = epoch == 1
(model := keras.Sequential([keras.Input([2]), keras.layers.Dense(1)])).compile("sgd", "mse")
data = lambda count: (np.ones((count, 2)), np.ones(count))
model.fit(*data(4), 1, epochs=9, validation_data=data(18), callbacks=[Slow()], verbose=0)
spin(9)""",
    )
    said = rig("run", "--", "python", "fit.py").text
    assert "stalled" not in said, said


@pytest.mark.chaos
def test_keras_stages_keep_checkpoints_of_their_own(rig):
    rig.share_installed_stacks()
    rig.inventory(
        stack={}, job={"stages": {"a": "python fit.py", "b": "python fit.py"}, "keras": True, "retries": 1}
    )
    rig.write(
        "fit.py",
        """import keras, os, numpy as np
keras.utils.set_random_seed(0)
(model := keras.Sequential([keras.Input([2]), keras.layers.Dense(1)])).compile("sgd", "mse")
model.fit(np.ones((8, 2)), np.ones(8), epochs=2, verbose=2)
raise SystemExit((os.environ["TRAINRIG_STAGE"], os.environ["TRAINRIG_ATTEMPT"]) == ("b", "1"))""",
    )
    rig("run")
    assert rig.log().count("Epoch 2/2") == 2 and len(list(rig.latest.glob("output/keras-fit/*.npz"))) == 2


@pytest.mark.parametrize("by", ["cron", pytest.param("a command", marks=pytest.mark.chaos)])
def test_queued_runs_start_again_after_a_reboot_unless_they_need_secrets(rig, by):
    rig.inventory()
    rig("up")
    rig("train", "--detach", *rig.waiting_job())
    rig(
        "train",
        "--detach",
        "--queue",
        "--grid",
        "n=1,2",
        "--",
        "sh",
        "-c",
        f"echo {{n}} >>{rig.folder}/order",
    )
    secret = "--set", "job.secrets=KEY", "--", "touch", rig.folder / "secret"
    rig("train", "--detach", "--queue", *secret, env={"KEY": "hunter2-hunter2"})
    (host,) = rig.local_hosts()
    eventually(lambda: len(list(host.glob("home/.trainrig/hosts/*/waiting/*"))) == 2)
    server = json.loads((host / "server.json").read_text())["pid"]
    ours = [
        p
        for p in psutil.process_iter(["environ"])
        if (p.info["environ"] or {}).get("HOME") == str(host / "home")
    ]
    ours = [process for process in ours if process.pid != server]
    for act in (psutil.Process.suspend, psutil.Process.kill):
        for process in ours:
            with suppress(psutil.NoSuchProcess):
                act(process)
    eventually(lambda: all(has_ended(process.pid) for process in ours))
    if by == "cron":
        subprocess.run(
            (host / "crontab").read_text().removeprefix("@reboot "), shell=True, check=True, env={}
        )
    else:
        rig("status")
    eventually(lambda: (rig.folder / "order").exists() and (rig.folder / "order").read_text() == "1\n2\n")
    assert not (rig.folder / "secret").exists() and not (host / "crontab").read_text()
