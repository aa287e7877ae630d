"""`up`: plan, confirm, launch, set up."""

from __future__ import annotations

from trainrig.cluster.connect import ConnectionGroup
from trainrig.cluster.job_checks import check_launch
from trainrig.cluster.launch import first_login, launch, reload_live
from trainrig.cluster.select import cluster_named, launch_inventory
from trainrig.cluster.setup import prove_deadline
from trainrig.cluster.workspace import confirm_large_upload, read_workspace
from trainrig.context import Context
from trainrig.jobs.claim import drop_claims
from trainrig.jobs.lifecycle import LaunchOptions, release_after_error
from trainrig.jobs.policy import Situation
from trainrig.jobs.preflight import approve_launch
from trainrig.provision.cluster import Cluster
from trainrig.workflows.setup import set_up


def up(context: Context, options: LaunchOptions, setup: bool) -> Cluster:
    workspace = read_workspace(context, launch_inventory(context))
    if setup:
        check_launch(context, workspace)
    plan = approve_launch(
        context, workspace, workspace.inventory.job.command, options.preflight, needs_data=False
    )
    if (before := cluster_named(context, plan.name)) is None:
        confirm_large_upload(context, workspace.code)
    cluster = launch(context, plan, workspace, options.keep, options.wait)
    was_up = before is not None and before.id == cluster.id and before.phase == "up"
    try:
        if not was_up:
            drop_claims(context.project, cluster.name)
        with ConnectionGroup(context, first_login(context, cluster)) as group:
            if setup:
                set_up(group, workspace)
            else:
                group.each(group.log_in)
                prove_deadline(group)
    except BaseException as error:
        release_after_error(
            context, cluster, Situation(owned=not was_up, keep_on_failure=options.keep), error
        )
        raise
    return reload_live(cluster)
