"""Defaults that follow from facts about the graph's training and validation nodes, each with its reason."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, Self

import numpy as np

from bronx_gnn import console
from bronx_gnn.config import dotted
from bronx_gnn.config.defaults import (
    ABLATIONS,
    BATCH_NORM,
    BLOCKS,
    BLOCKS_ON_WORDS,
    BLOCKS_WITH_SOME_WORDS,
    COMMON_WORDS,
    FEW_FEATURES,
    IN_TIME,
    LIKENESS,
    MANY_LABELS,
    MANY_NEIGHBOURS,
    MANY_RELATIONS,
    MANY_STEPS,
    TYPED_WITH_FEW_LABELS,
    UNBALANCED,
)
from bronx_gnn.config.dotted import Flat
from bronx_gnn.config.resolve import SettingsSources
from bronx_gnn.config.schema import Settings
from bronx_gnn.graph.schema import Schema, has_many_labels, is_unbalanced
from bronx_gnn.graph.split import TRAIN
from bronx_gnn.partition.manifest import Manifest, NeighbourLabels

MOST_EXACT_EDGES = 1_000_000
MOST_EXACT_EDGES_OF_BLOCKS = 5_000_000
_MOST_EDGES_IN_ONE_PART = 50_000
_EDGES_IN_A_PART = 1_000_000
_NODES_FOR_MANY_STEPS = 100_000
_PARTS_FOR_MANY_STEPS = 64
_FEWEST_EPOCHS = 20
_LEAST_PATIENCE = 4
_PLENTY_FOR_A_CLASS = 500
_FEW_FEATURES = 16
_LOW_HOMOPHILY = 0.3
_CLEAN_HOMOPHILY = 0.6
_HIGH_DEGREE = 20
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


@dataclass(frozen=True)
class GraphFacts:
    """The facts about a graph from which default settings are chosen."""

    edges: int
    features: Literal["words", "numbers", "typed"] | None
    nodes: int = 0
    width: int = 0
    train_nodes: int = 0
    class_sizes: Sequence[int] = ()
    """Among the training nodes."""
    neighbours: NeighbourLabels = field(default_factory=NeighbourLabels)
    assigned_parts: int | None = None
    """Those of a cut that the user has brought, or that has been made."""
    density: float = 0.0
    """Of a bag of words, the share of the vocabulary that a node has on average."""
    has_words: bool = False
    relations: int = 1
    """The most that lead into one kind of node."""
    is_directed: bool = False
    hops: int | None = None
    """Where time is unrolled, how far an example reaches."""

    @classmethod
    def of(cls, schema: Schema, nodes: int, edges: int, train_nodes: int, neighbours: NeighbourLabels) -> Self:
        features = schema.features
        return cls(
            edges=edges,
            features=_kind_of_features(schema),
            nodes=nodes,
            width=0 if features is None else features.width,
            train_nodes=train_nodes,
            class_sizes=schema.labels.train_nodes,
            neighbours=neighbours,
            density=0.0 if features is None else features.entries / max(1, nodes * features.width),
            has_words=features is not None and features.has_words,
            relations=schema.most_relations_into_a_kind,
        )

    @classmethod
    def of_shards(cls, manifest: Manifest) -> Self:
        sizes = (*manifest.size_of(manifest.section(TRAIN)), manifest.splits["train"])
        facts = cls.of(manifest.graph_schema, *sizes, manifest.neighbour_labels)
        return replace(
            facts,
            assigned_parts=len(manifest.section(TRAIN)),
            is_directed=manifest.settings.get("tables.directed", False),
            hops=manifest.settings.get("tables.hops") if manifest.graph_schema.times else None,
        )

    @property
    def degree(self) -> float:
        return self.edges / max(1, self.nodes)

    @property
    def parts(self) -> int:
        """What `partition.parts=auto` stands for, unless a default asks for more."""
        if self.assigned_parts:
            return self.assigned_parts
        if self.edges <= MOST_EXACT_EDGES:
            return 1 if self.edges <= _MOST_EDGES_IN_ONE_PART else 4
        return max(16, 2 ** math.ceil(math.log2(self.edges / _EDGES_IN_A_PART)))

    @property
    def standard_error(self) -> float:
        """The standard error of the mean training label. By chance, a useless input's gradient is about this size."""
        shares = np.array(self.class_sizes) / max(1, self.train_nodes)
        variance = np.mean(shares * (1 - shares)) if len(shares) else 1.0
        return math.sqrt(variance / max(1, self.train_nodes))

    @property
    def has_many_labels(self) -> bool:
        return has_many_labels(self.train_nodes, self.class_sizes)


def _kind_of_features(schema: Schema) -> Literal["words", "numbers", "typed"] | None:
    if schema.features is None:
        return None
    return "typed" if schema.edge_width else "words" if schema.features.is_bag_of_words else "numbers"


class Default(NamedTuple):
    settings: Flat
    reason: str
    shown: Sequence[str]
    """The keys that are worth printing."""


