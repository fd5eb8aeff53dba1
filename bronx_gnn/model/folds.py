"""Folds of the training nodes. Where labels are fed in, each fold is predicted with its own labels held back."""

from jaxtyping import Bool
from torch import Tensor

from bronx_gnn.graph.local import Nodes
from bronx_gnn.noise.addressed import node_hash

FOLDS = 4


def in_fold(nodes: Nodes, fold: int) -> Bool[Tensor, " nodes"]:
    """A node's fold follows from its key, so it is the same in any graph and on any workers."""
    assert nodes.has_label is not None
    return nodes.has_label & ((node_hash("folds", nodes.keys) * FOLDS).floor() == fold)


def folds_of(nodes: Nodes) -> list[int]:
    return [] if nodes.has_label is None else [fold for fold in range(FOLDS) if in_fold(nodes, fold).any()]
