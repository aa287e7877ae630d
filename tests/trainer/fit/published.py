"""Trainings in the styles of Keras's published examples, on made-up data."""

from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from tests.trainer.fit.harness import X, Y, fit, layers, main, small

PIXELS = np.random.default_rng(0).integers(0, 256, (40, 8, 8, 3), np.uint8)


def images_from_folders():
    for number, image in enumerate(PIXELS):
        (folder := Path(f"images/{number % 2}")).mkdir(parents=True, exist_ok=True)
        keras.utils.save_img(folder / f"{number}.png", image)
    train, held_out = keras.utils.image_dataset_from_directory(
        "images", validation_split=0.2, subset="both", seed=1337, image_size=(8, 8), batch_size=8
    )
    augment = [layers.RandomFlip("horizontal"), layers.RandomRotation(0.1), layers.Rescaling(1 / 255)]
    body = [layers.SeparableConv2D(2, 3), layers.BatchNormalization(), layers.GlobalAveragePooling2D()]
    model = keras.Sequential([keras.Input([8, 8, 3]), *augment, *body, layers.Dropout(0.2), layers.Dense(1)])
    model.compile("adam", keras.losses.BinaryCrossentropy(from_logits=True), metrics=["binary_accuracy"])
    saver = keras.callbacks.ModelCheckpoint("save_at_{epoch}.keras")
    return fit(model, train.prefetch(tf.data.AUTOTUNE), validation_data=held_out, callbacks=[saver])


def text_from_folders():
    for number in range(40):
        (folder := Path(f"texts/{number % 2}")).mkdir(parents=True, exist_ok=True)
        (folder / f"{number}.txt").write_text(f"Mark{number % 2} film<br />of year{number % 7}")

    def clean(text):
        return tf.strings.regex_replace(tf.strings.lower(text), "<br />", " ")

    texts = keras.utils.text_dataset_from_directory("texts", batch_size=8)
    words = layers.TextVectorization(20, clean, output_sequence_length=6)
    words.adapt(texts.map(lambda text, _: text))
    model = keras.Sequential([layers.Embedding(20, 4), layers.Bidirectional(layers.GRU(2)), layers.Dense(1)])
    model.compile("adam", "mse")
    return fit(model, texts.map(lambda text, label: (words(text), label)).cache().prefetch(2))


def windows_of_a_time_series():
    scale = layers.Normalization()
    scale.adapt(X)
    windows = keras.utils.timeseries_dataset_from_array(X, Y, 4, batch_size=8, shuffle=True)
    model = keras.Sequential([keras.Input([4, 4]), scale, layers.LSTM(2, dropout=0.1), layers.Dense(1)])
    model.compile(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.01, 18)), "mse")
    return fit(model, windows)


def columns_by_name():
    inputs = {name: keras.Input([2], name=name) for name in "ab"}
    joined = layers.concatenate(list(inputs.values()))
    model = keras.Model(inputs, {name: layers.Dense(1, name=name)(joined) for name in "cd"})
    model.compile(keras.optimizers.SGD(use_ema=True), {"c": "mse", "d": "mae"})
    columns = {"a": X[:, :2], "b": X[:, 2:]}, {"c": Y, "d": -Y}
    return fit(model, *columns, batch_size=8, validation_split=0.25)


class Sampling(layers.Layer):
    def __init__(self):
        super().__init__()
        self.seed_generator = keras.random.SeedGenerator(1337)

    def call(self, mean):
        return mean + keras.random.normal(keras.ops.shape(mean), seed=self.seed_generator)


class Autoencoder(keras.Model):
    def __init__(self):
        super().__init__()
        self.encoder = keras.Sequential([keras.Input([4]), layers.Dense(2), Sampling()])
        self.decoder = keras.Sequential([keras.Input([2]), layers.Dense(4)])
        self.tracker = keras.metrics.Mean(name="total_loss")

    @property
    def metrics(self):
        return [self.tracker]

    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((self.decoder(self.encoder(data)) - data) ** 2)
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        self.tracker.update_state(loss)
        return {"total_loss": self.tracker.result()}


def variational_autoencoder():
    (model := Autoencoder()).compile(keras.optimizers.Adam())
    return fit(model, X, batch_size=8)


class Distiller(keras.Model):
    def __init__(self, student, teacher):
        super().__init__()
        self.student, self.teacher = student, teacher

    def call(self, x):
        return self.student(x)

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return keras.ops.mean((y_pred - y) ** 2 + (y_pred - self.teacher(x, training=False)) ** 2)


def distillation():
    first = fit(teacher := small(), X, Y, batch_size=8)
    (model := Distiller(keras.models.clone_model(teacher), teacher)).compile("adam")
    return [first, fit(model, X, Y, batch_size=8)]


main(globals())
