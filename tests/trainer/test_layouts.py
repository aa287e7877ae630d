import json
import os

import pytest

from tests.trainer.runs import (
    Output,
    job,
    sample,
    signalled,
    start_workers,
    train,
    with_tensorflow,
)
from trainrig.remote.agent.facts import choose_ports

# Unlike Adam, SGD shows any error in the gradients' scale.
SGD = job("plain", "arrays", "--optimizer=sgd", "--learning-rate=0.2", "--loss", sample("signalling_loss"))


@pytest.fixture(scope="module")
def one_device(tmp_path_factory):
    return train(tmp_path_factory.mktemp("one") / "out", SGD)


@pytest.mark.chaos
def test_eight_devices_match_one(tmp_path, one_device):
    run = train(tmp_path / "out", [*SGD, "--logical-devices=8"])
    assert (run.result["layout"], len(run.result["devices"])) == ("mirrored", 8)
    run.assert_close_to(one_device)


def test_two_workers_match_one_device_and_each_other(tmp_path, one_device):
    chief, other = (run.wait() for run in start_workers(tmp_path, SGD, [{}, {}]))
    chief.assert_close_to(one_device)
    assert chief.result["rank_weights_sha256"] == [chief.result["weights_sha256"]] * 2
    assert not other.folder.exists()


def _rank_one_leaves_at_once():
    """Rank 1's sockets close while rank 0 is in the last exchange, as can happen on a busy machine."""
    from trainer import training

    if json.loads(os.environ["TF_CONFIG"])["task"]["index"] == 1:
        training.suppress = lambda *_: os._exit(0)


@pytest.mark.chaos
def test_a_finished_run_succeeds_when_a_rank_leaves_first(tmp_path, one_device):
    chief, _ = (run.wait() for run in start_workers(tmp_path, SGD, [{}, {}], _rank_one_leaves_at_once))
    chief.assert_close_to(one_device)


@pytest.mark.chaos
def test_sigterm_on_one_rank_saves_all_and_another_replica_count_resumes(tmp_path, one_device):
    stopped = start_workers(tmp_path, [*SGD, "--steps-per-call=1"], [{}, signalled("SIGTERM", 5)])
    chief, _ = (run.wait(143) for run in stopped)
    resumed = train(chief.folder, [*SGD, "--logical-devices=3"])
    assert resumed.result["resumed_from_step"] == 5
    resumed.assert_close_to(one_device)


@pytest.mark.parametrize(
    ("env", "flags", "message"),
    [
        ({"TRAINRIG_WORLD_SIZE": "2"}, [], "neither TF_CONFIG nor mpirun links them"),
        ({"OMPI_COMM_WORLD_SIZE": "2"}, ["--layout=one"], "would leave the 2 ranks training apart"),
        ({"OMPI_COMM_WORLD_SIZE": "2"}, ["--logical-devices=2"], "uses one CPU device a rank"),
        ({"TF_CONFIG": '{"cluster": {}}'}, [], "does not place this process in a cluster"),
    ],
)
def test_a_layout_that_contradicts_the_launcher_is_refused(tmp_path, env, flags, message):
    assert message in train(tmp_path / "out", [*job(), *flags], env, code=2).log


def _two_devices_a_worker():
    """Stands in for hosts with two GPUs: by itself, the strategy takes only one CPU device."""
    import tensorflow as tf
    from tensorflow.python.distribute.collective_all_reduce_strategy import CollectiveAllReduceExtended

    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    CollectiveAllReduceExtended._initialize_local_devices = lambda _, resolver, worker: (
        (f"{worker}/device:CPU:0", f"{worker}/device:CPU:1"),
        "CPU",
    )


@pytest.mark.system
def test_two_workers_with_two_devices_each_match_one_device(tmp_path, one_device):
    chief, _ = (run.wait() for run in start_workers(tmp_path, SGD, [{}, {}], _two_devices_a_worker))
    assert chief.result["replicas"] == 4
    chief.assert_close_to(one_device)


@pytest.mark.system
def test_workers_resume_exactly_from_rank_zeros_checkpoint(tmp_path):
    arguments = job("stateful", "stream", "--checkpoint-steps=8")
    whole, _ = (run.wait() for run in start_workers(tmp_path, arguments, [{}, {}], _two_devices_a_worker))
    expected = whole.result["weights_sha256"]
    (whole.folder / "checkpoints/step-00000022.npz").unlink()
    resumed, _ = (run.wait() for run in start_workers(tmp_path, arguments, [{}, {}], _two_devices_a_worker))
    assert (resumed.result["resumed_from_step"], resumed.result["replicas"]) == (16, 4)
    assert resumed.result["rank_weights_sha256"] == [expected] * 2


@pytest.mark.system
@pytest.mark.parametrize("fate", ["SIGKILL", "SIGSTOP"])
@pytest.mark.parametrize("victim", [0, 1])
def test_a_dead_or_frozen_rank_ends_the_other(tmp_path, fate, victim):
    envs = [signalled(fate, 5) if rank == victim else {} for rank in range(2)]
    runs = start_workers(tmp_path, [*SGD, "--peer-timeout=20"], envs)
    try:
        survivor = runs[1 - victim].wait(1)
        assert "lost contact with another rank" in survivor.log
    finally:
        runs[victim].process.kill()


def _train_on_remote_hosts(ports, arguments):
    import tensorflow as tf

    from trainer import options, speed, training
    from trainer.layouts.strategies import RemoteHostsLayout

    cluster = tf.train.ClusterSpec({"worker": [f"127.0.0.1:{port}" for port in ports]})
    servers = [tf.distribute.Server(cluster, "worker", task) for task in range(len(ports))]
    tf.config.experimental_connect_to_cluster(cluster)
    devices = [f"/job:worker/replica:0/task:{task}/device:CPU:0" for task in range(len(servers))]
    # TPUStrategy needs a TPU. This gives MirroredStrategy the same shape: an input pipeline on each host.
    strategy = tf.distribute.MirroredStrategy(devices[:1], tf.distribute.ReductionToOneDevice())
    strategy.extended._initialize_multi_worker(devices)
    training.choose = lambda _: RemoteHostsLayout("slice", "CPU", strategy)
    return training.train(options.parse(arguments), speed.Speed())


@pytest.mark.system
@pytest.mark.parametrize("data", ["arrays", "in_order"])
def test_one_process_driving_two_hosts_as_on_a_tpu_slice_matches_one_device(tmp_path, data):
    arguments = job("plain", data, "--optimizer=sgd", "--learning-rate=0.2")
    alone = train(tmp_path / "alone", arguments)
    assert (
        with_tensorflow(_train_on_remote_hosts, choose_ports(2), [*arguments, f"--output={tmp_path}/out"])
        == 0
    )
    Output(tmp_path / "out").assert_close_to(alone)
