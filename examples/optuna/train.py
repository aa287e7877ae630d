"""Fits a line by gradient descent. It stands for any script that takes flags and logs a metric."""

import argparse
import json
import os
import random

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, required=True)
parser.add_argument("--batch", type=int, required=True)
flags = parser.parse_args()

random.seed(0)
points = [(x := random.uniform(-1, 1), 3 * x + random.gauss(0, 0.1)) for _ in range(1200)]
training, validation, slope = points[:1000], points[1000:], 0.0
with open(f"{os.environ['TRAINRIG_OUTPUT']}/metrics.jsonl", "w") as log:
    for step in range(1, 51):
        slope -= (
            flags.lr
            * sum(2 * (slope * x - y) * x for x, y in random.sample(training, flags.batch))
            / flags.batch
        )
        loss = sum((slope * x - y) ** 2 for x, y in validation) / len(validation)
        print(json.dumps({"step": step, "val_loss": loss}), file=log)
