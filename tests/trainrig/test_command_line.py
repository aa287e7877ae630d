"""Fabric's parsing traps, each through the real `fab`."""

import pytest

from trainrig.tasks import ns

RANK = ["--", "sh", "-c", "echo rank $TRAINRIG_RANK of $TRAINRIG_WORLD_SIZE"]


@pytest.mark.parametrize(
    ("words", "count"),
    [
        (["exec", "--hosts", "a,b"], 2),
        (["--hosts", "a,b", "exec"], 2),
        (["-H", "b", "exec"], 1),
        (["exec", "--hosts=a"], 1),
        (["exec", "--hosts"], 2),
        (["exec", "--hosts", "--provider", "ssh"], 2),
    ],
)
def test_hosts_may_stand_anywhere_and_the_task_runs_once(rig, servers, words, count):
    servers.add("a"), servers.add("b")
    rig.inventory("ssh", hosts=["a", "b"])
    ranks = sorted(
        line.partition("] ")[2] if count > 1 else line for line in rig(*words, *RANK).stdout.splitlines()
    )
    assert ranks == [f"rank {rank} of {count}" for rank in range(count)]


def test_a_bare_hosts_may_stand_before_the_task(rig, servers):
    servers.add("a")
    rig.inventory("ssh", hosts=["a"], job={"command": ["echo", "trained"]})
    assert "[a] trained" in rig("--hosts", "train").stdout
    # With `--` as well, `fab` loads no fabfile: that form is Fabric's own.
    assert "rank 0 of 1" in rig("--hosts", "exec", *RANK, program="trainrig").stdout


def test_a_bare_hosts_leaves_the_next_flag_alone(rig, servers):
    servers.add("a")
    rig.inventory("ssh", hosts=["a"])
    (servers.ssh / "config").rename(rig.folder / "other")
    assert "rank 0" in rig("exec", "--hosts", "-S", rig.folder / "other", *RANK).stdout
    for flag in ("--help", "-h"):
        assert "Usage: fab [--core-opts] train" in rig("train", "--hosts", flag).stdout


def test_flags_that_fabric_would_swallow_remove_nothing(rig):
    rig.inventory()
    rig("up")
    for words in (["down", "--dry"], ["--dry", "down"], ["down", "--", "x"], ["down", "--hosts", "host-0"]):
        assert "nothing was done" in rig(*words, code=2).text
    assert rig("down", "--dry-run", code=None).process.returncode
    assert len(rig.clusters()) == 1
    rig("train", "--detach", "--", "sh", "-c", "echo r >$TRAINRIG_OUTPUT/r")
    rig("down", "-d", "--yes")
    assert rig.record["fetched"], "-d is not --discard"


def test_an_empty_hosts_value_does_not_mean_all(rig):
    assert "empty value" in rig("train", "--hosts", "", "--", "true", code=1).text


@pytest.mark.parametrize("program", ["fab", "trainrig"])
def test_a_project_with_our_package_names_works(rig, program):
    for name in (
        "trainer/__init__.py",
        "images/__init__.py",
        "remote.py",
        "provision/__init__.py",
        "secrets.py",
    ):
        rig.write(name, "WHOSE = 'mine'\n")
    rig.write("fabfile.py", "import images\nfrom trainrig.tasks import ns\n")
    rig.inventory()
    done = rig("run", "--", "python", "-c", "import trainer, remote; print(trainer.WHOSE)", program=program)
    assert "[host-0] mine" in done.stdout


def test_users_own_tasks_run_beside_ours(rig):
    rig.write("images.py", "WHOSE = 'mine'\n")
    rig.write(
        "fabfile.py",
        """
        from fabric import task
        from trainrig.tasks import ns
        import images

        @task
        def hello(context):
            import images
            print("hello", images.WHOSE)

        ns.add_task(hello)
        """,
    )
    rig.inventory()
    assert rig("plan", "hello").stdout.endswith("hello mine\n")


def test_errors_have_no_traceback_unless_asked_for(rig):
    rig.write("inventories/local.yaml", "provider: local\nmachnes: {count: 2}\n")
    refused = rig("up", code=1).text
    assert "local.yaml:2" in refused and "Did you mean 'machines'" in refused and "Traceback" not in refused
    debugged = rig("up", "--debug", code=1).text
    assert "Traceback" in debugged and "invoke.parser" not in debugged.partition("Traceback")[0]
    assert not rig.clusters()


def test_every_task_is_listed_with_a_description(rig):
    listing = rig("--help", program="trainrig", cwd=rig.home).stdout
    for name, task in ns.tasks.items():
        assert f"  {name} " in listing
        assert all(argument.help for argument in task.get_arguments())
        assert "yes" in [argument.name for argument in task.get_arguments()]


def test_a_task_that_asks_nothing_takes_yes(rig):
    rig.inventory()
    rig("up")
    rig("train", "--detach", *rig.waiting_job())
    rig("stop", "--yes", code=None)
    assert rig.record["status"] == "stopped"


def test_init_writes_a_working_project_and_overwrites_nothing(rig):
    (rig.project / "fabfile.py").unlink()
    rig.write("requirements.txt", "six\n")
    assert rig("init", "--provider", "AWS", program="trainrig").stdout.count("Wrote") == 3
    assert "requirements: requirements.txt" in (rig.project / "inventories/aws.yaml").read_text()
    rig.write("Makefile", "mine:\n")
    assert "Kept your Makefile" in rig("init", program="trainrig").stdout
    assert (rig.project / "Makefile").read_text() == "mine:\n"
    assert rig("plan", "--provider", "local", "--json").json["name"] == "my-project-local"
