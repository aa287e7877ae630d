"""Reading a run back from its bucket."""

from __future__ import annotations

import os
import shutil
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING
from urllib.parse import unquote

from trainrig.cluster.select import cluster_with_id
from trainrig.cluster.traffic import TrafficMeter
from trainrig.context import Context
from trainrig.inventories.errors import TrainrigError
from trainrig.inventories.permissions import cloud_of, user_grant
from trainrig.inventories.schema import Inventory
from trainrig.jobs.buckets import run_storage
from trainrig.remote.agent.protocol import RESUMED_ELSEWHERE, JobEvent, Storage, TaskState
from trainrig.remote.buckets.bucket import AccessDenied, Bucket, BucketError
from trainrig.remote.storage import open_storage, storage_for
from trainrig.remote.sync.from_bucket import lacks_parts, take_earlier, take_parts
from trainrig.results import state
from trainrig.results.host_events import add_events, add_usage
from trainrig.results.record import Attempt, RunRecord
from trainrig.results.runs import RunFolder, create_run, file_name

if TYPE_CHECKING:
    from trainrig.provision.cluster import Cluster
    from trainrig.remote.agent.wire import Json


def fetch_from_bucket(
    context: Context, run: RunFolder, machine_gone: bool, goes_on: bool = False, older: bool = False
) -> dict[int, TaskState]:
    """Copies what is newer there. Returns the last attempt's end on each rank whose files are all there.

    If the run `goes_on` after a reclaim, its next hosts restore from the bucket, so the snapshot stays there.
    With `older`, the snapshots to fall back to are copied too.
    """
    from trainrig.remote.buckets.snapshots import BucketSnapshots

    record, copy = run.read(), run.output
    assert record.storage
    storage, last = Storage.from_record(record.storage), record.attempts[-1]
    with _open(storage, record.rehearsal) as bucket, context.progress(f"Fetching {storage.url}") as progress:
        if machine_gone:
            _abort_uploads(context, bucket)
        snapshots, meter = BucketSnapshots(bucket), TrafficMeter(cluster_with_id(record.cluster_id))
        # A host writes its end after its last part, so the parts that are listed later are complete.
        ends = snapshots.records(last.number, "ends")
        parts = snapshots.parts(snapshots.attempts())
        earlier = snapshots.earlier_manifest() if not parts else None
        if earlier and earlier["outcome"] and earlier["job"]["attempt"] == last.number:
            ends = {rank: earlier["outcome"] for rank, _ in enumerate(last.hosts)}  # Only rank 0 wrote one.
        is_over = len(ends) == len(last.hosts) and not any(
            e.get("reason") in RESUMED_ELSEWHERE for e in ends.values()
        )
        if (goes_on and not (is_over or earlier)) or (context.is_controller and machine_gone):
            copy.mark_behind(last.number)
        else:
            if earlier:
                meter.count(take_earlier(copy, snapshots, earlier, progress.part()))
            else:
                meter.count(take_parts(copy, snapshots, parts, progress.part(), older))
            copy.mark_behind(0)
        _fetch_logs(bucket, run, last, meter)
        for host, end in ((host, ends[rank]) for rank, host in enumerate(last.hosts) if rank in ends):
            add_events(run, last.number, host, list(map(JobEvent.from_record, end.get("history", ()))))
            add_usage(run, host, end.get("usage", ""))
        meter.record()
    return {rank: TaskState.from_record({**end, "state": "ended"}) for rank, end in ends.items()}


def catch_up(context: Context, run: RunFolder) -> None:
    """Fetches the snapshot that was left in the bucket for an attempt that has not come."""
    if (record := run.try_read()) and record.storage and run.output.is_behind():
        fetch_from_bucket(context, run, machine_gone=False)
        run.output.keep_unfinished()


def try_to_catch_up(context: Context, run: RunFolder) -> None:
    try:
        catch_up(context, run)
    except TrainrigError as error:
        context.warn(
            f"{error}\nThe newest checkpoint is in the bucket: `trainrig pull --run {run.id}` gets it."
        )


def recreate_from_bucket(context: Context, inventory: Inventory, name: str) -> RunFolder | None:
    """A run folder for a run that only its bucket remembers."""
    region = next(iter(inventory.machines.regions), None)
    if not (top := run_storage(inventory, region, "")):
        return None
    with _open(top, context.rehearse) as bucket:
        found = sorted(
            folder
            for folder in set(bucket.folders()) - {"data"}
            if name == "latest" or folder.startswith(name)
        )
    if not found or (len(found) > 1 and name != "latest"):
        return None
    return recreate_run(context, inventory, storage_for(inventory, top.url + found[-1], region))


