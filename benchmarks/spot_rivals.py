"""The policies that ours is compared with. Each asks the zones in their given order."""

from __future__ import annotations

import math

from benchmarks.spot_market import Policy
from trainrig.provision.spot_policy import Advice, Outlook

_STAY = Advice((), "stay", "", 0)
_STAY_FOR_GOOD = Advice((), "stay", "", math.inf)


def _has_no_slack(o: Outlook) -> bool:
    return o.slack - o.margin < 2 * o.changeover


def uniform_progress(o: Outlook) -> Advice:
    """Wu et al., "Can't Be Late" (NSDI 2024), with failover across zones. The job starts at time zero."""
    assert o.finish_by is not None and o.work_left is not None
    if o.running and o.running.pool is not None:
        return _STAY_FOR_GOOD
    if _has_no_slack(o):
        return _STAY_FOR_GOOD if o.running else Advice((), "on-demand", "", 0)
    done = sum(max(0, o.length(lease) - o.changeover) for lease in o.leases)
    pace = (done + o.work_left) / o.finish_by
    if o.running and done < pace * (o.now + 2 * o.changeover):
        return _STAY
    return Advice(tuple(o.spot_prices), "on-demand" if done < pace * o.now else "wait", "", 0)


def wait_until_no_slack(o: Outlook) -> Advice:
    if o.running:
        return _STAY_FOR_GOOD
    return Advice((), "on-demand", "", 0) if _has_no_slack(o) else Advice(tuple(o.spot_prices), "wait", "", 0)


RIVALS: dict[str, Policy] = {
    "uniform_progress": uniform_progress,
    "wait_until_no_slack": wait_until_no_slack,
}
