"""From a node's features, and perhaps its training label, to the state that diffuses."""

import math
from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary, ref

import torch
from jaxtyping import Bool, Float, Int64
from torch import Tensor, nn

from bronx_gnn.graph.features import MOST_UNNAMED_AMOUNTS, FeatureSchema, TypedFeatures
from bronx_gnn.graph.local import Nodes, SparseRows
from bronx_gnn.kernels.sparse import dropped_linear
from bronx_gnn.model.bins import Bins, Placed
from bronx_gnn.model.components import Components
from bronx_gnn.model.folds import FOLDS, in_fold
from bronx_gnn.noise.addressed import Noise
from bronx_gnn.tasks.base import Task

_LABEL_SPREAD = 0.4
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
        if self.label_weight is not None and task is not None:
            is_shown = self.shows_label(nodes, noise)
            share = 1.0 if noise is None else self.label_share
            if fold is not None:
                is_shown = is_shown & ~in_fold(nodes, fold)
                share *= 1 - 1 / FOLDS
            table = self._label_table(self.label_weight, share)
            shown = task.as_input(nodes.train_labels) * is_shown.unsqueeze(1)
            state = torch.addmm(state, shown.to(table.dtype), table)
        return state

    def _label_table(self, weight: Tensor, share: float) -> Tensor:
        # As with dropout, fewer labels are each made louder, so that prediction with all of them matches.
        return weight / share

    def share_shown(self, noise: Noise) -> float:
        """The share of the training labels that this step feeds in."""
        return self.label_share

    def shows_label(self, nodes: Nodes, noise: Noise | None) -> Bool[Tensor, " nodes"]:
        if not self.label_share:
            return torch.zeros_like(nodes.trains)
        if noise is None:
            return nodes.trains
        return nodes.trains & (noise.uniform("label_input", nodes.keys).squeeze(1) < self.share_shown(noise))

    def _from_features(self, nodes: Nodes, weight: Tensor, noise: Noise | None) -> Tensor:
        assert nodes.features is not None
        return dropped_linear(nodes.features, nodes.keys, weight, noise, self.dropout)


class ComponentEncoder(Encoder):
    """A linear map of the first principal components, which leaves few weights to be learned from few labels."""

    def __init__(self, features: int, classes: int, width: int, dropout: float, label_share: float, count: int) -> None:
        super().__init__(count, classes, width, dropout, label_share)
        self.components = Components(features, count)

    def _from_features(self, nodes: Nodes, weight: Tensor, noise: Noise | None) -> Tensor:
        return self.components(nodes, noise, self.dropout) @ weight


