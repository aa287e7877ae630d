"""Printing events."""

from __future__ import annotations

import shlex
from contextlib import ExitStack

from trainrig import events
from trainrig.formats import counted, short_path, size
from trainrig.terminal import clusters, grids, output, runs
from trainrig.terminal.logs import LogPrinter
from trainrig.terminal.progress import ProgressBar, activity


class EventPrinter:
    def __init__(self) -> None:
        self._logs: dict[str, LogPrinter] = {}
        self._bars: dict[events.Progress, ExitStack] = {}

    def __call__(self, event: events.Event) -> None:
        match event:
            case events.Output(host, data, hosts):
                if host not in self._logs:
                    self._logs[host] = LogPrinter(host, max(map(len, hosts)))
                if data:
                    self._logs[host].feed(data)
                else:
                    self._logs.pop(host).flush()
            case events.Note(text):
                output.say(text)
            case events.Alert(text):
                output.warn(text)
            case events.Failure(error):
                output.show_error(error)
            case events.ProgressStarted(progress):
                self._bars[progress] = ExitStack()
                self._bars[progress].enter_context(activity(progress.title, ProgressBar(progress)))
            case events.ProgressEnded(progress):
                self._bars.pop(progress).close()
            case events.PlanReady(plan):
                clusters.show_plan(plan)
            case events.StepFinished(host, step, outcome, seconds):
                output.say(f"[{host}] {step}: {outcome} ({seconds:.1f}s)")
            case events.FilesSent(count, files, amount, deleted):
                removed = f", removed {deleted:,}" if deleted else ""
                output.say(
                    f"Sent {counted(files, 'file')} ({size(amount)}) to {counted(count, 'host')}{removed}"
                )
            case events.JobStarted(run_id, _, hosts, command, devices):
                where = counted(len(hosts), "host")
                if devices and len(hosts) == 1:
                    where = f"{hosts[0]}, card{'s' * (len(devices) > 1)} {','.join(map(str, devices))}"
                output.say(f"Run {run_id} on {where}: {shlex.join(command)}")
            case events.JobQueued(run_id, _, _, waits_for) if waits_for:
                output.say(f"Run {run_id} is queued. {waits_for}.")
            case events.TrialEnded(run, ended, total):
                grids.show_trial_ended(run, ended, total)
            case events.GridDetached(trials, cluster):
                grids.show_detached(trials, cluster)
            case events.RunDetached(run, cluster):
                runs.show_detached(run, cluster)
            case events.RunResumable(run, grid):
                output.say(f"Continue later with: {runs.resume_command(run.read(), True, grid)}")
            case events.RunFetched(run):
                output.say(f"Fetched run {run.id} ({run.read().status}) into {short_path(run.folder)}")
            case events.ClusterKept(cluster, requested):
                clusters.show_kept(cluster, requested)
            case events.ClusterRemoved(cluster, baked_images):
                clusters.show_removed(cluster, baked_images)
