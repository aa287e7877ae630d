"""EC2 as moto plays it, behind a layer that adds what moto lacks."""

from trainrig.provision.rehearsal.machines import Machine
from trainrig.provision.rehearsal.metadata import check_token
from trainrig.provision.rehearsal.state import stamp
from trainrig.provision.rehearsal.wire import Reply, Request, json_reply

NEEDS_MOTO = True


def claims(request: Request) -> bool:
    return request.headers.get("authorization", "").startswith("AWS4-")


def metadata(machine: Machine, request: Request, path: str) -> Reply:
    if reply := check_token(request, path, "x-aws-ec2-metadata-token"):
        return reply
    if machine.reclaim_at is not None and path == "/latest/meta-data/spot/instance-action":
        return json_reply({"action": "terminate", "time": stamp(machine.reclaim_at)})
    return Reply(404)
