"""`train --grid`."""

import json
import signal

import pytest

import trainrig
from tests.support.cards import Cards
from tests.support.rehearsal import eventually
from trainrig.inventories.errors import TrainrigError
from trainrig.jobs.grid import combinations, parse_grid
from trainrig.jobs.spec import fill

TRIAL = """
import json, os, sys, time
notes, name, *rest = sys.argv[1:]
with open(f"{notes}/started", "a") as file:
    file.write(f"{name}\\n")
print(json.dumps([name, *rest]), os.environ.get("CUDA_VISIBLE_DEVICES"))
while name.startswith("slow") and not os.path.exists(f"{notes}/gate"):
    time.sleep(0.02)
if name == "bad":
    sys.exit("no such optimiser")
with open(os.environ["TRAINRIG_OUTPUT"] + "/metrics.jsonl", "w") as file:
    json.dump({"step": 1, "val_loss": len(name)}, file)
"""


def trials(rig):
    return [json.loads(path.read_text()) for path in sorted(rig.project.glob("runs/2*/run.json"))]


def started(rig):
    return (rig.folder / "started").read_text().split() if (rig.folder / "started").exists() else []


def grid(rig, names, *flags, rest=()):
    rig.write("trial.py", TRIAL)
    command = "python", "trial.py", rig.folder, "{name}", *rest
    return rig.start("train", "--grid", f"name={names}", *flags, "--", *command)


def test_values_stay_text():
    values = parse_grid([r"lr=1e-3,0.10,007", r"x.y-z=a\,b,C:\new,{lr},k=v"])
    assert values == {"lr": ["1e-3", "0.10", "007"], "x.y-z": ["a,b", r"C:\new", "{lr}", "k=v"]}
    assert len(combinations(values)) == 12
    command = ["--lr={lr}", "{x.y-z}", '{"a": 1}', "{other}", "${lr}", "{}"]
    assert fill(command, {"lr": r"\1", "x.y-z": "{lr}"}) == (r"--lr=\1", "{lr}", *command[2:])


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("[64,64],[128,128]", ["[64,64]", "[128,128]"]),
        ("[[1,2],[3]],(3,3),Adam(0.1,b=2)", ["[[1,2],[3]]", "(3,3)", "Adam(0.1,b=2)"]),
        ('{"a": "],", "b": 2},{}', ['{"a": "],", "b": 2}', "{}"]),
        ('"a,b",c', ["a,b", "c"]),
        ("'a,b','c'", ["a,b", "c"]),
        ('"a","b"', ['"a"', '"b"']),
        ("""it's,Ann's,5",a)""", ["it's", "Ann's", '5"', "a)"]),
        ("'range(4)',':('", ["range(4)", ":("]),
    ],
)
def test_a_comma_in_brackets_or_quotes_belongs_to_the_value(text, values):
    assert parse_grid([f"x={text}"]) == {"x": values}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["lr=range(1,4)"], "List the values"),
        (["lr=0,choice(1,2)"], "List the values"),
        (["lr=np.logspace(-4,-1,4)"], "List the values"),
        (["lr={1..4}"], "List the values"),
        (["lr=[1,2"], "bracket that is not closed"),
        (['lr="a,b'], "quote that is not closed"),
        (["lr"], "lacks a value"),
        (["lr=1,,2"], "lacks a value"),
        (["lr=1", "lr=2"], "twice"),
        (["l r=1"], "cannot name"),
        (["lrr=1"], "Did you mean 'lr'"),
        ([f"{name}={','.join('1' * 11)}" for name in "abc"], "1,331 trials"),
    ],
)
def test_a_mistaken_grid_is_refused(flags, message):
    with pytest.raises(TrainrigError, match=message):
        fill(["train", "{lr}"], combinations(parse_grid(flags))[0])


def test_a_failed_trial_stops_no_other_and_the_best_comes_first(rig, servers):
    servers.add("a"), servers.add("b")
    odd = "$(touch x) 'y' *"
    ended = grid(rig, "longest,bad,ok", "--grid", f"odd={odd},0.10", "--hosts", "a,b", rest=["{odd}"]).ends(1)
    found = trials(rig)
    assert [(t["params"]["name"], t["params"]["odd"]) for t in found][:2] == [
        ("longest", odd),
        ("longest", "0.10"),
    ]
    assert [t["status"] for t in found] == [*["succeeded"] * 2, *["failed"] * 2, *["succeeded"] * 2]
    assert {t["hosts"][0] for t in found} == {"a", "b"} and len(started(rig)) == 6
    assert ended.text.count("Sent ") == 1
    assert "no such optimiser" in ended.text and "2 of 6 trials failed" in ended.text
    table = ended.text.partition("Parameters")[2]
    assert table.index("name=ok") < table.index("name=longest") < table.index("name=bad")
    assert json.dumps(["longest", odd]) in rig("logs", "--run", found[0]["id"]).text
    assert "Every trial" in rig("train", "--resume", found[0]["grid"], code=1).text


