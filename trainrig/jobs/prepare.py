"""Getting hosts ready for an attempt: the project, the stack, the data and the run's earlier output."""

from __future__ import annotations

from concurrent.futures import Future, wait
from dataclasses import replace
from functools import partial
from itertools import takewhile

from trainrig.cluster.connect import ConnectionGroup
from trainrig.cluster.setup import (
    Stacks,
    choose_stacks,
    install,
    run_host_steps,
    stale_stacks,
    use_local_disks,
)
from trainrig.cluster.workspace import Workspace, send_workspace
from trainrig.jobs.background import Transfers, in_thread
from trainrig.jobs.buckets import prepare_buckets
from trainrig.jobs.devices import card_request
from trainrig.jobs.restore import restore_output
from trainrig.jobs.spec import JobSpec
from trainrig.remote.agent import cards
from trainrig.remote.parallel import on_each
from trainrig.remote.session import Session
from trainrig.results.runs import RunFolder

_READ_THE_PROJECT = ("requirements", "setup", "tpu-worker")
_BEFORE_DOWNLOADS = ("deadline", "python")
_QUICK_UPLOAD_SECONDS = 1.0


def prepare_hosts(
    group: ConnectionGroup, spec: JobSpec, run: RunFolder, setup: bool, restores: bool = True
) -> Stacks:
    """Rented machines are set up while the project, the data and the checkpoint are on their way."""
    workspace, target = spec.workspace, group.target
    stacks = choose_stacks(group, workspace) if setup else {}
    stale = stale_stacks(group, stacks)

    def send(through: ConnectionGroup) -> None:
        with run.timed("push"):
            send_workspace(through, workspace, " ".join(spec.command))

    def fill(through: ConnectionGroup) -> None:
        prepare_buckets(through, workspace, run)
        if restores and run.read().has_begun:
            with run.timed("restore"):
                restore_output(through, workspace, run)

    def upload_folders() -> list[Future[None]]:
        if not (workspace.data and workspace.inventory.job.storage):
            return []
        from trainrig.jobs.data import upload_data

        place = target.region, target.rehearsal
        return [in_thread(lambda: upload_data(group.context, workspace, *place, lambda: group.is_closed))]

    if stale and target.rented and all(host.machine_id for host in target.hosts):
        with Transfers(group, stale) as transfers:
            project = transfers.start(send)
            filled = transfers.start(fill, after=[project, *upload_folders(), *transfers.clients])
            with run.timed("setup"):
                use_local_disks(group, stale)
                _set_up_until_sent(group, stale, workspace, transfers, project)
                _install(group, stale, spec, transfers)
            filled.result()
        return stacks | stale
    send(group)
    uploads = upload_folders()
    if stale:
        with run.timed("setup"):
            _install(group, stale, spec, None)
    for upload in uploads:
        upload.result()
    fill(group)
    return stacks | stale


def _install(group: ConnectionGroup, stacks: Stacks, spec: JobSpec, transfers: Transfers | None) -> None:
    """Where others have some of the cards, the job verifies the stack on its own cards, when it gets them."""
    for session, stack in stacks.items() if spec.may_wait else ():
        among = card_request(group, session, None, spec.inventory.job.env, False).among
        if (
            among
            and stack.steps
            and stack.steps[-1].name == "verify"
            and session.call(cards.any_in_use, among)
        ):
            stacks[session] = replace(stack, steps=stack.steps[:-1], late_check=stack.steps[-1].script)
    install(group, stacks, spec.workspace, transfers)


def _set_up_until_sent(
    group: ConnectionGroup, stacks: Stacks, workspace: Workspace, transfers: Transfers, project: Future[None]
) -> None:
    """Where a step reads the project, this runs those before it, and returns once the project has arrived.

    Most projects arrive within the first short steps, so that all downloads then start together.
    """

    def run(only_first: bool, session: Session) -> None:
        steps = list(
            takewhile(lambda s: not (s.shares or s.name in _READ_THE_PROJECT), stacks[session].steps)
        )
        steps = [s for s in steps if (s.name in _BEFORE_DOWNLOADS if only_first else s.name != "prefetch")]
        run_host_steps(group, session, steps, workspace.secrets, partial(transfers.on_step, session))

    if any(step.name in _READ_THE_PROJECT for stack in stacks.values() for step in stack.steps):
        on_each(partial(run, True), list(stacks))
        if wait([project], _QUICK_UPLOAD_SECONDS).not_done:
            on_each(partial(run, False), list(stacks))
        project.result()
