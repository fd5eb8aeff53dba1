"""Steps, epochs, validation and early stopping, which can be taken up again after any step."""

import math
import time
from collections.abc import Iterator
from typing import NamedTuple

from pydantic import BaseModel
from torch import Tensor

from bronx_gnn.config.schema import Settings
from bronx_gnn.errors import BadInput, JobFailed
from bronx_gnn.eval.predictive import predict
from bronx_gnn.eval.validation import validate
from bronx_gnn.runs.checkpoint import Checkpoint
from bronx_gnn.train.trainer import Trainer, under


class Diverged(JobFailed):
    pass


class Epoch(NamedTuple):
    number: int
    """Counted from 1."""
    metrics: dict[str, float]
    validated: bool
    is_best: bool
    """Whether the network now holds the best weights so far. With no validation nodes, those are the latest."""


class Progress(BaseModel):
    """How far training has come. All workers see the same sums, so they hold the same and stop at the same step."""

    steps: int = 0
    epochs: int = 0
    """Those that are complete."""
    validated_epoch: int = 0
    best_epoch: int = 0
    best_score: float = -math.inf
    train_metrics: dict[str, float] = {}
    """Of the last complete epoch."""
    steps_per_epoch: int
    terms: list[tuple[float, float, float]] = []
    """The loss, log likelihood and KL of each step of the epoch under way."""
    seconds: float = 0.0
    """What those steps took."""


class Loop:
    def __init__(self, trainer: Trainer, settings: Settings) -> None:
        self.trainer = trainer
        self._settings = settings
        self.progress = Progress(steps_per_epoch=trainer.feed.steps_per_epoch)
        self.best_weights: dict[str, Tensor] = {}

    @property
    def finished(self) -> bool:
        train = self._settings.train
        progress = self.progress
        return progress.epochs >= train.epochs or 0 < train.patience <= progress.validated_epoch - progress.best_epoch

    def steps(self) -> Iterator[Epoch | None]:
        """Train, and yield after each step: the epoch, if the step has ended one."""
        progress = self.progress
        while not self.finished:
            started = time.perf_counter()
            number = progress.epochs * progress.steps_per_epoch + len(progress.terms)
            loss, log_likelihood, kl = map(float, self.trainer.step(number))
            if not math.isfinite(loss):
                raise Diverged(
                    f"Training diverged in epoch {progress.epochs + 1}: the loss or the weights are no longer finite. "
                    "Lower train.learning_rate, or check data.scaling."
                )
            progress.steps += 1
            progress.terms.append((loss, log_likelihood, kl))
            progress.seconds += time.perf_counter() - started
            yield self._end_epoch() if len(progress.terms) == progress.steps_per_epoch else None

    def state_dict(self) -> Checkpoint:
        best = {f"best.{name}": tensor for name, tensor in self.best_weights.items()}
        return Checkpoint(self.trainer.state_dict() | best, self.progress.model_dump())

    def load_state_dict(self, state: Checkpoint) -> None:
        self.trainer.load_state_dict(state.tensors)
        self.best_weights = under("best.", state.tensors)
        self.progress = Progress.model_validate(state.facts)
        steps = self.trainer.feed.steps_per_epoch
        if self.progress.steps_per_epoch != steps:
            # The parts are dealt another way now, so the epoch under way starts again.
            self.progress = self.progress.model_copy(update={"steps_per_epoch": steps, "terms": [], "seconds": 0.0})

    def _end_epoch(self) -> Epoch:
        progress = self.progress
        train = self._settings.train
        loss, log_likelihood, kl = map(sum, zip(*progress.terms, strict=True))
        progress.train_metrics = {
            "train/loss": loss,
            "train/elbo": log_likelihood - kl,
            "train/kl": kl,
            "train/log_likelihood": log_likelihood,
        }
        metrics = progress.train_metrics | {"speed/step_seconds": progress.seconds / progress.steps_per_epoch}
        number = progress.epochs + 1
        progress.epochs = number
        progress.terms = []
        progress.seconds = 0.0
        if number % self._settings.eval.every and number < train.epochs:
            return Epoch(number, metrics, validated=False, is_best=False)

        metrics |= self._validate()
        if train.monitor not in metrics and math.isfinite(metrics.get("val/nll", math.nan)):
            raise BadInput(
                f"train.monitor={train.monitor} is undefined on these validation nodes, whose labels are all alike. "
                "Label more of them, or set train.monitor=val/nll."
            )
        score = metrics.get(train.monitor, number)
        if train.monitor in metrics and self.trainer.task.monitors[train.monitor] == "minimize":
            score = -score
        progress.validated_epoch = number
        if score > progress.best_score or not self.best_weights:
            progress.best_score = max(-math.inf, score)
            progress.best_epoch = number
            self.best_weights = {name: tensor.clone() for name, tensor in self.trainer.averaged.state_dict().items()}
        return Epoch(number, metrics, validated=True, is_best=progress.best_epoch == number)

    def _validate(self) -> dict[str, float]:
        trainer = self.trainer
        seed = self._settings.seed
        samples = self._settings.eval.validation_samples
        pieces = (
            (predict(trainer.averaged, trainer.task, graph, trainer.validation.halo, seed, samples), graph.examples)
            for graph in trainer.validation.validation_graphs()
        )
        trainer.averaged.eval()
        metrics = validate(trainer.task, pieces, trainer.world)
        trainer.averaged.train()
        return metrics
