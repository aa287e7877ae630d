import json
import os
import shutil

import psutil
import pytest

from tests.support.rehearsal import eventually
from tests.support.rig import BIN
from tests.support.sampling import sampled
from trainrig.provision.loopback.hosts import stop_host

RESULT = "open(os.environ['TRAINRIG_OUTPUT'] + '/result', 'w').write('precious')"


def processes_of(rig):
    found = []
    for process in psutil.process_iter(["environ", "status"]):
        home = (process.info["environ"] or {}).get("HOME", "")
        if home.startswith(str(rig.folder)) and process.info["status"] != psutil.STATUS_ZOMBIE:
            found.append(process)
    return found


def finish_detached(rig):
    rig("train", "--detach", *rig.waiting_job(RESULT))
    rig.gate.touch()
    eventually(lambda: list(rig.state.glob("local/*/home/.trainrig/hosts/*/runs/*/attempt-1/end.json")))


def test_three_hosts_train_on_real_digits_in_steps_through_make(rig):
    rig.share_installed_stacks()
    rig.env["PATH"] = f"{BIN}:{os.environ['PATH']}"
    rig("init", program="trainrig")
    shipped = (rig.project / "inventories/local.yaml").read_text()
    rig.write(
        "inventories/local.yaml", shipped.replace("count: 1", "count: 3").replace("epochs, 20", "epochs, 2")
    )
    assert rig("up", "PROVIDER=local", program="make").stdout.endswith("Next: trainrig train --hosts\n")
    assert "[host-0] epoch 2/2" in rig("train", "--hosts").stdout
    result = json.loads((rig.latest / "output/result.json").read_text())
    assert result["test_accuracy"] > 0.8
    assert (rig.latest / "output/model.keras").stat().st_size > 100_000
    assert rig.record["hosts"] == ["host-0", "host-1", "host-2"]
    assert "tensorflow" in rig.record["versions"]
    rig("down", program="make")
    assert not rig.clusters() and not processes_of(rig)
    assert "changed" not in rig("up").stdout, "the stack outlives the hosts that installed it"


def test_run_leaves_results_and_nothing_else(rig):
    rig.inventory(machines={"count": 2})
    rig.gate.touch()
    record = rig("run", "--json", *rig.waiting_job(RESULT)).json
    assert (record["status"], record["exit_code"], record["fetched"]) == ("succeeded", 0, True)
    assert (rig.latest / "output/result").read_text() == "precious"
    assert (rig.latest / "report.html").exists()
    assert not rig.clusters() and not processes_of(rig) and not list(rig.state.glob("local/*"))


def test_run_removes_only_what_it_created_and_up_converges(rig):
    rig.inventory()
    first = rig("up", "--json").json
    assert rig("up", "--json").json["hosts"] == first["hosts"]
    assert "stays up" in rig("run", "--", "false", code=1).text
    assert [cluster.id for cluster in rig.clusters()] == [first["id"]]


def test_a_failed_set_up_removes_the_hosts_unless_kept(rig):
    rig.inventory(stack={"tensorflow": "none", "setup": ["echo the cause; exit 3"]})
    for task in (["up"], ["run", "--", "true"]):
        assert "the cause" in rig(*task, code=1).text
        assert not rig.clusters() and not processes_of(rig) and not list(rig.project.glob("runs/*"))
    assert "is kept" in rig("up", "--keep", code=1).text
    rig.inventory(stack={"tensorflow": "none", "setup": ["echo mended >$HOME/proof"]})
    assert "setup: changed" in rig("up").text
    assert rig("exec", "--", "cat ~/proof").stdout == "mended\n"


def test_set_up_with_nothing_to_do_is_one_request_and_a_dry_run_runs_nothing(rig, servers):
    server = servers.add("a")
    rig.inventory("ssh", hosts=["a"], stack={"tensorflow": "none", "setup": ["touch ~/ran"]})
    assert "touch ~/ran" in rig("setup", "--dry-run").stdout
    assert not (server.home / "ran").exists()
    rig("setup")
    assert (server.home / "ran").exists()
    rig.write(
        "fabfile.py",
        """
        from trainrig.tasks import ns
        from trainrig.remote.session import Session
        exchange = Session.exchange
        Session.exchange = lambda self, name, *a, **k: print("request", name) or exchange(self, name, *a, **k)
        """,
    )
    assert [line for line in rig("setup").stdout.splitlines() if "request" in line] == [
        "request facts.describe"
    ]


def test_set_up_runs_again_when_a_script_that_it_names_has_changed(rig, servers):
    server = servers.add("a")
    rig.inventory("ssh", hosts=["a"], stack={"tensorflow": "none", "setup": ["sh ./prepare.sh"]})
    for word in ("one", "one", "two"):
        rig.write("prepare.sh", f"echo {word} >>~/ran")
        rig("setup")
    assert (server.home / "ran").read_text().split() == ["one", "two"]


def test_set_up_survives_a_cut_connection(rig, servers):
    server = servers.add("a")
    line = f"echo once >>~/count; until [ -e {rig.gate} ]; do sleep 0.05; done"
    rig.inventory("ssh", hosts=["a"], stack={"tensorflow": "none", "setup": [line]})
    setting_up = rig.start("setup").shows("setup: echo once")
    server.relay.cut()
    eventually(lambda: server.relay.connections == 2)
    rig.gate.touch()
    assert setting_up.ends().text.count("setup: changed") == 1
    assert (server.home / "count").read_text() == "once\n"


