"""`train`: push, set up if stale, start, follow, fetch."""

from __future__ import annotations

from dataclasses import replace

from trainrig.cluster.connect import ConnectionGroup
from trainrig.cluster.select import TargetHosts, current_inventory, find_hosts, refuse_if_handed_over
from trainrig.cluster.workspace import confirm_large_upload
from trainrig.context import Context
from trainrig.images import rendering
from trainrig.inventories.schema import Inventory
from trainrig.jobs.keras import with_profile
from trainrig.jobs.spec import JobOptions, new_spec, save_spec
from trainrig.remote.bundle import agent_payload
from trainrig.remote.parallel import in_background
from trainrig.results.outcome import RunOutcome
from trainrig.results.runs import RunFolder
from trainrig.results.stops import withdraw_stop


def train(context: Context, options: JobOptions) -> tuple[RunFolder, RunOutcome]:
    target = find_hosts(context, or_last_used=bool(options.resume))
    return train_on(context, target, current_inventory(context, target), options)


def train_on(
    context: Context, target: TargetHosts, inventory: Inventory, options: JobOptions
) -> tuple[RunFolder, RunOutcome]:
    refuse_if_handed_over(target.cluster)
    context, options = replace(context, rehearse=target.rehearsal), options.without_secrets(inventory)
    if options.resume:
        from trainrig.workflows.resume import choose_job, hosts_for

        spec, resumed = choose_job(context, inventory, options)
        target = hosts_for(context, target, resumed)
    else:
        spec, resumed = new_spec(context, inventory, options), None
    spec = with_profile(spec) if options.profile else spec
    with ConnectionGroup(context, target) as group:
        with in_background(group.gather_all_facts):  # Logging in takes about as long as these imports.
            from trainrig.control.commands import (
                FollowOptions,
                detach,
                detach_on_interrupt,
                outcome_of,
                start_runs,
            )
            from trainrig.jobs.grid import Trial
            from trainrig.jobs.host_jobs import card_requests
            from trainrig.jobs.submit import refuse_if_busy
            from trainrig.workflows.interactive import interact, own_terminal

            rendering.preload()
            if not group.info:  # No host has answered yet, and a new one will ask for the agent.
                agent_payload()
        if not any(request.count for request in card_requests(group, spec).values()) and not spec.queue:
            refuse_if_busy(group, may_queue=True)
        confirm_large_upload(context, spec.workspace.code, group)
        run, spec = save_spec(context, spec, resumed, options.new_code)
        withdraw_stop(run)
        if options.interactive:
            spec = replace(spec, terminal=own_terminal())
        try:
            with detach_on_interrupt(context, run):
                follows = options.wait and not options.interactive
                outcome = outcome_of(start_runs(group, [Trial(run, spec)], follows, options.setup), run)
                if options.interactive and outcome.status.is_active:
                    return run, interact(group, run, FollowOptions())
                if not options.wait:
                    detach(context, run)
                return run, outcome
        finally:
            run.remove_if_unused()
