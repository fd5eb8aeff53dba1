"""From a node's features, and perhaps its training label, to the state that diffuses."""

import math

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from bronx_gnn.diffusion.noise import Noise
from bronx_gnn.diffusion.sparse import sparse_linear
from bronx_gnn.graph.local import Nodes, SparseRows


class Encoder(nn.Module):
    """Linear. Given noise it trains: features drop out, and only a share of the training labels is shown."""

    def __init__(self, features: int, classes: int, width: int, dropout: float, label_share: float) -> None:
        super().__init__()
        self.dropout, self.label_share = dropout, label_share
        bound = math.sqrt(6 / (features + width))
        self.weight = nn.Parameter(torch.empty(features, width).uniform_(-bound, bound)) if features else None
        self.label_weight = nn.Parameter(torch.randn(classes, width)) if label_share else None
        self.bias = nn.Parameter(torch.zeros(width))

    def forward(self, nodes: Nodes, noise: Noise | None = None) -> Float[Tensor, "nodes width"]:
        state = self.bias.expand(len(nodes), -1)
        if self.weight is not None and nodes.features is not None:
            state = state + self._from_features(nodes.ids, nodes.features, self.weight, noise)
        if self.label_weight is not None:
            # As with dropout, fewer labels are each made louder, so that prediction with all of them matches.
            table = self.label_weight if noise is None else self.label_weight / self.label_share
            shown, labels = self.shows_label(nodes, noise), nodes.train_labels
            if labels.is_floating_point():  # One row says that there is a number, and the other carries it.
                state = state + torch.stack([shown.to(labels.dtype), labels * shown], dim=1) @ table
            else:
                state = state + nn.functional.pad(table, (0, 0, 1, 0)).index_select(0, (labels + 1) * shown)
        return state

    def shows_label(self, nodes: Nodes, noise: Noise | None) -> Bool[Tensor, " nodes"]:
        if not self.label_share:
            return torch.zeros_like(nodes.trains)
        if noise is None:
            return nodes.trains
        return nodes.trains & (noise.uniform("label_input", nodes.ids).squeeze(1) < self.label_share)

    def _from_features(self, ids: Tensor, features: Tensor | SparseRows, weight: Tensor, noise: Noise | None) -> Tensor:
        if isinstance(features, SparseRows):
            return sparse_linear(features, ids, weight, noise, self.dropout)
        if noise is not None and self.dropout:
            features = features * noise.dropout("input_dropout", ids, features.shape[1], self.dropout)
        return features.to(weight.dtype) @ weight
