"""The halo as the model sees it: rows that follow its own, whose values come from elsewhere."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, Protocol

import torch
from jaxtyping import Float
from torch import Tensor


class Halo(Protocol):
    """Every method is a collective call. `distributed/halo.py` has the one that exchanges rows between workers."""

    num_owned: int
    num_rows: int
    """The owned rows and the halo's."""
    max_rows: int
    max_edges: int
    """The most on any worker. Block sizes follow from these, so that all workers choose alike."""

    def filling(self, rows: Float[Tensor, "rows ..."]) -> AbstractContextManager[None]:
        """Overwrite the halo rows with their owners' values, while the block works without them."""

    def accumulating_to_owners(self, rows: Float[Tensor, "rows ..."]) -> AbstractContextManager[None]:
        """The transpose of `filling`: add each halo row to its owner's row, which the block may still work out."""

    def sum(self, values: Tensor) -> Tensor:
        """Sum over all workers."""


def with_halo(owned: Float[Tensor, "owned ..."], halo: Halo | None) -> Float[Tensor, "rows ..."]:
    """Append the halo's rows to the owned ones, differentiably."""
    with fetching(owned, halo) as rows:
        return rows


@contextmanager
def fetching(owned: Float[Tensor, "owned ..."], halo: Halo | None) -> Iterator[Float[Tensor, "rows ..."]]:
    """`with_halo`, while other work goes on. The rows may be read only after the `with` block."""
    with ExitStack() as under_way:
        yield owned if halo is None else _WithHalo.apply(owned, halo, under_way)


class _WithHalo(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, owned: Tensor, halo: Halo, under_way: ExitStack) -> Tensor:
        ctx.halo = halo
        rows = owned.new_empty(halo.num_rows, *owned.shape[1:])
        rows[: halo.num_owned] = owned
        under_way.enter_context(halo.filling(rows.data))
        return rows

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        grad = grad.clone(memory_format=torch.contiguous_format)
        with ctx.halo.accumulating_to_owners(grad):
            return grad[: ctx.halo.num_owned], None, None


def summed_over_workers(values: Tensor, halo: Halo | None) -> Tensor:
    """Sum over all workers, differentiably."""
    return values if halo is None else _Summed.apply(values, halo)


def mean_over_workers(total: Tensor, count: int, halo: Halo | None) -> Tensor:
    """Average all workers' rows, given the sum and the count of this one's. The mean of no rows is 0."""
    sums = summed_over_workers(torch.cat([total.flatten(), total.new_full((1,), count)]), halo)
    return sums[:-1].view_as(total) / sums[-1].clamp_min(1)


class _Summed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, halo: Halo) -> Tensor:
        ctx.halo = halo
        return halo.sum(values)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.halo.sum(grad), None
