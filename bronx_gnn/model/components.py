"""The principal components of the features: where a node lies, in a few numbers that no label has shaped."""

import torch
from jaxtyping import Float
from torch import Tensor, nn

from bronx_gnn.graph.features import Inputs
from bronx_gnn.graph.indexing import add_at, take
from bronx_gnn.graph.local import Nodes, SparseRows
from bronx_gnn.kernels.sparse import dropped_linear, sparse_linear
from bronx_gnn.noise.addressed import Noise

_MOST_NODES = 20_000
_MOST_ENTRIES = 5_000_000
"""Of the sample that gives the components, which every worker holds."""
_ITERATIONS = 8
_LARGEST = 1e19
"""Its square fits float32."""


class Components(nn.Module):
    """Until it is fitted it is a random projection, which keeps angles roughly."""

    basis: Float[Tensor, "features components"]
    centre: Float[Tensor, " components"]
    rarity: Float[Tensor, " features"]

    def __init__(self, features: int, count: int) -> None:
        super().__init__()
        self._is_words = False
        self.register_buffer("basis", _random_basis(features, count))
        self.register_buffer("centre", torch.zeros(count))
        self.register_buffer("rarity", torch.ones(features))

    def adapt_to(self, features: Inputs) -> None:
        self._is_words = features.is_bag_of_words

    def fit(self, sample: Nodes) -> None:
        basis, centre, rarity = principal_components(sample, len(self.centre), is_words=self._is_words)
        padding = (0, len(self.centre) - len(centre))
        self.basis.copy_(nn.functional.pad(basis, padding))
        self.centre.copy_(nn.functional.pad(centre, padding))
        if rarity is not None:
            self.rarity.copy_(rarity)

    def forward(self, nodes: Nodes, noise: Noise | None = None, rate: float = 0.0) -> Float[Tensor, "nodes components"]:
        """Rows of length 1. With `noise`, features first drop out at `rate`."""
        rows = tamed(nodes, self.rarity if self._is_words else None)
        return nn.functional.normalize(dropped_linear(rows, nodes.keys, self.basis, noise, rate) - self.centre)


def sample_size(features: Inputs, nodes: int) -> float:
    return min(_MOST_NODES, _MOST_ENTRIES * nodes / max(nodes, features.entries))


def principal_components(sample: Nodes, count: int, *, is_words: bool) -> tuple[Tensor, Tensor, Tensor | None]:
    """The basis, the centre and the words' rarity. No more than `count` features are their own components."""
    rarity = None
    if is_words and isinstance(sample.features, SparseRows):
        pattern = sample.features.pattern
        rarity = 1 + ((1 + len(sample)) / (1 + torch.bincount(pattern.columns, minlength=pattern.num_columns))).log()
    rows = tamed(sample, rarity)
    transposed = rows.transpose if isinstance(rows, SparseRows) else rows.T
    mean = times(transposed, torch.ones(len(sample), 1)).squeeze(1) / len(sample)
    if len(mean) <= count:
        return torch.eye(len(mean)), mean, rarity
    # Subspace iteration, on the kernel for sparse rows. `torch.pca_lowrank` would draw from the global generator.
    basis = _random_basis(len(mean), count)
    for _ in range(_ITERATIONS):
        stretched = times(transposed, times(rows, basis) - mean @ basis)
        # A small shift keeps rounding from choosing the last columns, where the sample has too few directions.
        basis = torch.linalg.qr(stretched + 1e-3 * stretched.norm(dim=0).amax() * basis).Q.contiguous()
    return basis, mean @ basis, rarity


def tamed(nodes: Nodes, rarity: Tensor | None) -> Tensor | SparseRows:
    """TF-IDF rows of length 1, or else numbers whose tails are drawn in, so that no one cell decides."""
    features = nodes.features
    assert features is not None
    if not isinstance(features, SparseRows):
        numbers = _asinh(features.float())
        return numbers if rarity is None else nn.functional.normalize(numbers * rarity.to(numbers.device))
    pattern = features.pattern
    values = _asinh(features.values)
    if rarity is not None:
        values = values * take(rarity.to(values.device), pattern.columns)
        lengths = add_at(values.new_zeros(pattern.num_rows), pattern.rows, values.square()).sqrt()
        values = values / take(lengths.clamp_min(1e-12), pattern.rows)
    return SparseRows(pattern, values)


def _asinh(values: Tensor) -> Tensor:
    """Give the inverse hyperbolic sine, with 0 for a NaN. On a CPU, torch's own takes one number at a time."""
    size = values.nan_to_num().abs().clamp_max_(_LARGEST)
    square = size.square()
    return (size + square / (1 + (1 + square).sqrt_())).log1p_().copysign_(values)


def times(rows: Tensor | SparseRows, dense: Tensor) -> Tensor:
    if isinstance(rows, Tensor):
        return rows.to(dense.dtype) @ dense
    return sparse_linear(rows, torch.arange(rows.pattern.num_rows, device=dense.device), dense, None, 0.0)


def _random_basis(features: int, count: int) -> Tensor:
    return torch.randn(features, count, generator=torch.Generator().manual_seed(0))
