"""The principal components of encoded features: where a node lies, in a few numbers that no label has shaped."""

import torch
from jaxtyping import Float
from torch import Tensor, nn

from bronx_gnn.graph.features import Inputs
from bronx_gnn.graph.indexing import add_at, take
from bronx_gnn.graph.local import SparseRows
from bronx_gnn.kernels.sparse import sparse_linear

_MOST_NODES = 20_000
_MOST_ENTRIES = 5_000_000
"""These bound the sample that gives the components, which every worker holds."""
_ITERATIONS = 8
_LARGEST = 1e19
"""Its square fits float32."""


def sample_size(features: Inputs, nodes: int) -> float:
    return min(_MOST_NODES, _MOST_ENTRIES * nodes / max(nodes, features.entries))


def principal_components(
    sample: Tensor | SparseRows, count: int, *, is_words: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Give the basis, the centre and the words' rarity. No more than `count` features are their own components."""
    rarity = rarity_in(sample) if is_words and isinstance(sample, SparseRows) else None
    rows = tamed(sample, rarity)
    transposed = rows.transpose if isinstance(rows, SparseRows) else rows.T
    mean = times(transposed, torch.ones(len(sample), 1)).squeeze(1) / len(sample)
    if len(mean) <= count:
        return torch.eye(len(mean)), mean, rarity
    # Subspace iteration, on the kernel for sparse rows. `torch.pca_lowrank` would draw from the global generator.
    basis = random_basis(len(mean), count)
    for _ in range(_ITERATIONS):
        stretched = times(transposed, times(rows, basis) - mean @ basis)
        # A small shift keeps rounding from choosing the last columns, where the sample has too few directions.
        basis = torch.linalg.qr(stretched + 1e-3 * stretched.norm(dim=0).amax() * basis).Q.contiguous()
    return basis, mean @ basis, rarity


def rarity_in(sample: SparseRows) -> Float[Tensor, " features"]:
    """Give each feature's inverse document frequency."""
    pattern = sample.pattern
    return 1 + ((1 + len(sample)) / (1 + torch.bincount(pattern.columns, minlength=pattern.num_columns))).log()


def tamed(features: Tensor | SparseRows, rarity: Tensor | None) -> Tensor | SparseRows:
    """Give TF-IDF rows of length 1, or else numbers whose tails are drawn in, so that no one cell decides."""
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


def random_basis(features: int, count: int) -> Tensor:
    return torch.randn(features, count, generator=torch.Generator().manual_seed(0))