def test_down_asks_before_it_stops_a_job(rig):
    rig.inventory(machines={"count": 2})
    rig("up")
    saves = "trap 'echo saved >$TRAINRIG_OUTPUT/ckpt; exit 0' TERM; echo started; sleep 600 & wait"
    training = rig.start("train", "--hosts", "host-0", "--", "sh", "-c", saves).shows("started\n")
    assert "is busy with run" in rig("train", "--", "true", code=1).text
    assert "--yes" in rig("down", code=1).text
    rig.at_terminal("down", "--discard", answer="n").ends(1)
    assert training.process.poll() is None
    rig.at_terminal("down", answer="y").ends(0)
    assert "was stopped" in training.ends(0).text
    assert (rig.latest / "output/ckpt").read_text() == "saved\n"
    assert not processes_of(rig)


def test_down_keeps_the_hosts_when_it_cannot_save_the_results(rig):
    rig.inventory()
    rig("up")
    finish_detached(rig)
    (rig.latest / "output").write_text("a file in the folder's place")
    kept = rig("down", code=1).text
    assert "--discard" in kept and "is kept" in kept
    (rig.latest / "output").unlink()
    rig("down")
    assert (rig.latest / "output/result").read_text() == "precious"


def test_discard_skips_the_fetch(rig):
    rig.inventory()
    rig("up")
    finish_detached(rig)
    rig("down", "--discard")
    assert not (rig.latest / "output/result").exists() and not rig.clusters()
    assert rig.record["status"] == "lost"


@sampled("mishap", ["runs folder deleted", "computer restarted", "inventory broken"], "runs folder deleted")
def test_down_still_fetches_after(rig, mishap):
    rig.inventory()
    rig("up")
    finish_detached(rig)
    if mishap == "runs folder deleted":
        shutil.rmtree(rig.project / "runs")
    elif mishap == "computer restarted":
        stop_host(rig.local_hosts()[0])
    else:
        rig.write("inventories/local.yaml", "provider: [")
    rig("down", "--provider", "local", cwd=rig.project / "inventories")
    assert (rig.latest / "output/result").read_text() == "precious"
    assert not rig.clusters() and not processes_of(rig)


def test_several_clusters_need_a_name(rig):
    for name in ("one", "two"):
        rig.inventory(file=name, name=name)
        rig("up", "--provider", name)
    assert "--name, or pass --all" in rig("down", code=1).text
    assert "Did you mean 'two'" in rig("down", "--name", "twoo", code=1).text
    assert [cluster["name"] for cluster in rig("status", "--json").json["clusters"]] == ["one", "two"]
    assert len(rig("down", "--all", "--json").json["removed"]) == 2


def test_down_forgets_existing_machines_and_harms_nothing(rig, servers):
    server = servers.add("a")
    (server.home / "thesis").write_text("mine")
    rig.inventory("ssh", hosts=["a"])
    rig("up")
    rig("train", "--hosts", "--", "true")
    assert "go on running" in rig("down").text
    assert rig("exec", "--hosts", "a", "--", "cat ~/thesis").stdout == "mine"


def test_exec_reports_each_hosts_code_and_output(rig):
    rig.inventory(machines={"count": 2})
    rig("up")
    hosts = rig("exec", "--json", "--", "echo r$TRAINRIG_RANK; exit $((TRAINRIG_RANK * 4))", code=4).json[
        "hosts"
    ]
    assert [(host["exit_code"], host["output"]) for host in hosts] == [(0, "r0\n"), (4, "r1\n")]


@pytest.mark.skipif(not shutil.which("ssh"), reason="needs OpenSSH")
def test_ssh_opens_in_the_projects_copy(rig):
    rig.inventory()
    rig("up")
    rig("push")
    assert "fabfile.py" in rig("ssh", "--", "ls; exit 3", code=3).stdout
    assert "42" in rig.at_terminal("ssh", answer="echo $((6 * 7)); exit").ends(0).stdout


def test_resume_carries_the_output_to_other_hosts(rig):
    rig.inventory(machines={"count": 2})
    adds = 'cd "$TRAINRIG_OUTPUT"; echo x >>ckpt; wc -l <ckpt'
    rig("run", "--", "sh", "-c", adds)
    resumed = rig("run", "--resume", "latest").stdout
    assert [rig.log(host).split() for host in ("host-0", "host-1")] == [["1", "2"]] * 2
    assert "Resuming run" in resumed
    rig("run", "--", "true")
    assert "has no checkpoint" in rig("run", "--resume", "latest").text


def test_a_reader_that_goes_away_ends_logs_but_not_a_removal(rig):
    def first_line_of(words, code):
        return rig("-c", f"set -o pipefail; {BIN}/fab {words} | head -1", program="bash", code=code).text

    rig.inventory()
    first_line_of("run -- seq 500000", code=0)
    assert rig.record["fetched"] and not rig.clusters()
    assert first_line_of("logs", code=141) == "[host-0] 1\n"
