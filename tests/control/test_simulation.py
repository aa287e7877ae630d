"""Seeded histories of the real loop in a simulated world.

The world itself checks, at every step, that the budget and the worst case hold with nobody watching, that no
machine is deleted before its results are fetched, that nothing is rented or started after a stop, and that no
finished trial is repeated.
"""

import random

import pytest

from tests.control.history import HOUR, Case, History

BATCH = 250
GRID = {"machines": 2, "trials": 3}


def random_history(seed):
    """Returns the history, and whether nothing in it gives the run a reason not to finish."""
    chance = random.Random(seed)
    case = Case(
        machines=chance.choice([1, 1, 2]),
        trials=chance.choice([0, 0, 3]),
        work=chance.choice([600, 1500]),
        lifetime=chance.choice([30, 30, 30, 1]) * HOUR,
        budget=chance.choice([None, None, None, 1.5, 6]),
        finish_within=chance.choice([None, None, 1.5 * HOUR]),
        fallback=chance.random() < 0.3,
        detaches=seed % 3 == 0,
        has_bucket=seed % 2 == 0,
    )
    history, is_free = History(case, seed), case.lifetime > HOUR and not case.budget
    history.lost_replies, history.restart_after = chance.choice([0, 0.3]), chance.choice([0, 200, 2 * HOUR])
    history.failing = {"run-1"} if chance.random() < 0.3 else set()
    mishaps = {
        "reclaim": lambda: (chance.random() < 0.6, chance.choice([0, 0, 500, 2000]), chance.randrange(2)),
        "shortage": lambda: (chance.uniform(0, 1500), chance.choice(["a", "ab"])),
        "outage": lambda: (chance.uniform(0, 900),),
        "silence": lambda: (chance.uniform(0, 400),),
        "sleep": lambda: (chance.choice([300, 5 * HOUR]),),
        "crash": tuple,
        "extend": lambda: (chance.choice([-600, 600, HOUR]),),
        "stop": tuple,
        "down": lambda: (chance.random() < 0.2,),
    }
    for name in chance.choices(list(mishaps), [8, 2, 2, 1, 2, 3, 1, 1, 1], k=chance.randint(1, 5)):
        history.script.append((chance.uniform(0, 2000) * (chance.random() < 0.9), name, mishaps[name]()))
        history.at(history.script[-1][0], getattr(history, name), *history.script[-1][2])
        is_free = is_free and name not in ("stop", "down")
    if case.detaches and chance.random() < 0.3:
        history.script.append((chance.uniform(0, 2000), "lose_controller", (chance.choice([60, 40 * HOUR]),)))
        history.at(history.script[-1][0], history.lose_controller, *history.script[-1][2])
        is_free = False
    return history, is_free


def check(history, is_free):
    history.play()
    if any("are not fetched" in str(error) for error in history.errors) and history.disk.cluster:
        assert any(name == "silence" for _, name, _ in history.script), history.errors
        return
    assert history.disk.cluster is None, history.errors
    assert all(machine.end < machine.deadline + 1 for machine in history.cloud.machines.values())
    counted = sum(r.cost(lambda o: o.price, 0, history.clock.time) for r in history.disk.last_cluster.rentals)
    assert counted >= history.cloud.cost() - 0.01, "the record leaves out something that was charged"
    if is_free:
        expected = ["failed" if run in history.failing else "succeeded" for run in history.disk.runs]
        assert history.statuses() == expected, history.errors


def play(seeds):
    for seed in seeds:
        history, is_free = random_history(seed)
        try:
            check(history, is_free)
        except AssertionError as error:
            raise AssertionError(f"seed {seed}: {history.case}, {sorted(history.script)}: {error}") from error


@pytest.mark.parametrize("batch", [0, *(pytest.param(n, marks=pytest.mark.chaos) for n in range(1, 8))])
def test_the_promises_hold_in_random_histories(batch):
    play(range(batch * BATCH, (batch + 1) * BATCH))


@pytest.mark.chaos
@pytest.mark.parametrize("batch", range(1, 9))
def test_the_promises_hold_in_many_more(batch):
    play(range(batch * 8 * BATCH, (batch + 1) * 8 * BATCH))


def notice(**case):
    history = History(Case(work=900, **case))
    return history.at(400, history.reclaim)


def move(**case):
    history = History(Case(work=3000, fallback=True, **case))
    return history.at(0, history.shortage, 200)


def detached_through_two_reclaims(**case):
    history = notice(detaches=True, **case)
    return history.at(900, history.reclaim, notice=False)


def stop_in_a_changeover(**case):
    history = notice(**case)
    return history.at(440, history.stop)


@pytest.mark.parametrize("restart_after", [0, 100 * HOUR], ids=["taken up", "abandoned"])
@pytest.mark.parametrize("limit", [{"budget": 9}, {"lifetime": 3 * HOUR}], ids=["budget", "worst case"])
@pytest.mark.parametrize(
    ("story", "shape"),
    [
        *((story, {}) for story in (notice, move, stop_in_a_changeover, detached_through_two_reclaims)),
        *(
            pytest.param(story, GRID, marks=pytest.mark.chaos)
            for story in (notice, move, stop_in_a_changeover)
        ),
    ],
)
def test_the_promises_hold_after_a_crash_at_every_step(story, shape, limit, restart_after):
    unbroken = story(**shape, **limit).play()
    assert len(unbroken.cloud.machines) > unbroken.case.machines, "it has no changeover"
    for step in range(1, unbroken.steps + 1):
        history = story(**shape, **limit)
        history.crash_after, history.restart_after = step, restart_after
        check(history, is_free=not restart_after and story is not stop_in_a_changeover)
        assert history.crash_after is None
