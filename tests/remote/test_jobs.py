import json
import signal
import sys

import psutil
import pytest

from tests.support.processes import has_ended
from tests.support.rehearsal import eventually
from tests.support.trees import files_with

AWKWARD = [
    "a b",
    "",
    "$HOME",
    "`id`",
    "it's",
    '"',
    "--hosts",
    "--",
    "-h",
    "é\n模",
    "*",
    "\\",
    "--json",
    "down",
]
QUICK_STALL = {"TRAINRIG_STALL_SECONDS": "2"}


@pytest.mark.parametrize("openssh", [False, True])
def test_arguments_and_variables_reach_every_host_unchanged(rig, servers, openssh):
    a, b = servers.add("a", openssh=openssh), servers.add("b")
    rig.inventory("ssh", job={"env": {"ODD": "$(touch x) 'a' \"b\"\nc"}})
    rig.write("show.py", "import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ)]))")
    rig("train", "--hosts", "a,b", "--", "python", "show.py", *AWKWARD)
    seen = [json.loads(rig.log(host)) for host in "ab"]
    for rank, (arguments, env) in enumerate(seen):
        assert arguments == AWKWARD
        assert env["ODD"] == "$(touch x) 'a' \"b\"\nc"
        assert (env["TRAINRIG_RANK"], env["TRAINRIG_WORLD_SIZE"]) == (str(rank), "2")
        assert json.loads(env["TF_CONFIG"])["task"] == {"type": "worker", "index": rank}
    (workers,) = {tuple(json.loads(env["TF_CONFIG"])["cluster"]["worker"]) for _, env in seen}
    assert len(set(workers)) == 2
    assert (a.relay.connections, b.relay.connections) == (1, 1)


def test_logs_keep_any_bytes_and_the_terminal_gets_no_control_codes(rig, servers):
    servers.add("a")
    data = b"bad \xff\xfe\x00\n\x1b]0;title\x07\x1b[2Jclean\n10%\r50%\r100%\nno newline"
    done = rig("train", "--hosts", "a", "--", "python", "-c", f"import os; os.write(1, {data!r})")
    assert (rig.latest / "logs/a.log").read_bytes() == data
    assert "[a] clean\n[a] 100%\n[a] no newline\n" in done.text


@pytest.mark.parametrize("fault", ["cut", "stall"])
def test_a_broken_connection_repeats_no_line_and_starts_no_second_job(rig, servers, fault):
    server = servers.add("a")
    rig.write(
        "count.py",
        f"""
        import itertools, os, time
        open({str(rig.folder / "starts")!r}, "a").write("x")
        for n in itertools.takewhile(lambda _: not os.path.exists({str(rig.gate)!r}), itertools.count()):
            print("line", n)
            time.sleep(0.005)
        print("last", n)
        """,
    )
    training = rig.start("train", "--hosts", "a", "--", "python", "count.py", env=QUICK_STALL).shows("line 5")
    for connections in (2, 3):
        getattr(server.relay, fault)()
        eventually(lambda: server.relay.connections >= connections)  # noqa: B023
        training.shows("line", training.text.count("line") + 50)
    rig.gate.touch()
    shown = [line[4:] for line in training.ends().text.splitlines() if line.startswith("[a] l")]
    last = int(shown[-1].split()[1])
    assert shown == [*(f"line {n}" for n in range(last + 1)), f"last {last}"] == rig.log("a").splitlines()
    assert (rig.folder / "starts").read_text() == "x"


@pytest.mark.chaos
def test_a_cut_at_any_point_of_the_start_still_runs_the_job_once(rig, servers):
    server, starts = servers.add("a"), rig.folder / "starts"
    command = ["train", "--hosts", "a", "--", "sh", "-c", f"echo x >>{starts}; echo done >$TRAINRIG_OUTPUT/r"]
    rig(*command)
    before = server.relay.bytes_passed
    rig(*command)
    whole = server.relay.bytes_passed - before
    for number, remaining in enumerate(range(300, 3000, 450), start=3):
        server.relay.cut_at = server.relay.bytes_passed + whole - remaining
        rig(*command)
        assert server.relay.cut_at is None
        assert len(starts.read_text().split()) == number
        assert (rig.latest / "output/r").read_text() == "done\n"


def test_the_first_failure_stops_the_others_and_their_children(rig, servers):
    servers.add("a"), servers.add("b")
    rig.write(
        "job.py",
        f"""
        import os, subprocess, sys, time
        pid = {str(rig.folder / "pid")!r}
        if os.environ["TRAINRIG_RANK"] == "0":
            child = subprocess.Popen(["sleep", "600"], start_new_session=True)
            open(pid + ".new", "w").write(str(child.pid))
            os.rename(pid + ".new", pid)
            time.sleep(600)
        while not os.path.exists(pid):
            time.sleep(0.05)
        print("out of cheese")
        sys.exit(7)
        """,
    )
    failed = rig("train", "--hosts", "a,b", "--", "python", "job.py", code=7)
    assert "b failed first. Its log ends:\n[b] out of cheese" in failed.text
    assert (rig.record["status"], rig.record["exit_code"]) == ("failed", 7)
    assert has_ended(int((rig.folder / "pid").read_text()))


