"""The choice between spot, waiting and on-demand. `tests/control/test_replay.py` plays it in the loop."""

from dataclasses import replace

import pytest

from trainrig.provision.spot_policy import Lease, Outlook, advise, cost_range

HOUR = 3600
IDLE = Outlook(
    0,
    {"a": 1.2, "b": 1.0},
    3,
    changeover=600,
    work_left=10 * HOUR,
    finish_by=15 * HOUR,
    resumes=True,
    began=0,
)
ON_DEMAND = replace(IDLE, now=HOUR, leases=[Lease(None, 0)])
SPIKE = replace(IDLE, now=HOUR, spot_prices={"a": 2.5, "b": 1.0}, leases=[Lease("a", 0)])
LET_DOWN = replace(IDLE, now=300, budget=32, leases=[Lease("a", 0, 300, reclaimed=True)])
PAID_OFF = replace(LET_DOWN, now=3 * HOUR, budget=34, leases=[Lease("a", 0, 3 * HOUR, reclaimed=True)])
BOTH = ("b", "a")


@pytest.mark.parametrize(
    ("outlook", "tries", "otherwise", "words"),
    [
        (IDLE, BOTH, "wait", "allows waiting"),
        (replace(IDLE, now=4 * HOUR), BOTH, "on-demand", "needed for changeovers"),
        (replace(IDLE, now=4 * HOUR, resumes=False), BOTH, "wait", "allows waiting"),
        (replace(IDLE, now=4.75 * HOUR), (), "on-demand", "another reclaim"),
        (replace(IDLE, margin=4.75 * HOUR), (), "on-demand", "another reclaim"),
        (replace(IDLE, now=4.75 * HOUR, on_demand_price=None), BOTH, "wait", "not allowed"),
        (replace(IDLE, now=4.75 * HOUR, budget_left=11), BOTH, "wait", "budget"),
        (replace(IDLE, now=4.75 * HOUR, budget_left=31), (), "on-demand", "another reclaim"),
        (replace(LET_DOWN, budget_left=30.7), (), "on-demand", "budget would not cover"),
        (replace(LET_DOWN, budget_left=31.1), BOTH, "wait", "allows waiting"),
        (replace(LET_DOWN, budget_left=29), BOTH, "wait", "allows waiting"),
        (replace(PAID_OFF, budget_left=30.7), BOTH, "wait", "allows waiting"),
        (replace(IDLE, budget=30.7, budget_left=30.7), BOTH, "wait", "allows waiting"),
        (replace(IDLE, finish_by=None), BOTH, "on-demand", "on_demand_fallback"),
        (replace(IDLE, work_left=None), BOTH, "on-demand", "unknown"),
        (replace(IDLE, leases=[Lease("a", 0)]), (), "stay", "cheapest"),
        (SPIKE, ("b",), "stay", "cost less"),
        (replace(SPIKE, spot_prices={"b": 1.0}), (), "stay", "cheapest"),
        (replace(SPIKE, resumes=False), (), "stay", "cheapest"),
        (replace(SPIKE, work_left=900), (), "stay", "cheapest"),
        (replace(SPIKE, now=4.75 * HOUR), (), "stay", "cheapest"),
        (replace(SPIKE, now=0, leases=[]), ("b",), "wait", "allows waiting"),
        (replace(SPIKE, now=4 * HOUR, leases=[]), BOTH, "on-demand", "needed for changeovers"),
        (ON_DEMAND, BOTH, "stay", "saves more"),
        (replace(ON_DEMAND, finish_by=None, work_left=None), BOTH, "stay", "saves more"),
        (replace(ON_DEMAND, resumes=False), (), "stay", "not known to resume"),
        (replace(ON_DEMAND, work_left=None), (), "stay", "unknown"),
        (replace(ON_DEMAND, work_left=900), (), "stay", "cost more"),
        (replace(ON_DEMAND, on_demand_price=1), (), "stay", "cost more"),
        (replace(ON_DEMAND, now=4.75 * HOUR), (), "stay", "would not cover"),
        (replace(ON_DEMAND, now=4.75 * HOUR, budget_left=10), BOTH, "wait", "budget"),
    ],
)
def test_each_situation_gets_its_advice_and_reason(outlook, tries, otherwise, words):
    advice = advise(outlook)
    assert (advice.try_spot, advice.otherwise, advice.late) == (tries, otherwise, False)
    assert words in advice.reason and advice.look_again > 0


@pytest.mark.parametrize("leases", [[], [Lease("a", 0)], [Lease(None, 0)]])
def test_it_says_when_the_time_cannot_be_met(leases):
    assert advise(replace(IDLE, now=5.1 * HOUR, leases=leases)).late


def test_a_pool_that_keeps_being_reclaimed_is_asked_last_and_spot_less_often():
    flickers = [Lease("b", start, start + 700, reclaimed=True) for start in (0, 700, 1400, 2100)]
    outlook = replace(ON_DEMAND, leases=[*flickers, Lease(None, 2800)])
    assert not advise(outlook).try_spot and "too short-lived" in advise(outlook).reason
    advice = advise(replace(outlook, now=2 * HOUR))
    assert advice.try_spot == ("a", "b") and advice.look_again > 10 * advise(ON_DEMAND).look_again


def test_with_the_same_slack_a_new_shortage_is_waited_out_and_a_long_one_is_not():
    def reclaimed(ago):
        return advise(replace(IDLE, now=3.5 * HOUR, leases=[Lease("a", 0, 3.5 * HOUR - ago, reclaimed=True)]))

    assert (reclaimed(60).otherwise, reclaimed(HOUR).otherwise) == ("wait", "on-demand")


def test_the_range_of_costs_stays_within_the_budget():
    assert cost_range(IDLE) == pytest.approx((10 + 1 / 6, 45))
    assert cost_range(replace(IDLE, budget_left=20)) == pytest.approx((10 + 1 / 6, 20))
    assert cost_range(replace(IDLE, work_left=None)) is None
