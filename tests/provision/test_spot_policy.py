"""The choice between spot, waiting and on-demand, alone and in the replay."""

import json
import math
import random
from dataclasses import replace
from functools import cache

import pytest

from benchmarks import spot_replay
from benchmarks.spot_market import HOUR, Job, Market, generate, least_costs, read_markets, replay
from trainrig.provision.spot_policy import Lease, Outlook, advise, cost_range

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
SHORT = Job(work=8 * HOUR, within=10 * HOUR, changeover=360)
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
        (replace(IDLE, finish_by=None), BOTH, "on-demand", "on_demand_fallback"),
        (replace(IDLE, work_left=None), BOTH, "on-demand", "unknown"),
        (replace(IDLE, leases=[Lease("a", 0)]), (), "stay", "cheapest"),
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
    advice = advise(replace(ON_DEMAND, leases=[*flickers, Lease(None, 2800)]))
    assert advice.try_spot == ("a", "b") and advice.look_again > 10 * advise(ON_DEMAND).look_again


def test_the_range_of_costs_stays_within_the_budget():
    assert cost_range(IDLE) == pytest.approx((10 + 1 / 6, 45))
    assert cost_range(replace(IDLE, budget_left=20)) == pytest.approx((10 + 1 / 6, 20))
    assert cost_range(replace(IDLE, work_left=None)) is None


def tiny_case(seed):
    rng = random.Random(seed)
    work, changeover = rng.randint(3, 25), rng.randint(1, 3)
    allowed = work + changeover + rng.randint(0, 16)
    market = generate(seed, rng.randint(1, 3), rng.uniform(1, 9), rng.uniform(1, 9), days=60 / 86400, step=1)
    return market, Job(work, allowed, changeover, rng.choice([1.2, 3, 8]))


def least_by_search(market, job):
    places = {
        **{name: (row, 1) for name, row in market.zones.items()},
        None: ([True] * 99, job.on_demand_price),
    }

    @cache
    def rest(tick, work, place):
        if not work or tick + work > job.within:
            return math.inf if work or tick > job.within else 0
        ways = [rest(tick + 1, work, "nowhere")]
        for name, (row, price) in places.items():
            steps = 1 if name == place else job.changeover
            if all(row[tick : tick + steps]):
                ways.append(price * steps + rest(tick + steps, work - (name == place), name))
        return min(ways)

    return rest(0, job.work, "nowhere") / HOUR


def test_on_any_market_the_job_is_on_time_and_foresight_is_the_least():
    for market, job in map(tiny_case, range(200)):
        (least,), result = least_costs(market, job, [0]), replay(market, job)
        assert least == pytest.approx(least_by_search(market, job))
        assert result.finished and result.cost >= least - 1e-9


def test_what_lies_ahead_changes_no_decision():
    market, cut = generate(5, 3, HOUR, 2 * HOUR, days=1), 100
    flipped = {name: [*row[:cut], *(not up for up in row[cut:])] for name, row in market.zones.items()}
    one, other = (replay(m, SHORT).decisions for m in (market, Market(market.step, flipped)))
    early = [decision for decision in one if decision[0] < cut * market.step]
    assert len(early) > 5 and other[: len(early)] == early and one != other


def test_it_costs_less_than_uniform_progress():
    kinds = [(1, 3, 1), (3, 1, 3), (2, 0.5, 0.5), (4, 2, 8)]
    for seed, (zones, up, down) in enumerate(kinds):
        scores = spot_replay.score(generate(seed, zones, up * HOUR, down * HOUR, days=10), SHORT, 20)
        assert scores["trainrig"].finished == 20
        assert scores["trainrig"].ratio < scores["uniform_progress"].ratio


def write(file, data, gap=180):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps({"metadata": {"gap_seconds": gap}, "data": data}))


def test_the_command_reads_a_region_or_a_folder_of_them(tmp_path, capsys):
    write(tmp_path / "east/a.json", [4] * 100)
    write(tmp_path / "east/b.json", [0] * 60, gap=360)
    write(tmp_path / "west/a.json", [3, 3, 4] * 20, gap=600)

    def run(folder, *more):
        flags = "--work", "2h", "--within", "3h", "--starts", "3", "--json", *more
        assert spot_replay.main(["--traces", str(folder), *flags]) == 0
        return json.loads(capsys.readouterr().out)

    assert run(tmp_path / "east").items() >= {"runs": 3, "finished": 3, "cost_ratio": 1}.items()
    both = run(tmp_path, "--machines", "4")
    assert both["finished"] == 6 and both["markets"]["west"]["cost_ratio"] > 1
    assert run(tmp_path, "--machines", "3").items() >= {"finished": 6, "cost_ratio": 1}.items()


@pytest.mark.parametrize("gap", [1, 32, 195, 300, 600, 3600])
def test_any_gap_keeps_the_length_of_a_changeover_and_of_a_shortage(tmp_path, gap):
    hour = 3600 // gap
    write(tmp_path / "a.json", [1] * hour + [0] * hour + [1] * hour, gap)
    (market,) = read_markets(tmp_path, 1, Job()).values()
    assert Job().in_steps(market.step)[2] * market.step == pytest.approx(720, rel=0.1)
    assert market.zones["a"].count(False) * market.step == pytest.approx(hour * gap, abs=2 * market.step)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (None, "holds no traces"),
        ("{", "a.json is not a trace"),
        ('{"data": [1]}', "metadata"),
        ('{"metadata": {"gap_seconds": 0}, "data": [1]}', "gap_seconds"),
        ('{"metadata": {"gap_seconds": 60}, "data": [1, "x"]}', "data.1"),
        ('\ufeff{"metadata": {"gap_seconds": 600}, "data": [1, 1, 1]}', "covers 30m"),
    ],
)
def test_bad_traces_are_named(tmp_path, capsys, text, words):
    if text:
        (tmp_path / "a.json").write_text(text)
    with pytest.raises(SystemExit, match="2"):
        spot_replay.main(["--traces", str(tmp_path)])
    assert words in capsys.readouterr().err
