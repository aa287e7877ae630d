"""The bytes that have passed between this host and a run's buckets, which the clouds may bill."""

from __future__ import annotations

from . import paths
from .records import list_folder, read_record, write_record
from .wire import Message


class BucketTraffic(Message):
    """One client's totals so far, in `bucket-traffic/<name>.json` of the run's folder."""

    name: str
    url: str
    region: str | None
    kept_days: float
    sent: int
    received: int


def record(run_folder: str, traffic: BucketTraffic) -> None:
    write_record(f"{run_folder}/bucket-traffic/{traffic.name}.json", traffic.to_record())


def totals(run: str) -> list[BucketTraffic]:
    folder = f"{paths.RUNS}/{run}/bucket-traffic"
    records = (read_record(f"{folder}/{name}") for name in list_folder(folder) if name.endswith(".json"))
    return [BucketTraffic.from_record(each) for each in records if each]
