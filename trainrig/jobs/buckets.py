"""`job.storage` and `job.data`: what the hosts are told."""

from __future__ import annotations

from collections.abc import Sequence

from trainrig.cluster.connect import ConnectionGroup
from trainrig.cluster.setup import run_host_steps
from trainrig.cluster.workspace import Workspace
from trainrig.inventories.errors import TrainrigError
from trainrig.inventories.grants import MACHINE
from trainrig.inventories.permissions import bucket_access
from trainrig.inventories.schema import Inventory
from trainrig.jobs.bucket_costs import count_bucket_traffic
from trainrig.remote.agent.protocol import BucketStep, CheckBucket, DownloadData, StepEvent, Storage
from trainrig.remote.buckets.bucket import ROLE_REFUSED
from trainrig.remote.session import Session
from trainrig.remote.storage import storage_for
from trainrig.results.runs import RunFolder


def run_storage(inventory: Inventory, region: str | None, run_id: str) -> Storage | None:
    url = inventory.job.storage
    return storage_for(inventory, f"{url.rstrip('/')}/{run_id}", region) if url else None


def prepare_buckets(group: ConnectionGroup, workspace: Workspace, run: RunFolder) -> None:
    """Proves that results can be written, and downloads the data, before the job starts."""
    target, inventory, steps = group.target, workspace.inventory, []
    job = inventory.job
    if target.rehearsal and (job.storage or job.bucket_data):
        from trainrig.provision.rehearsal.client import stand_in

        stand_in().seed_account(inventory)
    if storage := run_storage(inventory, target.region, run.id):
        steps.append(BucketStep("bucket", CheckBucket(storage), job.env))
    sources = {path: storage_for(inventory, url, target.region) for path, url in job.bucket_data.items()}
    if workspace.data and storage:
        from trainrig.jobs.data import data_storage

        sources |= {
            path: data_storage(inventory, target.region, each) for path, each in workspace.data.items()
        }
    if sources:
        own_machine = target.rented and all(host.machine_id and not host.user_space for host in target.hosts)
        steps.append(
            BucketStep("data", DownloadData(run.id, sources, own_machine, workspace.data_versions), job.env)
        )
    if steps:
        run_bucket_steps(group, "Preparing buckets and data", steps, workspace)
    if workspace.data and not storage:
        from trainrig.jobs.data import push_data

        push_data(group, workspace.data, run)


def run_bucket_steps(
    group: ConnectionGroup, title: str, steps: Sequence[BucketStep], workspace: Workspace
) -> list[dict[str, str]]:
    def run_on(session: Session) -> dict[str, str]:
        def count(event: StepEvent) -> None:
            if event.total_bytes:
                progress.part((session, event.step))(event.done_bytes, event.total_bytes)

        with_client = [step.updated(stack=group.installing.get(session)) for step in steps]
        try:
            outcomes = run_host_steps(group, session, with_client, workspace.secrets, count)
        except TrainrigError as error:
            if ROLE_REFUSED in error.message:
                error.remedy = f"{_role_needs(workspace.inventory, group.target.region)}\n{error.remedy}"
            raise
        for run_id in {step.task.run for step in steps if not isinstance(step.task, CheckBucket)}:
            count_bucket_traffic(group.context, group.target.cluster, session, run_id)
        return outcomes

    with group.context.progress(title) as progress:
        return group.each(run_on)


def _role_needs(inventory: Inventory, region: str | None) -> str:
    job = inventory.job
    urls = dict.fromkeys(filter(None, [job.storage, *job.bucket_data.values()]))
    policies = (bucket_access(MACHINE, url, url == job.storage, region) for url in urls)
    return "\n".join(["The machines' role (`machines.role`) needs:", *policies])
