"""`setup`: install and verify the stack."""

from __future__ import annotations

from dataclasses import replace

from trainrig.cluster.connect import ConnectionGroup
from trainrig.cluster.plan import likely_target, make_plan
from trainrig.cluster.select import current_inventory, find_hosts, launch_inventory
from trainrig.cluster.setup import Stacks, choose_stacks, install, stale_stacks, use_local_disks
from trainrig.cluster.workspace import Workspace, confirm_large_upload, read_workspace, send_workspace
from trainrig.context import Context
from trainrig.errors import NoCluster
from trainrig.images.stack import Stack, resolve_stack
from trainrig.jobs.submit import refuse_if_busy


def setup(context: Context, dry_run: bool, force: bool) -> dict[str, Stack]:
    """Returns each host's stack."""
    try:
        target = find_hosts(context, or_last_used=True)
    except NoCluster:
        if not dry_run:
            raise
        return _for_best_offer(context)
    workspace = read_workspace(context, current_inventory(context, target))
    with ConnectionGroup(context, target) as group:
        if dry_run:
            group.gather_all_facts()
            stacks = choose_stacks(group, workspace)
        else:
            stacks = set_up(group, workspace, force=force, confirm_upload=True)
    return {session.host.name: stack for session, stack in stacks.items()}


def _for_best_offer(context: Context) -> dict[str, Stack]:
    workspace = read_workspace(context, launch_inventory(context))
    found = make_plan(context, workspace.inventory, workspace.requirements)
    offer = found.offers[0]
    target = replace(likely_target(workspace.inventory, offer), has_deadline=found.rents)
    stack = resolve_stack(workspace.inventory, target, workspace.requirements)
    return {f"{offer.instance_type} in {offer.region}": stack}


def set_up(
    group: ConnectionGroup, workspace: Workspace, force: bool = False, confirm_upload: bool = False
) -> Stacks:
    group.gather_all_facts()
    stacks = choose_stacks(group, workspace)
    if stale := stacks if force else stale_stacks(group, stacks):
        refuse_if_busy(group)
        # The user's own steps may read the project's files.
        if workspace.requirements or workspace.inventory.stack.setup:
            if confirm_upload:
                confirm_large_upload(group.context, workspace.code, group)
            send_workspace(group, workspace)
        use_local_disks(group, stale)
        install(group, stale, workspace)
        stacks |= stale
    for label in dict.fromkeys(stack.label for stack in stacks.values()):
        group.context.note(f"Ready{'' if stale else ', with nothing to do'}: {label}")
    return stacks
