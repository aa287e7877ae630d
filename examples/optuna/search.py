"""Usage: python search.py [INVENTORY]"""

import queue
import sys

import optuna

import trainrig

TRIALS = 8
COMMAND = "python train.py --lr {lr} --batch {batch}"


def objective(trial: optuna.Trial) -> float:
    trial.suggest_float("lr", 1e-3, 1, log=True)
    trial.suggest_categorical("batch", [8, 32, 128])
    host, devices = place = free.get()
    try:
        run = cluster.train(COMMAND, params=trial.params, hosts=[host], devices=devices, queue=True)
    finally:
        free.put(place)
    if run.status != "succeeded":
        raise optuna.TrialPruned(f"run {run.id} is {run.status}")
    return run.metrics["val_loss"]


def ask(question: str) -> bool:
    return input(f"{question} [y/N] ").lower() == "y"


inventory = sys.argv[1] if len(sys.argv) > 1 else "inventories/local.yaml"
with trainrig.up(inventory, project=".", ask=ask, verbose=True) as cluster:
    free: queue.SimpleQueue[tuple[str, int | None]] = queue.SimpleQueue()
    for machine in cluster.status()["hosts"]:
        for devices in [1] * len(machine["gpus"]) or [None]:
            free.put((machine["name"], devices))
    study = optuna.create_study(direction="minimize")
    study.optimize(objective, n_trials=TRIALS, n_jobs=free.qsize())
print(f"Best: {study.best_params}, with a loss of {study.best_value:.4f}")
