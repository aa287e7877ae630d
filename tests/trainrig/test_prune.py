"""`runs --prune` removes copies, and the only copy of anything only when told to."""

import shutil
import subprocess
import time

import pytest

import trainrig
from tests.support.past_runs import past_run
from tests.support.rehearsal import eventually
from trainrig.results.record import Claim, Status
from trainrig.results.runs import RunFolder

JOB = """
cat $TRAINRIG_OUTPUT/ckpt
echo saved-$TRAINRIG_RANK > $TRAINRIG_OUTPUT/ckpt; echo $TRAINRIG_RANK > beside
mkdir -p locked/in; chmod 500 locked
echo '{"loss": 0.5}' > $TRAINRIG_OUTPUT/metrics.jsonl
"""
KILLED = """
import os, sys, time
path = os.environ["TRAINRIG_OUTPUT"] + "/ckpt"
with open(path, "w") as file:
    file.write("the whole state")
while not os.path.exists(sys.argv[1]):
    time.sleep(0.02)
file = open(path, "w")
print("half", end="", file=file, flush=True)
os.kill(os.getpid(), 9)
"""


@pytest.fixture
def project(rig, monkeypatch):
    for name in ("HOME", "TRAINRIG_HOME", "TRAINRIG_CACHE"):
        monkeypatch.setenv(name, str(rig.env[name]))
    rig.write("job.sh", JOB)
    return trainrig.Project(project=rig.project, provider="local", yes=True)


def on_hosts(rig):
    found = (path for host in rig.local_hosts() for path in host.glob("*/.trainrig/hosts/*/runs/*"))
    return sorted(path.name for path in found)


def test_a_host_keeps_what_has_no_copy_here(rig, project):
    rig.inventory(machines={"count": 2})
    cluster = project.up()
    whole, altered, deleted = (cluster.train("sh job.sh") for _ in range(3))
    (altered.folder / "hosts/host-1/work/beside").write_text("9\n")
    shutil.rmtree(deleted.folder)
    going = cluster.train(rig.waiting_job()[1:], wait=False)
    everything = on_hosts(rig)
    assert len(everything) == 8 and "--yes" in rig("runs", "--prune", code=1).text
    assert len(project.prune(dry_run=True).removed) == 3 and on_hosts(rig) == everything

    kept = {(each["run"], each["host"]) for each in rig("runs", "--prune", "--yes", "--json").json["kept"]}
    assert kept == {(altered.id, "host-1"), (deleted.id, "host-0"), (deleted.id, "host-1"), (going.id, None)}
    assert on_hosts(rig) == sorted([altered.id, *[deleted.id, going.id] * 2])

    rig.gate.touch()
    assert going.wait().status == "succeeded"
    assert whole.pull().status == altered.pull().status == "succeeded"
    assert (whole.output / "ckpt").read_text() == "saved-0\n" and whole.record.fetched
    assert "saved-0" in cluster.train(resume=whole.id).log()

    project.prune([whole, deleted.id], discard=True)
    assert on_hosts(rig) == sorted([altered.id, going.id, going.id])
    assert [path.name for path in whole.output.iterdir()] == ["metrics.jsonl"] and whole.log()
    assert project.summaries([whole])[0].metrics == {"loss": 0.5}
    assert cluster.status()["hosts"][0]["state"] == "running"
    with pytest.raises(trainrig.TrainrigError, match="discarded"):
        cluster.train(resume=whole.id)
    cluster.down()


def saved(project, run_id, **fields):
    run = past_run(project.folder, run_id, **fields)
    (run.output.folder / "ckpt").write_text("weights")
    return run


def holders(project):
    return {path.parts[-3] for path in project.folder.glob("runs/*/output/ckpt")}


def test_discarding_takes_a_choice_and_spares_unfinished_runs(project):
    old = time.time() - 40 * 86400
    saved(project, "old", ended_at=old)
    saved(project, "recent")
    saved(project, "claimed", ended_at=old, managed=Claim("c", None, 0))
    for status in (Status.QUEUED, Status.RUNNING):
        saved(project, str(status), status=status, started_at=old)
    for names in ((), [""], ["old", "mistyped"]):
        with pytest.raises(trainrig.TrainrigError):
            project.prune(names, discard=True)
    assert project.prune().removed == [] and len(holders(project)) == 5
    project.prune(older_than="30d", discard=True)
    assert holders(project) == {"recent", "claimed", "queued", "running"}


