"""The Python API, in a user's own script, and the user's own Fabric tasks."""

import json
import sys
import textwrap

import jsonschema
import pytest

from tests.support.sampling import sampled

METRICS = """
import json, os, sys
with open(os.environ["TRAINRIG_OUTPUT"] + "/metrics.jsonl", "w") as file:
    for row in ({"step": 1, "loss": 2.0, "early": 7}, {"step": 2, "loss": 0.5}):
        print(json.dumps(row), file=file)
print("arguments", sys.argv[1:])
"""
MY_TASK = """
from fabric import task
from trainrig.tasks import ns
import remote

@task
def where(connection):
    home = connection.run("echo $HOME", hide=True).stdout
    print(remote.WHOSE, connection.original_host, home)

ns.add_task(where)
"""


def script(rig, text):
    rig.write("drive.py", "import trainrig\n" + textwrap.dedent(text))
    return rig("drive.py", program=sys.executable)


def test_numpys_numbers_serve_wherever_pythons_do(rig):
    rig.inventory()
    script(
        rig,
        """
        import numpy as np

        overrides = {"job.env.SEED": np.int64(3), "job.env": {"RATE": np.float32(0.1)}}
        with trainrig.up("inventories/local.yaml", overrides={"machines.count": np.int64(1)}) as cluster:
            command = ["sh", "-c", "echo $SEED $RATE {x}"]
            assert cluster.train(command, overrides=overrides, params={"x": np.int8(5)}).log() == "3 0.1 5\\n"
            grid = cluster.train_grid({"x": np.arange(1)}, command, overrides=overrides)
            assert [run.log() for run in grid] == ["3 0.1 0\\n"]
        """,
    )


def test_up_train_connect_and_down_print_nothing_in_a_project_with_our_package_names(rig):
    for name in ("remote.py", "images/__init__.py", "provision.py", "secrets.py"):
        rig.write(name, "WHOSE = 'mine'\n")
    rig.write("train.py", METRICS)
    rig.inventory()
    done = script(
        rig,
        """
        import remote

        with trainrig.up("inventories/local.yaml", overrides={"machines.count": 2}, yes=True) as cluster:
            import images, provision
            run = cluster.train(["python", "train.py", "a b", 0.1])
            assert (run.exit_code, run.status) == (0, "succeeded")
            assert run.metrics == {"step": 2, "loss": 0.5, "early": 7}
            assert (run.output / "metrics.jsonl").is_file() and "['a b', '0.1']" in run.log()
            assert cluster.train("sh -c 'exit 3'").exit_code == 3
            homes = {c.run("echo $HOME", hide=True, in_stream=False).stdout for c in cluster.connections()}
            assert len(homes) == 2
            assert [result.output for result in cluster.exec("echo $TRAINRIG_RANK")] == [b"0\\n", b"1\\n"]
            assert [c.name for c in trainrig.list_clusters()] == [cluster.name] == [trainrig.connect().name]
        import remote as again
        assert remote.WHOSE == again.WHOSE == images.WHOSE == provision.WHOSE == "mine"
        assert [r.exit_code for r in trainrig.list_runs()] == [3, 0] and not trainrig.list_clusters()
        """,
    )
    assert done.text == "" and not rig.local_hosts()


def test_leaving_the_block_after_an_error_saves_a_running_job_and_tears_down(rig):
    rig.inventory()
    rig.waiting_job()
    script(
        rig,
        f"""
        import pathlib, time
        saves = "trap 'echo saved >$TRAINRIG_OUTPUT/ckpt; exit 0' TERM; echo started; sleep 600 & wait"
        try:
            with trainrig.up() as cluster:
                first = cluster.train("python job.py", wait=False)
                assert (first.status, first.exit_code) == ("running", None)
                pathlib.Path({str(rig.gate)!r}).touch()
                assert first.wait().exit_code == 0
                run = cluster.train(["sh", "-c", saves], wait=False)
                while "started" not in run.pull().log():
                    time.sleep(0.05)
                raise KeyError("mine")
        except KeyError:
            assert run.status == "stopped" and (run.output / "ckpt").read_text() == "saved\\n"
        """,
    )
    assert not rig.clusters() and rig.record["status"] == "stopped"