def recreate_run(context: Context, inventory: Inventory, storage: Storage) -> RunFolder | None:
    """Returns a new folder for the run in this folder of a bucket, or None if no job has written there."""
    from trainrig.remote.buckets.snapshots import BucketSnapshots

    with _open(storage, context.rehearse) as bucket:
        snapshots = BucketSnapshots(bucket)
        jobs = next(filter(None, (snapshots.records(n, "jobs") for n in reversed(snapshots.attempts()))), {})
        if jobs:
            job, hosts = jobs[min(jobs)], _hosts(jobs)
        elif earlier := snapshots.earlier_manifest():
            job = earlier["job"]
            hosts = sorted({unquote(key.split("/")[1]) for key in bucket.sizes("logs")}) or ["host-0"]
        else:
            return None
    run_id = storage.url.rpartition("/")[2]
    record = RunRecord(run_id, job["command"], provider=inventory.provider, rehearsal=context.rehearse)
    record.storage = storage.to_record()
    state.start(record, _attempt(job, dict.fromkeys(hosts, 0)))
    return create_run(context.project, record)


def compare_with_bucket(run: RunFolder, cluster: Cluster, storage: Storage) -> None:
    """Makes the run's folder say so if the cluster's bucket has more of it, whatever the record believed.

    A controller or another computer may have added attempts, and a rank may have saved after the first ended.
    """
    from trainrig.remote.buckets.snapshots import BucketSnapshots

    record = run.read()
    known = {attempt.number: attempt.started_at for attempt in record.attempts}
    last, is_there = max(known, default=0), (record.storage or {}).get("url") == storage.url
    with _open(storage, cluster.rehearsal) as bucket:
        snapshots = BucketSnapshots(bucket)
        parts = snapshots.parts(numbers := snapshots.attempts())
        unknown = (number for number in numbers if number > last or not is_there)
        started = {number: jobs for number in unknown if (jobs := snapshots.records(number, "jobs"))}
    if cluster.id not in (record.cluster_id, *record.paying_since):
        for number in started.keys() & known.keys():
            if known[number] not in (job["started"] for job in started[number].values()):
                raise TrainrigError(
                    f"Attempt {number} of run {run.id} differs from the one in {storage.url}. "
                    "Move the run's folder out of runs/, so that both are kept."
                )
    if started and (newest := max(started)) >= last:
        with run.edit() as record:
            record.storage, is_there = storage.to_record(), True
            if newest > last:
                if record.status.is_active:
                    state.abandon(record)
                jobs, record.discarded = started[newest], False
                state.start(record, _attempt(jobs[min(jobs)], {h: run.log_size(h) for h in _hosts(jobs)}))
                record.runs_on(cluster)
    if is_there and not record.discarded and lacks_parts(run.output, parts):
        run.output.mark_behind(record.attempts[-1].number)


def _hosts(jobs: dict[int, Json]) -> list[str]:
    names = {rank: unquote(job["host"]) for rank, job in jobs.items()}
    return [names.get(rank, f"host-{rank}") for rank in range(max(jobs) + 1)]


def _attempt(job: Json, log_offsets: dict[str, int]) -> Attempt:
    machines: list[str | None] = ["unknown"] * len(log_offsets)
    return Attempt(job["attempt"], list(log_offsets), machines, job["started"], log_offsets)


def _abort_uploads(context: Context, bucket: Bucket) -> None:
    """The unfinished uploads of a lost machine would bill. Results are fetched whether or not they go."""
    try:
        bucket.abort_uploads()
    except BucketError as error:
        reason = str(error)
        if isinstance(error, AccessDenied):
            reason = f"That needs {' and '.join(user_grant(cloud_of(bucket.url), 'Parts').actions)}."
        context.note(
            f"Parts of an upload that the lost machine left in {bucket.url} are not removed. {reason}"
        )


def _fetch_logs(bucket: Bucket, run: RunFolder, attempt: Attempt, meter: TrafficMeter) -> None:
    sizes, partial = bucket.sizes("logs"), run.private / "log.partial"
    for host, start in attempt.log_offsets.items():
        key, log = f"logs/{file_name(host)}/attempt-{attempt.number}.log", run.log(host)
        if start + sizes.get(key, -start) > run.log_size(host):
            bucket.download(key, str(partial))
            meter.count(sizes[key])
            with open(os.open(log, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file, partial.open("rb") as new:
                file.seek(start)
                shutil.copyfileobj(new, file)
            partial.unlink()


def _open(storage: Storage, rehearsal: bool) -> AbstractContextManager[Bucket]:
    from trainrig.cluster.plan import storage_endpoint

    return open_storage(storage, storage_endpoint(rehearsal))
