"""A sample of a graph's nodes, as named columns of raw numbers or categories. Drift is measured on it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import scipy.sparse
import torch

from bronx_gnn.distributed.world import World
from bronx_gnn.eval.by_key import share_by_key
from bronx_gnn.eval.evaluation import Evaluation
from bronx_gnn.graph.arrow import array
from bronx_gnn.graph.categories import as_text, category_codes, names_at
from bronx_gnn.graph.features import MOST_UNNAMED_AMOUNTS, SUMMARIES, FeatureSchema, Group
from bronx_gnn.graph.raw import Features, RawFeatures
from bronx_gnn.graph.schema import Schema
from bronx_gnn.noise.addressed import node_hash
from bronx_gnn.partition.read.shards import Shards, StoredNodes

UNSEEN = "(unseen)"
"""It stands for every category that the run does not know."""
WEIGHTS = "(edge weight)"
_EDGES_OF_A_NODE = 3
_OF_LATEST_ROWS = " of the last 4"
_MOST_NODES = 10_000
"""The most nodes of each kind in a sample."""
_OF_PREDICTIONS = ("prediction", "confidence", "positive_probability", "std", "ood_score")

Named = tuple[str, pa.Array]
Sample = dict[str, pa.Array]


def of_inputs(shards: Shards, schema: Schema, world: World) -> Sample:
    """Sample the degrees, the edges' weights and the columns that `schema` takes. A collective call."""
    manifest = shards.manifest
    shares = _MOST_NODES / np.maximum(manifest.kind_sizes or [manifest.num_nodes], 1)
    groups = schema.groups if schema.times is None else _steady(schema)
    found: list[Named] = []
    for part in shards.own_parts(world):
        stored = shards.read_nodes([("nodes", part)], with_features=schema.features is not None)
        is_chosen = _hashes(array(stored.table["key"])) < shares[stored.kinds]
        degrees = array(stored.table["degree"])
        for kind in range(len(schema.kinds)) if schema.times is None else ():
            own = degrees[is_chosen & (stored.kinds == kind)]
            found.append((f"{schema.title_of(Group(kind))}(degree)", _numbers(own)))
        found += _of_columns(stored, is_chosen, groups, schema)
        found += _of_weights(shards, part, stored, is_chosen, schema)
    return _gathered(found, world)


def of_some_nodes(shards: Shards, schema: Schema, world: World, column: str, keys: np.ndarray) -> Sample:
    """Sample what the feed has brought of the nodes that have these `keys` in a column. A collective call.

    A new node is bound to have later dates and fewer edges than the others, so those are left out.
    """
    keys = keys[_hashes(keys) < _MOST_NODES / max(1, len(keys))]
    groups = {group: features for group, features in _steady(schema).items() if group.role != SUMMARIES}
    found: list[Named] = []
    for part in shards.own_parts(world):
        is_chosen = np.isin(array(shards.read("nodes", part, [column])[0]), keys)
        if is_chosen.any():
            stored = shards.read_nodes([("nodes", part)], with_features=bool(groups))
            found += _of_columns(stored, is_chosen, groups, schema)
            found += _of_weights(shards, part, stored, is_chosen, schema)
    return _gathered(found, world)


def _steady(schema: Schema) -> dict[Group, FeatureSchema]:
    """Leave out what time alone changes: dates, and all summaries but the means of the latest rows."""
    steady = {}
    for group, features in schema.groups.items():
        columns = [each for each in features.columns if each.type != "date"]
        if group.role == SUMMARIES:
            columns = [each for each in columns if each.name.endswith(_OF_LATEST_ROWS)]
        steady[group] = features.model_copy(update={"columns": columns})
    return steady


def _hashes(keys: np.ndarray) -> np.ndarray:
    return node_hash("drift", torch.tensor(keys)).numpy()


