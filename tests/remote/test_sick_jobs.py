"""Stalls, restarts and stages under the real supervisor, with nobody following the job."""

import os
import shutil
import signal
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest

from tests.support import snapshots
from tests.support.rehearsal import eventually
from trainrig.remote.agent import events, tasks
from trainrig.remote.agent.health import Silence
from trainrig.remote.agent.protocol import Stage

PRELUDE = """
import json, os, pathlib, queue, sys, threading, time
rank, start = os.environ["RANK"], int(os.environ.get("TRAINRIG_ATTEMPT", 1))
def step(n, **more):
    pathlib.Path(os.environ["TRAINRIG_OUTPUT"], "progress.json").write_text(json.dumps({"step": n, **more}))
def save(name, text):
    pathlib.Path(name).write_text(text); time.sleep(2.5)
def talk_until(gate):
    while not os.path.exists(gate): print("busy", flush=True); time.sleep(0.2)
def spin(seconds):
    end = time.time() + seconds
    while time.time() < end: sum(range(50_000)); time.sleep(0.001)
sys.excepthook = lambda _, error, __: print(repr(error))
"""
CASES = []
WITH_PY_SPY = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}


def case(function):
    CASES.append(function)
    return function


def python(script):
    return [sys.executable, "-S", "-c", PRELUDE + textwrap.dedent(script)]


def kinds(run, rank=0):
    return [event.kind for event in events.read(run.names[rank], run.attempt)]


def codes(run):
    run.wait()
    return [(state.exit_code, state.reason) for state in map(tasks.state_of, run.folders)]


@case
def a_deadlock_is_reported_with_its_stack_and_left_alone(run):
    script = f"""
    def takes_twice(lock):
        lock.acquire()
        while not os.path.exists("{run.here}/freed"): lock.acquire(timeout=2)
    step(1); takes_twice(threading.Lock()); talk_until("{run.here}/end")"""
    run.start(python(script), env={**WITH_PY_SPY, "TRAINRIG_SILENCE_SECONDS": "3"})
    eventually(lambda: "takes_twice (<string>" in run.log, 60)
    run.allow("freed")
    eventually(lambda: "recovery" in kinds(run))
    run.allow("end")
    assert codes(run) == [(0, None)] and kinds(run) == ["stall", "recovery"]
    assert "has taken no step" in run.log


@case
def a_blocked_loader_is_restarted_from_its_save_and_not_from_what_it_left(run):
    script = f"""
    if start == 1:
        pathlib.Path("model").write_text("whole"); talk_until("{run.here}/saved")
        os.remove("script"); file = open("model", "w"); queue.Queue().get()
    print("found", open("model").read(), open("script").read())"""
    run.start(python(script), {"script": "as sent"}, stall=3, env=WITH_PY_SPY)
    run.await_snapshot("work/model", b"whole")
    run.allow("saved")
    assert codes(run) == [(0, None)] and kinds(run) == ["stall", "restart"]
    assert "found whole as sent" in run.log and "get (queue.py" in run.log


@case
def computing_is_left_alone_unless_steps_are_due(run):
    run.start(
        python("spin(6); print('compiled'); step(1); spin(60 * (start == 1))"), stall=3, env=WITH_PY_SPY
    )
    assert codes(run) == [(0, None)] and kinds(run) == ["stall", "restart"]
    assert run.log.index("compiled") < run.log.index("seems stalled")


@case
def an_evaluation_after_the_last_step_is_left_alone(run):
    run.start(python("step(9, total_steps=9); spin(6)"), stall=3)
    assert codes(run) == [(0, None)] and not kinds(run)


@case
def a_compilation_after_a_report_is_left_alone(run):
    run.start(python("step(0); spin(5); step(7, stepping=False); spin(5)"), stall=3)
    assert codes(run) == [(0, None)] and not kinds(run)


@case
def a_stalled_job_that_speaks_as_it_is_ended_is_still_restarted(run):
    script = """
    import signal
    signal.signal(signal.SIGTERM, lambda *_: (print("saving"), spin(2), os._exit(0)))
    time.sleep(600 * (start == 1))"""
    run.start(python(script), stall=3, env=WITH_PY_SPY)
    assert codes(run) == [(0, None)] and kinds(run) == ["stall", "restart"]


@case
def restarts_are_bounded(run):
    run.start("sleep 600", stall=1, env=WITH_PY_SPY)
    assert codes(run) == [(124, None)] and kinds(run).count("restart") == 3


@case
def a_stopped_rank_restarts_both_hosts_with_every_shard(run):
    script = """
    if start == 1:
        step(1); save(f"shard-{rank}", rank * 9000)
        os.kill(os.getpid(), 19) if rank == "1" else spin(60)
    print("found", rank, [open(f"shard-{n}").read() == str(n) * 9000 for n in (0, 1)])"""
    run.move(2)
    run.start(python(script), stall=5, env=WITH_PY_SPY)
    assert codes(run) == [(0, None)] * 2
    assert all(f"found {r} [True, True]" in run.log and f"stacks on rank {r}" in run.log for r in (0, 1))
    assert {"work/shard-0"} <= run.complete().keys() and len(run.restore()[1]) == 3


