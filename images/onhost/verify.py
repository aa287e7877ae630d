"""Usage: cpu|gpu|tpu COUNT MARKER. Fails unless TensorFlow computes a training step on that many devices.

MARKER exists while XLA is being tried. If it is left behind, XLA failed or crashed but the rest works.
"""

from __future__ import annotations

import gc
import os
import re
import sys
from importlib import metadata
from pathlib import Path
from typing import Any, NoReturn

gc.disable()  # A paid machine waits for this check, and the import makes next to no garbage.

import tensorflow as tf  # noqa: E402

REPORTED = ("tensorflow", "keras", "nvidia-", "libtpu", "horovod", "numpy")
FULL_CARD = (
    "\nA card's memory is full. Wait for the job that holds it, or let `train --devices 1` take a free card."
)


def fail(reason: str) -> NoReturn:
    packages = (package for package in metadata.distributions() if package.read_text("INSTALLER") != "alias")
    found = sorted(f"{package.name} {package.version}" for package in packages)
    versions = ", ".join(line for line in found if line.lower().startswith(REPORTED))
    sys.exit(f"Found Python {sys.version.split()[0]}, {versions}.\n{reason}")


def connect(kind: str, count: int) -> Any:
    """A strategy over every device of the kind."""
    if kind == "tpu":
        resolver = tf.distribute.cluster_resolver.TPUClusterResolver(tpu=os.environ["TPU_NAME"])
        tf.config.experimental_connect_to_cluster(resolver)
        tf.tpu.experimental.initialize_tpu_system(resolver)
    elif kind == "gpu":
        for gpu in tf.config.list_physical_devices("GPU"):
            tf.config.experimental.set_memory_growth(gpu, True)
    else:  # Two halves of the CPU give the allreduce something to cross.
        halves = [tf.config.LogicalDeviceConfiguration()] * 2
        tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], halves)
    devices = [device.name for device in tf.config.list_logical_devices(kind.upper())]
    if len(devices) < count:
        fail(f"TensorFlow sees {len(devices)} of this machine's {count} {kind.upper()} devices.")
    return tf.distribute.TPUStrategy(resolver) if kind == "tpu" else tf.distribute.MirroredStrategy(devices)


def loss_and_gradient(number: Any, kernel: Any, matrix: Any) -> tuple[Any, Any]:
    """A convolution and a matrix product, forward and backward: cuDNN and cuBLAS on a GPU."""
    # The cosine is 1. Like a softmax or an optimizer, it brings in CUDA's maths library.
    images = tf.fill([2, 8, 8, 4], number * tf.cos(matrix[0, 0] - 1))
    with tf.GradientTape() as tape:
        tape.watch([images, kernel, matrix])
        features = tf.nn.conv2d(images, kernel, strides=1, padding="VALID")
        loss = tf.reduce_mean(tf.matmul(tf.reshape(features, [-1, 8]), matrix))
    gradients = tape.gradient(loss, [images, kernel, matrix])
    return loss, tf.add_n([tf.reduce_sum(gradient) for gradient in gradients])


def expected(number: float) -> tuple[float, float]:
    """With weights of 1, each output adds up 3 x 3 x 4 x 8 inputs. The loss is linear in all three arrays."""
    terms = 3 * 3 * 4 * 8
    return terms * number, terms + 2 * terms * number


def run_step(strategy: Any, *, xla: bool) -> str | None:
    """Returns what was wrong with the results, if anything. As in training, XLA leaves the allreduce out."""
    compute = tf.function(loss_and_gradient, autograph=False, jit_compile=True) if xla else loss_and_gradient

    def on_replica(number: Any, kernel: Any, matrix: Any) -> Any:
        loss, gradient = compute(number, kernel, matrix)
        return tf.stack([loss, gradient, tf.distribute.get_replica_context().all_reduce("SUM", gradient)])

    # Each device gets its own input, so that a missing or doubled one changes the sum.
    numbers = strategy.experimental_distribute_values_from_function(
        lambda context: tf.constant(context.replica_id_in_sync_group + 1.0)
    )
    # The weights are arguments, so that no compiler can fold them away.
    step = tf.function(lambda *arguments: strategy.run(on_replica, arguments), autograph=False)
    results = strategy.experimental_local_results(step(numbers, tf.ones([3, 3, 4, 8]), tf.ones([8, 16])))
    answers = [expected(index + 1.0) for index in range(strategy.num_replicas_in_sync)]
    for index, result in enumerate(results):
        found, right = result.numpy().tolist(), [*answers[index], sum(gradient for _, gradient in answers)]
        # A TPU multiplies in bfloat16.
        if not all(abs(value / wanted - 1) < 0.02 for value, wanted in zip(found, right, strict=True)):
            return f"Device {index} computed {found} as loss, gradient and allreduce, not {right}."
    return None


def main(kind: str, count: int, marker: Path) -> None:
    try:
        strategy = connect(kind, count)
        wrong = run_step(strategy, xla=False)
    except (tf.errors.OpError, RuntimeError, ValueError) as error:
        full = kind == "gpu" and re.search("out.of.memory|OOM|ALLOC_FAILED", str(error), re.IGNORECASE)
        fail(f"TensorFlow cannot compute on the {kind.upper()}: {error}{FULL_CARD if full else ''}")
    if wrong:
        fail(wrong)
    if kind != "tpu":  # a TPU has compiled it already
        marker.touch()
        try:
            wrong = run_step(strategy, xla=True)
        except tf.errors.OpError as error:
            cause = re.sub(r"\{\{function_node.*?\}\}", "", error.message)
            print(f":: XLA failed: {' '.join(cause.split())[:300]}")
            sys.exit(1)
        marker.unlink()
        if wrong:
            fail(f"Under XLA: {wrong} Choose another release with stack.tensorflow.")
    where = "the CPU" if kind == "cpu" else f"{strategy.num_replicas_in_sync} {kind.upper()} devices"
    print(
        f":: TensorFlow {tf.__version__} ran a convolution, a matrix product, their gradients "
        f"and an allreduce on {where}"
    )


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))
