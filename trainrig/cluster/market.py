"""Carrying out the spot policy's advice: asking for machines, waiting for them, and saying why."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from trainrig.cluster.outlook import Forecast, outlook_of, wants_spot
from trainrig.context import Context
from trainrig.formats import clock_time, counted
from trainrig.images.boot import render_boot
from trainrig.inventories.durations import format_duration
from trainrig.inventories.vocabulary import Report
from trainrig.provision import ledger, recovery, spot_policy
from trainrig.provision.budget import budget_left, hourly_ceiling
from trainrig.provision.client import ProviderClient, connect_to
from trainrig.provision.cluster import Cluster
from trainrig.provision.errors import (
    LoginExpired,
    NoOffers,
    NoQuota,
    OutOfCapacity,
    OverLimit,
    TryAgain,
    Unconfirmed,
)
from trainrig.provision.failover import Fingerprint, abandon_attempt, take_first_available
from trainrig.provision.offers import Offer
from trainrig.provision.spot_policy import Advice, Outlook

_PRICES_LAST_SECONDS = 900
_QUEUE_SECONDS = 600
# The least and the most between two rounds of asking.
_PAUSE_SECONDS, _REHEARSED_PAUSE_SECONDS = (10, 300), (0.3, 1.5)


class Market:
    """One cluster's dealings with its cloud. `record` receives each decision, as the user does."""

    def __init__(
        self,
        context: Context,
        fingerprint: Fingerprint,
        forecast: Callable[[], Forecast],
        record: Report = lambda decision: None,
        offers: Sequence[Offer] = (),
    ) -> None:
        self._context, self._fingerprint = context, fingerprint
        self._forecast, self._record = forecast, record
        self._offers, self._priced_at = offers, time.time() if offers else -math.inf
        self._advice = Advice((), "wait", "no offer is within the inventory's limits", math.inf)
        self._decision, self._refusal_seconds = "", 0.0
        self._said: set[str] = set()
        self._warned: set[str] = set()

    def advise(self, cluster: Cluster, noticed: bool = False) -> Advice:
        """Also warns of a finish that cannot be met."""
        forecast = self._forecast()
        is_on_spot = cluster.phase == "up" and cluster.offer and cluster.offer.market != "on-demand"
        if not wants_spot(cluster.inventory):
            forecast = replace(forecast, resumes=False)
        if noticed or cluster.phase != "up" or (forecast.resumes and not is_on_spot):
            self._refresh_offers(cluster)
        outlook = outlook_of(cluster, self._offers, forecast, noticed)
        if outlook.running is None:
            # Spot is asked once more before on-demand is bought, and some clouds take minutes to refuse.
            outlook = replace(outlook, margin=outlook.margin + self._refusal_seconds)
        self._advice = advice = spot_policy.advise(outlook)
        if advice.late:
            self._warn_of_lateness(cluster, outlook)
        if outlook.finish_by is not None:
            self._warn_of_short_budget(outlook)
        return advice

    def decide(self, what: str, reason: str) -> None:
        """Says it, unless it is the decision in force. The figures in a reason change all the time."""
        if what != self._decision:
            self._decision = what
            self._context.note(text := f"{what}, because {reason}.")
            self._record(text)

    def rent(self, cluster: Cluster, wait: bool) -> Cluster:
        """For a cluster with no machines, under its launch lock. With `wait`, until its lifetime ends."""
        self._said.clear()
        self._decision, give_up = "", cluster.now() + cluster.inventory.limits.lifetime
        if cluster.is_relaunch:
            give_up = cluster.lifetime_end() or give_up
        shortest, longest = _REHEARSED_PAUSE_SECONDS if cluster.rehearsal else _PAUSE_SECONDS
        while True:
            try:
                client = connect_to(cluster)
                cluster = self._tidy(client, cluster)
                if cluster.now() >= give_up:
                    raise OverLimit(
                        f"No machine could be had for {cluster.name} before its `limits.lifetime` was over.",
                        "Raise that limit, allow more types or regions, or set `limits.finish_within`.",
                    )
                self.advise(cluster)
                return self._ask(client, cluster, self._say_once)
            except (NoOffers, TryAgain, Unconfirmed, LoginExpired) as error:
                if not (wait and _may_pass(error, cluster)) or cluster.now() >= give_up:
                    raise
                self._announce_wait(cluster, error, give_up)
                pause = self._advice.look_again if isinstance(error, NoOffers) else shortest
            _sleep(cluster, min(max(pause, shortest), longest, give_up - cluster.now()))

    def rent_beside(self, cluster: Cluster, noticed: bool) -> Offer | None:
        """Follows the last advice for one round, for the replacement that `begin_replacement` recorded."""
        self._said.clear()
        if noticed:
            self._decision = ""
        try:
            report = self._say_once if noticed else lambda line: None
            return self._ask(connect_to(cluster), cluster, report, noticed).offer
        except NoOffers:
            return None

    def _ask(
        self, client: ProviderClient, cluster: Cluster, report: Report, noticed: bool = False
    ) -> Cluster:
        """One round, for the cluster or for its replacement. A refusal takes time, so each has new advice."""
        target, refused, began = cluster.as_replacement() or cluster, None, time.monotonic()
        if not wants_spot(cluster.inventory):
            return self._take(client, target, self._offers, report)

        def spot_offers() -> Iterator[Offer]:
            tried: set[str] = set()
            while pool := next((pool for pool in self._advice.try_spot if pool not in tried), None):
                tried.add(pool)
                yield next(offer for offer in self._offers if str(offer) == pool)
                self.advise(cluster, noticed)

        try:
            if self._advice.try_spot:
                got = self._take(_with_short_queue(client, cluster), target, spot_offers(), report)
                if self._decision and self._advice.otherwise != "stay":
                    self.decide(f"Took {got.offer}", "spot can be had again")
                return got
        except NoOffers as error:
            self._refusal_seconds = time.monotonic() - began
            # The machines that are about to go may hold the very quota that was lacking.
            own_quota = target.is_replacement and any(isinstance(each, NoQuota) for each in error.refusals)
            if self._advice.otherwise != "on-demand" or own_quota:
                raise
            refused = error
        if self._advice.otherwise != "on-demand":
            raise OutOfCapacity("No spot offer is left within the inventory's limits.")
        tried_spot = "no spot offer was granted and " if refused else ""
        self.decide("Buying on-demand", tried_spot + self._advice.reason)
        try:
            return self._take(client, target, [o for o in self._offers if o.market == "on-demand"], report)
        except NoOffers as error:
            if refused or not (spot := [offer for offer in self._offers if offer.market != "on-demand"]):
                raise _both(refused, error) from None
            on_demand = error
        # The slack was too short to risk spot, but any machine is better than none.
        try:
            got = self._take(_with_short_queue(client, cluster), target, spot, report)
        except NoOffers as error:
            raise _both(error, on_demand) from None
        self.decide(f"Took {got.offer}", "on-demand was refused")
        return got

    def _take(
        self, client: ProviderClient, cluster: Cluster, offers: Iterable[Offer], report: Report
    ) -> Cluster:
        cluster = ledger.update_unless_going_down(cluster, lambda current: current)
        return take_first_available(client, cluster, offers, render_boot, report, self._fingerprint)

    def _tidy(self, client: ProviderClient, cluster: Cluster) -> Cluster:
        """After an outage, the last round may have left a machine behind."""
        offset = client.account.clock_offset
        cluster = ledger.update_unless_going_down(cluster, lambda c: replace(c, clock_offset=offset))
        if cluster.slots:
            cluster = abandon_attempt(client, cluster, "failed", self._context.note)
        return recovery.clear_retired(cluster, lambda line: None)

    def _refresh_offers(self, cluster: Cluster) -> None:
        if time.time() - self._priced_at > _PRICES_LAST_SECONDS:
            self._offers = recovery.current_offers(connect_to(cluster), cluster, self._say_once)
            self._priced_at = time.time()
        left = budget_left(cluster)
        if left is not None and self._offers and cluster.phase != "up":
            hourly = {offer: hourly_ceiling(offer, cluster.inventory) or 0 for offer in self._offers}
            if all(left <= price * max(offer.shortest_rental, 1) / 3600 for offer, price in hourly.items()):
                raise OverLimit(
                    "What is left of `limits.budget` pays for no further machine.",
                    "Raise the budget, and resume the run.",
                )

    def _announce_wait(self, cluster: Cluster, error: Exception, end: float) -> None:
        self._say_once(f"{error}\nWaiting, and carrying on once that works.", self._context.warn)
        if self._offers and isinstance(error, NoOffers):
            advice = self._advice
            is_spot = wants_spot(cluster.inventory) and advice.otherwise == "wait"
            offers = [offer for offer in self._offers if offer.market != "on-demand" or not is_spot]
            types = " or ".join(dict.fromkeys(offer.instance_type for offer in offers))
            zones = counted(len({offer.zone for offer in offers}), "zone")
            until = (
                ""
                if cluster.inventory.limits.finish_within
                else f" until {clock_time(end - cluster.clock_offset)}"
            )
            what = f"Waiting for {'spot ' * is_spot}{types} in {zones}{until}"
            if is_spot:
                self.decide(what, advice.reason)
            else:
                self._say_once(f"{what}, because no offer was granted.")

    def _say_once(self, line: str, say: Report | None = None) -> None:
        """A long wait meets the same refusals in every round."""
        if line not in self._said:
            self._said.add(line)
            (say or self._context.note)(line)

    def _warn_of_lateness(self, cluster: Cluster, outlook: Outlook) -> None:
        late = -outlook.slack + (0 if outlook.running else outlook.changeover)
        finish = clock_time((outlook.finish_by or 0) - cluster.clock_offset)
        text = (
            f"The job cannot finish by {finish} (`limits.finish_within`): it has about "
            f"{format_duration(outlook.work_left or 0)} of work left, so it is {format_duration(late)} late."
        )
        if (end := cluster.lifetime_end()) and (outlook.finish_by or 0) + late > end:
            text += "\nThe deadline would stop it before that. `trainrig extend` moves the deadline."
        self._warn_once("late", text)

    def _warn_of_short_budget(self, outlook: Outlook) -> None:
        prices = [*outlook.spot_prices.values(), *filter(None, [outlook.on_demand_price])]
        needed = min(prices, default=0) * (outlook.work_left or 0) / 3600
        if outlook.budget_left is not None and needed > outlook.budget_left:
            self._warn_once(
                "budget",
                "The job cannot finish within `limits.budget`, which outranks `limits.finish_within`: "
                f"the work left costs at least {needed:.2f}, and {outlook.budget_left:.2f} is left.",
            )

    def _warn_once(self, subject: str, text: str) -> None:
        if subject not in self._warned:
            self._warned.add(subject)
            self._context.warn(text)
            self._record(text)