@case
def retries_count_failures_on_any_host(run):
    run.move(2)
    run.start(python("print('try', rank); sys.exit(7) if rank == '1' else time.sleep(600)"), retries=2)
    assert codes(run) == [(143, "peer"), (7, None)] and run.log.count("try 1") == 3


@case
def stages_meet_on_every_host_and_a_resume_skips_the_finished(run):
    stages = [
        Stage(
            "prepare", ["sh", "-c", "mkdir data; sleep $RANK; echo $RANK >data/$RANK; echo $TRAINRIG_STAGE"]
        ),
        Stage("train", python("print('train', sorted(os.listdir('data'))); time.sleep(600 * (start == 1))")),
        Stage("evaluate", ["sh", "-c", "echo r >$TRAINRIG_OUTPUT/r"]),
    ]
    run.move(2)
    run.start([], stages=stages)
    eventually(lambda: run.log.count("train [") == 2)
    run.update()
    run.kill()
    run.restore()
    assert run.plan.snapshot[0].evidence == "committed"
    run.start([], stages=stages, env={"TRAINRIG_ATTEMPT": "2"})
    assert (
        codes(run) == [(0, None)] * 2 and "prepare" not in run.log and run.log.count("train ['0', '1']") == 2
    )
    assert run.complete()["output/r"] == b"r\n" and kinds(run) == ["stage"] * 2


@case
def a_failed_stage_is_retried_alone_and_a_stop_between_stages_is_no_success(run):
    stages = [
        Stage("a", ["echo", "ran a"]),
        Stage("b", python("sys.exit(start == 1)")),
        Stage("c", ["sleep", "600"]),
    ]
    run.start([], stages=stages, retries=1)
    eventually(lambda: "stage c" in run.log)
    run.stop()
    assert codes(run) == [(143, "notice")] and run.log.count("ran a") == 1


@case
def divergence_is_reported_at_once(run):
    run.start(python("step(1, loss=float('nan')); time.sleep(600)"))
    eventually(lambda: kinds(run) == ["divergence"])


@case
def a_printed_nan_counts_too_and_a_lack_of_gpu_memory_is_named(run):
    script = "print('val_loss: nan'); time.sleep(2); print('a'); print('- loss: nan')\n"
    run.start(python(script + f"talk_until('{run.here}/end'); raise RuntimeError('CUDA out of memory')"))
    eventually(lambda: kinds(run))
    run.allow("end")
    assert codes(run) == [(1, None)] and kinds(run) == ["divergence", "memory"]
    assert run.log.index("a\n") < run.log.index("diverged") and "Use a smaller batch" in run.log


@pytest.mark.parametrize("half", [0, pytest.param(1, marks=pytest.mark.chaos)])
def test_every_case(runs, half):
    """The cases mostly wait, so they run side by side. Those that compute are the slow half."""
    assert shutil.which("py-spy", path=WITH_PY_SPY["PATH"])
    cases = [each for each in CASES if any("spin(" in str(text) for text in each.__code__.co_consts) == half]
    with ThreadPoolExecutor(len(cases)) as pool:
        results = {each.__name__: pool.submit(each, runs(each.__name__[:40])) for each in cases}
    if failed := {name: result.exception() for name, result in results.items() if result.exception()}:
        raise AssertionError(failed) from next(iter(failed.values()))


def test_a_silence_is_unusual_only_beside_the_jobs_own_rhythm():
    silence = Silence(0, least=300)
    assert silence.is_unusual(silence.lasted(301, 0))
    silence.is_reported = True
    silence.lasted(1000, 1)
    assert not silence.is_unusual(silence.lasted(3900, 0)) and silence.is_unusual(silence.lasted(4001, 0))


@pytest.mark.chaos
@pytest.mark.parametrize("slow", [0, 1])
def test_a_host_that_is_slow_to_record_a_finished_stage_is_waited_for(run, slow):
    """Its recorder is held up, as by the copy of a large save."""
    stages = [Stage("a", ["sleep", "1"]), Stage("b", ["echo", "ran b"])]
    held = f"""
from trainrig.remote.snapshots.supervise import Results
import time
def finish(self, *args, finish=Results.finish):
    time.sleep(12 * (job.rank == {slow} and not self._leg))
    return finish(self, *args)
Results.finish = finish
tasks.start("""
    with mock.patch.object(snapshots, "SUPERVISE", snapshots.SUPERVISE.replace("tasks.start(", held)):
        run.move(2)
        run.start([], stages=stages)
    assert codes(run) == [(0, None)] * 2 and run.log.count("ran b") == 2


@pytest.mark.chaos
def test_the_kernels_kill_for_memory_is_named(run):
    groups = [Path("/sys/fs/cgroup/memory"), Path("/sys/fs/cgroup")]
    try:
        (group := next(filter(Path.exists, groups)) / f"trainrig-test-{os.getpid()}").mkdir()
    except OSError:
        pytest.skip("needs a control group")
    try:
        if not (limits := [*group.glob("memory.max"), *group.glob("memory.limit_in_bytes")]):
            pytest.skip("needs the memory controller")
        limits[0].write_text(str(50 << 20))
        run.start(python(f"open('{group}/cgroup.procs', 'w').write('0'); held = b'x' * (500 << 20)"))
        assert codes(run) == [(128 + signal.SIGKILL, None)] and "the host ran out of memory" in run.log
    finally:
        group.rmdir()
