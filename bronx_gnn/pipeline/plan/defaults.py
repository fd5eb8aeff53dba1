"""Defaults that follow from facts about the graph's training and validation nodes, each with its reason."""

from collections.abc import Sequence
from dataclasses import replace

from bronx_gnn.config import dotted
from bronx_gnn.config.defaults import (
    ABLATIONS,
    BATCH_NORM,
    BLOCKS,
    BLOCKS_ON_WORDS,
    BLOCKS_WITH_SOME_WORDS,
    COMMON_WORDS,
    FAR_MESSAGES,
    FEW_FEATURES,
    IN_TIME,
    LINKS,
    MANY_LABELS,
    MANY_NEIGHBOURS,
    MANY_RELATIONS,
    UNBALANCED,
)
from bronx_gnn.config.dotted import Flat
from bronx_gnn.config.resolve import SettingsSources
from bronx_gnn.config.schema import Settings
from bronx_gnn.graph.schema import is_unbalanced
from bronx_gnn.pipeline.plan.facts import Default, GraphFacts, parsed
from bronx_gnn.pipeline.plan.pace import pace_of_blocks, pace_of_links, pace_of_one_diffusion

_PLENTY_FOR_A_CLASS = 500
_FEW_FEATURES = 16
_LOW_HOMOPHILY = 0.3
_ENOUGH_REACH = 0.5
_ENOUGH_LABELLED_NEIGHBOURS = 5
_COMMON_WORDS = 0.2
_RARE = 0.1
_RARE_NODES_TO_RANK_BY = 200
_SPARSITY = 5.0
"""In standard errors of the mean label."""
_KL_OF_AN_EDGE = 1e-3
"""With blocks, the weight in the loss of an edge's mean KL."""
_OF_ONE_DIFFUSION = ("diffusion.time", "diffusion.source", "diffusion.symmetric", "diffusion.solver", "model.readout")


def defaults_for(sources: SettingsSources, name: str, facts: GraphFacts | None) -> list[Default]:
    """Choose the defaults, of which later ones win. What the user or a preset says of the model decides which apply."""
    if facts is None:
        return []
    kind = str(sources.given.get("model.kind", "bronx"))
    given = sources.preset_for(name, kind) | sources.given
    kind = "bronx" if ":" in kind else kind  # A subclass gets what BRONX does.
    if facts.are_links and kind in ("bronx", *ABLATIONS) and not _asks_for_one_diffusion(given):
        chosen = [Default(BLOCKS | LINKS, "a link's evidence has been through the graph already", ("model.blocks",))]
        return chosen + pace_of_links(facts, given)
    if given.get("data.features") == "none" and not facts.are_links:
        facts = replace(facts, features=None)
    if "model.blocks" in given:
        reason = "as asked" if parsed(given, "model.blocks").model.blocks else None
    elif kind in ("bronx", *ABLATIONS) and not _asks_for_one_diffusion(given):
        reason = _reason_for_blocks(facts)
    else:
        reason = None
    if reason is not None:
        chosen = (_of_blocks if facts.hops is None else _in_time)(facts, reason)
        return chosen + pace_of_blocks(facts, merged(chosen), given)
    chosen = _of_one_diffusion(facts, kind)
    is_plain = kind in ("bronx", *ABLATIONS) and not _asks_for_one_diffusion(given)
    return chosen + pace_of_one_diffusion(facts, merged(chosen), given, is_plain=is_plain)


def merged(defaults: Sequence[Default]) -> Flat:
    return {key: value for default in defaults for key, value in default.settings.items()}


def _asks_for_one_diffusion(given: Flat) -> bool:
    return any(key in given for key in _OF_ONE_DIFFUSION) or parsed(given, "model.components").model.components > 0


def _reason_for_blocks(facts: GraphFacts) -> str | None:
    if facts.edges_differ and facts.features is not None:
        return "each relation has something of its own to say, which one smoothing would blur"
    if facts.features is None or not facts.has_many_labels:
        return None
    if facts.features == "numbers":
        return f"{facts.train_nodes:,} training labels are enough to learn how numeric features interact"
    if _neighbours_differ(facts):
        return f"neighbours' labels differ (homophily {facts.neighbours.homophily:.2f}), so smoothing would blur them"
    return None


def _neighbours_differ(facts: GraphFacts) -> bool:
    return facts.neighbours.homophily is not None and facts.neighbours.homophily < _LOW_HOMOPHILY


