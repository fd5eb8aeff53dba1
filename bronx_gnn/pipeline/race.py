"""A short race between shapes of the network, where no fact about the graph says which is best."""

import contextlib
from dataclasses import replace

import numpy as np

from bronx_gnn import console
from bronx_gnn.config import dotted
from bronx_gnn.config.resolve import SettingsSources
from bronx_gnn.config.schema import Settings
from bronx_gnn.distributed.world import World
from bronx_gnn.partition.read.decode import Decoder
from bronx_gnn.pipeline.assembly import build_trainer
from bronx_gnn.pipeline.plan import sizing
from bronx_gnn.pipeline.plan.defaults import defaults_for
from bronx_gnn.pipeline.plan.facts import GraphFacts
from bronx_gnn.pipeline.plan.settings import settings_for_shards
from bronx_gnn.train.loop import Diverged, Loop

_SHARE_OF_EPOCHS = 1 / 6
_FEWEST_EPOCHS = 30
_LEAD = 0.02
"""The share of the first shape's score by which another must beat it. Chance and rounding then seldom decide."""


def race(decoder: Decoder, choices: SettingsSources, world: World, *, may_import: bool) -> tuple[Decoder, str | None]:
    """Give the decoder with the winning shape's settings, and its name if there was a race. A collective call."""
    manifest = decoder.shards.manifest
    defaults = defaults_for(choices, manifest.name, GraphFacts.of_shards(manifest))
    shapes = [shape for default in defaults for shape in default.rivals]
    epochs = round(_SHARE_OF_EPOCHS * decoder.settings.train.epochs)
    if not shapes or epochs < _FEWEST_EPOCHS or not manifest.splits["val"]:
        return decoder, None
    settled = {"model.evidence": decoder.settings.model.evidence}
    entrants = [dotted.changed(settings_for_shards(choices, manifest, winner=shape), settled) for shape in shapes]
    scores = np.array([_score(decoder, settings, epochs, world, may_import) for settings in entrants])
    if world.leads:
        sign = 1 if decoder.task.monitors[entrants[0].train.monitor] == "maximize" else -1
        results = ", ".join(f"{shape} {sign * score:.4g}" for shape, score in zip(shapes, scores, strict=True))
        console.say(f"Raced {len(shapes)} shapes for {epochs} epochs each, by {entrants[0].train.monitor}: {results}")
    scores[0] += _LEAD * np.clip(abs(scores[0]), 0.1, 1)
    best = int(scores.argmax())
    return replace(decoder, settings=entrants[best]), shapes[best]


def _score(decoder: Decoder, settings: Settings, epochs: int, world: World, may_import: bool) -> float:
    """Train for the first epochs of the whole schedule, and give the best validation score. Higher is better."""
    with sizing.advising_on_memory(sizing.cure_of_training(settings)):
        loop = Loop(build_trainer(replace(decoder, settings=settings), world, may_import=may_import), settings)
        with contextlib.suppress(Diverged):
            for _ in loop.steps():
                if loop.progress.epochs == epochs:
                    break
    return loop.progress.best_score
