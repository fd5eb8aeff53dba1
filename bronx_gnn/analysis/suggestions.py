"""Which unlabelled nodes to label next: those that stand for many doubtful nodes far from any label."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch
from jaxtyping import Bool, Float, Int64
from torch import Tensor

from bronx_gnn.errors import BadInput
from bronx_gnn.eval.by_key import share_by_key
from bronx_gnn.eval.evaluation import Evaluation
from bronx_gnn.graph import on_disk
from bronx_gnn.graph.split import NONE
from bronx_gnn.tasks.calibration import Predictive, concatenated

_MOST_CANDIDATES = 6_000
"""Their distances from each other are held whole."""
_MOST_LABELLED = 20_000


class _Some(NamedTuple):
    """Nodes from all workers, in the order of their keys."""

    indices: Int64[Tensor, " nodes"]
    places: Float[Tensor, "nodes numbers"]
    predictive: Predictive


def suggest(evaluation: Evaluation, count: int) -> pa.Table:
    """Give the predictions of the nodes to label next, the most useful first. A collective call.

    They are chosen by greedy k-medoids on diffused principal components, weighted by uncertainty.
    """
    predictor = evaluation.predictor
    examples = evaluation.examples
    places = evaluation.predictive.moments
    if predictor.novelty is not None:
        of_nodes = predictor.novelty.places(predictor.network, evaluation.graph, evaluation.halo)
        places = on_disk.of_examples(of_nodes, evaluation.graph)
    known = evaluation.shards.read_all("examples", list(evaluation.own_parts()))
    is_blank = torch.tensor(known["label"].is_null().to_numpy(), device=examples.ids.device)
    # A published graph has every label, and leaves most nodes out of its splits.
    is_open = is_blank if evaluation.world.count(is_blank) else examples.split == NONE
    candidates = _some(evaluation, places, is_open, _MOST_CANDIDATES)
    labelled = _some(evaluation, places, examples.trains, _MOST_LABELLED)
    if not len(candidates.indices):
        raise BadInput("Every node has a label already. Give a graph with unlabelled ones, with --nodes and --edges.")
    doubt = candidates.predictive.aleatoric
    # Its rank, so that it counts alike for every task.
    weights = 0.5 + torch.searchsorted(doubt.sort().values, doubt.contiguous()) / len(doubt)
    chosen = greedy_medoids(candidates.places, weights, labelled.places, count)
    indices = candidates.indices[chosen].numpy()
    own = known.filter(np.isin(known["index"].to_numpy(), indices))
    rows = pa.concat_tables(evaluation.world.gather(own)).sort_by("index")
    rows = rows.take(np.searchsorted(rows["index"].to_numpy(), indices))
    return predictor.table(rows, candidates.predictive.take(chosen)).drop_columns(["split", "label"])


def greedy_medoids(
    places: Float[Tensor, "nodes numbers"], weights: Tensor, labelled: Float[Tensor, "labelled numbers"], count: int
) -> Int64[Tensor, " count"]:
    """Choose each in turn to lessen most the weighted sum of the distances from the nodes to their nearest label."""
    between = torch.cdist(places, places)
    nearest = between.amax(1)
    for some in labelled.split(1024) if len(labelled) else ():
        nearest = nearest.minimum(torch.cdist(places, some).amin(1))

    def gains_from(rows: Tensor, distances: Tensor) -> Tensor:
        return (weights[rows] @ (distances[rows, None] - between[rows]).clamp_min_(0)).double()

    gains = torch.stack([gains_from(rows, nearest) for rows in torch.arange(len(places)).split(1024)]).sum(0)
    chosen = []
    for _ in range(min(count, len(places))):
        best = int(gains.argmax())
        chosen.append(best)
        nearer = (between[best] < nearest).nonzero().squeeze(1)
        gains += gains_from(nearer, between[best]) - gains_from(nearer, nearest)
        gains[best] = -torch.inf
        nearest[nearer] = between[best, nearer]
    return torch.tensor(chosen)


def _some(evaluation: Evaluation, places: Tensor, among: Bool[Tensor, " nodes"], most: int) -> _Some:
    examples = evaluation.examples
    rows = share_by_key("suggestions", examples.keys, among, most, evaluation.world).nonzero().squeeze(1)
    local = [examples.keys[rows], examples.ids[rows], on_disk.take(places, rows), *evaluation.predictive.take(rows)]
    keys, *others = concatenated(local, evaluation.world)
    indices, found, *predictive = (each[keys.argsort()] for each in others)
    return _Some(indices, found, Predictive(*predictive))
