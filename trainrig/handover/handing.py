"""Handing a run that has started to its controller, and the commands that go through the controller."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from trainrig.cluster.connect import ConnectionGroup
from trainrig.cluster.select import cluster_hosts
from trainrig.cluster.workspace import Workspace
from trainrig.context import Context
from trainrig.control.clusters import move_deadline
from trainrig.handover.link import admit, ask, contact, machine_of, news, take_back
from trainrig.handover.machine import bring_up
from trainrig.handover.reports import Report, adopt, controller_of
from trainrig.inventories.errors import TrainrigError
from trainrig.provision import ledger
from trainrig.provision.client import connect_to
from trainrig.provision.cluster import Cluster, Controller
from trainrig.provision.controllers import CONTROLLER_MARGIN
from trainrig.provision.facts import ControllerChanged, ControllerEnded, ControllerRented
from trainrig.provision.ingress import refresh_ingress
from trainrig.provision.teardown import remove_controller
from trainrig.remote.agent.transfer import Outgoing
from trainrig.remote.sync.push import compare, push
from trainrig.remote.sync.tree import Tree, scan_folder

if TYPE_CHECKING:
    from trainrig.cluster.plan import LaunchPlan
    from trainrig.workflows.claim import ClaimedRun

_PASSED_ON = ("TRAINRIG_RESULTS_GB", "TRAINRIG_STALL_SECONDS")
_TEMPORARY = b"*.lock\n.partial-*\n"


def prepare_controller(context: Context, cluster: Cluster, plan: LaunchPlan, workspace: Workspace) -> Cluster:
    """Sets the controller up and proves its login, before anything dear is rented."""
    place = plan.controller_place
    assert place
    context.note(f"Preparing the controller{'' if place == 'rented' else f' on {place}'}")
    client = connect_to(cluster)
    controller = Controller(os.urandom(4).hex(), place, client.provider.regions())
    cluster = ledger.record(cluster, ControllerChanged(controller))
    cluster = ledger.record(cluster, ControllerRented(bring_up(context, cluster, plan).rentals))
    _send(context, cluster, {})
    answer = ask(context, cluster, "check", _environment(workspace))
    refresh_ingress(client, cluster := admit(cluster, json.loads(answer)))
    return cluster


def hand_over(context: Context, cluster: Cluster, claimed: ClaimedRun, **orders: Any) -> None:
    """The pointer is written first, so that the two sides never both take themselves to be in charge."""
    cluster, runs, code = ledger.reload_live(cluster), claimed.runs, claimed.spec.workspace.code
    storage = next(record.storage for run in runs if (record := run.read()).storage)
    controller = replace(controller_of(cluster), runs=tuple(run.id for run in runs), storage=storage or {})
    files = {f"project/{path}": file for path, file in code.files.items()}
    for run in runs:
        files |= scan_folder(run.folder, f"project/runs/{run.id}/", b"/.trainrig/code\n" + _TEMPORARY).files
        files[f"project/runs/{run.id}/.trainrig/code"] = Outgoing("", "", "0:0:link:../../..", "../../..")
    cluster = ledger.record(cluster, ControllerChanged(controller))
    try:
        _send(context, cluster, files)
        env = _environment(claimed.spec.workspace)
        ask(context, cluster, "start", env, **news(cluster), orders=orders)
    except BaseException as error:
        with suppress(TrainrigError):
            take_back(context, cluster)
        if isinstance(error, TrainrigError):
            error.message += "\nThe job goes on, but without a controller."
            error.remedy = f"{error.remedy}\nRepeat the command to try again.".strip()
        raise
    outlive(context, cluster)


def dismiss(context: Context, cluster: Cluster) -> None:
    """Removes a controller whose job did not start. `down` finishes what this cannot."""
    with suppress(TrainrigError):
        if (current := ledger.reload_live(cluster)).controller:
            with suppress(TrainrigError):
                ask(context, current, "leave")
            remove_controller(current, context.note)
            ledger.record(current, ControllerEnded(current.now()))


def extend_remotely(context: Context, cluster: Cluster, seconds: float) -> Cluster:
    """Has the controller move the deadline, and then moves its own."""
    answer = ask(context, cluster, "extend", **news(cluster), seconds=seconds)
    return outlive(context, adopt(cluster, Report.decode(answer)))


def outlive(context: Context, cluster: Cluster) -> Cluster:
    """Makes sure that a rented controller's deadline comes after the cluster's."""
    machine, end = machine_of(cluster), cluster.expires_at or 0
    if not (machine and machine.deadline) or machine.deadline >= end + CONTROLLER_MARGIN / 2:
        return cluster
    machine = move_deadline(context, machine, end + CONTROLLER_MARGIN - machine.deadline)
    return contact(context, ledger.record(cluster, ControllerRented(machine.rentals))).cluster


def _send(context: Context, cluster: Cluster, files: Mapping[str, Outgoing]) -> None:
    """Sends the cluster's record and its SSH key with these files. `origin.json` is about this computer."""
    folder = scan_folder(
        ledger.folder(cluster), f"home/clusters/{cluster.id}/", b"origin.json\n" + _TEMPORARY
    )
    named = {**files, **folder.files}
    tree = Tree({path: Outgoing(path, file.source, file.stat, file.link) for path, file in named.items()})
    machine = machine_of(cluster)
    assert machine
    with ConnectionGroup(context, cluster_hosts(context, machine)) as group:
        session, name = group.sessions[0], f"{group.target.folder}/state"
        group.log_in(session)
        with context.progress("Sending the run to the controller") as progress:
            push(session, name, tree, compare(session, name, tree), progress.part())


def _environment(workspace: Workspace) -> dict[str, str]:
    """Returns the only variables of this computer that the controller gets."""
    env = {name: os.environ[name] for name in _PASSED_ON if name in os.environ}
    return {**env, **workspace.secrets, "TRAINRIG_NOTIFY": " ".join(workspace.inventory.job.notify)}
