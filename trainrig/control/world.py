"""The real world of the loop. It hands each action to a worker thread, and collects what they report."""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from trainrig.cluster.connect import ConnectionGroup, MachineLost
from trainrig.cluster.outlook import Forecast
from trainrig.cluster.workspace import Workspace
from trainrig.control import actions as do
from trainrig.control.actions import Action
from trainrig.control.connections import Connections
from trainrig.control.following_work import FollowingWork, Streaming
from trainrig.control.forecast import Forecaster
from trainrig.control.model import Done, Fact, Failed, Spec, Status
from trainrig.control.starting_work import StartingWork
from trainrig.control.timeline import Timeline
from trainrig.control.work import VACATED
from trainrig.events import Event, ReclaimNoticed, TrialEnded
from trainrig.inventories.errors import TrainrigError
from trainrig.jobs.grid import Trial
from trainrig.jobs.recipients import recipients
from trainrig.remote.agent.facts import jobs as jobs_on_host
from trainrig.remote.agent.protocol import RESUMED_ELSEWHERE
from trainrig.remote.errors import Unreachable
from trainrig.results.runs import run_folder
from trainrig.results.stops import requested_stop

if TYPE_CHECKING:
    from trainrig.control.cloud_work import CloudWork
    from trainrig.control.notifying_work import NotifyingWork
    from trainrig.provision.teardown import EmptyBucket

_INLINE = (do.Announce, do.Warn, do.EndRound, do.Vacate, do.GiveUp, do.Retire, do.TearDown)
"""These run on the loop's own thread: most take no time, and a teardown must see a Ctrl-C."""
_FORECAST_TICKS = 5


@dataclass(frozen=True)
class Job:
    """What the workers need beyond the spec."""

    trials: Sequence[Trial] = ()
    """The runs that may be started."""
    setup: bool = True
    workspace: Workspace | None = None
    """For `up`, which has no runs."""
    streaming: Streaming = Streaming()  # noqa: RUF009 (it is frozen)
    stops_controller: bool = False
    """A survey also stops the runs that another terminal would rent machines for."""
    waits_for_cloud: bool = False
    """A teardown outlasts an outage or an expired login, for as long as the machines bill."""
    empty_bucket: EmptyBucket = lambda bucket: None


