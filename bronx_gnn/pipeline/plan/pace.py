"""Defaults that follow from a graph's size. They set a model's schedule and noise, and never its shape."""

import math

from bronx_gnn import console
from bronx_gnn.config import dotted
from bronx_gnn.config.defaults import FEW_STEPS, LONG_STEPS, MANY_STEPS
from bronx_gnn.config.dotted import Flat
from bronx_gnn.pipeline.plan.facts import MOST_EXACT_EDGES, Default, GraphFacts, parsed

_NODES_FOR_FEW_STEPS = 10_000
_NODES_FOR_MANY_STEPS = 100_000
_LINKS_FOR_MANY_STEPS = 50_000
_PARTS_FOR_MANY_STEPS = 64
_NODES_IN_A_SMALL_PART = 3000
_MOST_SMALL_PARTS = 256
_STEPS_OF_BLOCKS_IN_AN_EPOCH = 32
_STEPS_OF_BLOCKS = 200
_FEWEST_EPOCHS_OF_SMALL_PARTS = 6
_FEWEST_EPOCHS = 20
_LEAST_PATIENCE = 4
_CLEAN_CUT = 0.1
_SHOWN = ("train.epochs",)
_WIDE_HALO = Default({"halo.size": 1.0}, "blocks count neighbours, and miss those that a small halo leaves out", ())


def pace_of_one_diffusion(facts: GraphFacts, chosen: Flat, given: Flat, *, is_plain: bool) -> list[Default]:
    """`chosen` has the defaults so far. The model `is_plain` if it is BRONX, and nobody has shaped its diffusion."""
    is_quick = is_plain and facts.features is not None and facts.has_many_labels
    if is_quick and _suits_many_steps(facts, given):
        cut = {"partition.parts": max(_PARTS_FOR_MANY_STEPS, facts.parts), "halo.mode": "sampled"}
        dropout = {"model.input_dropout": dotted.build(chosen).model.input_dropout / 2}
        return [Default(MANY_STEPS | cut | dropout, _sooner(facts), _SHOWN)]
    quick = FEW_STEPS if is_quick and facts.nodes >= _NODES_FOR_FEW_STEPS else {}
    reason = f"on {facts.nodes:,} nodes, a short schedule of long steps is as good"
    schedule = [Default(quick, reason, _SHOWN)] if quick else []
    if _is_exact(facts, given, has_blocks=False):
        return schedule
    return schedule + _in_epochs_of_parts(chosen | quick, facts, given)


def pace_of_blocks(facts: GraphFacts, chosen: Flat, given: Flat) -> list[Default]:
    is_exact = _is_exact(facts, given, has_blocks=True)
    if is_exact and facts.averages_many_numbers and facts.edges > MOST_EXACT_EDGES:
        return [Default(LONG_STEPS, f"a step over {facts.edges:,} edges is dear, and steady", ("train.learning_rate",))]
    if facts.hops is not None or not _suits_many_steps(facts, given):
        return [] if is_exact else [_WIDE_HALO, *_in_epochs_of_parts(chosen, facts, given)]
    small = min(_MOST_SMALL_PARTS, 2 ** round(math.log2(facts.nodes / _NODES_IN_A_SMALL_PART)))
    parts = _parts_given(facts, given) or max(_PARTS_FOR_MANY_STEPS, facts.parts, small)
    cut = Default({"partition.parts": parts}, "small parts make cheap steps", ())
    # Only the cut can show that the parts lose next to nothing by standing alone.
    is_clean = facts.cut_share is not None and facts.cut_share <= _CLEAN_CUT
    return [cut] if is_exact and not is_clean else [cut, _WIDE_HALO, _in_small_parts(parts, facts, given)]


def pace_of_links(facts: GraphFacts, given: Flat) -> list[Default]:
    """Choose the schedule for links. They have no edges to lose, so any part of them is as good as all."""
    parts = _parts_given(facts, given)
    if facts.nodes < _LINKS_FOR_MANY_STEPS and given.get("halo.mode") != "sampled":
        return []
    cut = Default({"partition.parts": parts or _PARTS_FOR_MANY_STEPS}, "small parts make cheap steps", ())
    if given.get("halo.mode") == "exact":
        return [cut]
    steps = _steps_in_an_epoch(parts or _PARTS_FOR_MANY_STEPS, given)
    epochs = max(_FEWEST_EPOCHS, _STEPS_OF_BLOCKS // steps)
    settings = {"halo.mode": "sampled", "train.epochs": epochs, "train.patience": 0, "eval.every": max(2, epochs // 10)}
    return [cut, Default(settings, f"for {facts.nodes:,} pairs, many cheap steps get there sooner", _SHOWN)]


def _is_exact(facts: GraphFacts, given: Flat, *, has_blocks: bool) -> bool:
    mode = given.get("halo.mode", "auto")
    return (facts.automatic_halo(has_blocks=has_blocks) if mode == "auto" else mode) == "exact"


def _suits_many_steps(facts: GraphFacts, given: Flat) -> bool:
    parts = _parts_given(facts, given)
    is_open = given.get("halo.mode", "sampled") == "sampled" and (parts is None or parts >= _PARTS_FOR_MANY_STEPS)
    # What comes from far or from many neighbours, as labels alone do, would be lost to a small halo.
    is_local = facts.features is not None and not facts.is_dense
    return is_open and is_local and facts.has_many_labels and facts.nodes >= _NODES_FOR_MANY_STEPS


def _parts_given(facts: GraphFacts, given: Flat) -> int | None:
    asked = parsed(given, "partition.parts").partition.parts
    if facts.assigned_parts or "partition.parts" not in given:
        return facts.assigned_parts
    return facts.parts if asked == "auto" else asked


def _sooner(facts: GraphFacts) -> str:
    return f"on {facts.nodes:,} nodes, many cheap steps get there sooner"


def _in_small_parts(parts: int, facts: GraphFacts, given: Flat) -> Default:
    in_a_step = max(4, parts // _STEPS_OF_BLOCKS_IN_AN_EPOCH)
    steps = _steps_in_an_epoch(parts, {"train.parts_per_step": in_a_step} | given)
    epochs = max(_FEWEST_EPOCHS_OF_SMALL_PARTS, _STEPS_OF_BLOCKS // steps)
    settings = {
        "halo.mode": "sampled",
        "train.parts_per_step": in_a_step,
        "train.epochs": epochs,
        "train.patience": max(_LEAST_PATIENCE, epochs // 3),
        "eval.every": 2,
        "eval.validation_samples": 1,
        "eval.samples": "auto",
    }
    return Default(settings, _sooner(facts), _SHOWN)


def _steps_in_an_epoch(parts: int, given: Flat) -> int:
    return -(-parts // parsed(given, "train.parts_per_step").train.parts_in_a_step(parts))


def _in_epochs_of_parts(chosen: Flat, facts: GraphFacts, given: Flat) -> list[Default]:
    """Turn a schedule for exact halos, whose epoch is one step, into one with about as many steps or more."""
    steps = _steps_in_an_epoch(_parts_given(facts, given) or facts.parts, given)
    if steps == 1:
        return []
    exact = dotted.build(chosen)
    settings = {
        "train.epochs": max(_FEWEST_EPOCHS, exact.train.epochs // steps),
        "train.patience": max(_LEAST_PATIENCE, exact.train.patience // steps),
        "eval.every": max(2, exact.eval.every // steps),
        "eval.validation_samples": 1,
        "eval.samples": "auto",
    }
    return [Default(settings, f"an epoch over sampled parts has {console.count(steps, 'step')}", _SHOWN)]
