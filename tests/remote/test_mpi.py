import json
import shutil
import signal

import pytest

from tests.remote.test_jobs import AWKWARD
from tests.support.trees import below, files_with

pytestmark = pytest.mark.skipif(not shutil.which("mpirun"), reason="OpenMPI is not installed")

SECRET = "hunter2-hunter2"
FOR_MPIRUN = [":", "--mca", "btl", "self", "-np", "7"]
SHOW = """
import glob, json, os, sys

def command_line(path):
    try:
        return open(path, "rb").read()
    except OSError:
        return b""

secret = os.environ["TOKEN"]
seen = {
    "arguments": sys.argv[1:],
    "env": {name: value for name, value in os.environ.items() if name != "TOKEN"},
    "reversed": secret[::-1],
    "listed": any(secret.encode() in command_line(path) for path in glob.glob("/proc/*/cmdline")),
    "keys": open(os.path.expanduser("~/.ssh/authorized_keys")).read().splitlines(),
}
json.dump(seen, open(f"{os.environ['SEEN']}/{os.environ['TRAINRIG_RANK']}.json", "w"))
print("the token is", secret)
"""


def test_ranks_get_their_arguments_variables_and_secret_on_their_own_hosts(rig):
    env = {
        "ODD": "$(touch x) 'a' \"b\"\nc",
        "SEEN": str(rig.folder),
        "OMPI_MCA_btl_tcp_if_include": "127.0.0.0/8",
    }
    rig.inventory(machines={"count": 2}, job={"launcher": "mpi", "env": env, "secrets": ["TOKEN"]})
    rig.write("show.py", SHOW)
    rig.env["TOKEN"] = SECRET
    rig("up")
    done = rig("train", "--", "python", "show.py", *AWKWARD, *FOR_MPIRUN)

    ranks = [json.loads((rig.folder / f"{rank}.json").read_text()) for rank in range(2)]
    homes = [folder / "home" for folder in rig.local_hosts()]
    for rank, seen in enumerate(ranks):
        assert seen["arguments"] == [*AWKWARD, *FOR_MPIRUN]
        expected = {**env, "HOME": str(homes[rank]), "OMPI_COMM_WORLD_RANK": str(rank)}
        assert {name: seen["env"][name] for name in expected} == expected
        assert seen["env"]["TRAINRIG_WORLD_SIZE"] == "2" and "TF_CONFIG" not in seen["env"]
        assert (seen["reversed"], seen["listed"]) == (SECRET[::-1], False)
    assert done.text.count("the token is") == 2 and SECRET not in done.text
    assert not files_with(SECRET, rig.folder)

    own_key, cluster_key = ranks[1]["keys"]
    assert cluster_key.startswith('from="127.0.0.1",')
    assert (homes[1] / ".ssh/authorized_keys").read_text() == f"{own_key}\n"
    assert not below(homes[0] / ".trainrig", "key")


def test_a_killed_rank_ends_the_job(rig):
    rig.inventory(machines={"count": 3}, job={"launcher": "mpi"})
    script = 'if [ "$TRAINRIG_RANK" = 1 ]; then kill -KILL $$; else sleep 1000; fi'
    rig("run", "--", "sh", "-c", script, code=128 + signal.SIGKILL)
