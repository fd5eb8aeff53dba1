"""Whether weighing edges by their evidence helps to predict the labels.

It need not, however many edges are false. Where features are noisy, the edges that look false are those between unlike
nodes, and those are the ones that correct the noise.
"""

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from bronx_gnn.distributed.world import World
from bronx_gnn.evidence import edges
from bronx_gnn.evidence.space import times
from bronx_gnn.graph.local import Examples, SparseRows
from bronx_gnn.model.evidence import first_offsets
from bronx_gnn.noise.addressed import node_hash
from bronx_gnn.partition.read.decode import Decoder
from bronx_gnn.tasks.calibration import validation_roles

_MOST_EXAMPLES = 3000
_RIDGE = 0.1
_LEEWAY = 0.05
"""The network learns its gain and averages over samples, so it suffers less from the weights than this model does."""


def is_worth_weighing(decoder: Decoder, world: World) -> bool:
    """Try a linear model with and without the weights that the network would start from. A collective call.

    The model takes the mean of a node's and its neighbours' principal components, on training and validation examples.
    """
    evidence = decoder.schema.evidence
    if evidence is None or evidence.space is None:
        return evidence is not None  # Without features, it is the structure that speaks against an edge.
    examples = _labelled_sample(decoder, world)
    nodes = examples.rows.numpy()
    surveyor = decoder.surveyor(world)
    near = surveyor.survey(None, nodes)
    survey = surveyor.survey(evidence.space, np.flatnonzero(near.is_member))
    rows = torch.from_numpy(survey.row_of[nodes]).long()
    surroundings = survey.surroundings
    heard = SparseRows(surroundings.neighbours, torch.from_numpy(survey.relations)).index_select(0, rows)
    measures = edges.measure(surroundings, heard.pattern.columns.long(), rows[heard.pattern.rows])
    scores = edges.scores_of(evidence, measures, heard.values.long())
    places = surroundings.placed.places

    def error(weights: Tensor) -> float:
        neighbours = SparseRows(heard.pattern, weights)
        totals = 1 + times(neighbours, torch.ones(len(places), 1))
        means = (places[rows] + times(neighbours, places)) / totals
        return _error_left_out(means, decoder.task.as_input(examples.labels))

    is_any_in_doubt = bool((scores < edges.NO_DOUBT).any())
    weights = 2 * first_offsets(scores).sigmoid()
    return is_any_in_doubt and error(weights) <= (1 + _LEEWAY) * error(torch.ones_like(weights))


def _labelled_sample(decoder: Decoder, world: World) -> Examples:
    """Draw examples by key, with their nodes' indices in the whole graph."""
    splits = decoder.shards.manifest.splits
    share = _MOST_EXAMPLES / max(1, splits["train"] + splits["val"])
    local = []
    with world.checking():
        for part in decoder.shards.own_parts(world):
            own = decoder.examples(decoder.read_examples([part]), lambda indices: indices)
            is_choosing, _ = validation_roles(own, decoder.settings.eval.conformal_share)
            local.append(own[(own.trains | is_choosing) & (node_hash("evidence", own.keys) < share)])
    examples = Examples.joined([piece for pieces in world.gather(local) for piece in pieces])
    return examples[examples.keys.argsort(stable=True)]


def _error_left_out(inputs: Float[Tensor, "rows inputs"], targets: Float[Tensor, "rows targets"]) -> float:
    """Give a ridge regression's squared error on each row when that is left out, which has a closed form."""
    inputs, targets = ((each - each.mean(0)).double() for each in (inputs, targets))
    gram = inputs.T @ inputs
    solved = torch.linalg.solve(gram + (_RIDGE * gram.diagonal().mean() + 1e-9) * torch.eye(len(gram)), inputs.T)
    leverages = (inputs * solved.T).sum(1, keepdim=True)
    return float(((targets - inputs @ (solved @ targets)) / (1 - leverages)).square().mean())