class TableEncoder(Encoder):
    """The encoder of blocks. Amounts and the degree go through bins, and other features have an embedding each."""

    amounts: Int64[Tensor, " amounts"]
    flags: Int64[Tensor, " kinds"]
    flags_of_amounts: Int64[Tensor, " amounts"]
    """In a typed graph, the features that say of which kind a node is, and the one that goes with each amount."""
    mean_log_degree: Float[Tensor, ""]

    def __init__(self, features: int, classes: int, width: int, dropout: float, label_share: float, bins: int) -> None:
        super().__init__(features, classes, width, dropout, label_share)
        with torch.no_grad():
            if self.weight is not None:
                self.weight.zero_()  # So that a category which training never meets adds nothing.
            if self.label_weight is not None:
                self.label_weight.mul_(_LABEL_SPREAD)
        self._num_bins = bins
        self.register_buffer("mean_log_degree", torch.tensor(2.0))
        self._choose(range(features) if features <= MOST_UNNAMED_AMOUNTS else (), (), 0)

    def adapt_to(self, features: FeatureSchema | TypedFeatures | None) -> None:
        """Learn which features go through bins. It makes new parameters, so it comes before any optimiser."""
        if isinstance(features, TypedFeatures):
            self._choose(features.amounts, features.flags_of_amounts, features.kinds)
        else:
            self._choose(features.amounts if features else (), (), 0)

    def _choose(self, amounts: Sequence[int], flags_of_amounts: Sequence[int], kinds: int) -> None:
        positions = {"amounts": amounts, "flags_of_amounts": flags_of_amounts, "flags": range(kinds)}
        for name, values in positions.items():
            self.register_buffer(name, torch.tensor(values, dtype=torch.int64), persistent=False)
        self.bins = Bins(len(amounts) + 1, self._num_bins, len(self.bias), has_gaps=kinds > 0)

    def numbers(self, nodes: Nodes) -> Float[Tensor, "nodes amounts+1"]:
        """What goes through bins: the amounts, with NaN for another kind's, and last the log of the degree."""
        return self._numbers_and_flags(nodes)[0]

    def _numbers_and_flags(self, nodes: Nodes) -> tuple[Tensor, Float[Tensor, "nodes kinds"] | None]:
        log_degree = nodes.degrees.log1p().unsqueeze(1)
        if nodes.features is None:
            return log_degree, None
        chosen = torch.cat([self.amounts, self.flags]).to(log_degree.device)
        features = nodes.features
        columns = features.dense_columns(chosen) if isinstance(features, SparseRows) else features[:, chosen]
        if not len(self.flags):
            return torch.cat([columns, log_degree], dim=1), None
        amounts, flags = columns.split([len(self.amounts), len(self.flags)], dim=1)
        amounts = amounts.where(flags[:, self.flags_of_amounts.to(flags.device)] > 0, math.nan)
        return torch.cat([amounts, log_degree], dim=1), flags

    def fit(self, numbers: Float[Tensor, "nodes amounts+1"]) -> None:
        """Fit the bins to the `numbers` of a sample of the graph's nodes, in any order."""
        self.bins.fit(numbers)
        self.mean_log_degree.copy_(numbers[:, -1].sort().values.mean().clamp_min(1.0))

    def relative_degree(self, degrees: Tensor) -> Float[Tensor, " nodes"]:
        """−1 for a node with no edge, and about 0 for a typical one."""
        return degrees.log1p() / self.mean_log_degree - 1

    def forward(
        self, nodes: Nodes, noise: Noise | None = None, task: Task | None = None, fold: int | None = None
    ) -> Tensor:
        _, placed, flags = self._read(nodes) if noise is None else self._read_once(nodes)
        state = super().forward(nodes, noise, task, fold) + self.bins(placed, nodes.keys)
        if flags is None or self.weight is None:
            return state
        return state + flags.to(state.dtype) @ self.weight[: len(self.flags)]  # A node's kind never drops out.

    def _read(self, nodes: Nodes) -> "_Reading":
        numbers, flags = self._numbers_and_flags(nodes)
        return _Reading(ref(self), self.bins.place(numbers), flags)

    def _read_once(self, nodes: Nodes) -> "_Reading":
        """With exact halos every step has the same nodes, and to find their bins would be a large part of it."""
        if nodes not in _readings or _readings[nodes].reader() is not self:
            _readings[nodes] = self._read(nodes)
        return _readings[nodes]

    def share_shown(self, noise: Noise) -> float:
        """Some steps feed in no label, so that the run can still score a graph that has none."""
        return 0.0 if noise.step % _STEPS_TO_ONE_WITHOUT_LABELS == 1 else self.label_share

    def _label_table(self, weight: Tensor, share: float) -> Tensor:
        return weight  # Blocks are not linear, so a louder label would be another label.

    def _from_features(self, nodes: Nodes, weight: Tensor, noise: Noise | None) -> Tensor:
        return super()._from_features(nodes, weight.index_fill(0, torch.cat([self.amounts, self.flags]), 0.0), noise)


class _Reading(NamedTuple):
    reader: "ref[TableEncoder]"
    placed: Placed
    flags: Float[Tensor, "nodes kinds"] | None


_readings: WeakKeyDictionary[Nodes, _Reading] = WeakKeyDictionary()
"""Apart from the modules, which are copied and stored."""
