"""Jobs side by side on hosts and cards, and the queue."""

import json
import shutil

import psutil
import pytest

from tests.support.cards import Cards
from tests.support.rehearsal import eventually
from tests.support.trees import files_with
from trainrig.inventories.errors import TrainrigError
from trainrig.jobs.devices import as_flag

JOB = """
import json, os, sys, time
name, folder = sys.argv[1:]
with open(f"{folder}/order", "a") as order:
    order.write(name + "\\n")
json.dump({**os.environ, "code": open("version").read()}, open(partial := f"{folder}/{os.getpid()}", "w"))
os.rename(partial, f"{folder}/{name}.env")
print("started", flush=True)
while not os.path.exists(f"{folder}/{name}.done"):
    time.sleep(0.02)
"""
WITH_A_VERIFY_STEP = """
import dataclasses, pathlib, trainrig
from trainrig.inventories.vocabulary import Step
from trainrig.cluster import setup

script = '''echo "${{TRAINRIG_DEVICES:-all}}" >>{notes}/verified
[ -e {notes}/mended ] || {{ echo this card is broken; exit 1; }}'''
resolve = setup.resolve_stack
setup.resolve_stack = lambda *a: dataclasses.replace(resolve(*a), steps=(Step("verify", script),))
for _ in range(3):
    run = trainrig.Project(hosts=["lab"]).train(["python", "job.py", "a", "{notes}"], devices=1)
    print(run.status, run.exit_code, run.log().strip())
    pathlib.Path("{notes}/mended").touch()
"""


class Lab:
    def __init__(self, rig, servers):
        self.rig, self.servers, self.notes = rig, servers, rig.folder / "notes"
        self.notes.mkdir()
        rig.write("job.py", JOB)
        rig.write("version", "1")

    def host(self, alias="lab", cards=0):
        server = self.servers.add(alias)
        return Cards(server.home, cards) if cards else server

    def start(self, name, *flags, hosts="lab", **options):
        words = "train", "--hosts", hosts, *flags, "--", "python", "job.py", name, self.notes
        return self.rig.start(*words, **options)

    def detach(self, name, *flags, **options):
        return self.start(name, "--detach", "--json", *flags, **options).ends().json["id"]

    def env(self, name):
        eventually((self.notes / f"{name}.env").exists, 60)
        return json.loads((self.notes / f"{name}.env").read_text())

    def finish(self, *names):
        for name in names:
            (self.notes / f"{name}.done").touch()

    def order(self):
        """Returns the jobs that have begun, once there is one."""
        file = self.notes / "order"
        return eventually(lambda: file.exists() and file.read_text().split(), 60)

    def record(self, run):
        return json.loads((self.rig.project / "runs" / run / "run.json").read_text())

    def other_project(self):
        return shutil.copytree(self.rig.project, self.rig.folder / "other", ignore=lambda *_: ["runs"])


@pytest.fixture
def lab(rig, servers):
    lab = Lab(rig, servers)
    yield lab
    lab.finish(*"abcdef")


@pytest.mark.parametrize(
    ("given", "flag"),
    [(2, "2"), ([3], "3,"), ((0, 2), "0,2,"), (" 0, 2", "0,2"), ("ALL", "all"), (None, None)],
)
def test_devices_are_a_count_or_numbers(given, flag):
    assert as_flag(given) == flag


@pytest.mark.parametrize("given", ["", "-1", "1.5", "gpu", "0,0", "1,,2", [], "٣", True])
def test_other_devices_are_refused(given):
    with pytest.raises(TrainrigError, match="--devices"):
        as_flag(given)


