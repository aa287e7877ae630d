"""A training run from start to finish: set up, loop, score, write the results."""

import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from . import state, stopping
from .console import counted, say
from .errors import TrainerError
from .files import replacing, write_json
from .layouts.choose import choose
from .loop import Evaluation, Loop, Score, Stopped
from .options import Options
from .session import Session, open_session
from .speed import Speed

RESULT_FORMAT = 1


def train(options: Options, speed: Speed) -> int:
    layout = choose(options)
    stopping.exit_on_signal()  # a cluster server takes SIGTERM for itself when it starts
    session = open_session(options, speed, layout, resume=True)
    with stopping.deferred() as stop:
        loop = Loop(session, stop)
        _print_summary(session, loop)
        if layout.rank == 0 and loop.position.epoch < options.epochs:
            (options.output / "result.json").unlink(missing_ok=True)  # a shorter run's, now being extended
        try:
            loop.run()
            score = _final_score(session, loop)
        except Stopped as stopped:
            say(f"Stopped at step {loop.position.step} and saved. The same command resumes.")
            _final_barrier(session)
            return 128 + stopped.signal_number
        hashes = [digest.hex() for digest in layout.gather(state.weights_sha256(session.network.model))]
        if len(set(hashes)) > 1:
            say("warning: The ranks ended with different weights; rank 0's are saved.")
        if layout.rank == 0:
            _save_model(session.network.model, options.output / "model.keras")
            write_json(options.output / "result.json", _result(session, loop, score, hashes))
        _final_barrier(session)
    figures = f"test loss {score.loss:.4f}, " if score else ""
    if score and score.accuracy is not None:
        figures = f"test accuracy {score.accuracy:.2%}, "
    say(f"Done: {figures}{loop.position.step} steps in {loop.position.seconds:.1f} s")
    return 0


def _final_barrier(session: Session) -> None:
    """Keeps each rank until all have finished their last exchange that matters.

    The first rank through a barrier may exit before another has its reply, so only a second one may fail.
    """
    session.layout.barrier()
    with suppress(tf.errors.OpError, TrainerError):
        session.layout.barrier()


def _print_summary(session: Session, loop: Loop) -> None:
    options, layout, data = session.options, session.layout, session.data
    sets = {"training": data.train, "validation": data.validation, "test": data.test}
    sizes = ", ".join(f"{part.count:,} {name}" for name, part in sets.items() if part)
    say(
        f"Data: {options.data}, {sizes} examples{', divided by 255' if session.network.scales_pixels else ''}"
    )
    say(
        f"Model: {options.model}, {counted(session.network.model.count_params(), 'weight')}, "
        f"{session.objective.name}, {session.run['optimizer']}"
    )
    say(
        f"Layout: {layout.name}, {counted(layout.replicas, layout.device + ' replica')} in "
        f"{counted(layout.world, 'rank')}, global batch {session.geometry.batch}"
    )
    say(f"Speed: {' '.join(session.speed.flags())}")
    if session.start.step:
        say(f"Resuming from step {session.start.step} of {loop.total_steps}")


def _final_score(session: Session, loop: Loop) -> Score | None:
    if session.data.validation and session.data.test:
        return Evaluation(loop, session, session.data.test).run()
    last = loop.position.history[-1]
    return (
        Score(last["val_loss"], last["val_accuracy"], last["val_examples"]) if last["val_examples"] else None
    )


def _save_model(model: Any, path: Path) -> None:
    # Keras insists on the name ending in .keras, so it cannot write the partial file itself.
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder, path.name)
        model.save(scratch)
        with scratch.open("rb") as source, replacing(path) as file:
            shutil.copyfileobj(source, file)


def _result(session: Session, loop: Loop, score: Score | None, hashes: list[str]) -> dict[str, Any]:
    options, layout = session.options, session.layout
    return {
        "format": RESULT_FORMAT,
        "model": options.model,
        "data": options.data,
        "seed": options.seed,
        "epochs": loop.position.epoch,
        "batch_size": session.geometry.batch,
        "test_accuracy": score and score.accuracy,
        "test_loss": score and score.loss,
        "test_examples": score and score.examples,
        "train_seconds": round(loop.position.seconds, 3),
        "steps": loop.position.step,
        "resumed_from_step": session.start.step or None,
        "weights_sha256": hashes[0],
        "rank_weights_sha256": hashes,
        "layout": layout.name,
        "replicas": layout.replicas,
        "devices": [
            f"rank {rank} {device[device.rindex('device:') + 7 :]}" if layout.world > 1 else device
            for rank in range(layout.world)
            for device in layout.devices
        ],
        "speed": session.speed.chosen(),
        "input_scale": 1 / 255 if session.network.scales_pixels else 1,
        "class_names": session.data.class_names,
        "versions": {"tensorflow": tf.__version__, "keras": keras.__version__},
    }
