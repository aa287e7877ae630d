"""What the scripts of small trainings share. Each takes the names of its cases as arguments.

With `STOP_NAME="fit epoch batch"`, a case gets SIGTERM at that place, and the next one runs.
Results go to NAME.json.
"""

import contextlib
import json
import os
import random
import signal
import sys
import time

import keras
import numpy as np

layers = keras.layers
X = np.random.default_rng(0).normal(size=(48, 4)).astype("float32")
Y = X.sum(axis=1, keepdims=True)


class Stop(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.began = time.perf_counter()

    def on_train_begin(self, logs=None):
        os.environ["FIT"] = str(int(os.environ["FIT"]) + 1)

    def on_epoch_begin(self, epoch, logs=None):
        self.epoch = epoch

    def on_train_batch_end(self, batch, logs=None):
        print(f"trained {os.environ['FIT']} {self.epoch} {batch}", flush=True)
        if os.environ.get(f"STOP_{os.environ['CASE']}") == f"{os.environ['FIT']} {self.epoch} {batch}":
            os.kill(os.getpid(), signal.SIGTERM)


def fit(model, *data, callbacks=(), epochs=3, **settings):
    history = model.fit(*data, epochs=epochs, callbacks=[*callbacks, Stop()], verbose=0, **settings).history
    return {"history": history, "weights": [array.tolist() for array in model.get_weights()]}


def small(optimizer="adam", **dense):
    model = keras.Sequential([keras.Input([4]), layers.Dense(3, **dense), layers.Dense(1)])
    model.compile(optimizer, "mse")
    return model


def main(cases):
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    for number, name in enumerate(sys.argv[1:]):
        os.environ.update(CASE=name, FIT="0")
        if number:  # It must not matter how far the case before it got.
            random.seed(number)
            np.random.seed(number)
        with contextlib.suppress(SystemExit), open(f"{name}.json", "w") as file:
            json.dump(cases[name](), file, default=float)
