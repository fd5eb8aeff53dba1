"""From a node's features, and perhaps its training label, to the state that diffuses."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple
from weakref import WeakKeyDictionary, ref

import torch
from jaxtyping import Bool, Float, Int64
from torch import Tensor, nn

from bronx_gnn.graph.adjacency import Adjacency
from bronx_gnn.graph.features import MOST_UNNAMED_AMOUNTS, Inputs
from bronx_gnn.graph.indexing import take
from bronx_gnn.graph.local import Nodes, SparseRows, dense_columns
from bronx_gnn.kernels.sparse import dropped_linear
from bronx_gnn.model.bins import LEAST_SQUARE, Bins, Placed
from bronx_gnn.model.components import Components
from bronx_gnn.model.folds import FOLDS, in_fold
from bronx_gnn.noise.addressed import Noise
from bronx_gnn.tasks.base import Task

_AMOUNTS_AT_ONCE = 64
_LABEL_SPREAD = 0.4
_SPREAD_OF_A_FLAG = 0.1
"""A word or a category varies less than a standardised amount, so it needs longer weights to say as much."""
_STEPS_TO_ONE_WITHOUT_LABELS = 5


class Encoder(nn.Module):
    """A linear map. Given noise it trains: features drop out, and only a share of the training labels is shown."""

    def __init__(self, features: int, classes: int, width: int, dropout: float, label_share: float) -> None:
        super().__init__()
        self.dropout = dropout
        self.label_share = label_share
        bound = math.sqrt(6 / (features + width))
        self.weight = nn.Parameter(torch.empty(features, width).uniform_(-bound, bound)) if features else None
        self.label_weight = nn.Parameter(torch.randn(classes, width)) if label_share else None
        self.bias = nn.Parameter(torch.zeros(width))

    def forward(
        self, nodes: Nodes, noise: Noise | None = None, task: Task | None = None, fold: int | None = None
    ) -> Float[Tensor, "nodes width"]:
        state = self.bias.expand(len(nodes), -1)
        if self.weight is not None and nodes.features is not None:
            state = state + self._from_features(nodes, self.weight, noise)
        if self.label_weight is not None and task is not None and nodes.labels is not None:
            is_shown = self.shows_label(nodes, noise)
            share = 1.0 if noise is None else self.label_share
            if fold is not None:
                is_shown = is_shown & ~in_fold(nodes, fold)
                share *= 1 - 1 / FOLDS
            table = self._label_table(self.label_weight, share)
            shown = task.as_input(nodes.labels) * is_shown.unsqueeze(1)
            state = torch.addmm(state, shown.to(table.dtype), table)
        return state

    def inputs(self, nodes: Nodes) -> Float[Tensor, "nodes inputs"]:
        """Give what `weight` multiplies, as a dense matrix."""
        assert self.weight is not None
        assert nodes.features is not None
        columns = torch.arange(len(self.weight), device=self.weight.device)
        return dense_columns(nodes.features, columns).to(self.weight.dtype)

    def _label_table(self, weight: Tensor, share: float) -> Tensor:
        # As with dropout, fewer labels are each made louder, so that prediction with all of them matches.
        return weight / share

    def strength(self) -> Float[Tensor, ""]:
        """Sum the lengths of the inputs' weights. As a penalty it is the group lasso, which turns whole inputs off."""
        if self.weight is None:
            return self.bias.new_zeros(())
        return _SPREAD_OF_A_FLAG * (self.weight.square().sum(1) + LEAST_SQUARE).sqrt().sum()

    def share_shown(self, noise: Noise) -> float:
        """The share of the training labels that this step feeds in."""
        return self.label_share

    def shows_label(self, nodes: Nodes, noise: Noise | None) -> Bool[Tensor, " nodes"]:
        if nodes.has_label is None:
            return torch.zeros_like(nodes.keys, dtype=torch.bool)
        if noise is None:
            return nodes.has_label
        return nodes.has_label & (noise.uniform("label_input", nodes.keys).squeeze(1) < self.share_shown(noise))

    def _from_features(self, nodes: Nodes, weight: Tensor, noise: Noise | None) -> Tensor:
        assert nodes.features is not None
        return dropped_linear(nodes.features, nodes.keys, weight, noise, self.dropout)


class ComponentEncoder(Encoder):
    """A linear map of the first principal components, which leaves few weights to be learned from few labels."""

    def __init__(self, features: int, classes: int, width: int, dropout: float, label_share: float, count: int) -> None:
        super().__init__(count, classes, width, dropout, label_share)
        self.components = Components(features, count)

    def inputs(self, nodes: Nodes) -> Tensor:
        return self.components(nodes)

    def _from_features(self, nodes: Nodes, weight: Tensor, noise: Noise | None) -> Tensor:
        return self.components(nodes, noise, self.dropout) @ weight