def test_ctrl_c_detaches_and_logs_follow_ends_with_the_jobs_code(rig, servers):
    servers.add("a")
    job = rig.waiting_job("open(os.environ['TRAINRIG_OUTPUT'] + '/r', 'w').write('r'); print('bye'); exit(5)")
    left = rig.start("train", "--hosts", "a", *job).shows("started").signal(signal.SIGINT).ends(130)
    assert "logs --follow" in left.text and "stop" in left.text
    assert "is busy with run" in rig("train", "--hosts", "a", "--", "true", code=1).text
    assert rig("status", "--json").json["clusters"][0]["job"]["state"] == "running"
    assert rig("logs").stdout == "[a] started\n"
    following = rig.start("logs", "--follow").shows("started")
    rig.gate.touch()
    assert "[a] started\n[a] bye\n" in following.ends(5).text
    assert (rig.latest / "output/r").read_text() == "r"
    assert len(list(rig.project.glob("runs/2*"))) == 1
    rig("logs", "--follow", code=5)


def test_stop_lets_the_job_save_and_kills_one_that_will_not(rig, servers):
    servers.add("a")
    saves = "trap 'echo saved >$TRAINRIG_OUTPUT/ckpt; exit 0' TERM; echo started; sleep 600 & wait"
    attached = rig.start("train", "--hosts", "a", "--", "sh", "-c", saves).shows("started\n")
    assert "was stopped" in rig("stop").text
    assert "was stopped" in attached.ends(0).text
    assert (rig.latest / "output/ckpt").read_text() == "saved\n"
    deaf = rig.start("train", "--hosts", "a", "--", "sh", "-c", "trap '' TERM; echo started; sleep 600")
    deaf.shows("started\n")
    assert rig("stop", "--grace", "1s", "--json").json["exit_code"] == 137
    deaf.ends(137)


def test_a_run_keeps_its_own_snapshot_of_the_code(rig, servers):
    servers.add("a")
    rig.write("value.txt", "old")
    rig("train", "--hosts", "a", "--detach", *rig.waiting_job("print(open('value.txt').read())"))
    rig.write("value.txt", "new")
    rig("push")
    rig.gate.touch()
    assert "[a] old" in rig("logs", "--follow").text
    assert "[a] old" in rig("train", "--resume", "latest").text
    assert "[a] new" in rig("train", "--resume", "latest", "--new-code").text
    assert rig.log("a").split() == ["started", "old"] * 2 + ["started", "new"]


def test_secrets_reach_set_up_and_job_and_are_kept_nowhere(rig, servers):
    servers.add("a")
    secret = "s3cr3t/" + "value+42"
    lines = ['echo "set-up has $TOKEN"; test ${#TOKEN} = 15']
    rig.inventory("ssh", job={"secrets": ["TOKEN"]}, stack={"tensorflow": "none", "setup": lines})
    assert "TOKEN" in rig("train", "--hosts", "a", "--", "true", code=1).text
    assert not (rig.project / "runs").exists()
    rig.write(
        "job.py", "import os, time\nfor c in os.environ['TOKEN']: os.write(1, c.encode()); time.sleep(0.01)"
    )
    done = rig("train", "--hosts", "a", "--", "python", "job.py", env={"TOKEN": secret})
    assert rig.log("a") == "***"
    assert secret not in done.text
    assert not files_with(secret, rig.folder)


def test_files_outside_the_output_folder_come_home_too(rig, servers):
    servers.add("a"), servers.add("b")
    rig(
        "train",
        "--hosts",
        "a,b",
        "--",
        "sh",
        "-c",
        "echo m >model.h5; echo $TRAINRIG_RANK >$TRAINRIG_OUTPUT/r",
    )
    assert (rig.latest / "output/r").read_text() == "0\n"
    assert (rig.latest / "hosts/b/output/r").read_text() == "1\n"
    assert (rig.latest / "hosts/a/work/model.h5").read_text() == "m\n"


def test_a_missing_command_ends_as_it_would_in_a_shell(rig, servers):
    servers.add("a")
    assert "command not found" in rig("train", "--hosts", "a", "--", "no-such-program", code=127).text


def test_a_killed_supervisor_is_reported_and_its_job_is_ended(rig, servers):
    servers.add("a")
    job = "import os, time; print('pids', os.getpid(), os.getppid(), flush=True); time.sleep(600)"
    training = rig.start("train", "--hosts", "a", "--", sys.executable, "-c", job).shows("[a] pids")
    own, supervisor = map(int, rig.log("a").split()[1:])
    psutil.Process(supervisor).kill()
    assert "was cut off" in training.ends(255).text
    assert has_ended(own)


def test_one_machine_under_two_names_is_refused(rig, servers):
    server = servers.add("a")
    assert "same machine" in rig("train", "--hosts", f"a,{server.destination}", "--", "true", code=1).text


@pytest.mark.skipif(sys.platform != "linux", reason="other systems pass on no mark but the environment")
@pytest.mark.parametrize("ending", ["exit", "killed supervisor"])
def test_a_worker_with_its_own_session_and_environment_ends_with_its_job_alone(rig, servers, ending):
    servers.add("a"), servers.add("b")
    launcher = "(env -i setsid sleep 600 >/dev/null 2>&1 & echo pids $! $PPID); echo started; "
    launcher += "while [ ! -e $0 ]; do sleep 0.05; done"
    trainings, pids = {}, {}
    for host in "ab":
        trainings[host] = rig.start("train", "--hosts", host, "--", "sh", "-c", launcher, rig.folder / host)
        trainings[host].shows("] started")
        pids[host] = list(map(int, rig.log(host).split()[1:3]))
    worker, supervisor = pids["a"]
    assert not has_ended(worker)
    if ending == "exit":
        (rig.folder / "a").touch()
    else:
        psutil.Process(supervisor).kill()
    trainings["a"].ends(0 if ending == "exit" else 255)
    assert has_ended(worker) and not has_ended(pids["b"][0])
    (rig.folder / "b").touch()
    trainings["b"].ends()
