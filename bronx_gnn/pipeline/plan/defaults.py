"""Defaults that follow from facts about the graph's training and validation nodes, each with its reason.

`docs/method.md` lists the rules. Each has a function here, but for that of the graph's size, which is in `pace.py`.
"""

from collections.abc import Sequence
from dataclasses import replace

from bronx_gnn.config import dotted
from bronx_gnn.config.defaults import (
    ABLATIONS,
    BLOCKS,
    COMMON_WORDS,
    DEEP,
    FAR,
    IN_TIME,
    LINKS,
    MANY_LABELS,
    NEAR,
    UNBALANCED,
)
from bronx_gnn.config.dotted import Flat
from bronx_gnn.config.resolve import SettingsSources
from bronx_gnn.config.schema import Settings
from bronx_gnn.graph.schema import is_unbalanced
from bronx_gnn.pipeline.plan.facts import MOST_EXACT_EDGES, Default, GraphFacts, parsed
from bronx_gnn.pipeline.plan.pace import pace_of_blocks, pace_of_links, pace_of_one_diffusion

_LOW_HOMOPHILY = 0.3
_ENOUGH_REACH = 0.5
_ENOUGH_LABELLED_NEIGHBOURS = 5
_COMMON_WORDS = 0.2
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
    is_bronx = ":" in kind or kind in ("bronx", *ABLATIONS)  # A subclass gets what BRONX does.
    is_plain = is_bronx and not _asks_for_one_diffusion(given)
    if facts.are_links and is_plain:
        return [_for_links(), *pace_of_links(facts, given)]
    if given.get("data.features") == "none" and not facts.are_links:
        facts = replace(facts, features=None)
    if "model.blocks" in given:
        reason = "as asked" if parsed(given, "model.blocks").model.blocks else None
    else:
        reason = _reason_for_blocks(facts) if is_plain else None
    if reason is not None:
        chosen = _of_blocks(facts, reason, is_open="model.blocks" not in given)
        return chosen + pace_of_blocks(facts, merged(chosen), given)
    if facts.has_many_labels:
        chosen = [_for_many_labels(facts), *(_labels_as_input(facts, has_blocks=False) if is_bronx else ())]
    else:
        chosen = _for_few_labels(facts) if is_bronx else []
    return chosen + pace_of_one_diffusion(facts, merged(chosen), given, is_plain=is_plain)


def merged(defaults: Sequence[Default]) -> Flat:
    return {key: value for default in defaults for key, value in default.settings.items()}


def _asks_for_one_diffusion(given: Flat) -> bool:
    return (
        any(key in given for key in _OF_ONE_DIFFUSION)
        or parsed(given, "model.components").model.components > 0
        or parsed(given, "model.feature_norm").model.feature_norm
    )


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


def _for_few_labels(facts: GraphFacts) -> list[Default]:
    """The schema's own defaults are for this case. Two of their guards against overfitting can do harm."""
    chosen = []
    if facts.features == "words" and facts.density >= _COMMON_WORDS:
        reason = f"a node has {facts.density:.0%} of all the words, so it takes large weights to tell nodes apart"
        chosen.append(Default(COMMON_WORDS, reason, tuple(COMMON_WORDS)))
    if is_unbalanced(facts.class_sizes):
        reason = "the classes differ in size, and that term would draw every doubtful node into the largest"
        chosen.append(Default(UNBALANCED, reason, tuple(UNBALANCED)))
    return chosen


def _for_many_labels(facts: GraphFacts) -> Default:
    settings = MANY_LABELS | ({} if facts.has_words else {"model.input_dropout": 0.0})
    reason = f"{facts.train_nodes:,} training labels need little regularising"
    return Default(settings, reason, ("diffusion.time", "train.consistency"))


