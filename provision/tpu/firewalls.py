"""Firewall rules for one cluster. They take no labels, so their description holds the tags."""

from __future__ import annotations

import json
from collections.abc import Mapping
from functools import partial

from trainrig.provision.errors import AlreadyExists, Denied, NotYet, ProvisionError, TryAgain
from trainrig.provision.provider import LaunchRequest
from trainrig.provision.resources import Resource, has_tags
from trainrig.provision.tpu.api import Api, Json
from trainrig.provision.tpu.errors import classify_error

_SSH = [{"IPProtocol": "tcp", "ports": ["22"]}]


def ensure(api: Api, request: LaunchRequest, network: str) -> None:
    """The default network opens SSH to everyone, so a rule that outranks it closes that for our nodes."""
    rules: dict[str, Json] = {
        "closed": {"priority": 11, "sourceRanges": ["0.0.0.0/0"], "denied": _SSH},
        "peers": {"priority": 10, "sourceTags": [request.prefix], "allowed": [{"IPProtocol": "all"}]},
        "ssh": {"priority": 10, "sourceRanges": list(request.allow_from), "allowed": _SSH},
    }
    present = {rule["name"]: rule for rule in _listed(api)}
    for suffix, rule in rules.items():
        name = f"{request.prefix}-{suffix}"
        rule |= {
            "name": name,
            "network": network,
            "direction": "INGRESS",
            "targetTags": [request.prefix],
            "description": json.dumps(dict(request.tags)),
        }
        if name not in present:
            try:
                request.create("firewall", name, partial(_insert, api, rule))
            except AlreadyExists as error:
                raise NotYet(error.message) from error
            except Denied as error:
                raise Denied(error.message, error.remedy, "account") from error
        else:
            set_ssh_ingress(api, name, request.allow_from)


def set_ssh_ingress(api: Api, name: str, networks: tuple[str, ...]) -> bool:
    """Of a cluster's three rules, only one names the user's networks."""
    if not name.endswith("-ssh"):
        return False
    rule = next((rule for rule in _listed(api) if rule["name"] == name), {})
    if differs := set(rule.get("sourceRanges", ())) != set(networks):
        _change(api, "PATCH", f"/{name}", {"sourceRanges": list(networks)})
    return differs


def resources(api: Api, tags: Mapping[str, str | None]) -> list[Resource]:
    found = [Resource("firewall", rule["name"], "global", rule["name"], _tags(rule)) for rule in _listed(api)]
    return [resource for resource in found if has_tags(resource.tags, tags)]


def delete(api: Api, name: str) -> None:
    api.send("DELETE", f"{api.compute_url}/global/firewalls/{name}")


def _insert(api: Api, rule: Json) -> str:
    _change(api, "POST", "", rule)
    return str(rule["name"])


def _change(api: Api, method: str, path: str, body: Json) -> None:
    """Waits for the operation, since a node must not start before its rules hold."""
    operation = api.send(method, f"{api.compute_url}/global/firewalls{path}", body).json()
    try:
        while operation["status"] != "DONE":
            operation = api.send(
                "POST", f"{api.compute_url}/global/operations/{operation['name']}/wait"
            ).json()
    except ProvisionError as error:
        raise TryAgain(error.message, error.remedy) from error
    if problems := operation.get("error", {}).get("errors"):
        message = f"Google Cloud firewall: {problems[0].get('code')}: {problems[0].get('message')}"
        raise classify_error(operation.get("httpErrorStatusCode", 400), message)


def _listed(api: Api) -> list[Json]:
    return api.pages(f"{api.compute_url}/global/firewalls", "items", filter="name eq trainrig-.*")


def _tags(rule: Json) -> dict[str, str]:
    try:
        return {str(key): str(value) for key, value in json.loads(rule.get("description", "")).items()}
    except (ValueError, AttributeError):
        return {}
