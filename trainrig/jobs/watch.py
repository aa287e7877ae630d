"""Beside a running job: renting its next machines on a notice, and moving it back to spot when that pays."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

from trainrig.cluster.budget import BudgetKeeper
from trainrig.cluster.deadline import move_deadline
from trainrig.cluster.launch import image_key, reload_live
from trainrig.cluster.market import Market
from trainrig.cluster.outlook import Forecast, outlook_of, wants_spot
from trainrig.cluster.select import provider_of
from trainrig.context import Context
from trainrig.events import Event, JobStarted, ReclaimNoticed
from trainrig.inventories.errors import TrainrigError
from trainrig.jobs.changeover import Changeover
from trainrig.jobs.workload import Workload
from trainrig.provision import ledger, recovery
from trainrig.provision.budget import budget_left, hourly_ceiling
from trainrig.provision.cluster import Cluster
from trainrig.provision.errors import GoingDown, OverLimit, TryAgain, Unconfirmed, Unwritable
from trainrig.provision.offers import Offer
from trainrig.provision.spot_policy import Advice
from trainrig.remote.launchers import notice_source

# How often the job is looked at, and the cluster.
_TICK_SECONDS, _UPKEEP_SECONDS = 2.0, 60.0
_REHEARSED_TICK_SECONDS, _REHEARSED_UPKEEP_SECONDS = 0.2, 1.0
_CHANGEOVERS_PAID_FOR = 3
"""What the budget must buy of a replacement, besides the old machines to their end."""


class Watch:
    """Acts from a thread of its own, and only `during` an attempt. On exit, no replacement is left."""

    def __init__(self, context: Context, job: Workload, cluster: Cluster) -> None:
        self._context, self._job, self._cluster = context, job, cluster
        self.context = replace(context, emit=self._emit)
        """For the job's attempts."""
        self.market = Market(context, partial(image_key, job.workspace), self._forecast, self._record)
        self.changeover: Changeover | None = None
        self._tick = _REHEARSED_TICK_SECONDS if cluster.rehearsal else _TICK_SECONDS
        self._upkeep = _REHEARSED_UPKEEP_SECONDS if cluster.rehearsal else _UPKEEP_SECONDS
        self._acting, self._timing = threading.Lock(), threading.Lock()
        self._wake, self._closed = threading.Event(), False
        self._following = self._noticed = self._is_leaving = self._has_started = False
        self._reconsider_at = self._upkeep_at = self._followed_since = 0.0
        self._measured_rental: float | None = None
        self._problems: set[str] = set()

    def __enter__(self) -> Watch:
        if provider_of(self._cluster).rents:
            threading.Thread(target=self._watch, daemon=True).start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is KeyboardInterrupt and self._is_leaving and not self._noticed and self._job.is_running():
            self._context.warn(
                "The job was told to checkpoint and stop for a move, so it does not go on by itself, and its "
                "machines still bill.\nRepeat the command to carry on, or end it with `trainrig down`."
            )
        self._closed = True
        self._wake.set()
        try:
            recovery.cancel_replacement(self._cluster)
            with self._acting:
                if (cluster := ledger.reload(self._cluster)) and cluster.replacement:
                    recovery.drop_replacement(cluster, self._context.note)
        except GoingDown:
            pass
        except TrainrigError as error:
            self._context.warn(f"{error}\nA machine that was rented ahead may bill until `down` removes it.")

    @contextmanager
    def during(self) -> Iterator[None]:
        self._noticed = self._is_leaving = False
        self._following, self._reconsider_at, self._followed_since = True, 0, time.time()
        try:
            yield
        finally:
            self._following = False
            self._finish_changeover(anyway=True)
            self._has_started = False

    def settle(self) -> None:
        """Waits for a launch that is under way."""
        with self._acting:
            pass

    def mark(self, phase: str) -> None:
        if self.changeover:
            self.changeover.end(phase)

    def _emit(self, event: Event) -> None:
        self._context.emit(event)
        if isinstance(event, JobStarted):
            self.mark("set-up and upload")
            self._has_started, self._followed_since = True, time.time()
        elif isinstance(event, ReclaimNoticed) and not self._noticed:
            self._begin_changeover("the notice")
            self._noticed = True
            self._wake.set()

    def _watch(self) -> None:
        while not self._closed:
            self._wake.wait(self._tick)
            self._wake.clear()
            with self._acting:
                try:
                    if self._following and not self._closed:
                        self._act()
                except (GoingDown, TryAgain, Unconfirmed):
                    pass  # The loop finds out about the first, and the second passes.
                except TrainrigError as error:
                    if error.message not in self._problems:
                        self._problems.add(error.message)
                        self._context.warn(f"{error}\nThe job goes on where it is.")

    def _act(self) -> None:
        self._job.observe()
        self._finish_changeover()
        if self._is_leaving:
            return
        if self._noticed:
            self._is_leaving = True
            self._replace_ahead(reload_live(self._cluster))
            return
        if not self._job.is_running():
            return
        if time.time() >= self._upkeep_at:
            self._upkeep_at = time.time() + self._upkeep
            self._reconsider(self._keep_up())

    def _keep_up(self) -> Cluster:
        cluster = reload_live(self._cluster)
        if cluster.replacement or cluster.retired:
            with recovery.only_launcher(cluster):
                # A replacement that is here now was left by a process that died.
                cluster = recovery.drop_replacement(cluster, self._context.note)
                cluster = recovery.clear_retired(cluster, lambda line: None)
        return cluster

    def _replace_ahead(self, cluster: Cluster) -> None:
        if cluster.replacement or not cluster.seconds_left() or not _may_relaunch(cluster):
            return
        # The others of a cluster outlive the machine that is reclaimed.
        source = notice_source(cluster.inventory.provider) if len(cluster.slots) == 1 else None
        old_end = min(cluster.now() + source.warning_seconds, cluster.deadline or 0) if source else None
        self._context.note("Asking for the replacement while the job saves")
        self.market.advise(cluster, noticed=True)
        if not self._rent_beside(cluster, old_end, noticed=True):
            self._context.note("There is no replacement yet. It is asked for again once the job has saved.")

    def _reconsider(self, cluster: Cluster) -> None:
        advice = self.market.advise(cluster)
        if not (cluster.offer and cluster.offer.market == "on-demand" and wants_spot(cluster.inventory)):
            return
        # A job that is still starting up may have no handler for SIGTERM yet. One may never report a step.
        is_under_way = self._job.first_step_at() or time.time() - self._followed_since > _changeover(cluster)
        is_due = time.time() >= self._reconsider_at and is_under_way
        if advice.otherwise == "stay" and not advice.try_spot:
            self.market.decide("Staying on on-demand", advice.reason)
        elif advice.otherwise == "stay" and self._job.forecast().at_risk > _changeover(cluster):
            self.market.decide("Staying until the job's next save", "it is not known to save on SIGTERM")
        elif is_due or advice.otherwise == "wait":
            self.market.decide("Looking for spot machines", advice.reason)
            try:
                offer = self._rent_beside(cluster, None, noticed=False) if advice.try_spot else None
            finally:
                self._reconsider_at = time.time() + advice.look_again
            if offer or advice.otherwise == "wait":
                self._move(offer, advice)

    def _move(self, offer: Offer | None, advice: Advice) -> None:
        """If the job has ended meanwhile, or cannot be told, the replacement is dropped again."""
        if self._following and not self._closed and self._job.is_running():
            where = f"move to {offer}" if offer else "wait for spot"
            self.market.decide(f"Checkpointing to {where}", advice.reason)
            self._begin_changeover("the checkpoint request")
            try:
                self._job.checkpoint_and_stop(self._context)
            except TrainrigError:
                self.changeover = None
                raise
            self._is_leaving = True

    def _rent_beside(self, cluster: Cluster, old_end: float | None, noticed: bool) -> Offer | None:
        offer, deadline = None, cluster.deadline
        with recovery.only_launcher(cluster):
            cluster = recovery.begin_replacement(cluster, old_end)
            try:
                if not self._closed and (cluster := self._make_room_in_budget(cluster)).replacement:
                    offer = self.market.rent_beside(cluster, noticed)
            finally:
                if offer is None and not self._closed:
                    cluster = recovery.drop_replacement(cluster, lambda line: None)
                    if cluster.deadline != deadline:
                        BudgetKeeper(self._context, cluster).look(cluster)
        return offer

    def _make_room_in_budget(self, cluster: Cluster) -> Cluster:
        """With this computer off, both sets of machines would run to their deadlines.

        So on-demand machines that have the whole budget give up half of their time, until they are replaced
        or spot has been refused. Without room, what is returned has no replacement.
        """
        new, offer = cluster.as_replacement(), cluster.offer
        if new is None or offer is None or (left := budget_left(new)) is None:
            return cluster
        needed = max(_CHANGEOVERS_PAID_FOR * _changeover(cluster), 2 * offer.shortest_rental)
        if left >= needed / 3600 * (hourly_ceiling(offer, cluster.inventory) or 0):
            return cluster
        if not self._noticed and (half := (cluster.seconds_left() or 0) / 2) >= 2 * needed:
            return move_deadline(self._context, cluster, -half)
        return replace(cluster, replacement=None)

    def _forecast(self) -> Forecast:
        """Machines that were up before the command stay, and so does a job that could not be relaunched."""
        forecast, cluster = self._job.forecast(), reload_live(self._cluster)
        is_on_demand = cluster.phase == "up" and cluster.offer and cluster.offer.market == "on-demand"
        if is_on_demand and not (self._job.claim.owns(cluster) and _may_relaunch(cluster)):
            return replace(forecast, resumes=False)
        return forecast

    def _record(self, decision: str) -> None:
        self._job.note("decision", time.time(), decision)

    def _begin_changeover(self, cause: str) -> None:
        self._finish_changeover(anyway=True)
        self._has_started, self.changeover = False, self.changeover or Changeover(cause)

    def _finish_changeover(self, anyway: bool = False) -> None:
        """Once the job has taken a step. With `anyway`, once it has started."""
        with self._timing:
            if not self._has_started or not ((stepped := self._job.first_step_at()) or anyway):
                return
            self._has_started = False
            if changeover := self.changeover:
                self.changeover = None
                if stepped and stepped > changeover.ended:
                    changeover.end("first step", stepped)
                self._context.note(f"Changeover: {changeover.describe()}")
                self._job.note("changeover", changeover.began, changeover.describe(), changeover.ended)
            if stepped:
                with suppress(GoingDown, Unwritable):
                    ledger.update(self._cluster, partial(self._with_changeover, stepped))

    def _with_changeover(self, stepped: float, cluster: Cluster) -> Cluster:
        """Only a launch that this process saw from its start tells how long one takes."""
        start = next((r.start for r in cluster.rentals if r.end is None), 0) - cluster.clock_offset
        if start < self._job.began - 1 or self._measured_rental == cluster.attempt:
            return cluster
        self._measured_rental, took = cluster.attempt, max(stepped - start, 1)
        return replace(cluster, changeover=max(took, (took + (cluster.changeover or 0)) / 2))


def _changeover(cluster: Cluster) -> float:
    return outlook_of(cluster, (), Forecast(), noticed=False).changeover


def _may_relaunch(cluster: Cluster) -> bool:
    try:
        recovery.check_relaunch_limit(cluster, progressed=False)
    except OverLimit:
        return False
    return True
