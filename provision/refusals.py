"""What one offer's refusal says about the others, and the error for a round in which all were refused."""

from __future__ import annotations

from collections.abc import Sequence

from trainrig.provision.errors import NoCapacity, NoOffers, NoQuota, OutOfCapacity, Refused
from trainrig.provision.offers import Offer


def shares_cause(offer: Offer, refused: Offer, error: Refused) -> bool:
    same_region, same_market = offer.region == refused.region, offer.market == refused.market
    return {
        "offer": False,
        "type": same_region and same_market and offer.instance_type == refused.instance_type,
        "quota": same_region and same_market and offer.quota == refused.quota and offer.size >= refused.size,
        "market": same_market,
        "region": same_region,
        "account": True,
    }[error.scope]


def no_offer_granted(refusals: Sequence[tuple[Offer, Refused]], waits_for_quota: bool) -> NoOffers:
    """A relaunch has had its quota before, so it `waits_for_quota` that something else holds now."""
    lines = [f"  {offer}: {error.message}" for offer, error in refusals]
    remedies = [error.remedy for _, error in refusals if error.remedy]
    kinds = (NoCapacity, NoQuota) if waits_for_quota else (NoCapacity,)
    temporary = any(isinstance(error, kinds) for _, error in refusals)
    if temporary:
        remedies.append("Try again later, or allow more types or regions under `machines`.")
    kind = OutOfCapacity if temporary else NoOffers
    exhausted = kind("\n".join(["No offer could be launched.", *lines]), "\n".join(dict.fromkeys(remedies)))
    exhausted.refusals = tuple(error for _, error in refusals)
    return exhausted
