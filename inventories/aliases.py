"""Keeps released imports working after a module, function, class or attribute has been moved or renamed.

Each package imports this file, which adds one import hook. Nothing in the table is loaded until it is used.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

# There are three kinds of row:
#   "old.module": "new.module"                          it moved, with every name that has no row of its own
#   "old.module:name": "new.module:new_name"            the old module may still exist, or be gone
#   "new.module:NewClass.old_member": "new_member"      a method, an attribute or a constructor's keyword;
#                                                       or "module:function", for a property that is now one
ALIASES: dict[str, str] = {
    # inventories
    # images
    "images.requirements:Wish": "images.requirements:Constraint",
    "images.requirements:wishes": "images.requirements:constraints",
    "images.stowing": "images.generalise",
    "images.stowing:stow_script": "images.generalise:generalise_script",
    # remote
    "remote.greeting": "remote.host_info",
    "remote.greeting:Greeting": "remote.host_info:HostInfo",
    "remote.greeting:greet": "remote.host_info:gather_facts",
    "remote.launchers:Node.greeting": "info",
    "remote.launchers:Seat": "remote.launchers:Node",
    "remote.launchers:arrange": "remote.launchers:assign_ranks",
    "remote.parallel:outcomes": "remote.parallel:gather",
    "remote.session:Session.hang_up": "close_channel",
    "remote.session:Session.link": "connection",
    "remote.session:Session.persist": "retry",
    # trainrig
    "trainrig.cli.packages": "trainrig.packages",
    "trainrig.cli.program:main": "trainrig.cli.main:main",
    "trainrig.results.outcome:RunOutcome.cannot_save": "save_errors",
    "trainrig.results.outcome:RunOutcome.command_exit_code": "trainrig.cli.exit_codes:of_run",
    "trainrig.results.outcome:RunOutcome.culprit": "first_failure",
    "trainrig.results.outcome:RunOutcome.ends": "hosts",
    "trainrig.results.runs:Attempt": "trainrig.results.record:Attempt",
    "trainrig.results.runs:Record": "trainrig.results.record:RunRecord",
    "trainrig.results.runs:Run": "trainrig.results.runs:RunFolder",
    "trainrig.results.verdict": "trainrig.results.outcome",
    "trainrig.results.verdict:HostEnd": "trainrig.results.outcome:HostOutcome",
    "trainrig.results.verdict:Verdict": "trainrig.results.outcome:RunOutcome",
    "trainrig.results.verdict:judge": "trainrig.results.outcome:combine_outcomes",
    "trainrig.tasks:sweep": "trainrig.tasks.machines:cleanup",
    "trainrig.tasks.machines:sweep": "trainrig.tasks.machines:cleanup",
    "trainrig.terminal.formats": "trainrig.formats",
    "trainrig.terminal.formats:table": "trainrig.terminal.tables:table",
    "trainrig.terminal.output:Declined": "trainrig.errors:Declined",
    # provision
    "provision.alibaba.holdings": "provision.alibaba.resources",
    "provision.alibaba.holdings:resources": "provision.alibaba.resources:list_resources",
    "provision.alibaba.instances:find_image": "provision.alibaba.catalogue:find_image",
    "provision.alibaba.network:admit": "provision.alibaba.network:set_ssh_ingress",
    "provision.alibaba.outcomes": "provision.alibaba.errors",
    "provision.alibaba.outcomes:outcome": "provision.alibaba.errors:classify_error",
    "provision.arrival": "provision.readiness",
    "provision.attempt:order_for": "provision.attempt:launch_request",
    "provision.aws.holdings": "provision.aws.resources",
    "provision.aws.holdings:resources": "provision.aws.resources:list_resources",
    "provision.aws.network:admit": "provision.aws.network:set_ssh_ingress",
    "provision.aws.outcomes": "provision.aws.errors",
    "provision.aws.outcomes:outcome": "provision.aws.errors:classify_error",
    "provision.client:ProviderClient.pace": "timeouts",
    "provision.link": "provision.client",
    "provision.link:Link": "provision.client:ProviderClient",
    "provision.loopback.hosts:inheritance": "provision.loopback.hosts:inherited_environment",
    "provision.ownership:home_mark": "provision.ownership:home_tag",
    "provision.pacing": "provision.timeouts",
    "provision.pacing:LOOPBACK_PACE": "provision.timeouts:LOOPBACK_TIMEOUTS",
    "provision.pacing:Pace": "provision.timeouts:Timeouts",
    "provision.provider:Cloud.admit": "set_ssh_ingress",
    "provision.provider:LaunchRequest.placed_at": "requested_at",
    "provision.provider:Order": "provision.provider:LaunchRequest",
    "provision.provider:Provider.terms": "summary",
    "provision.provider:Terms": "provision.provider:PlanSummary",
    "provision.rehearsal.client:StandIn.admit": "seed_account",
    "provision.rehearsal.vocabulary:Held": "provision.rehearsal.vocabulary:AccountResource",
    "provision.rehearsal.vocabulary:Settings.admits": "seeds_accounts",
    "provision.sweeping": "provision.cleanup",
    "provision.sweeping:Found": "provision.cleanup:FoundCluster",
    "provision.sweeping:sweep": "provision.cleanup:delete_orphans",
    "provision.teardown:clear": "provision.teardown:remove_resources",
    "provision.timeouts:Timeouts.patience": "retry_for",
    "provision.tpu.api:outcomes": "provision.tpu.api:translate_errors",
    "provision.tpu.firewalls:admit": "provision.tpu.firewalls:set_ssh_ingress",
    "provision.tpu.holdings": "provision.tpu.resources",
    "provision.tpu.holdings:resources": "provision.tpu.resources:list_resources",
    "provision.tpu.outcomes": "provision.tpu.errors",
    "provision.tpu.outcomes:outcome": "provision.tpu.errors:classify_error",
}

_MODULES = {old.partition(":")[0] for old in ALIASES}


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if name not in _MODULES:
            return None
        spec = PathFinder.find_spec(name, path)
        # A deleted package can leave a folder of bytecode behind, which has no origin.
        if spec is None or spec.origin is None:
            return ModuleSpec(name, _Forwarder(name, ""), is_package=True)
        spec.loader = _Extender(name, spec.origin)
        return spec


class _Extender(SourceFileLoader):
    """Loads a module that still exists, and gives it and its classes their old names too."""

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        for old, new in _rows_of(self.name).items():
            owner, _, member = old.partition(".")
            if member:
                _alias_member(getattr(module, owner), member, new)
        vars(module)["__getattr__"] = _lookup(self.name, vars(module).get("__getattr__"))


class _Forwarder(SourceFileLoader):
    """Stands in for a module that is gone."""

    def exec_module(self, module: ModuleType) -> None:
        names = vars(import_module(ALIASES[self.name])) if self.name in ALIASES else {}
        public = [name for name in [*names, *_rows_of(self.name)] if not name.startswith("_")]
        vars(module).update(__all__=public, __getattr__=_lookup(self.name, names.get("__getattr__")))


def _rows_of(module: str) -> dict[str, str]:
    return {old.partition(":")[2]: new for old, new in ALIASES.items() if old.startswith(f"{module}:")}


def _lookup(module: str, fallback: Callable[[str], object] | None) -> Callable[[str], object]:
    def lookup(name: str) -> object:
        if new := ALIASES.get(f"{module}:{name}"):
            new_module, _, new_name = new.partition(":")
            return getattr(import_module(new_module), new_name)
        if module in ALIASES and name in vars(moved := import_module(ALIASES[module])):
            return getattr(moved, name)
        if fallback:
            return fallback(name)
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return lookup


class _Member:
    """Reads and writes go to the new name, so that a subclass's override is honoured."""

    def __init__(self, new: str) -> None:
        self._new = new

    def __get__(self, instance: object, owner: type) -> object:
        return getattr(owner if instance is None else instance, self._new)

    def __set__(self, instance: object, value: object) -> None:
        setattr(instance, self._new, value)


def _alias_member(owner: type, old: str, new: str) -> None:
    module, _, function = new.rpartition(":")
    if module:
        setattr(owner, old, property(lambda self: getattr(import_module(module), function)(self)))
        return
    setattr(owner, old, _Member(new))
    if new in getattr(owner, "__dataclass_fields__", ()):
        from functools import wraps

        construct = vars(owner)["__init__"]

        @wraps(construct)
        def accept_old_keyword(self: object, *arguments: object, **keywords: object) -> None:
            if old in keywords:
                keywords[new] = keywords.pop(old)
            construct(self, *arguments, **keywords)

        setattr(owner, "__init__", accept_old_keyword)  # noqa: B010


sys.meta_path.insert(0, _Finder())