class RealWorld:
    def __init__(self, group: ConnectionGroup, spec: Spec, job: Job) -> None:
        self._user, self._group, self._spec, self._job = group.context, group, spec, job
        self._context = replace(self._user, project=group.target.project, emit=self._emit)
        self._context = group.context = replace(self._context, ask=self._ask if self._user.ask else None)
        self.changed, self._thread = threading.Event(), threading.current_thread()
        self._inbox: queue.SimpleQueue[Fact | Callable[[], None] | Exception] = queue.SimpleQueue()
        self._connections = Connections(group)
        self._following = FollowingWork(self._context, self._connections, job.streaming)
        self._starting = StartingWork(self._connections, spec, {t.run.id: t for t in job.trials}, job.setup)
        self._timeline = Timeline(self._context, job.trials[0].run if job.trials and spec.rents else None)
        is_rented = spec.rents and job.trials and group.target.rented
        self._forecaster = Forecaster(job.trials, spec.is_grid) if is_rented else None
        self._forecast_at, self._status = 0.0, Status()
        self._warned: set[object] = set()
        self._ended: set[str] = set()

    def __enter__(self) -> RealWorld:
        return self

    def __exit__(self, *_: object) -> None:
        self._following.close()
        self._group.context = self._user

    def observe(self, status: Status) -> list[Fact]:
        self._status, facts = status, list[Fact]()
        self.changed.clear()
        while not self._inbox.empty():
            if isinstance(news := self._inbox.get(), Exception):
                raise news
            if isinstance(news, Done | Failed | Forecast):
                facts.append(news)
                self._tell_of(news)
            else:
                news()
        has_ended = any(isinstance(fact, Done) and isinstance(fact.action, do.Finish) for fact in facts)
        is_due = time.monotonic() >= self._forecast_at or (has_ended and not self._spec.is_grid)
        if self._forecaster and is_due and status.runs:
            self._forecast_at = time.monotonic() + _FORECAST_TICKS * self._spec.timing.tick
            with suppress(TrainrigError):
                facts.append(self._forecaster.forecast(status, has_ended))
                if (stepped := self._forecaster.first_step_at(status)) or has_ended:
                    self._timeline.end_changeover(stepped, status.cluster)
        return facts

    def start(self, action: Action) -> None:
        if self._spec.rents:
            self._timeline.before(action, self._status)
        if isinstance(action, do.Start) and self._forecaster:
            self._forecaster.begin_attempt()
        if isinstance(action, _INLINE):
            self._work(action)
        else:
            threading.Thread(target=self._work, args=[action], daemon=True).start()

    def _work(self, action: Action) -> None:
        try:
            self._report(Done(action, self._carry_out(action)))
        except TrainrigError as error:
            self._report(Failed(action, error))
        except OSError as error:
            self._report(
                error if isinstance(error, BrokenPipeError) else Failed(action, TrainrigError(str(error)))
            )
        except Exception as error:
            self._report(error)

    def _carry_out(self, action: Action) -> Any:
        following, starting, context = self._following, self._starting, self._context
        match action:
            case do.Watch():
                return following.watch(action)
            case do.Copy():
                return following.copy(action)
            case do.Stop():
                return following.stop(action)
            case do.Fetch():
                self._require_in_bucket(action)
                return following.fetch(action)
            case do.ReadBucket():
                return following.read_bucket(action)
            case do.Finish():
                return following.finish(action)
            case do.Cancel():
                return following.cancel(action)
            case do.FallBack():
                return following.fall_back(action)
            case do.Prepare():
                return starting.prepare(action)
            case do.SetUp():
                return starting.set_up(action)
            case do.Start():
                return starting.start(action)
            case do.Poll():
                return self._group.monitor.ask()
            case do.Price():
                return self._cloud.price(action)
            case do.Rent():
                return self._cloud.rent(action)
            case do.Boot():
                return self._cloud.boot(action)
            case do.Retire():
                return self._cloud.retire(action)
            case do.Delete():
                return self._cloud.delete(action)
            case do.SetDeadline():
                return self._cloud.set_deadline(action)
            case do.Settle():
                return self._cloud.settle(action)
            case do.Survey() | do.FetchRest() | do.ClearIdle() | do.TearDown():
                return self._clear_out(action)
            case do.Announce(decision, because):
                return self._announce(decision, because)
            case do.Warn(_, text, on_timeline):
                context.warn(text)
                return self._timeline.note("decision", time.time(), text) if on_timeline else None
            case do.Notify((event, _), text):
                return self._notifying.notify(event, text)
            case do.NotifyEnd():
                return self._notifying.notify_end(action)
            case do.Attend():
                return self._notifying.attend(action)
            case do.EndRound() | do.Vacate() | do.GiveUp() | do.Exit():
                return None

    @cached_property
    def _cloud(self) -> CloudWork:
        from trainrig.control.cloud_work import CloudWork

        trials, cluster = self._job.trials, self._group.target.cluster
        assert cluster

        def is_wanted() -> bool:
            is_stopped = trials and all(requested_stop(trial.run) is not None for trial in reversed(trials))
            return not (is_stopped or self._group.is_closed)

        workspace = trials[0].spec.workspace if trials else self._job.workspace
        return CloudWork(self._context, cluster, self._connections, workspace, is_wanted)

    @cached_property
    def _notifying(self) -> NotifyingWork:
        from trainrig.control.notifying_work import NotifyingWork

        first, target = self._job.trials[0], self._group.target
        to = recipients(first.spec, first.run.read(), target.project, target.cluster)
        assert to
        return NotifyingWork(self._context, self._connections, to)

    def _require_in_bucket(self, action: do.Fetch) -> None:
        """A controller's disk is no home for results, so their machine stays until the bucket has them."""
        (attempt, host), _, seen = action
        is_last = seen.state == "ended" and not seen.waiting and seen.reason not in RESUMED_ELSEWHERE
        if self._context.is_controller and is_last:
            with self._connections.borrow([host]) as group:
                group.log_in(session := group.sessions[0])
                if any(
                    (job.run, job.attempt) == attempt and not job.in_bucket
                    for job in session.call(jobs_on_host)
                ):
                    raise TrainrigError(
                        f"The bucket lacks some results on {host[0]}. `trainrig down` fetches them."
                    )

    def _clear_out(self, action: do.Survey | do.FetchRest | do.ClearIdle | do.TearDown) -> Any:
        from trainrig.cluster.teardown import delete_cluster
        from trainrig.jobs.fetch import clear_idle, fetch_rest, survey

        cluster, context = self._status.cluster, self._context
        assert cluster
        if context.is_controller and not isinstance(action, do.Survey) and not action.subject:
            # The bucket, and with it the record, stays until the user's computer has fetched the results.
            return self._cloud.delete_all() if isinstance(action, do.TearDown) else None
        if isinstance(action, do.TearDown):
            return delete_cluster(context, cluster, self._job.empty_bucket, self._job.waits_for_cloud)
        if isinstance(action, do.FetchRest):
            return fetch_rest(context, cluster, action.subject, action.outcomes)
        if isinstance(action, do.ClearIdle):
            return clear_idle(context, cluster, action.subject, self._spec.runs)
        discards = self._spec.leftovers == "discard"
        return survey(context, cluster, action.subject, self._spec.runs, discards, self._job.stops_controller)

    def _tell_of(self, fact: Fact) -> None:
        """Says what the user should know of an action's end. It runs on the loop's thread."""
        spec, context = self._spec, self._context
        match fact:
            case Done(do.Start(_, started), number) if number:
                self._timeline.after_start()
                self._ended.discard(started)
            case Done(do.Rent(rentals, _, because)) if because:
                self._announce(f"Took {rentals[0].offer}", because)
            case Done(do.Finish((run, _), outcome)) if spec.is_grid and not outcome.status.is_active:
                records = self._status.runs.values()
                self._ended |= {r.id for r in records if not (r.status.is_active or r.awaits_attempt)}
                self._ended |= set() if outcome.status in (*VACATED, "unstarted") else {run}
                context.emit(TrialEnded(run_folder(context.project, run), len(self._ended), len(spec.runs)))
            case Done(do.Retire(_, "idle")):
                context.note("Releasing a machine, because no trial is left for it")
            case Done(do.Watch(host)):
                self._warned.discard(host)
            case Failed(do.Watch() | do.Fetch(), MachineLost() as error) if error.message not in self._warned:
                self._warned.add(error.message)
                context.note(error.message)
            case Failed(do.Watch(host), Unreachable() as error) if host not in self._warned:
                if spec.is_patient and spec.until == "ended" and spec.runs:
                    self._warned.add(host)
                    context.warn(f"{error}\nThe job does not depend on it. Trying again; Ctrl-C detaches.")
            case Failed(do.Start() | do.Prepare(), error) if spec.is_grid and str(error) not in self._warned:
                if any(record.status.is_active for record in self._status.runs.values()):
                    self._warned.add(str(error))
                    context.warn(str(error))
            case Failed(do.Boot(), error) if spec.is_grid and not isinstance(error, MachineLost):
                context.warn(str(error))
            case Failed(do.Notify() | do.NotifyEnd(), error):
                context.warn(f"A message could not be sent: {error}")
            case Failed(do.Delete() | do.ClearIdle() | do.FallBack(), error) if (
                str(error) not in self._warned
            ):
                self._warned.add(str(error))
                context.warn(str(error))

    def _announce(self, decision: str, because: str) -> None:
        self._context.note(text := f"{decision}, because {because}.")
        self._timeline.note("decision", time.time(), text)

    def _emit(self, event: Event) -> None:
        self._user.emit(event)
        if isinstance(event, ReclaimNoticed) and self._spec.rents:
            self._report(lambda: self._timeline.begin_changeover("the notice"))

    def _ask(self, question: str) -> bool:
        """Only the loop's own thread reads the terminal, so that Ctrl-C ends a question."""
        ask = self._user.ask
        assert ask
        if threading.current_thread() is self._thread:
            return ask(question)
        answer: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._report(lambda: answer.put(ask(question)))
        return answer.get()

    def _report(self, news: Fact | Callable[[], None] | Exception) -> None:
        self._inbox.put(news)
        self.changed.set()