def _may_pass(error: Exception, cluster: Cluster) -> bool:
    """Prices above `max_price` fall again. With a finish time, on-demand steps in for any refusal of spot."""
    if isinstance(error, LoginExpired):
        return error.renewable
    if isinstance(error, NoOffers) and not isinstance(error, OutOfCapacity):
        return not error.refusals or (cluster.is_relaunch and bool(cluster.inventory.limits.finish_within))
    return True


def _with_short_queue(client: ProviderClient, cluster: Cluster) -> ProviderClient:
    """Time in a cloud's queue is slack too, and the policy is to say how much of that is spent."""
    if not cluster.inventory.limits.finish_within:
        return client
    return replace(client, timeouts=replace(client.timeouts, queue=_QUEUE_SECONDS))


def _both(spot: NoOffers | None, on_demand: NoOffers) -> NoOffers:
    """One error for the refusals of both markets. It is worth waiting if either is."""
    if spot is None:
        return on_demand
    kind = OutOfCapacity if OutOfCapacity in (type(spot), type(on_demand)) else NoOffers
    lines = [*spot.message.splitlines(), *on_demand.message.splitlines()[1:]]
    remedies = dict.fromkeys([*spot.remedy.splitlines(), *on_demand.remedy.splitlines()])
    both = kind("\n".join(lines), "\n".join(remedies))
    both.refusals = (*spot.refusals, *on_demand.refusals)
    return both


def _sleep(cluster: Cluster, seconds: float) -> None:
    """`down` ends it. It goes by the wall clock, which also runs while a laptop sleeps."""
    until = time.time() + seconds
    while (left := until - time.time()) > 0:
        ledger.update_unless_going_down(cluster, lambda current: current)
        time.sleep(min(left, 1))