@pytest.mark.chaos
def test_jobs_of_two_projects_get_their_own_cards_and_pass_over_those_in_use(rig, lab):
    cards = lab.host(cards=5)
    cards.use(0)
    cards.use(2, process=False, used_mib=9000)  # In a container, only the memory shows.
    first = lab.detach("a", "--devices", "2", "--env", "CUDA_VISIBLE_DEVICES=0,1,2,3,4")
    second = lab.start("b", "--devices", "1", cwd=lab.other_project()).shows("on lab, card 4")
    assert [lab.env(name)["CUDA_VISIBLE_DEVICES"] for name in "ab"] == ["1,3", "4"]
    assert lab.env("a")["CUDA_DEVICE_ORDER"] == "PCI_BUS_ID"
    assert lab.env("a")["MASTER_PORT"] != lab.env("b")["MASTER_PORT"]
    assert lab.record(first)["attempts"][0]["devices"] == {"lab": [1, 3]}

    assert "in use by other programs" in lab.start("c", "--devices", "1").ends(1).text
    assert "--queue" in lab.start("c", "--devices", "1,").ends(1).text
    assert "is busy with run" in lab.start("c").ends(1).text
    assert "asks for 6 cards" in lab.start("c", "--devices", "6").ends(1).text
    assert "names card 7" in lab.start("c", "--devices", "0,7").ends(1).text
    assert [run.name for run in rig.project.glob("runs/2*")] == [first]

    status = rig("status", "--hosts", "lab")
    assert f"{first} on lab (card 1,3)" in status.text and f"(card 4), from {rig.folder}/other" in status.text
    lab.finish("b")
    second.ends()
    lab.detach("c", "--devices", "4,")
    assert lab.env("c")["CUDA_VISIBLE_DEVICES"] == "4"
    assert "Several runs may be going" in rig("stop", code=1).text
    assert rig("stop", "--run", first, "--json").json["status"] == "stopped"
    rig("train", "--hosts", "lab", "--resume", first, "--detach")
    assert lab.record(first)["attempts"][1]["devices"] == {"lab": [1, 3]}


@pytest.mark.parametrize("accounts", [1, 2])
def test_racing_submitters_never_both_get_the_last_card(lab, accounts):
    cards = lab.host(cards=2)
    cards.use(0)
    cards.install(lab.host("same-machine").home)
    hosts = ["lab", "same-machine" if accounts == 2 else "lab"] * 2
    racing = [lab.start(n, "--devices", "1", "--detach", hosts=h) for n, h in zip("abcd", hosts, strict=True)]
    assert sorted(command.ends(None).process.returncode for command in racing) == [0, 1, 1, 1]
    winner = next(name for name, each in zip("abcd", racing, strict=True) if not each.process.returncode)
    assert lab.env(winner)["CUDA_VISIBLE_DEVICES"] == "1"
    assert lab.order() == [winner]


def test_the_queue_keeps_its_order_its_code_and_its_secrets_with_no_one_attached(rig, lab):
    server = lab.host()
    rig.inventory("ssh", job={"secrets": ["TOKEN"]})
    rig.env["TOKEN"] = secret = "a secret that waits in memory"
    runs = [lab.detach("a"), *(lab.detach(name, "--queue") for name in "bcd")]
    rig.write("version", "2")
    runs.append(lab.detach("e", "--queue"))
    assert [lab.record(run)["status"] for run in runs] == ["running", *["queued"] * 4]
    assert "--queue" in lab.start("f").ends(1).text
    assert not files_with(secret, server.folder)

    jobs = rig("status", "--json").json["clusters"][0]["jobs"]
    assert [(job["run"], job["place"]) for job in jobs] == list(zip(runs, [None, 1, 2, 3, 4], strict=True))
    assert "number 1 in line, waiting because another job is running" in rig("status").text
    assert "was stopped before it began" in rig("stop", "--run", runs[2]).text

    following = rig.start("logs", "--follow", "--run", runs[3])
    lab.finish(*"abde")
    assert lab.env("e")["code"] == "2" and lab.env("d")["code"] == "1"
    assert lab.order() == ["a", "b", "d", "e"] and lab.env("e")["TOKEN"] == secret
    assert "[lab] started" in following.ends().text
    rig("pull")
    assert lab.record(runs[1])["timings"]["queue"] > lab.record(runs[1])["timings"]["train"]
    assert "restarts from nothing" not in rig("train", "--resume", runs[2], "--detach").text
    assert lab.env("c")["TRAINRIG_ATTEMPT"] == "1"


