"""When and why an instance ended, from three records that EC2 keeps for different lengths of time."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from datetime import datetime, timezone

from trainrig.provision.aws.api import Api, Json, filters
from trainrig.provision.aws.resources import RECLAIMS
from trainrig.provision.errors import Denied
from trainrig.provision.offers import Offer
from trainrig.provision.provider import MachineEnd
from trainrig.provision.resources import epoch_seconds

_ENDINGS = ("marked-for-", "instance-terminated-", "instance-stopped-")
_LISTED_SECONDS = 600
"""An ended instance is listed for "usually less than one hour", so little of that is relied on."""
_REQUEST_SECONDS = 4 * 3600


def machine_end(api: Api, offer: Offer, machine_id: str, started: float, now: float) -> MachineEnd | None:
    region, is_spot, wanted = offer.region, offer.market == "spot", filters(instance_id=machine_id)
    reservations = api.pages(region, "ec2:DescribeInstances", "Reservations", Filters=wanted)
    instance = next((each for reservation in reservations for each in reservation["Instances"]), None)
    listed, requests = instance and _by_instance(instance), None
    if is_spot and not (listed and listed.reclaimed and listed.at):
        with suppress(Denied):
            requests = api.pages(
                region, "ec2:DescribeSpotInstanceRequests", "SpotInstanceRequests", Filters=wanted
            )
    if ends := [end for end in (listed, *map(_by_request, requests or ())) if end]:
        return MachineEnd(any(end.reclaimed for end in ends), next((end.at for end in ends if end.at), None))
    if instance or requests:
        return None
    had_request = requests is not None
    latest = now - (_REQUEST_SECONDS if had_request else _LISTED_SECONDS)
    reclaimed = None if is_spot else False
    if is_spot:
        with suppress(Denied):
            if evicted := _evicted_at(api, region, machine_id, started):
                return MachineEnd(True, evicted)
            # CloudTrail lags by minutes, so its silence counts only about an end of hours ago.
            reclaimed = False if had_request else None
    return MachineEnd(reclaimed, latest) if latest > started else None


def _by_instance(instance: Json) -> MachineEnd | None:
    if instance["State"]["Name"] not in ("shutting-down", "terminated", "stopping", "stopped"):
        return None
    time = re.search(r"\((\d{4}-\d\d-\d\d) (\d\d:\d\d:\d\d) ", instance.get("StateTransitionReason", ""))
    reclaimed = instance.get("StateReason", {}).get("Code") in RECLAIMS
    return MachineEnd(reclaimed, epoch_seconds(f"{time[1]}T{time[2]}") if time else None)


def _by_request(request: Json) -> MachineEnd | None:
    status = request.get("Status", {})
    if not (code := status.get("Code", "")).startswith(_ENDINGS):
        return None
    has_ended = "UpdateTime" in status and not code.startswith("marked-for-")
    return MachineEnd(not code.endswith("-by-user"), status["UpdateTime"].timestamp() if has_ended else None)


def _evicted_at(api: Api, region: str, machine_id: str, started: float) -> float | None:
    """The event names its instances only in its details, so it cannot be looked up by resource."""
    events = api.pages(
        region,
        "cloudtrail:LookupEvents",
        "Events",
        LookupAttributes=[{"AttributeKey": "EventName", "AttributeValue": "BidEvictedEvent"}],
        StartTime=datetime.fromtimestamp(started, timezone.utc),
    )
    for event in events:
        details = json.loads(event["CloudTrailEvent"]).get("serviceEventDetails", {})
        if machine_id in details.get("instanceIdSet", ()):
            return float(event["EventTime"].timestamp())
    return None
