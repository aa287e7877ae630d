"""The Fabric tasks. Each parses, calls the API and prints, and imports only when it runs,
which keeps `--help` quick.
"""

from invoke import Collection

from trainrig.cli.program import adopt_running_fab
from trainrig.tasks.hosts import board, cp, exec_, pull, push, setup, ssh, ssh_config, status
from trainrig.tasks.jobs import logs, run, stop, train, tune
from trainrig.tasks.machines import bake, cleanup, doctor, down, extend, init, offers, plan, up
from trainrig.tasks.results import costs, runs

__all__ = ["ns"]

ns = Collection()
for _task in (
    *(
        init,
        doctor,
        plan,
        up,
        setup,
        push,
        train,
        logs,
        stop,
        status,
        board,
        pull,
        ssh,
        ssh_config,
        exec_,
        cp,
    ),
    *(run, tune, extend, bake, down, cleanup, runs, costs, offers),
):
    ns.add_task(_task)

adopt_running_fab()
