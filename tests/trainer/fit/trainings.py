"""Trainings that differ in one thing each, and the aspect in which each must be found to differ."""

import inspect
import queue
import time

import keras
import numpy as np
import tensorflow as tf

from trainer.fit.describe import Unknown
from trainer.fit.identity import describe_training

layers, callbacks, Dataset = keras.layers, keras.callbacks, tf.data.Dataset
X, Y = np.arange(40.0).reshape(10, 4), np.arange(10.0)


class Scaled(keras.Model):
    def __init__(self, scale):
        super().__init__()
        self._scale, self.dense = scale, layers.Dense(1)

    def call(self, x):
        return self.dense(x) * self._scale


class Rows(keras.utils.PyDataset):
    def __init__(self, rows):
        super().__init__()
        self.rows = rows

    def __getitem__(self, index):
        raise AssertionError("The data was read.")


def batches(size):
    yield X[:size], Y[:size]
    raise AssertionError("The data was read.")


def facts(model=None, layer=None, optimizer="adam", loss="mse", metrics=None, **arguments):
    model = model or keras.Sequential([keras.Input([4]), layer or layers.Dense(2), layers.Dense(1)])
    model.compile(optimizer, loss, metrics=metrics)
    bound = inspect.signature(model.fit).bind(**{"x": X, "y": Y, "callbacks": []} | arguments)
    bound.apply_defaults()
    return describe_training(model, dict(bound.arguments)).facts


def wired(skip):
    first = layers.Dense(4)(inputs := keras.Input([4]))
    second = layers.Dense(4)(first)
    return keras.Model(inputs, layers.Add()([second, inputs if skip else first]))


def loaded(value):
    (layer := layers.Dense(2)).build([None, 4])
    layer.kernel.assign(np.full((4, 2), value))
    return layer


def on(data):
    return facts(x=data, y=None)


def rows():
    return Dataset.from_tensor_slices((X, Y))


def looked_up(word):
    words = layers.StringLookup(vocabulary=["a", word])
    return Dataset.from_tensor_slices(["a"]).map(words)


def from_file(folder, text):
    (folder / "rows.txt").write_text(text)
    return tf.data.TextLineDataset(str(folder / "rows.txt"))


def cosine(steps):
    return keras.optimizers.SGD(keras.optimizers.schedules.CosineDecay(0.1, steps))


def changes(folder):
    """Each takes 1 or 2."""
    return {
        "model": [
            lambda n: facts(layer=layers.Dense(2, kernel_regularizer=keras.regularizers.L2(n))),
            lambda n: facts(layer=layers.Dense(2, [None, "relu", "tanh"][n])),
            lambda n: facts(layer=layers.Dense(2, trainable=n == 1)),
            lambda n: facts(layer=layers.Dropout(n / 10)),
            lambda n: facts(layer=layers.Lambda(lambda x: x * n)),
            lambda n: facts(wired(n == 1)),
            lambda n: facts(Scaled(n)),
        ],
        "starting weights": [lambda n: facts(layer=loaded(n))],
        "compilation": [
            lambda n: facts(optimizer=keras.optimizers.Adam(n / 10)),
            lambda n: facts(optimizer=keras.optimizers.SGD(momentum=n / 10)),
            lambda n: facts(optimizer=cosine(n)),
            lambda n: facts(loss=keras.losses.Huber(n / 2)),
            lambda n: facts(loss=lambda true, predicted: n * (true - predicted)),
            lambda n: facts(metrics=[keras.metrics.TopKCategoricalAccuracy(n)]),
        ],
        "arguments": [lambda n: facts(batch_size=n), lambda n: facts(class_weight={0: n})],
        "callbacks": [
            lambda n: facts(callbacks=[callbacks.EarlyStopping(patience=n)]),
            lambda n: facts(callbacks=[callbacks.LearningRateScheduler(lambda _, rate: rate / n)]),
        ],
        "data": [
            lambda n: facts(y=Y * n),
            lambda n: facts(x=tf.constant(X * n)),
            lambda n: facts(sample_weight=Y + n),
            lambda n: facts(x=np.roll(X, n, 0), y=np.roll(Y, n), validation_split=0.2),
            lambda n: on(rows().batch(n)),
            lambda n: on(Dataset.from_tensor_slices((X, Y * n))),
            lambda n: on(rows().map(lambda x, y: tf.cond(y > 1, lambda: x * n, lambda: x))),
            lambda n: on(rows().map(lambda x, y: tf.numpy_function(lambda v: v * n, [x], x.dtype))),
            lambda n: on(rows().shuffle(10, seed=n).take(5)),
            lambda n: on(Dataset.from_generator(lambda: batches(n), output_types=("float32", "float32"))),
            lambda n: on(looked_up("b" * n)),
            lambda n: on(from_file(folder, str(n))),
            lambda n: on(Rows(X[n:])),
            lambda n: on(batches(n)),
            lambda n: on(zip(batches(1), batches(n), strict=True)),
        ],
        "validation data": [lambda n: facts(validation_data=(X, Y * n))],
        "": [
            lambda n: facts(x=np.roll(X, n, 0), y=np.roll(Y, n)),
            lambda n: facts(verbose=n),
            lambda n: facts(callbacks=[callbacks.TensorBoard(f"logs/{time.time()}")]),
            lambda n: on(rows().shuffle(10, seed=n).prefetch(n)),
        ],
    }


def differences(folder):
    found, expected = {}, {}
    for aspect, trainings in changes(folder).items():
        for training in trainings:
            line = inspect.getsource(training).strip()
            one, again, two = training(1), training(1), training(2)
            found[line] = one == again, "".join(name for name in one if one[name] != two[name])
            expected[line] = True, aspect
    for name, data in {"queue": Rows(queue.Queue()), "split": rows().shuffle(10).take(5)}.items():
        try:
            found[name] = on(data)
        except Unknown:
            found[name] = "unknown"
        expected[name] = "unknown"
    source = batches(1)
    on(source)
    return found | {"generator": len(next(source)[0])}, expected | {"generator": 1}
