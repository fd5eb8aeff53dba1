"""The audit of a graph's edges: fitting their evidence to a sample, the share that look false, and the most doubtful.

Every function here is a collective call, and gives the same on any workers and for any cut.
"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch

from bronx_gnn.columns.components import sample_size
from bronx_gnn.distributed.world import World
from bronx_gnn.eval.outputs import end_columns, relation_columns
from bronx_gnn.evidence import edges
from bronx_gnn.evidence.space import MOST_NODES, fit_space, own_features
from bronx_gnn.graph.arrow import array
from bronx_gnn.graph.evidence import Classifier, EdgeEvidence, Space
from bronx_gnn.graph.schema import Schema
from bronx_gnn.graph.workspace import Columns
from bronx_gnn.noise.addressed import node_hash
from bronx_gnn.noise.keys import mixed_keys, pair_keys
from bronx_gnn.partition.read.decode import Decoder
from bronx_gnn.partition.read.surroundings import Survey, Surveyor, from_all_parts, relations_in

_EDGES_OF_A_RELATION = 10_000
_MOST_EDGES = 50_000
_MOST_DOUBTFUL = 100


class Audit(NamedTuple):
    evidence: EdgeEvidence | None = None
    false_share: float | None = None
    """The share of edges that look false, among the relations whose false edges can be told."""
    sample: Columns = {}  # noqa: RUF012 (a tuple's default)
    """The `source`, `destination`, `relation` and `score` of the edges that were looked at."""

    @property
    def metrics(self) -> dict[str, float]:
        return {} if self.false_share is None else {"graph/false_edge_share": self.false_share}

    def __str__(self) -> str:
        if self.false_share is None:
            return "The audit cannot tell which of this graph's edges are false."
        return f"About {self.false_share:.0%} of the edges look false."


def audit(decoder: Decoder, world: World, *, fits: bool) -> Audit:
    """Audit the graph by the evidence of the decoder's schema, or if it `fits` by evidence that is fitted to it now."""
    schema = decoder.schema
    evidence = schema.evidence
    shares = _sampled_shares(decoder)
    if not shares.any() or not (fits or evidence):
        return Audit()
    surveyor = decoder.surveyor(world)
    sample = _sample(decoder, surveyor, shares)
    sources, destinations, relations = sample.values()
    if not len(sources):
        return Audit()
    space = evidence.space if evidence and not fits else _fit_space(decoder, world)
    survey = surveyor.survey(space, np.concatenate([sources, destinations]))
    measures = survey.measure(sources, destinations)
    evidence = _fit(schema, space, survey, sample, measures.numpy()) if fits else evidence
    if evidence is None:
        return Audit()
    scores = edges.scores_of(evidence, measures, torch.from_numpy(relations)).numpy()
    counts = edges.false_counts(evidence, scores, relations)
    is_told = ~np.isnan(counts)
    if not is_told.any():
        return Audit(evidence)
    share = min(1.0, float(np.average(counts[is_told], weights=1 / shares[relations[is_told]])))
    return Audit(evidence, share, sample | {"score": scores})


def _sampled_shares(decoder: Decoder) -> np.ndarray:
    """Give the share of each relation's edges to look at. Edges of versions or into examples are not the user's."""
    manifest = decoder.shards.manifest
    schema = decoder.schema
    examples = {kind.name for kind in schema.kinds if kind.is_example}
    is_audited = np.array([not (each.is_reversed or each.destination_kind in examples) for each in schema.relations])
    sizes = np.array(manifest.relation_sizes or [manifest.num_edges]) / (1 + _is_symmetric(decoder))
    is_audited &= (sizes > 0) & (schema.times is None and manifest.sections == 1)
    wanted = min(_EDGES_OF_A_RELATION, _MOST_EDGES / max(1, is_audited.sum()))
    return is_audited * np.minimum(1, wanted / sizes.clip(1))


def _is_symmetric(decoder: Decoder) -> bool:
    return decoder.schema.ways_back[0] == 0 and not decoder.settings.tables.directed


def _sample(decoder: Decoder, surveyor: Surveyor, shares: np.ndarray) -> Columns:
    """Draw edges by their keys, and give them in a random order."""
    keys = torch.from_numpy(surveyor.keys)

    def of_part(part: int) -> Columns:
        found = _once_each(decoder, decoder.shards.read("edges", part), surveyor.keys)
        found.pop("row")
        tickets = node_hash("audit", pair_keys(keys[found["source"]], keys[found["destination"]])).numpy()
        return _take(found, tickets < shares[found["relation"]])

    found = from_all_parts(of_part, decoder.shards, surveyor.world)
    order = mixed_keys(surveyor.keys[found["source"]], surveyor.keys[found["destination"]], found["relation"]).argsort()
    return _take(found, order)