class TableEncoder(Encoder):
    """The encoder of blocks. Amounts and the degree go through bins, and other features have an embedding each."""

    amounts: Int64[Tensor, " amounts"]
    others: Int64[Tensor, " others"]
    """The features that are neither amounts nor flags of kinds."""
    mean_log_degree: Float[Tensor, ""]

    def __init__(
        self,
        features: int,
        classes: int,
        width: int,
        dropout: float,
        label_share: float,
        bins: int,
        amount_dropout: float = 0.0,
    ) -> None:
        super().__init__(features, classes, width, dropout, label_share)
        with torch.no_grad():
            if self.weight is not None:
                self.weight.zero_()  # So that a category which training never meets adds nothing.
            if self.label_weight is not None:
                self.label_weight.mul_(_LABEL_SPREAD)
        self._num_bins = bins
        self._amount_dropout = amount_dropout
        self.register_buffer("mean_log_degree", torch.tensor(2.0))
        self._choose(dict.fromkeys(range(features) if features <= MOST_UNNAMED_AMOUNTS else (), 0), 0)

    def adapt_to(self, features: Inputs | None) -> None:
        """Learn which features go through bins. It makes new parameters, so it comes before any optimiser."""
        self._choose(features.amounts if features else {}, features.flags if features else 0)

    def _choose(self, amounts: Mapping[int, int], flags: int) -> None:
        """`amounts` has the kind of node that has each."""
        self._flags = flags
        self._kinds = list(amounts.values())
        others = [at for at in range(flags, 0 if self.weight is None else len(self.weight)) if at not in amounts]
        for name, positions in {"amounts": list(amounts), "others": others}.items():
            self.register_buffer(name, torch.tensor(positions, dtype=torch.int64), persistent=False)
        has_number = torch.tensor([[*(kind == own for own in self._kinds), True] for kind in range(max(1, flags))])
        self.bins = Bins(has_number, self._num_bins, len(self.bias))

    def fit(self, sample: Nodes) -> None:
        """Fit the bins to a sample of the graph's nodes, in any order."""
        log_degrees = sample.degrees.log1p()
        self.bins.fit(itertools.chain(self._amounts_of(sample), [log_degrees]))
        self.mean_log_degree.copy_(log_degrees.sort().values.mean().clamp_min(1.0))

    def _amounts_of(self, sample: Nodes) -> Iterator[Tensor]:
        """Yield each amount of the nodes that have it."""
        if sample.features is None:
            return
        kinds = self._kinds_of(sample)
        own_kinds = iter(self._kinds)
        for some in self.amounts.to(kinds.device).split(_AMOUNTS_AT_ONCE):
            yield from (column[kinds == next(own_kinds)] for column in dense_columns(sample.features, some).T)

    def only_amounts(self, nodes: Nodes) -> Nodes:
        """Drop the features that `fit` has no use for, where that saves memory."""
        features = nodes.features
        if not len(self.amounts):
            return replace(nodes, features=None)
        if not isinstance(features, SparseRows):
            return nodes
        kept = torch.cat([torch.arange(self._flags), self.amounts.cpu()])
        own = features.columns(kept)
        pattern = Adjacency(own.pattern.offsets, kept.int()[own.pattern.columns], features.pattern.num_columns)
        return replace(nodes, features=SparseRows(pattern, own.values))

    def _kinds_of(self, nodes: Nodes) -> Int64[Tensor, " nodes"]:
        if self._flags < 2 or nodes.features is None:
            return torch.zeros_like(nodes.keys)
        return dense_columns(nodes.features, torch.arange(self._flags, device=nodes.keys.device)).argmax(1)

    def relative_degree(self, degrees: Tensor) -> Float[Tensor, " nodes"]:
        """−1 for a node with no edge, and about 0 for a typical one."""
        return degrees.log1p() / self.mean_log_degree - 1

    def forward(
        self, nodes: Nodes, noise: Noise | None = None, task: Task | None = None, fold: int | None = None
    ) -> Tensor:
        _, placed, kinds, others = self._read(nodes) if noise is None else self._read_once(nodes)
        state = super().forward(replace(nodes, features=others), noise, task, fold) + self.bins(
            placed, kinds, nodes.keys, noise, self._amount_dropout
        )
        if not self._flags or self.weight is None:
            return state
        return state + kinds.to(state.dtype) @ self.weight[: self._flags]  # A node's kind never drops out.

    def _read(self, nodes: Nodes) -> "_Reading":
        features = nodes.features
        log_degrees = nodes.degrees.log1p().unsqueeze(1)
        kinds = (
            self._kinds_of(nodes).unsqueeze(1) == torch.arange(max(1, self._flags), device=log_degrees.device)
        ).float()
        if isinstance(features, SparseRows):
            placed = self.bins.place_sparse(features.columns(self.amounts), log_degrees)
            return _Reading(ref(self), placed, kinds, features.columns(self.others))
        numbers = log_degrees if features is None else torch.cat([features[:, self.amounts], log_degrees], dim=1)
        if features is not None and len(self.others) < features.shape[1]:
            features = features[:, self.others]
        return _Reading(ref(self), self.bins.place(numbers), kinds, features)

    def _read_once(self, nodes: Nodes) -> "_Reading":
        """Read the nodes once. With exact halos every step has the same ones, and their bins are slow to find."""
        if nodes not in _readings or _readings[nodes].reader() is not self:
            _readings[nodes] = self._read(nodes)
        return _readings[nodes]

    def strength(self) -> Tensor:
        return super().strength() + self.bins.strengths().sum()

    def share_shown(self, noise: Noise) -> float:
        """Some steps feed in no label, so that the run can still score a graph that has none."""
        return 0.0 if noise.step % _STEPS_TO_ONE_WITHOUT_LABELS == 1 else self.label_share

    def _label_table(self, weight: Tensor, share: float) -> Tensor:
        return weight  # Blocks are not linear, so a louder label would be another label.

    def _from_features(self, nodes: Nodes, weight: Tensor, noise: Noise | None) -> Tensor:
        return super()._from_features(nodes, take(weight, self.others), noise)


class _Reading(NamedTuple):
    reader: "ref[TableEncoder]"
    placed: Placed
    kinds: Float[Tensor, "nodes kinds"]
    others: Tensor | SparseRows | None


_readings: WeakKeyDictionary[Nodes, _Reading] = WeakKeyDictionary()
"""Apart from the modules, which are copied and stored."""
