"""Searches with Optuna and KerasTuner, in one process each."""

import os

import keras
import keras_tuner
import optuna

from tests.trainer.fit.harness import Stop, X, Y, fit, main, small


def optuna_study():
    class Report(keras.callbacks.Callback):
        def __init__(self, trial):
            super().__init__()
            self.trial = trial

        def on_epoch_end(self, epoch, logs):
            self.trial.report(logs["loss"], epoch)

    def objective(trial):
        model = small(kernel_regularizer=keras.regularizers.L2(trial.suggest_float("l2", 1e-5, 5, log=True)))
        best = keras.callbacks.ModelCheckpoint("best.weights.h5", "loss", 0, True, True)
        fit(model, X, Y, batch_size=8, callbacks=[Report(trial), best])
        model.load_weights("best.weights.h5")
        return model.evaluate(X, Y, verbose=0)

    sampler = optuna.samplers.RandomSampler(seed=int(seed)) if (seed := os.environ.get("SAMPLER")) else None
    study = optuna.create_study(sampler=sampler)
    study.optimize(objective, n_trials=2)
    return [[trial.params, trial.value, trial.intermediate_values] for trial in study.trials]


def stored_optuna_study():
    def objective(trial):
        model = small(keras.optimizers.SGD(trial.suggest_float("rate", 0.001, 0.1)))
        return fit(model, X, Y, batch_size=16, epochs=1)["history"]["loss"][-1]

    study = optuna.create_study(study_name="rates", storage="sqlite:///study.db", load_if_exists=True)
    done = [optuna.trial.TrialState.COMPLETE]
    study.optimize(objective, n_trials=2 - len(study.get_trials(states=done)))
    return [trial.params["rate"] for trial in study.get_trials(states=done)]


def _tuned(kind, **settings):
    def build(choices):
        return small(kernel_regularizer=keras.regularizers.L2(choices.Float("l2", 1e-5, 5, sampling="log")))

    tuner = kind(build, "val_loss", project_name=os.environ["CASE"], **settings)
    tuner.search(X, Y, batch_size=12, epochs=2, validation_split=0.25, callbacks=[Stop()], verbose=0)
    best = tuner.get_best_models()[0].evaluate(X[36:], Y[36:], verbose=0)
    return [best, [[trial.hyperparameters.values, trial.score] for trial in tuner.oracle.get_best_trials(9)]]


def tuner_that_starts_over():
    return _tuned(keras_tuner.RandomSearch, max_trials=2, overwrite=True)


def tuner_that_reloads():
    return _tuned(keras_tuner.RandomSearch, max_trials=3)


def hyperband():
    return _tuned(keras_tuner.Hyperband, max_epochs=3, factor=3)


main(globals())
