"""`cleanup`: find our tagged resources in the cloud, and delete those that nothing uses."""

from __future__ import annotations

from trainrig.cluster.select import launch_inventory
from trainrig.context import Context
from trainrig.events import Failure
from trainrig.provision import cleanup, ledger


def find_resources(context: Context) -> cleanup.Survey:
    for damaged in ledger.scan().damaged:
        context.emit(Failure(damaged.error))
    with context.progress("Searching every region"):
        return cleanup.survey(launch_inventory(context), rehearse=context.rehearse)


def delete_orphans(context: Context, survey: cleanup.Survey) -> None:
    with context.progress("Deleting"):
        cleanup.delete_orphans(survey, context.note)
