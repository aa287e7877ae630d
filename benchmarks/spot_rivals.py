"""The policies that ours is compared with. Each asks the zones by price."""

from __future__ import annotations

import math
from typing import Literal

from benchmarks.spot_run import Policy
from trainrig.provision.spot_policy import Advice, Outlook, safety_margin

_STAY_FOR_GOOD = Advice((), "stay", "", math.inf)


def _advice(o: Outlook, otherwise: Literal["wait", "on-demand", "stay"], asks: bool = False) -> Advice:
    pools = sorted(o.spot_prices, key=o.spot_prices.__getitem__) if asks else []
    return Advice(tuple(pools), otherwise, "", o.changeover / 4)


def _has_no_slack(o: Outlook) -> bool:
    """They keep `run`'s margin, less its share for a wrong estimate, which the replay never makes."""
    return o.slack - o.margin + safety_margin(0, o.work_left) < 2 * o.changeover


def uniform_progress(o: Outlook) -> Advice:
    """Wu et al., "Can't Be Late" (NSDI 2024), with failover across zones."""
    assert o.finish_by is not None and o.work_left is not None and o.began is not None
    if o.running and o.running.pool is not None:
        return _STAY_FOR_GOOD
    if _has_no_slack(o):
        return _STAY_FOR_GOOD if o.running else _advice(o, "on-demand")
    done = sum(max(0, o.length(lease) - o.changeover) for lease in o.leases)
    ahead = done * (o.finish_by - o.began) / (done + o.work_left) - (o.now - o.began)
    if o.running and ahead < 2 * o.changeover:
        return _advice(o, "stay")
    return _advice(o, "on-demand" if ahead < 0 else "wait", asks=True)


def wait_until_no_slack(o: Outlook) -> Advice:
    if o.running:
        return _STAY_FOR_GOOD
    return _advice(o, "on-demand") if _has_no_slack(o) else _advice(o, "wait", asks=True)


RIVALS: dict[str, Policy] = {
    "uniform_progress": uniform_progress,
    "wait_until_no_slack": wait_until_no_slack,
}