def _of_blocks(facts: GraphFacts, reason: str, *, is_open: bool) -> list[Default]:
    """The depth `is_open` unless the user has given it."""
    kl_weight = _KL_OF_AN_EDGE * facts.train_nodes / (max(1, facts.edges) * BLOCKS["model.heads"])
    shared = BLOCKS | {"model.heads": 8 if facts.relations > 4 else 4, "train.kl_weight": float(f"{kl_weight:.2g}")}
    if facts.hops is not None:
        return [_in_time(facts, shared)]
    if facts.has_words:
        shared["model.input_dropout"] = 0.8 if facts.features == "words" or facts.is_short_of_labels else 0.5
    if facts.is_short_of_labels:
        chosen = _for_a_rare_class(facts, shared, reason, is_open=is_open)
    else:
        reason += f"; a node has {facts.degree:.0f} neighbours on average"
        chosen = Default(shared | _deep(facts), reason, ("model.blocks", "train.epochs"))
    return [chosen, *_labels_as_input(facts, has_blocks=True)]


def _deep(facts: GraphFacts) -> Flat:
    if facts.edges_differ:
        return DEEP | {"model.blocks": 2}
    if facts.is_dense:
        return DEEP | {"model.blocks": 3, "model.node_dropout": 0.3}
    return DEEP | {"model.blocks": 6 if _neighbours_differ(facts) else 4}


def _sparsity(facts: GraphFacts) -> Flat:
    return {"train.sparsity": float(f"{_SPARSITY * facts.standard_error:.2g}")}


def _for_a_rare_class(facts: GraphFacts, shared: Flat, reason: str, *, is_open: bool) -> Default:
    """Take the first of three shapes, unless another has won their race. Among kinds, a label's like is hops away.

    The penalty of `near` is too strong for some graphs, so a user who has given the depth goes without.
    """
    shapes = {"near": NEAR | _sparsity(facts) if is_open else {}, "far": FAR, "deep": _deep(facts)}
    first = "far" if facts.edges_differ else "near"
    reason += f"; the rarest class has {facts.rarest:,} training labels" if facts.class_sizes else ""
    is_raced = is_open and facts.edges <= MOST_EXACT_EDGES and facts.winner is None
    rivals = sorted(shapes, key=first.__ne__) if is_raced else []
    return Default(shared | shapes[facts.winner or first], reason, ("model.blocks", "train.epochs"), rivals)


def _labels_as_input(facts: GraphFacts, *, has_blocks: bool) -> list[Default]:
    """One diffusion only averages them, so it needs several around a node."""
    reach = facts.neighbours.reach
    labelled = facts.degree * facts.train_nodes / max(1, facts.nodes)
    is_heard = has_blocks or (facts.features == "words" and labelled >= _ENOUGH_LABELLED_NEIGHBOURS)
    if reach < _ENOUGH_REACH or not is_heard:
        return []
    reason = f"{reach:.0%} of the validation nodes have a neighbour with a training label"
    return [Default({"data.label_input": 0.5}, reason, ("data.label_input",))]


def _in_time(facts: GraphFacts, shared: Flat) -> Default:
    settings = shared | IN_TIME | _sparsity(facts) | {"model.blocks": max(1, facts.hops or 0)}
    reason = "each block hears one hop, and most summaries of the past say nothing of a label"
    return Default(settings | ({} if facts.is_short_of_labels else DEEP), reason, ("model.blocks", "train.sparsity"))


def _for_links() -> Default:
    return Default(BLOCKS | LINKS, "a link's evidence has been through the graph already", ("model.blocks",))


def explain(defaults: Sequence[Default], sources: SettingsSources, settings: Settings) -> list[str]:
    """A line for each default that has taken effect."""
    in_effect = dotted.flatten(settings)
    lines = []
    for default in defaults:
        keys = [key for key in default.shown if key not in sources.given and in_effect[key] == default.settings[key]]
        if keys:
            lines.append(f"Chose {' and '.join(f'{key}={in_effect[key]}' for key in keys)}: {default.reason}.")
    return lines
