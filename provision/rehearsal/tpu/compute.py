"""Compute Engine's firewall rules. Each change is an operation, which takes effect whether awaited or not."""

from __future__ import annotations

import re
import secrets
from ipaddress import ip_network

from trainrig.provision.rehearsal.state import TRANSITION, SharedState
from trainrig.provision.rehearsal.vocabulary import AccountResource, Call, Json
from trainrig.provision.rehearsal.wire import Rejection

NAME = r"[a-z]([-a-z0-9]{0,61}[a-z0-9])?"
_FIELDS = {
    *("name", "description", "network", "direction", "priority"),
    *("sourceRanges", "sourceTags", "targetTags", "allowed", "denied"),
}
_PAGE_SIZE = 5
_OPEN_TO_ALL = {
    "name": "default-allow-ssh",
    "network": "global/networks/default",
    "priority": 65534,
    "sourceRanges": ["0.0.0.0/0"],
    "allowed": [{"IPProtocol": "tcp", "ports": ["22"]}],
}


class Firewalls:
    def __init__(self, shared: SharedState) -> None:
        self._shared = shared
        self._rules: dict[str, Json] = {"default-allow-ssh": _OPEN_TO_ALL}
        self._shows_from: dict[str, float] = {}
        self._gone_at: dict[str, float] = {}

    def listing(self, call: Call) -> Json:
        pattern = call.parameters.get("filter", "name eq .*").removeprefix("name eq ")
        rules = [
            _as_listed(rule)
            for name, rule in self._rules.items()
            if re.fullmatch(pattern, name) and self._shows(name)
        ]
        start = int(call.parameters.get("pageToken", 0))
        body: Json = {"items": rules[start : start + _PAGE_SIZE]} if rules else {}
        return body | ({"nextPageToken": str(start + _PAGE_SIZE)} if start + _PAGE_SIZE < len(rules) else {})

    def insert(self, call: Call) -> Json:
        rule = call.parameters["body"]
        _check(rule)
        if rule["name"] in self._rules:
            raise Rejection(409, "alreadyExists", f"The resource '{rule['name']}' already exists")
        self._rules[rule["name"]] = rule
        self._shows_from[rule["name"]] = self._shared.shows_from()
        return _operation()

    def patch(self, call: Call) -> Json:
        name = self._existing(call)
        rule = self._rules[name] | call.parameters["body"]
        _check(rule)
        self._rules[name] = rule
        return _operation()

    def delete(self, call: Call) -> Json:
        self._gone_at[self._existing(call)] = self._shared.now() + TRANSITION
        return _operation()

    def tick(self) -> None:
        for name in [name for name, moment in self._gone_at.items() if self._shared.now() >= moment]:
            del self._rules[name], self._gone_at[name]

    def ssh_from(self, tags: list[str], network: str) -> list[str]:
        """The ranges that reach port 22 of a node with these network tags."""
        rules = [
            rule
            for rule in self._rules.values()
            if rule["network"].rpartition("/")[2] == network.rpartition("/")[2]
            and set(rule.get("targetTags", tags)) & set(tags)
        ]
        shut = [r.get("priority", 1000) for r in rules if "denied" in r and "0.0.0.0/0" in r["sourceRanges"]]
        opened = [r for r in rules if "allowed" in r and r.get("priority", 1000) < min(shut, default=65536)]
        return sorted({each for rule in opened for each in rule.get("sourceRanges", [])})

    def all_resources(self) -> list[AccountResource]:
        return [
            AccountResource("tpu", "firewall", name, "global", {}, {"rule": rule}, given=rule is _OPEN_TO_ALL)
            for name, rule in self._rules.items()
        ]

    def _existing(self, call: Call) -> str:
        name = str(call.parameters["name"])
        if name not in self._rules or not self._shows(name):
            raise Rejection(404, "notFound", f"The resource '{name}' was not found")
        if name in self._gone_at:
            raise Rejection(400, "resourceNotReady", f"The resource '{name}' is not ready")
        return name

    def _shows(self, name: str) -> bool:
        return self._shared.now() >= self._shows_from.get(name, 0)


def _as_listed(rule: Json) -> Json:
    network = f"https://www.googleapis.com/compute/v1/{rule['network']}"
    return {"description": "", "disabled": False, "kind": "compute#firewall", **rule, "network": network}


def _operation() -> Json:
    name = f"operation-{secrets.token_hex(6)}"
    return {"name": name, "kind": "compute#operation", "progress": 0, "status": "RUNNING"}


def _check(rule: Json) -> None:
    names = [rule.get("name", ""), *rule.get("sourceTags", []), *rule.get("targetTags", [])]
    problems = {
        "an unknown field": bool(rule.keys() - _FIELDS),
        "an invalid name or tag": not all(re.fullmatch(NAME, name) for name in names),
        "either allowed or denied, not both": ("allowed" in rule) == ("denied" in rule),
        "no source": not (rule.get("sourceRanges") or rule.get("sourceTags")),
        "an invalid range": not all(map(_is_range, rule.get("sourceRanges", []))),
        "an invalid network": "global/networks/" not in rule.get("network", ""),
        "an invalid priority": not 0 <= rule.get("priority", 1000) <= 65535,
        "a description of over 2048 characters": len(rule.get("description", "")) > 2048,
    }
    for problem, found in problems.items():
        if found:
            raise Rejection(400, "invalid", f"Invalid firewall rule: {problem}.")


def _is_range(text: str) -> bool:
    try:
        ip_network(text)
    except ValueError:
        return False
    return True