def test_a_run_that_is_resumed_during_the_question_is_spared(project):
    run = saved(project, "a")

    def resume_and_agree(question):
        assert "ONLY copy" in question
        with run.edit() as record:
            record.status = Status.RUNNING
        return True

    result = trainrig.Project(project=project.folder, ask=resume_and_agree).prune("a", discard=True)
    assert (result.removed, len(result.kept), holders(project)) == ([], 1, {"a"})


def test_a_link_is_discarded_but_not_what_it_leads_to(project, tmp_path):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    (elsewhere / "data").write_text("mine")
    (saved(project, "a").output.folder / "link").symlink_to(elsewhere)
    assert project.prune("a", discard=True).removed[0].size == len("weights")
    assert (elsewhere / "data").exists()


def test_code_goes_only_if_git_holds_all_of_it(rig, project):
    def commit():
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for words in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "change"]):
            subprocess.run(["git", *words], cwd=rig.project, check=True)

    rig.inventory()
    with project.up() as cluster:
        commit()
        clean, failed = cluster.train("true"), cluster.train("false")
        subprocess.run(
            ["git", "update-index", "--assume-unchanged", "fabfile.py"], cwd=rig.project, check=True
        )
        original = (rig.project / "fabfile.py").read_text()
        rig.write("fabfile.py", f"{original}# An edit that Git overlooks\n")
        overlooked = cluster.train("true")
        rig.write("fabfile.py", original)
        rig.write(".gitignore", "ignored\n")
        dirty = cluster.train("true")
        rig.write(".trainrigignore", "!ignored\n")
        rig.write("ignored", "sent all the same")
        commit()
        beyond = cluster.train("true")
    assert [removal.run for removal in project.prune().removed] == [clean.id]
    assert not (clean.files.private / "code").exists()
    assert all((run.files.private / "code").exists() for run in (failed, overlooked, dirty, beyond))


@pytest.mark.chaos
def test_own_machines_keep_a_log_and_a_snapshot_that_are_not_here(rig, servers):
    home = servers.add("lab").home
    rig.write("job.sh", JOB)
    rig.write("killed.py", KILLED)

    def train(*command, code=0):
        return rig("train", "--hosts", "lab", "--json", "--", *command, code=code).json["id"]

    whole, no_log = train("sh", "job.sh"), train("echo", "the result")
    running = rig.start("train", "--hosts", "lab", "--", "python", "killed.py", rig.gate)
    eventually(lambda: (run := RunFolder(rig.latest.resolve())).id != no_log and run.output.safe_checkpoint())
    rig.gate.touch()
    running.ends(137)
    killed = rig.latest.resolve()
    assert [path.read_text() for path in killed.glob("hosts/lab/unfinished/output/ckpt")] == ["half"]
    assert len(rig("runs", "--prune", "--dry-run", "--json").json["removed"]) == 3

    (killed / "output/ckpt").unlink()
    (rig.project / "runs" / no_log / "logs/lab.log").write_text("")
    assert [each["run"] for each in rig("runs", "--prune", "--yes", "--json").json["removed"]] == [whole]
    assert {path.name for path in home.glob(".trainrig/hosts/*/runs/*")} == {no_log, killed.name}


@pytest.mark.chaos
def test_trials_that_never_began_are_pruned_and_still_resume(rig, servers):
    home = servers.add("lab").home
    rig("train", "--hosts", "lab", "--detach", "--grid", "n=1,2", *rig.waiting_job(), "{n}")
    assert len(rig("runs", "--prune", "--yes", "--json").json["kept"]) == 2
    rig("stop")
    assert len(rig("runs", "--prune", "--yes", "--json").json["removed"]) == 2
    assert not list(home.glob(".trainrig/hosts/*/runs/*"))
    rig.gate.touch()
    rig("train", "--hosts", "lab", "--resume", rig("runs", "--json").json["runs"][0]["grid"])
    assert [run["status"] for run in rig("runs", "--json").json["runs"]] == ["succeeded"] * 2