def _of_one_diffusion(facts: GraphFacts, kind: str) -> list[Default]:
    is_bronx = kind in ("bronx", *ABLATIONS)
    if not facts.has_many_labels:
        return _for_few_labels(facts) if is_bronx else []
    settings = MANY_LABELS | (FEW_FEATURES if 0 < facts.width < _FEW_FEATURES else {})
    reason = f"{facts.train_nodes:,} training labels need little regularising"
    chosen = [Default(settings, reason, ("diffusion.time", "train.consistency"))]
    labelled = facts.degree * facts.train_nodes / max(1, facts.nodes)
    if is_bronx and facts.features == "words" and labelled >= _ENOUGH_LABELLED_NEIGHBOURS:
        chosen += _labels_as_input(facts)
    return chosen


def _for_few_labels(facts: GraphFacts) -> list[Default]:
    chosen = []
    if facts.features == "words" and facts.density >= _COMMON_WORDS:
        reason = f"a node has {facts.density:.0%} of all the words, so it takes large weights to tell nodes apart"
        chosen.append(Default(COMMON_WORDS, reason, tuple(COMMON_WORDS)))
    if is_unbalanced(facts.class_sizes):
        reason = "the classes differ in size, and that term would draw every doubtful node into the largest"
        chosen.append(Default(UNBALANCED, reason, tuple(UNBALANCED)))
    return chosen


def _labels_as_input(facts: GraphFacts) -> list[Default]:
    reach = facts.neighbours.reach
    if reach < _ENOUGH_REACH:
        return []
    reason = f"{reach:.0%} of the validation nodes have a neighbour with a training label"
    return [Default({"data.label_input": 0.5}, reason, ("data.label_input",))]


def _depth(facts: GraphFacts) -> int:
    if facts.edges_differ:
        return 2
    if facts.is_dense:
        return 3
    return 6 if _neighbours_differ(facts) else 4


def _blocks(facts: GraphFacts, depth: int) -> Flat:
    kl_weight = _KL_OF_AN_EDGE * facts.train_nodes / (max(1, facts.edges) * BLOCKS["model.heads"])
    settings = BLOCKS | {"model.blocks": depth, "train.kl_weight": float(f"{kl_weight:.2g}")}
    return settings | (MANY_RELATIONS if facts.relations > BLOCKS["model.heads"] else {})


def _in_time(facts: GraphFacts, reason: str) -> list[Default]:
    settings = _blocks(facts, max(1, facts.hops or 0)) | IN_TIME
    settings["train.sparsity"] = float(f"{_SPARSITY * facts.standard_error:.2g}")
    if min(facts.class_sizes, default=facts.train_nodes) >= _PLENTY_FOR_A_CLASS:
        settings |= BATCH_NORM
    reason = "each block hears one hop, and most summaries of the past say nothing of a label"
    return [Default(settings, reason, ("model.blocks", "train.sparsity"))]


def _of_blocks(facts: GraphFacts, reason: str) -> list[Default]:
    has_few_labels = facts.train_nodes < _PLENTY_FOR_A_CLASS * max(2, len(facts.class_sizes))
    goes_far = facts.edges_differ and has_few_labels
    settings = _blocks(facts, _depth(facts))
    if facts.features == "words" or facts.has_words:
        settings |= BLOCKS_ON_WORDS if facts.features == "words" or goes_far else BLOCKS_WITH_SOME_WORDS
    if facts.averages_many_numbers:
        settings |= MANY_NEIGHBOURS
    if facts.features == "words" or facts.averages_many_numbers or (facts.edges_differ and not goes_far):
        settings |= BATCH_NORM
    reason += f"; a node has {facts.degree:.0f} neighbours on average"
    chosen = [Default(settings, reason, ("model.blocks", "train.epochs")), *_labels_as_input(facts)]
    if goes_far:
        reason = f"{facts.train_nodes:,} training labels are few, so messages have to come from further away"
        chosen.append(Default(FAR_MESSAGES, reason, tuple(FAR_MESSAGES)))
    rare = min(facts.class_sizes) if len(facts.class_sizes) == 2 else 0
    if _RARE_NODES_TO_RANK_BY <= rare < _RARE * facts.train_nodes:
        reason = f"one class has only {rare / facts.train_nodes:.1%} of the training nodes"
        chosen.append(Default({"train.monitor": "val/average_precision"}, reason, ("train.monitor",)))
    return chosen


def explain(defaults: Sequence[Default], sources: SettingsSources, settings: Settings) -> list[str]:
    """A line for each default that has taken effect."""
    in_effect = dotted.flatten(settings)
    lines = []
    for default in defaults:
        keys = [key for key in default.shown if key not in sources.given and in_effect[key] == default.settings[key]]
        if keys:
            lines.append(f"Chose {' and '.join(f'{key}={in_effect[key]}' for key in keys)}: {default.reason}.")
    return lines
