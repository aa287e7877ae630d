"""The real loop on whole spot markets, and the benchmark that measures it there."""

import json
import math
import random
from dataclasses import replace
from functools import cache

import pytest

from benchmarks import spot_replay
from benchmarks.spot_market import HOUR, Job, Market, generate, least_costs, read_markets, with_spikes
from benchmarks.spot_run import replay
from tests.control.cloud import START

SHORT = Job(work=8 * HOUR, within=10 * HOUR, changeover=360)
IDEAL = replace(SHORT, is_ideal=True)


def tiny_case(seed):
    rng = random.Random(seed)
    work, changeover = rng.randint(3, 25), rng.randint(1, 3)
    allowed = work + changeover + rng.randint(0, 16)
    market = generate(seed, rng.randint(1, 3), rng.uniform(1, 9), rng.uniform(1, 9), days=60 / 86400, step=1)
    prices = {zone: [rng.choice([1, 1, 2.5]) for _ in row] for zone, row in market.zones.items() if seed % 2}
    return replace(market, prices=prices), Job(work, allowed, changeover, rng.choice([1.2, 3, 8]))


def least_by_search(market, job):
    places = {
        **{name: (row, market.prices.get(name, [1] * 99)) for name, row in market.zones.items()},
        None: ([True] * 99, [job.on_demand_price] * 99),
    }

    @cache
    def rest(tick, work, place):
        if not work or tick + work > job.within:
            return math.inf if work or tick > job.within else 0
        ways = [rest(tick + 1, work, "nowhere")]
        for name, (row, prices) in places.items():
            steps = 1 if name == place else job.changeover
            if all(row[tick : tick + steps]):
                ways.append(
                    sum(prices[tick : tick + steps]) + rest(tick + steps, work - (name == place), name)
                )
        return min(ways)

    return rest(0, job.work, "nowhere") / HOUR


def test_foresight_is_the_least_that_a_search_finds():
    for market, job in map(tiny_case, range(200)):
        assert least_costs(market, job, [0]) == pytest.approx([least_by_search(market, job)])


@pytest.mark.parametrize("seeds", [range(5), pytest.param(range(5, 300), marks=pytest.mark.chaos)])
def test_on_any_market_a_run_keeps_its_time_and_its_budget(seeds):
    for seed in seeds:
        rng = random.Random(seed)
        job = replace(
            SHORT,
            saves_every=rng.choice([60, 600]),
            budget=rng.choice([1.1, 1.3]),
            is_ideal=rng.random() < 0.2,
        )
        up, down = (rng.choice([0.1, 0.5, 2, 8]) * HOUR for _ in range(2))
        market = with_spikes(generate(seed, rng.randint(1, 3), up, down, days=1), seed, rng.choice([0, 6]), 3)
        result = replay(market, job)
        assert result.finished and result.cost >= least_costs(market, job, [0])[0] - 1e-6, seed


def test_machines_that_never_last_do_not_use_up_a_budget_that_covers_on_demand():
    result = replay(Market(180, {"a": [True, False] * 150}), replace(SHORT, within=12 * HOUR))
    assert result.finished and len(result.machines) > 2


def test_a_move_that_the_budget_only_just_allows_is_not_called_off_for_its_own_cost():
    job = replace(SHORT, budget=1.065, saves_every=60)
    result = replay(Market(180, {"a": [True, False] + [True] * 298}), job)
    assert [(m.offer.market, len(m.jobs)) for m in result.machines[1:]] == [("on-demand", 1), ("spot", 1)]


def test_a_spike_that_is_settled_during_a_move_does_not_cut_the_new_machines_time():
    market = Market(180, {"a": [True] * 300, "b": [True] * 300}, {"a": [1] * 53 + [2.7] * 247})
    result = replay(market, IDEAL)
    assert result.finished and [machine.offer.zone for machine in result.machines] == ["a", "b"]


def test_a_market_with_no_spot_costs_the_price_of_on_demand():
    result = replay(Market(180, {"a": [False] * 300}), replace(IDEAL, on_demand_price=8))
    assert result.finished and result.cost == pytest.approx(8 * 8.1)


