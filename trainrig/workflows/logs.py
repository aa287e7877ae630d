"""`logs`: what a run has printed, and with `--follow` the rest of it."""

from __future__ import annotations

from itertools import chain

from trainrig.cluster.select import run_hosts
from trainrig.context import Context
from trainrig.control.commands import FollowOptions, attach, detach_on_interrupt
from trainrig.control.following_work import saved_log
from trainrig.events import Output
from trainrig.results.outcome import RunOutcome
from trainrig.results.runs import RunFolder
from trainrig.workflows.interactive import rejoin


def logs(context: Context, run: RunFolder, follow: bool, interactive: bool = False) -> RunOutcome:
    record = run.read()
    only = tuple(host for host in context.hosts if host in record.hosts)
    if record.fetched or not run_hosts(context, record).hosts:
        for host in (hosts := only or tuple(record.hosts)):
            for data in chain(saved_log(run, host, run.log_size(host)), [b""]):
                context.emit(Output(host, data, hosts))
        if not record.status.is_active:
            return RunOutcome.of(record)
    with detach_on_interrupt(context, run):
        if interactive:
            return rejoin(context, run)
        return attach(context, run, FollowOptions(wait=follow, replay=True, only=only))
