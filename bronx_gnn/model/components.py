"""A layer that projects a node's features on their principal components."""

import torch
from jaxtyping import Float
from torch import Tensor, nn

from bronx_gnn.columns.components import principal_components, random_basis, tamed
from bronx_gnn.graph.features import Inputs
from bronx_gnn.graph.local import Nodes
from bronx_gnn.kernels.sparse import dropped_linear
from bronx_gnn.noise.addressed import Noise


class Components(nn.Module):
    """Until it is fitted it is a random projection, which keeps angles roughly."""

    basis: Float[Tensor, "features components"]
    centre: Float[Tensor, " components"]
    rarity: Float[Tensor, " features"]

    def __init__(self, features: int, count: int) -> None:
        super().__init__()
        self._is_words = False
        self.register_buffer("basis", random_basis(features, count))
        self.register_buffer("centre", torch.zeros(count))
        self.register_buffer("rarity", torch.ones(features))

    def adapt_to(self, features: Inputs) -> None:
        self._is_words = features.is_bag_of_words

    def fit(self, sample: Nodes) -> None:
        assert sample.features is not None
        basis, centre, rarity = principal_components(sample.features, len(self.centre), is_words=self._is_words)
        padding = (0, len(self.centre) - len(centre))
        self.basis.copy_(nn.functional.pad(basis, padding))
        self.centre.copy_(nn.functional.pad(centre, padding))
        if rarity is not None:
            self.rarity.copy_(rarity)

    def forward(self, nodes: Nodes, noise: Noise | None = None, rate: float = 0.0) -> Float[Tensor, "nodes components"]:
        """Rows of length 1. With `noise`, features first drop out at `rate`."""
        assert nodes.features is not None
        rows = tamed(nodes.features, self.rarity if self._is_words else None)
        return nn.functional.normalize(dropped_linear(rows, nodes.keys, self.basis, noise, rate) - self.centre)