def test_on_ideal_terms_a_reclaim_and_a_move_each_cost_one_changeover():
    market = Market(180, {"a": [True] * 20 + [False] * 60 + [True] * 220})
    result = replay(market, replace(IDEAL, within=11 * HOUR))
    assert [machine.offer.market for machine in result.machines] == ["spot", "on-demand", "spot"]
    assert sum(machine.end - machine.start for machine in result.machines) == pytest.approx(
        8 * HOUR + 3 * 360
    )


@pytest.mark.parametrize("policy", spot_replay.POLICIES.values(), ids=spot_replay.POLICIES)
def test_every_policy_pays_for_the_work_since_the_last_save(policy):
    def cost(saves_every):
        market = Market(180, {"a": [True] * 21 + [False] * 279, "b": [True] * 300})
        return replay(market, replace(SHORT, saves_every=saves_every, budget=2), policy).cost

    # The first machine is reclaimed with no notice, after 57 minutes of work.
    assert cost(1800) - cost(60) == pytest.approx(27 / 60, abs=0.02)


def test_a_move_pays_for_the_save_and_for_both_machines():
    market = Market(180, {"a": [False] * 60 + [True] * 240})
    old, new = replay(market, SHORT).machines
    (job,) = old.jobs.values()
    assert new.start < job.stopped == job.ended - 30 and job.ended < old.end


def test_what_lies_ahead_changes_no_launch():
    market, cut = generate(5, 3, HOUR / 2, HOUR, days=1), 100
    flipped = {name: [*row[:cut], *(not up for up in row[cut:])] for name, row in market.zones.items()}
    one, other = (
        [(machine.start - START, machine.offer) for machine in replay(m, SHORT).machines]
        for m in (market, Market(market.step, flipped))
    )
    early = [launch for launch in one if launch[0] < cut * market.step]
    assert len(early) > 3 and other[: len(early)] == early and one != other


@pytest.mark.chaos
def test_it_costs_less_than_uniform_progress_on_each_market():
    for market in four_markets():
        scores = spot_replay.score(market, replace(IDEAL, budget=2), 20)
        assert scores["trainrig"].finished == scores["uniform_progress"].finished == 20
        assert scores["trainrig"].ratio < scores["uniform_progress"].ratio


@pytest.mark.chaos
def test_with_lost_work_and_spikes_it_costs_less_than_uniform_progress_in_all():
    markets = (with_spikes(market, 1, 1, 3) for market in four_markets())
    scores = [spot_replay.score(market, replace(SHORT, budget=2), 8) for market in markets]
    ours, theirs = (
        sum((each[name] for each in scores), spot_replay.Score()) for name in ("trainrig", "uniform_progress")
    )
    assert ours.finished == theirs.finished == 32 and ours.cost < theirs.cost


def four_markets():
    kinds = [(1, 3, 1), (3, 1, 3), (2, 0.5, 0.5), (4, 2, 8)]
    return [generate(seed, n, up * HOUR, down * HOUR, days=10) for seed, (n, up, down) in enumerate(kinds)]


def write(file, data, gap=180):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps({"metadata": {"gap_seconds": gap}, "data": data}))


def test_the_command_reads_a_region_or_a_folder_of_them(tmp_path, capsys):
    write(tmp_path / "east/a.json", [4] * 100)
    write(tmp_path / "east/b.json", [0] * 60, gap=360)
    write(tmp_path / "west/a.json", [3, 3, 4] * 20, gap=600)

    def run(folder, *more):
        flags = (
            "--work",
            "2h",
            "--within",
            "3h",
            "--budget",
            "2",
            "--starts",
            "2",
            "--ideal",
            "--spikes",
            "0",
            "--json",
            *more,
        )
        assert spot_replay.main(["--traces", str(folder), *flags]) == 0
        return json.loads(capsys.readouterr().out)

    assert run(tmp_path / "east").items() >= {"runs": 2, "finished": 2, "cost_ratio": 1}.items()
    both = run(tmp_path, "--machines", "4")
    assert both["finished"] == 4 and both["markets"]["west"]["cost_ratio"] > 1
    assert run(tmp_path, "--machines", "3").items() >= {"finished": 4, "cost_ratio": 1}.items()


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