def defaults_for(sources: SettingsSources, name: str, facts: GraphFacts | None) -> list[Default]:
    """Choose the defaults, of which later ones win. What the user or a preset says of the model decides which apply."""
    if facts is None:
        return []
    kind = str(sources.given.get("model.kind", "bronx"))
    given = sources.preset_for(name, kind) | sources.given
    kind = "bronx" if ":" in kind else kind  # A subclass gets what BRONX does.
    if given.get("data.features") == "none":
        facts = replace(facts, features=None)
    if "model.blocks" in given:
        reason = "as asked" if _parsed(given, "model.blocks").model.blocks else None
    elif kind in ("bronx", *ABLATIONS) and not _asks_for_one_diffusion(given):
        reason = _reason_for_blocks(facts)
    else:
        reason = None
    mode = given.get("halo.mode", "auto")
    if reason is None:
        if kind in ("bronx", *ABLATIONS) and _suits_many_steps(facts, given):
            return [*_of_one_diffusion(facts, kind), _many_steps(facts)]
        is_exact = mode != "sampled" and facts.edges <= MOST_EXACT_EDGES
        is_two_way = not (facts.is_directed or _parsed(given, "tables.directed").tables.directed)
        return _of_one_diffusion(facts, kind) + (_likeness(facts, kind) if is_exact and is_two_way else [])
    is_exact = mode == "exact" or (mode == "auto" and facts.edges <= MOST_EXACT_EDGES_OF_BLOCKS)
    chosen = (_of_blocks if facts.hops is None else _in_time)(facts, reason)
    return chosen if is_exact else [*chosen, _in_epochs_of_parts(chosen[0].settings, facts, given)]


def _suits_many_steps(facts: GraphFacts, given: Flat) -> bool:
    """Not where a preset or the user has shaped the diffusion, since those settings were chosen for fewer steps."""
    is_open = given.get("halo.mode", "sampled") == "sampled" and not _asks_for_one_diffusion(given)
    parts = facts.assigned_parts or _parsed(given, "partition.parts").partition.parts
    has_parts = parts == "auto" or parts >= _PARTS_FOR_MANY_STEPS
    # What comes from far or from many neighbours, as labels alone do, would be lost to a small halo.
    is_local = facts.features is not None and facts.degree < _HIGH_DEGREE
    return is_open and has_parts and is_local and facts.has_many_labels and facts.nodes >= _NODES_FOR_MANY_STEPS


def _many_steps(facts: GraphFacts) -> Default:
    cut = {"partition.parts": max(_PARTS_FOR_MANY_STEPS, facts.parts), "halo.mode": "sampled"}
    settings = MANY_STEPS | cut | (FEW_FEATURES if 0 < facts.width < _FEW_FEATURES else {})
    return Default(settings, f"on {facts.nodes:,} nodes, many cheap steps get there sooner", ("train.epochs",))


def _in_epochs_of_parts(exact: Flat, facts: GraphFacts, given: Flat) -> Default:
    """Turn a schedule for exact halos, whose epoch is one step, into one with about as many steps or more."""
    steps = -(-facts.parts // _parsed(given, "train.parts_per_step").train.parts_in_a_step(facts.parts))
    settings = {
        "train.epochs": max(_FEWEST_EPOCHS, exact["train.epochs"] // steps),
        "train.patience": max(_LEAST_PATIENCE, exact["train.patience"] // steps),
        "eval.every": max(2, exact["eval.every"] // steps),
        "eval.validation_samples": 1,
        "eval.samples": "auto",
    }
    return Default(settings, f"an epoch over sampled parts has {console.count(steps, 'step')}", ("train.epochs",))


def _asks_for_one_diffusion(given: Flat) -> bool:
    return any(key in given for key in _OF_ONE_DIFFUSION) or _parsed(given, "model.components").model.components > 0


def _parsed(given: Flat, key: str) -> Settings:
    """Parse one setting, which may be text as it was typed."""
    return dotted.build({key: given[key]} if key in given else {})


def _reason_for_blocks(facts: GraphFacts) -> str | None:
    if facts.features == "typed":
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


def _likeness(facts: GraphFacts, kind: str) -> list[Default]:
    homophily = facts.neighbours.homophily
    has_posterior = kind in ("bronx", *ABLATIONS) and kind != "bronx-prior"
    is_mixed = homophily is not None and homophily < _CLEAN_HOMOPHILY
    if not (has_posterior and is_mixed and facts.features == "words") or facts.has_many_labels:
        return []
    reason = f"many edges join different classes (homophily {homophily:.2f}), and too few labels say which"
    return [Default(LIKENESS, reason, tuple(LIKENESS))]


def _labels_as_input(facts: GraphFacts) -> list[Default]:
    reach = facts.neighbours.reach
    if reach < _ENOUGH_REACH:
        return []
    reason = f"{reach:.0%} of the validation nodes have a neighbour with a training label"
    return [Default({"data.label_input": 0.5}, reason, ("data.label_input",))]


def _depth(facts: GraphFacts) -> int:
    if facts.features == "typed":
        return 2
    if facts.degree >= _HIGH_DEGREE:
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
    is_typed = facts.features == "typed"
    has_few_labels = facts.train_nodes < _PLENTY_FOR_A_CLASS * max(2, len(facts.class_sizes))
    goes_far = is_typed and has_few_labels
    is_dense = facts.degree >= _HIGH_DEGREE
    averages_many_numbers = is_dense and facts.features == "numbers"
    settings = _blocks(facts, _depth(facts))
    if facts.features == "words" or facts.has_words:
        settings |= BLOCKS_ON_WORDS if facts.features == "words" or goes_far else BLOCKS_WITH_SOME_WORDS
    if averages_many_numbers:
        settings |= MANY_NEIGHBOURS
    if facts.features == "words" or averages_many_numbers or (is_typed and not goes_far):
        settings |= BATCH_NORM
    reason += f"; a node has {facts.degree:.0f} neighbours on average"
    chosen = [Default(settings, reason, ("model.blocks", "train.epochs")), *_labels_as_input(facts)]
    if goes_far:
        reason = f"{facts.train_nodes:,} training labels are few, so messages have to come from further away"
        chosen.append(Default(TYPED_WITH_FEW_LABELS, reason, tuple(TYPED_WITH_FEW_LABELS)))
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