def _of_columns(
    stored: StoredNodes, is_chosen: np.ndarray, groups: Mapping[Group, FeatureSchema], schema: Schema
) -> Iterator[Named]:
    for group, features in groups.items():
        raw = stored.groups[group].take(np.flatnonzero(is_chosen[stored.kinds == group.kind]))
        yield from ((schema.title_of(group) + name, values) for name, values in _of_group(raw, features))


def _of_weights(
    shards: Shards, part: int, stored: StoredNodes, is_chosen: np.ndarray, schema: Schema
) -> Iterator[Named]:
    """Yield each relation's weights, of a few edges into each chosen node. A hub's would outnumber all others."""
    if not schema.is_weighted:
        return
    edges = shards.read("edges", part, ["destination", "weight", *(["relation"] if len(schema.relations) > 1 else [])])
    edges = edges.filter(np.isin(array(edges["destination"]), array(stored.table["index"])[is_chosen]))
    _, nodes, degrees = np.unique(array(edges["destination"]), return_inverse=True, return_counts=True)
    edges = edges.filter(_hashes(np.arange(len(edges))) < _EDGES_OF_A_NODE / degrees[nodes])
    relations = array(edges["relation"]) if len(schema.relations) > 1 else np.zeros(len(edges), int)
    for position, relation in enumerate(schema.relations):
        yield relation.summary_title(WEIGHTS), _numbers(array(edges["weight"])[relations == position])


def of_predictions(evaluation: Evaluation) -> Sample:
    """Sample the examples that were not trained on, since those are surer than any new one. A collective call."""
    examples = evaluation.examples
    chosen = share_by_key("drift", examples.keys, ~examples.trains, _MOST_NODES, evaluation.world)
    columns = evaluation.predictor.columns(evaluation.predictive.take(chosen))
    found = []
    for name, values in columns.items():
        if name in _OF_PREDICTIONS and not pa.types.is_nested(values.type):
            is_number = pa.types.is_floating(values.type)
            found.append((f"({name})", _numbers(values.to_numpy()) if is_number else as_text(values)))
    return _gathered(found, evaluation.world)


def _of_group(raw: RawFeatures, schema: FeatureSchema) -> Iterator[Named]:
    values = {column.name: values for column, values in raw.columns}
    for column in schema.columns:
        own = values[column.name]
        if column.is_categorical and not column.holds_tags:
            codes = category_codes(own, column.categories)
            codes = np.where((codes < 0) & own.is_valid().to_numpy(False), len(column.categories), codes)
            yield column.name, as_text(names_at(codes, [*column.categories, UNSEEN]))
        elif column.holds_text:
            yield f"{column.name} (characters)", pc.utf8_length(own).cast(pa.float64())
        else:
            yield from _of_matrix(np.asarray(own), column.name, [column.name] if column.length == 1 else [])
    if schema.matrix is not None and raw.matrix is not None:
        yield from _of_matrix(raw.matrix, "features", schema.matrix.names)


def _of_matrix(matrix: Features, name: str, names: list[str]) -> Iterator[Named]:
    """Yield a matrix's columns. A wide one's single entries mean little, so its rows are summed up."""
    if scipy.sparse.issparse(matrix):
        yield f"{name} (entries)", _numbers((matrix != 0).sum(axis=1))
        yield f"{name} (sum)", _numbers(matrix.sum(axis=1))
    elif names or matrix.shape[1] <= MOST_UNNAMED_AMOUNTS:
        for position, values in enumerate(matrix.T):
            yield names[position] if names else f"{name}[{position}]", _numbers(values)
    else:
        yield f"{name} (mean)", _numbers(matrix.mean(axis=1, dtype=np.float64))
        yield f"{name} (length)", _numbers(np.linalg.norm(matrix.astype(np.float64), axis=1))


def _numbers(values: np.ndarray) -> pa.Array:
    return pa.array(values.astype(np.float64), from_pandas=True)


def _gathered(found: Iterable[Named], world: World) -> Sample:
    pieces = defaultdict(list)
    for theirs in world.gather(found):
        for name, values in theirs:
            pieces[name].append(values)
    return {name: pa.concat_arrays(each) for name, each in pieces.items()}
