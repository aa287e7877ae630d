"""Release 3800dd5 wrote `keras-fit/` from this script, with STOP=1. Its names depend on this text."""

import json
import os
import signal

import keras
import numpy as np

if not os.environ.get("UNSEEDED"):
    keras.utils.set_random_seed(0)
x = np.linspace(0, 1, 48, dtype="float32").reshape(24, 2)
model = keras.Sequential([keras.Input([2]), keras.layers.Dense(1)])
stages = []


def stop(batch, logs):
    if os.environ.get("STOP") and stages and int(model.optimizer.iterations) == 6:
        os.kill(os.getpid(), signal.SIGTERM)


for rate in (0.1, 0.01):
    model.compile(keras.optimizers.Adam(rate), "mse")
    plateau = keras.callbacks.ReduceLROnPlateau("loss", patience=1, min_delta=9)
    callbacks = [plateau, keras.callbacks.LambdaCallback(on_train_batch_end=stop)]
    stages.append(model.fit(x, x[:, 0], 6, 3, 0, callbacks, shuffle=False).history)
with open("stages-0.json", "w") as file:
    json.dump(stages, file)