def _once_each(decoder: Decoder, table: pa.Table, keys: np.ndarray) -> Columns:
    """Leave out the ways back of the user's edges."""
    found = {end: array(table[end]) for end in ("source", "destination")}
    found |= {"relation": relations_in(table), "row": np.arange(len(table))}
    if _is_symmetric(decoder):
        return _take(found, keys[found["source"]] < keys[found["destination"]])
    return _take(found, ~np.array([each.is_reversed for each in decoder.schema.relations])[found["relation"]])


def _take(columns: Columns, rows: np.ndarray) -> Columns:
    return {name: values[rows] for name, values in columns.items()}


def _fit(
    schema: Schema, space: Space | None, survey: Survey, sample: Columns, measures: np.ndarray
) -> EdgeEvidence | None:
    """Fit a classifier for each relation, which its way back shares."""
    classifiers: list[Classifier | None] = [None] * len(schema.relations)
    ways_back = schema.ways_back
    for relation in np.unique(sample["relation"]).tolist():
        is_own = sample["relation"] == relation
        classifiers[relation] = _classifier(survey, _take(sample, is_own), measures[is_own])
        back = ways_back[relation]
        if back is not None:
            classifiers[back] = classifiers[relation]
    return EdgeEvidence(space=space, classifiers=classifiers) if any(classifiers) else None


def _classifier(survey: Survey, sample: Columns, measures: np.ndarray) -> Classifier | None:
    """Tell edges from random pairs, which join each source to the next edges' destinations so as to keep degrees."""
    sources = sample["source"]
    destinations = sample["destination"]
    own = np.arange(len(sources))
    rounds = range(1, 1 + int(np.clip(_EDGES_OF_A_RELATION // len(own), 1, 8)))
    origins = np.concatenate([np.column_stack([own, np.roll(own, shift)]) for shift in rounds])
    first = sources[origins[:, 0]]
    second = destinations[origins[:, 1]]
    is_random = (first != second) & ~np.isin(first << 32 | second, sources << 32 | destinations)
    of_random = survey.measure(first[is_random], second[is_random]).numpy()
    return edges.fit_classifier(measures, of_random, origins[is_random])


def _fit_space(decoder: Decoder, world: World) -> Space | None:
    inputs = decoder.schema.features
    own = own_features(inputs)
    if inputs is None or not own:
        return None
    nodes = decoder.shards.manifest.num_nodes
    share = min(MOST_NODES, sample_size(inputs, nodes)) / nodes
    sample = decoder.sample("evidence", share, world)
    features = sample[sample.keys.argsort()].features
    assert features is not None
    return world.from_leader(lambda: fit_space(features, own))


def most_doubtful(found: Audit, decoder: Decoder, world: World) -> pa.Table | None:
    """List the edges that are likeliest to be false: of all if the run has scored them, and else of the sample."""
    evidence = found.evidence
    if evidence is None or found.false_share is None:
        return None
    shards = decoder.shards
    keys = decoder.surveyor(world).keys

    def worst(scored: Columns) -> Columns:
        chances = edges.false_probabilities(evidence, scored["score"], scored["relation"])
        order = np.lexsort((keys[scored["destination"]], keys[scored["source"]], -chances))[:_MOST_DOUBTFUL]
        return _take(scored | {"chance": chances}, order[~np.isnan(chances[order])])

    def of_part(part: int) -> Columns:
        table = decoder.read_edges("edges", part)
        own = _once_each(decoder, table, keys)
        return worst(own | {"score": array(table["evidence"])[own["row"]]})

    listed = worst(from_all_parts(of_part, shards, world) if decoder.settings.model.evidence is True else found.sample)
    ends = [listed["source"], listed["destination"]]
    tables = (shards.read("nodes", part, ["index", "node_id"]) for part in shards.own_parts(world))
    own = [table.filter(np.isin(table["index"].to_numpy(), ends)) for table in tables]
    names = pa.concat_tables(table for theirs in world.gather(own) for table in theirs).sort_by("index")
    columns = end_columns(*(names.take(np.searchsorted(names["index"].to_numpy(), end)) for end in ends))
    if decoder.schema.edges_differ:
        columns |= relation_columns(decoder.schema, pa.array(listed["relation"]))
    return pa.table(columns | {"false_probability": listed["chance"]})