def test_plan_and_run_return_values_report_events_and_raise_typed_errors(rig, spot):
    spot.inventory()
    done = script(
        rig,
        """
        from trainrig import events

        def raises(kind, call):
            try:
                call()
            except kind as error:
                assert isinstance(error, trainrig.TrainrigError)
                return error
            raise AssertionError(kind)

        refused = raises(trainrig.InventoryError, lambda: trainrig.plan(overrides={"machines.count": 0}))
        assert "machines.count" in refused.message
        raises(trainrig.NoCluster, trainrig.connect)
        raises(trainrig.NoSuchRun, lambda: trainrig.Project().find_run("none"))
        plan = trainrig.plan(rehearse=True, overrides={"machines.gpu": "T4"})
        assert plan.offers[0].accelerator.model == "T4" and plan.worst_case() > 0
        seen = []
        run = trainrig.run(command=["echo", "hello"], rehearse=True, on_event=seen.append)
        kinds = [type(event) for event in seen]
        order = [events.PlanReady, events.JobStarted, events.Output, events.ClusterRemoved]
        assert sorted(order, key=kinds.index) == order and run.status is trainrig.Status.SUCCEEDED
        assert b"".join(event.data for event in seen if isinstance(event, events.Output)) == b"hello\\n"
        run = trainrig.list_runs(verbose=True)[0].logs()
        """,
    )
    assert done.text == "[host-0] hello\n"
    spot.assert_empty()


def test_a_connection_refuses_a_changed_host_key(rig):
    rig.inventory(machines={"count": 2})
    rig("up")
    (path,) = rig.state.glob("clusters/*/cluster.json")
    record = json.loads(path.read_text())
    first, second = (rental["hosts"][0] for rental in record["cluster"]["rentals"])
    first["host_keys"] = second["host_keys"]
    path.write_text(json.dumps(record))
    rig.write("drive.py", "import trainrig\ntrainrig.connect().connections()[0].run('true')")
    assert "HostKeyRefused" in rig("drive.py", program=sys.executable, code=1).text


@sampled("program", ["fab", "trainrig"], quick="fab")
def test_a_users_own_task_reaches_the_clusters_hosts(rig, program):
    rig.write("remote.py", "WHOSE = 'mine'\n")
    rig.write("fabfile.py", MY_TASK)
    rig.inventory(machines={"count": 2})
    rig("up")
    homes = [f"mine host-{rank} {folder}/home" for rank, folder in enumerate(rig.local_hosts())]
    assert rig("where", "--hosts", "host-1", program=program).stdout.strip() == homes[1]
    assert rig("where", "--hosts", program=program).stdout.strip().split("\n\n") == homes
    assert "No idea what 'nothing' is" in rig("nothing", program=program, code=1).text


def test_overrides_are_checked_remembered_and_arrive_as_typed(rig):
    rig.inventory(job={"env": {"A": "file", "B": "file"}})
    assert "override machines.count" in rig("up", "--count", "0", code=1).text
    assert "Did you mean 'count'" in rig("plan", "--set", "machines.cuont=2", code=1).text
    odd = "a=b, [c] 'd' $E"
    up = rig("up", "--count", "2", "--env", f"A={odd}", "--set", "job.env.C=up", "--name", "two", "--json")
    assert (up.json["name"], len(up.json["hosts"])) == ("two", 2)
    assert rig("up", "--name", "two", "--json").json["id"] == up.json["id"]
    trained = rig("train", "--env", "C=train", "--", "sh", "-c", 'echo "$A|$B|$C"')
    assert rig.log("host-1") == f"{odd}|file|train\n" and "Warning" not in trained.text
    assert rig("run", "--name", "other", "--json", "--", "true").json["cluster"] == "other"
    assert [cluster.name for cluster in rig.clusters()] == ["two"]


def test_gpu_and_budget_are_short_forms(rig, spot):
    spot.inventory()
    plan = rig("plan", "--rehearse", "--gpu", "A10G", "--budget", "2", "--json").json
    assert {offer["accelerator"]["model"] for offer in plan["offers"]} == {"A10G"}
    assert plan["worst_case"] == pytest.approx(2)


def test_init_points_editors_at_a_schema(rig):
    rig("init", "--provider", "aws")
    first = (rig.project / "inventories/aws.yaml").read_text().splitlines()[0]
    schema = json.loads((rig.project / "inventories" / first.partition("$schema=")[2]).read_text())
    jsonschema.validate({"provider": "aws", "machines": {"count": 2}}, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"provider": "aws", "machnes": {}}, schema)


def test_leaving_the_block_spares_someone_elses_job_even_from_a_deleted_folder(rig):
    rig.inventory()
    rig("up")
    rig("train", "--detach", *rig.waiting_job())
    script(
        rig,
        """
        import os, tempfile
        try:
            with trainrig.up(yes=True) as cluster, tempfile.TemporaryDirectory() as scratch:
                assert len(cluster.exec("true", hosts="host-0")) == 1
                os.chdir(scratch)
        except trainrig.Unfetched as error:
            assert "Stop it?" in error.message
        """,
    )
    assert rig("status", "--json").json["clusters"][0]["job"]["state"] == "running"
