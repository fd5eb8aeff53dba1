"""The diffusion as others would write it. Each maker builds its graph once, outside the timing, and gives a function
of `weights` and `x`. Where a peer has a choice of layout, the benchmark tries each and keeps the faster."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bronx_gnn.diffusion.series import coefficients

Diffuse = Callable[[Tensor, Tensor], Tensor]


def _dgl_operator(edge_index: Tensor, nodes: int, lanes_last: bool) -> Callable[..., Any]:
    import dgl

    graph = dgl.graph(tuple(edge_index), num_nodes=nodes, idtype=torch.int32, device=edge_index.device)
    graph.create_formats_()

    def solve(weights: Tensor, x: Tensor, solver: Callable[[Callable[[Tensor], Tensor], Tensor], Tensor]) -> Tensor:
        shares = dgl.ops.e_div_v(graph, weights, dgl.ops.copy_e_sum(graph, weights)).unsqueeze(1 if lanes_last else 2)
        start = x.transpose(1, 2).contiguous() if lanes_last else x
        result = solver(lambda state: dgl.ops.u_mul_e_sum(graph, state, shares), start)
        return result.transpose(1, 2) if lanes_last else result

    return solve


def dgl_dopri5(edge_index: Tensor, nodes: int, time: float, tolerance: float, lanes_last: bool) -> Diffuse:
    from torchdiffeq import odeint

    def solver(product: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        times = torch.tensor([0.0, time], device=x.device)
        return odeint(lambda _, state: product(state) - state, x, times, rtol=tolerance, atol=tolerance)[-1]

    solve = _dgl_operator(edge_index, nodes, lanes_last)
    return lambda weights, x: solve(weights, x, solver)


def dgl_series(edge_index: Tensor, nodes: int, time: float, tolerance: float, lanes_last: bool) -> Diffuse:
    solve = _dgl_operator(edge_index, nodes, lanes_last)
    return lambda weights, x: solve(weights, x, lambda product, start: _horner(product, start, time, tolerance))


def sparse_series(edge_index: Tensor, nodes: int, time: float, tolerance: float, lanes: int) -> Diffuse:
    """All lanes as one block-diagonal CSR matrix, with its transpose made beforehand for the backward pass."""
    warnings.filterwarnings("ignore", "Sparse")
    sources, destinations = edge_index
    shift = torch.arange(lanes, device=edge_index.device).unsqueeze(1)

    def pattern(rows: Tensor, columns: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        order = (rows * nodes + columns).argsort()
        offsets = torch.nn.functional.pad(rows.bincount(minlength=nodes).repeat(lanes).cumsum(0), (1, 0)).int()
        indices = (columns[order] + shift * nodes).flatten().int()
        return order, lambda values: torch.sparse_csr_tensor(offsets, indices, values, (lanes * nodes,) * 2)

    (order, matrix), (back_order, back_matrix) = pattern(destinations, sources), pattern(sources, destinations)

    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, values: Tensor, back_values: Tensor, state: Tensor) -> Tensor:
            ctx.save_for_backward(values, back_values, state)
            return matrix(values) @ state

        @staticmethod
        def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor]:
            values, back_values, state = ctx.saved_tensors
            grad_values = torch.sparse.sampled_addmm(matrix(values), grad, state.T, beta=0).values()
            return grad_values, None, back_matrix(back_values) @ grad

    def diffuse(weights: Tensor, x: Tensor) -> Tensor:
        totals = weights.new_zeros(nodes, lanes).index_add(0, destinations, weights)
        shares = weights / totals.index_select(0, destinations)
        values, back_values = shares.index_select(0, order).T.flatten(), shares.detach()[back_order].T.flatten()
        start = x.transpose(0, 1).reshape(lanes * nodes, -1)
        result = _horner(lambda state: Product.apply(values, back_values, state), start, time, tolerance)
        return result.view(lanes, nodes, -1).transpose(0, 1)

    return diffuse


def _horner(product: Callable[[Tensor], Tensor], x: Tensor, time: float, tolerance: float) -> Tensor:
    *terms, last = coefficients(time, 0.0, tolerance)
    state = last * x
    for term in reversed(terms):
        state = torch.add(product(state), x, alpha=term)
    return state
