"""The training loop, the same for every layout."""

import copy
import math
import time
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from . import checkpoints, state
from .batches import Geometry
from .data.sets import Array, Examples
from .errors import InputError, TrainerError
from .files import show_life
from .pacing import Pace
from .profiling import ProfileWindow, steps_to_trace
from .reporting import Reporter
from .session import Session
from .stopping import StopRequest


class Stopped(Exception):
    """All ranks have agreed to stop at this step."""

    def __init__(self, signal_number: int) -> None:
        self.signal_number = signal_number


@dataclass(frozen=True)
class Score:
    loss: float
    accuracy: float | None
    examples: int


class Loop:
    def __init__(self, session: Session, stop: StopRequest) -> None:
        self._session, self._stop = session, stop
        self._layout, self._options, self._geometry = session.layout, session.options, session.geometry
        self.position = position = copy.deepcopy(session.start)
        count, epochs = session.data.train.count, self._options.epochs
        ahead = self._geometry.steps(count - position.offset) + (
            (epochs - position.epoch - 1) * self._geometry.steps(count)
        )
        self.total_steps = position.step + (ahead if position.epoch < epochs else 0)
        self._feed = session.feed(session.data.train)
        self._train = session.steps.training_call(self._feed, self._geometry.batch)
        self._train_one = session.steps.training_call(self._feed, self._geometry.batch, looped=False)
        self._pace = Pace(session.speed.steps_per_call or 1)
        validation = session.data.validation or session.data.test
        self._validation = Evaluation(self, session, validation) if validation else None
        self._saved_at = time.monotonic()
        self._saved = (position.step, position.epoch)
        chief, output = self._layout.rank == 0, self._options.output
        self._reporter = Reporter(output, position, epochs, self.total_steps) if chief else None
        traced = steps_to_trace(
            range(position.step, self.total_steps),
            self._options.profile_steps,
            epoch_steps=self._geometry.steps(count),
            buffered_steps=self._geometry.steps(self._feed.buffer),
        )
        self._profile = ProfileWindow(output, traced, capture=chief) if self._options.profile else None

    def run(self) -> None:
        """Train to the last epoch, or raise `Stopped`. Either way the work is in a checkpoint."""
        try:
            while self.position.epoch < self._options.epochs:
                self._train_epoch()
                self._finish_epoch()
            self._save()
        except Stopped:
            self._save()
            raise
        except tf.errors.OutOfRangeError as error:
            raise InputError(
                f"{self._options.data} ran out of examples in epoch {self.position.epoch + 1}. A dataset "
                "must yield as many on every pass as it did when counted, or as --examples says."
            ) from error
        finally:
            if self._profile:
                self._profile.close()
            if self._reporter:
                self._reporter.close(self.position)

    def agree(self, sums: Array, pace: Pace, steps_run: int) -> tuple[Array, bool, int]:
        """One allreduce after each call keeps the ranks synchronised.

        Returns the job's sums, whether a checkpoint is due, and the signal that any rank has received.
        """
        due = time.monotonic() - self._saved_at >= self._options.checkpoint_seconds
        decisions = [pace.proposal(steps_run), due] if self._layout.rank == 0 else [0, 0]
        signal_number = self._stop.signal_number
        total = self._layout.sum_ranks(
            np.array([*sums, *decisions, signal_number, bool(signal_number)], float)
        )
        pace.steps = int(total[3])
        return total[:3], bool(total[4]), round(total[5] / total[6]) if total[6] else 0

    def _train_epoch(self) -> None:
        position, count = self.position, self._feed.count
        if (
            position.offset >= count
        ):  # stopped during validation; an extra pass would advance a stream's shuffle
            return
        source = self._feed.start(position.epoch, position.offset)
        every = self._options.checkpoint_steps
        while position.offset < count:
            steps = min(self._pace.steps, self._geometry.steps(count - position.offset))
            steps = min(steps, every - position.step % every) if every else steps
            self._pace.begin()
            if self._profile and self._profile.covers(position.step):
                steps = 1
                with self._profile.around(position.step):
                    own = self._train_one(source, position.offset, position.step, steps)
            else:
                own = self._train(source, position.offset, position.step, steps)
            sums, save_due, signal_number = self.agree(own, self._pace, steps)
            if not math.isfinite(sums[0]):
                raise self._diverged(f"The loss became {sums[0]} by", position.step + steps, "loss", sums[0])
            position.step += steps
            position.offset = min(count, position.offset + steps * self._geometry.batch)
            position.sums = (sums + position.sums).tolist()
            if self._reporter:
                self._reporter.steps_done(position, sums[0], sums[2])
            if signal_number:
                raise Stopped(signal_number)
            if save_due or (every and position.step % every == 0):
                self._save()

    def _finish_epoch(self) -> None:
        position = self.position
        trained = score_of(np.array(position.sums), self._session)
        if self._validation and self._reporter:
            self._reporter.validation_begins(position)
        validated = self._validation.run() if self._validation else None
        if validated and not math.isfinite(validated.loss):
            raise self._diverged(
                f"The validation loss became {validated.loss} at", position.step, "val_loss", validated.loss
            )
        row = {
            "epoch": position.epoch + 1,
            "step": position.step,
            "loss": trained.loss,
            "accuracy": trained.accuracy,
            "examples": trained.examples,
            "val_loss": validated and validated.loss,
            "val_accuracy": validated and validated.accuracy,
            "val_examples": validated and validated.examples,
            "seconds": round(
                self._update_elapsed() - sum(earlier["seconds"] for earlier in position.history), 3
            ),
        }
        position.history.append(row)
        position.epoch, position.offset, position.sums = position.epoch + 1, 0, [0.0, 0.0, 0.0]
        if self._reporter:
            self._reporter.epoch_done(row)

    def _update_elapsed(self) -> float:
        session = self._session
        self.position.seconds = session.start.seconds + time.monotonic() - session.network.built_at
        return self.position.seconds

    def _save(self) -> None:
        position = self.position
        if self._saved == (position.step, position.epoch):
            return
        # The loss is taken before the update, so the last update has not been checked yet.
        if not state.has_finite_weights(self._session.network.model):
            raise self._diverged("The weights became NaN or infinite by", position.step, "loss", math.nan)
        self._update_elapsed()
        if self._layout.rank == 0:
            checkpoints.save(self._options.output, self._session.checkpoint(position))
        # No rank may exit before the file is complete: launchers kill the rest when one does.
        self._layout.barrier()
        self._saved, self._saved_at = (position.step, position.epoch), time.monotonic()

    def _diverged(self, what: str, step: int, name: str, loss: float) -> TrainerError:
        epoch = min(self.position.epoch + 1, self._options.epochs)
        if self._reporter:
            self._reporter.diverged(epoch, step, name, float(loss))
        kept = f" The checkpoint from step {self._saved[0]} is intact." if self._saved[0] else ""
        return TrainerError(
            f"{what} step {step}, in epoch {epoch}. Lower --learning-rate, and check the data for NaN "
            f"and for labels out of range.{kept}"
        )


class Evaluation:
    """Scores one set in batches, counting each example once."""

    def __init__(self, loop: Loop, session: Session, examples: Examples) -> None:
        self._loop, self._session = loop, session
        self._geometry: Geometry = session.geometry
        self._feed = session.feed(examples, self._geometry)
        self._call = session.steps.evaluation_call(self._feed, self._geometry.batch)
        self._pace = Pace(session.speed.steps_per_call or 1)

    def run(self) -> Score:
        source, total = self._feed.start(None), np.zeros(3)
        done, needed = 0, self._geometry.steps(self._feed.count)
        while done < needed:
            steps = min(self._pace.steps, needed - done)
            self._pace.begin()
            own = self._call(source, done * self._geometry.batch, 0, steps)
            sums, _, signal_number = self._loop.agree(own, self._pace, steps)
            if signal_number:
                raise Stopped(signal_number)
            if self._session.layout.rank == 0:
                show_life(self._session.options.output)
            total += sums
            done += steps
        return score_of(total, self._session)


def score_of(sums: Array, session: Session) -> Score:
    loss, correct, examples = sums.tolist()
    return Score(loss / examples, correct / examples if session.objective.accuracy else None, round(examples))
