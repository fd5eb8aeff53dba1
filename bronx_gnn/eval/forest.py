"""Boosted trees in folds, as they predict and as they are stored. `boosting.py` grows them.

Trees are told an example's node's features, and their means over one hop and over two. No label is among those, since
two hops would bring a training node's own back to it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self, TypeAlias

import numpy as np
import scipy.sparse
import torch
from jaxtyping import Float, Int16, Int64
from torch import Tensor

from bronx_gnn.eval.predictive import LargePredictive, executor_for
from bronx_gnn.eval.tree_text import read_trees
from bronx_gnn.graph import on_disk
from bronx_gnn.graph.halo import Halo
from bronx_gnn.graph.local import Edges, LocalGraph, Nodes, SparseRows, dense_columns
from bronx_gnn.kernels.cpu.trees import Trees, scores_of
from bronx_gnn.kernels.reference import ONE_HOP
from bronx_gnn.model.base import Model
from bronx_gnn.runs.checkpoint import Checkpoint
from bronx_gnn.tasks.base import Task
from bronx_gnn.tasks.calibration import Predictive

HOPS = 2
_MOST_AVERAGED = 64
_LEVELS = 1 << 14
"""Means are of whole numbers, whose sums are the same in any order. Rounding would otherwise move the splits."""
_LARGEST_SCORE = 15.0
"""LightGBM gives -35 to a class that its sample lacks, which would overrule the network in any blend."""

Table: TypeAlias = np.ndarray | scipy.sparse.csr_matrix


@dataclass(frozen=True)
class TreeInputs:
    own: Int64[Tensor, " own"]
    """The positions of the features that are taken of the example's node."""
    averaged: Int64[Tensor, " averaged"] = field(default_factory=lambda: torch.zeros(0, dtype=torch.int64))
    units: Float[Tensor, " averaged"] = field(default_factory=lambda: torch.zeros(0))
    """What 1 stands for in each mean."""

    def with_neighbours(self, sample: Nodes) -> Self:
        """Add the means of the commonest features in a sample of all nodes."""
        assert sample.features is not None
        averaged = commonest(sample, _MOST_AVERAGED)
        largest = dense_columns(sample.features, averaged).abs().amax(0)
        return type(self)(self.own, averaged, largest.clamp_min(1e-30) / _LEVELS)

    @property
    def hops(self) -> int:
        return HOPS if len(self.averaged) else 0

    def means(self, network: Model, graph: LocalGraph, halo: Halo | None) -> Int16[Tensor, "examples means"]:
        """Average over the neighbours, whatever their edges' weights. A collective call."""
        if not self.hops:
            return torch.zeros(len(graph.examples), 0, dtype=torch.int16)
        executor = executor_for(network, graph, halo)
        backend = executor.backend(network.diffusion.backend, network.device)
        edges = graph.edges.to(network.device)
        weights = edges.by_chunks(_ones_between_nodes)
        means = executor.by_rows(self._as_whole_numbers, graph.nodes)
        width = means.shape[1] // HOPS
        at_once = math.gcd(width, executor.heads * network.channels)
        for start in range(0, width, at_once):
            state = executor.on_device(means[:, start : start + at_once]).float().unsqueeze(1)
            for first in range(start, HOPS * width, width):
                state = backend.series(edges.adjacency, weights, state, ONE_HOP, halo).round_()
                on_disk.copy(state.squeeze(1), means[:, first : first + at_once])
        return on_disk.of_examples(means, graph).cpu()

    def table(self, nodes: Nodes, means: Tensor) -> Table:
        """Put the inputs side by side. `nodes` has each example's, on the host."""
        features = nodes.features
        assert features is not None
        of_graph = torch.column_stack([means.float(), nodes.degrees]) if self.hops else torch.zeros(len(nodes), 0)
        if not isinstance(features, SparseRows):
            return torch.cat([features[:, self.own], of_graph], dim=1).numpy()
        blocks = [scipy.sparse.csr_matrix(each) for each in (as_scipy(features.columns(self.own)), of_graph.numpy())]
        return scipy.sparse.hstack(blocks, format="csr")

    def _as_whole_numbers(self, nodes: Nodes) -> Tensor:
        """Round the averaged features, in rows with room for each hop's means, padded to a count that pieces divide."""
        assert nodes.features is not None
        device = nodes.keys.device
        levels = dense_columns(nodes.features, self.averaged.to(device)) / self.units.to(device)
        count = len(self.averaged)
        whole = levels.round_().clamp_(1 - 2 * _LEVELS, 2 * _LEVELS - 1).short()
        return torch.nn.functional.pad(whole, (0, HOPS * (count + -count % 8) - count))


@dataclass(frozen=True)
class Forest:
    inputs: TreeInputs
    folds: Sequence[Sequence[str]] = ()
    """For each fold, LightGBM's text for each column of the labels."""
    weight: float = 0.0
    """Its share in the blend with the network."""

    @classmethod
    def of(cls, stored: Checkpoint) -> Self:
        return cls(TreeInputs(**stored.tensors), stored.facts["folds"], stored.facts["weight"])

    @property
    def stored(self) -> Checkpoint:
        return Checkpoint(vars(self.inputs), {"folds": self.folds, "weight": self.weight})

    def predict(self, task: Task, table: Table) -> Predictive:
        """Give the mean over the folds, whose disagreement is the epistemic part."""
        used, trees = self._trees
        inputs = table[:, used] if isinstance(table, np.ndarray) else table[:, used].toarray()
        scores = scores_of(trees, inputs).reshape(len(inputs), len(self.folds), task.boosted_scores)
        outputs = task.from_boosted(torch.from_numpy(scores).clamp_(-_LARGEST_SCORE, _LARGEST_SCORE))
        return Predictive(*(total / len(self.folds) for total in task.sums(outputs)))

    def blended(self, alone: Predictive, task: Task, graph: LocalGraph, means: Tensor) -> Predictive:
        """Blend the trees into the network's predictions of the graph's examples, which have these means."""

        def of_rows(rows: slice, own: Predictive) -> Predictive:
            table = self.inputs.table(graph.nodes[graph.examples[rows].rows].to(torch.device("cpu")), means[rows])
            return task.blended(own, self.predict(task, table), self.weight)

        return LargePredictive(*alone).changed(of_rows)

    @cached_property
    def _trees(self) -> tuple[np.ndarray, Trees]:
        """The columns of the table that any tree reads, and the trees of all folds over those alone."""
        trees = read_trees(*(text for fold in self.folds for text in fold))
        used, positions = np.unique(trees.features, return_inverse=True)
        return used, trees._replace(features=positions.reshape(trees.features.shape))


def as_scipy(rows: SparseRows) -> scipy.sparse.csr_array:
    entries = (rows.values.numpy(), rows.pattern.columns.numpy(), rows.pattern.offsets.numpy())
    return scipy.sparse.csr_array(entries, (len(rows), rows.pattern.num_columns))


def commonest(sample: Nodes, most: int) -> Tensor:
    """Give the positions of the features that these nodes most often have."""
    features = sample.features
    assert features is not None
    if isinstance(features, SparseRows):
        counts = torch.bincount(features.pattern.columns, minlength=features.pattern.num_columns)
    else:
        counts = features.count_nonzero(0)
    ranked = counts.argsort(descending=True, stable=True)[:most]
    return ranked[counts[ranked] > 0].sort().values


def _ones_between_nodes(edges: Edges) -> Tensor:
    ones = torch.ones_like(edges.keys, dtype=torch.float32)
    return ones.index_fill_(0, edges.adjacency.offsets[:-1], 0.0).unsqueeze(1)
