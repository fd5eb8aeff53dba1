"""Sparse features, with dropout, times a dense matrix."""

from functools import partial
from typing import Any

import torch
from jaxtyping import Float, Int64
from torch import Tensor

from bronx_gnn.graph.local import SparseRows
from bronx_gnn.noise.addressed import Noise, uniform
from bronx_gnn.noise.keys import pair_keys

_ENTRIES_IN_A_BAG = 1024


def dropped_linear(
    features: Tensor | SparseRows, keys: Int64[Tensor, " nodes"], weight: Tensor, noise: Noise | None, rate: float
) -> Float[Tensor, "nodes width"]:
    """`sparse_linear`, for features that may be dense."""
    if isinstance(features, SparseRows):
        return sparse_linear(features, keys, weight, noise, rate)
    if noise is not None and rate:
        features = features * noise.dropout("input_dropout", keys, features.shape[1], rate)
    return features.to(weight.dtype) @ weight


def sparse_linear(
    features: SparseRows, keys: Int64[Tensor, " nodes"], weight: Tensor, noise: Noise | None, rate: float
) -> Float[Tensor, "nodes width"]:
    """Multiply sparse rows by `weight`. With `noise`, each entry drops out at `rate`, by its node and its feature."""
    stream, rate = (0, 0.0) if noise is None else (noise.stream("input_dropout"), rate)
    return _SparseLinear.apply(weight, features, keys, stream, rate)


class _SparseLinear(torch.autograd.Function):
    """torch's own backward pass sorts the entries anew each time. This keeps the transpose, and no mask."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, features: SparseRows, keys: Tensor, stream: int, rate: float) -> Tensor:
        # An entry's key is the sum of its row's and its column's, so the transpose finds the same mask.
        of_nodes = pair_keys(keys, torch.zeros_like(keys))
        of_features = torch.arange(len(weight), device=keys.device)
        ctx.features = features
        ctx.mask = (of_features, of_nodes, stream, rate)
        return _times(features, weight, of_nodes, of_features, stream, rate)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None, None]:
        return _times(ctx.features.transpose, grad, *ctx.mask), None, None, None, None


def _times(matrix: SparseRows, dense: Tensor, *mask: Any) -> Tensor:
    if dense.device.type != "cpu":
        return times_in_torch(matrix, dense, *mask)
    from bronx_gnn.kernels.cpu.sparse import times

    return times(matrix, dense, *mask)


def times_in_torch(
    matrix: SparseRows, dense: Tensor, row_keys: Tensor, column_keys: Tensor, stream: int, rate: float
) -> Tensor:
    pattern = matrix.pattern
    values = matrix.values.to(dense.dtype)
    if not pattern.num_edges:
        return dense.new_zeros(pattern.num_rows, dense.shape[1])
    if rate:
        keys = row_keys.index_select(0, pattern.rows) + column_keys.index_select(0, pattern.columns)
        values = values * (uniform(stream, keys, range(1)).squeeze(1) >= rate) / (1 - rate)
    bags = partial(torch.nn.functional.embedding_bag, mode="sum", include_last_offset=True)
    # A GPU gives each bag one thread, and a relation or a bin has a row with most of the entries. So rows are cut at
    # fixed places, and then their pieces are summed.
    cuts = torch.arange(0, pattern.num_edges, _ENTRIES_IN_A_BAG, device=dense.device)
    pieces = torch.cat([pattern.offsets, cuts]).sort().values
    sums = bags(pattern.columns, dense.detach().contiguous(), pieces, per_sample_weights=values)
    cuts_before = (pattern.offsets + _ENTRIES_IN_A_BAG - 1) // _ENTRIES_IN_A_BAG
    firsts = torch.arange(len(cuts_before), device=dense.device) + cuts_before
    return bags(torch.arange(len(sums), device=dense.device), sums, firsts)
