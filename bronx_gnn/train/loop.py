"""Epochs, validation and early stopping."""

import math
import time
from collections.abc import Iterator
from typing import NamedTuple

from bronx_gnn.config.schema import Settings
from bronx_gnn.errors import JobFailed
from bronx_gnn.eval.metrics import Tally, in_split
from bronx_gnn.eval.predictive import predict
from bronx_gnn.graph.split import VAL
from bronx_gnn.train.trainer import Trainer

_LOWER_IS_BETTER = ("val/nll", "val/brier")


class Epoch(NamedTuple):
    number: int
    """Counted from 1."""
    metrics: dict[str, float]
    validated: bool
    is_best: bool
    """Whether the network now holds the best weights so far. With no validation nodes, those are the latest."""


def epochs(trainer: Trainer, settings: Settings) -> Iterator[Epoch]:
    """Train, and give each epoch as it ends. All workers see the same sums, so they all stop at the same one."""
    train = settings.train
    best_score, best_epoch = -math.inf, 0
    for number in range(1, train.epochs + 1):
        metrics = _train(trainer, number)
        if number % settings.eval.every and number < train.epochs:
            yield Epoch(number, metrics, validated=False, is_best=False)
            continue
        metrics |= _validate(trainer, settings)
        score = metrics.get(train.monitor, number)
        if train.monitor in metrics and train.monitor in _LOWER_IS_BETTER:
            score = -score
        if score > best_score:
            best_score, best_epoch = score, number
        yield Epoch(number, metrics, validated=True, is_best=best_epoch == number)
        if train.patience and number - best_epoch >= train.patience:
            return


def _train(trainer: Trainer, number: int) -> dict[str, float]:
    started = time.perf_counter()
    loss, log_likelihood, kl = map(float, trainer.epoch(number - 1))
    if not math.isfinite(loss) or not all(weight.isfinite().all() for weight in trainer.network.parameters()):
        raise JobFailed(
            f"Training diverged in epoch {number}: the loss or the weights are no longer finite. "
            "Lower train.learning_rate, or check data.scaling."
        )
    return {
        "train/loss": loss,
        "train/elbo": log_likelihood - kl,
        "train/kl": kl,
        "train/log_likelihood": log_likelihood,
        "speed/step_seconds": (time.perf_counter() - started) / trainer.feed.steps_per_epoch,
    }


def _validate(trainer: Trainer, settings: Settings) -> dict[str, float]:
    network, feed, samples = trainer.network, trainer.feed, settings.eval.validation_samples
    batches = (
        in_split(predict(network, graph, feed.halo, settings.seed, samples).probabilities, graph.nodes, VAL)
        for graph in feed.validation_graphs()
    )
    return Tally.of(batches, network.classes, trainer.world).metrics("val")