def test_trials_take_a_free_card_each_and_go_on_without_the_laptop(rig, servers):
    Cards(home := servers.add("a").home, 3).use(1)
    running = grid(rig, "slow1,slow2,slow3,x,y", "--hosts", "a").shows(" on a, card ", times=2)
    assert sorted(started_two := eventually(lambda: len(started(rig)) == 2 and started(rig))) == [
        "slow1",
        "slow2",
    ]
    eventually(lambda: len(list(home.glob(".trainrig/hosts/*/runs/*/attempt-1/log"))) == 5)
    left = running.signal(signal.SIGINT).ends(130)
    assert f"logs --follow --run {trials(rig)[0]['grid']}" in left.text and started(rig) == started_two
    assert "No host has room" in grid(rig, "z", "--hosts", "a").ends(1).text
    (rig.folder / "gate").touch()
    eventually(lambda: len(started(rig)) == 5)
    assert "name=slow3" in rig("logs", "--follow").text
    assert [t["status"] for t in trials(rig)] == ["succeeded"] * 5
    assert {t["attempts"][0]["devices"]["a"][0] for t in trials(rig)} == {0, 2}


def test_a_host_that_runs_dry_takes_the_waiting_trials_of_another(rig, servers):
    servers.add("a"), servers.add("b")
    running = grid(rig, "slow,2,3,4,5,6", "--hosts", "a,b").shows("[5/6]")
    (rig.folder / "gate").touch()
    running.ends()
    assert [t["hosts"] for t in trials(rig)] == [["a"], *[["b"]] * 5]
    assert sorted(started(rig)) == ["2", "3", "4", "5", "6", "slow"]


def test_a_stopped_grid_resumes_only_what_has_not_finished(rig, servers):
    servers.add("a")
    grid(rig, "1,slow,3,4", "--hosts", "a", "--detach").ends()
    eventually(lambda: "slow" in started(rig))
    stopped = rig("stop")
    assert [t["status"] for t in trials(rig)] == ["succeeded", *["stopped"] * 3]
    assert f"train --resume {trials(rig)[0]['grid']}" in stopped.text and started(rig) == ["1", "slow"]
    (rig.folder / "gate").touch()
    rig.write("trial.py", "raise SystemExit('a grid keeps its own code')")
    result = rig("train", "--resume", trials(rig)[0]["grid"], "--json").json
    assert [run["status"] for run in result["runs"]] == ["succeeded"] * 4
    assert started(rig) == ["1", "slow", "slow", "3", "4"]


def test_a_grid_through_the_api(rig, monkeypatch):
    for name, value in rig.env.items():
        monkeypatch.setenv(name, str(value))
    rig.write("trial.py", TRIAL)
    with trainrig.up(rig.inventory(machines={"count": 2}), project=rig.project) as cluster:
        done = cluster.train_grid({"name": [100, 2, 30]}, ["python", "trial.py", rig.folder, "{name}"])
        assert [run.record.params["name"] for run in done.ranked()] == ["2", "30", "100"]
        assert (len(done), done[0].metrics["val_loss"]) == (3, 3)
        left = cluster.train_grid(
            {"name": ["slow"] * 4}, f"python trial.py {rig.folder} {{name}}", wait=False
        )
    assert [run.status for run in left] == ["stopped"] * 4 and not rig.clusters()


def test_a_stopped_trial_is_not_moved_and_resumes_by_itself_on_one_host(rig):
    rig.inventory(machines={"count": 2})
    rig("up")
    running = grid(rig, "slow1,slow2,3,4,5,6")
    eventually(lambda: len(started(rig)) == 2 and all(t["attempts"] for t in trials(rig)))
    ids = [trial["id"] for trial in trials(rig)]
    rig("stop", "--run", ids[4])
    rig("stop", "--run", ids[1])  # Its host runs dry, and looks at the other's queue.
    running.shows("(name=3) succeeded")
    (rig.folder / "gate").touch()
    running.ends(143)
    assert "5" not in started(rig)
    rig("train", "--resume", ids[4])
    assert started(rig).count("5") == 1 and trials(rig)[4]["hosts"] == ["host-0"]


def test_stop_also_reaches_trials_that_are_still_being_sent(rig, servers):
    servers.add("a")
    sending = grid(rig, ",".join(["slow"] * 200), "--hosts", "a")
    eventually(lambda: started(rig))
    rig("stop")
    assert "Unfinished: 200 trials" in sending.ends(143).text
    assert started(rig) == ["slow"] and {t["status"] for t in trials(rig)} <= {"stopped", "preparing"}