def test_no_job_overtakes_the_first_in_line_and_a_killed_one_blocks_nobody(rig, lab):
    cards = lab.host(cards=3)
    cards.use(2)
    lab.detach("a", "--devices", "1")
    wide = lab.detach("b", "--devices", "2", "--queue")
    waiting = lab.start("c", "--devices", "1", "--queue").shows(
        "is queued. lab is busy: other jobs are waiting"
    )
    lab.detach("d", "--devices", "2,", "--queue")
    assert lab.order() == ["a"]
    (supervisor,) = [
        process
        for process in psutil.process_iter(["open_files"])
        if any(file.path.endswith(f"{wide}/attempt-1/alive") for file in process.info["open_files"] or ())
    ]
    supervisor.kill()
    assert lab.env("c")["CUDA_VISIBLE_DEVICES"] == "1"
    cards.use(2, process=False)
    assert lab.env("d")["CUDA_VISIBLE_DEVICES"] == "2"
    lab.finish("c")
    waiting.ends()


def test_a_queued_job_on_two_hosts_begins_on_both_together(rig, lab):
    lab.host("one"), lab.host("two")
    lab.detach("a", hosts="two")
    cancelled = lab.detach("b", "--queue", hosts="one,two")
    racing = [lab.start(n, "--queue", hosts=hosts) for n, hosts in (("c", "one,two"), ("d", "two,one"))]
    for command in racing:
        command.shows("is queued")
    assert lab.order() == ["a"]
    rig("stop", "--run", cancelled)
    lab.finish(*"acd")
    for command in racing:
        command.ends()
    assert lab.order() in (["a", "c", "c", "d", "d"], ["a", "d", "d", "c", "c"])


def test_a_queued_job_waits_for_another_accounts_whole_host(lab):
    lab.host(cards=1).install(lab.host("same-machine").home)
    lab.detach("a")
    waiting = lab.start("b", "--queue", hosts="same-machine").shows("a job of another account holds a card")
    lab.finish("a", "b")
    waiting.ends()


def test_mpi_jobs_side_by_side_count_their_slots_from_their_cards(rig, lab):
    if not shutil.which("mpirun"):
        pytest.skip("OpenMPI is not installed")
    lab.host("one", cards=3), lab.host("two", cards=3)
    rig.inventory("ssh", job={"launcher": "mpi"})
    wait = f"until [ -e {rig.gate} ]; do sleep 0.05; done"
    say = f'echo "rank of $TRAINRIG_WORLD_SIZE on $CUDA_VISIBLE_DEVICES"; {wait}'
    flags = "train", "--no-setup", "--hosts", "one,two", "--devices"
    wide = rig.start(*flags, "2", "--", "sh", "-c", say).shows("rank of 4 on 0,1", times=4)
    narrow = rig.start(*flags, "1", "--", "sh", "-c", say).shows("rank of 2 on 2", times=2)
    keys = rig.folder / "servers/two/home/.ssh/authorized_keys"
    assert keys.read_text().count("trainrig-loopback") == 2
    rig.gate.touch()
    wide.ends(), narrow.ends()
    assert "trainrig-loopback" not in keys.read_text()


@pytest.mark.chaos
def test_down_asks_about_waiting_work_and_starts_none_of_it(rig, lab):
    rig.inventory(machines={"count": 2})
    rig("up", "--provider", "local")
    runs = [lab.detach("a", hosts="host-0"), lab.detach("b", hosts="host-1")]
    runs += [lab.detach(name, "--queue", hosts="host-0") for name in "cd"]
    lab.env("a"), lab.env("b")
    assert "has 2 runs going and 2 waiting. Stop them?" in rig("down", code=1).text
    rig("down", "--yes")
    assert sorted(lab.order()) == ["a", "b"] and not rig.clusters()
    assert {lab.record(run)["status"] for run in runs} == {"stopped"}


def test_where_cards_are_busy_the_job_verifies_the_stack_on_its_own(rig, lab):
    lab.host(cards=2).use(0)
    rig.write("drive.py", WITH_A_VERIFY_STEP.format(notes=lab.notes))
    lab.finish("a")
    said = rig("drive.py", program="python").stdout
    assert said.splitlines() == ["failed 1 this card is broken", "succeeded 0 started", "succeeded 0 started"]
    assert (lab.notes / "verified").read_text().split() == ["1", "1"] and lab.order() == ["a", "a"]
