"""Indexing with repeats, summed in the same order every time, so that a resumed run is the same bit for bit.

CUDA's `index_add`, which is also the backward pass of `index_select`, sums in any order, and its accumulating
`index_put` sorts first. On a CPU it is the other way round: `index_put` is the one whose threads race.
"""

from torch import Tensor


def take(values: Tensor, index: Tensor) -> Tensor:
    """`values[index]`."""
    return values.index_select(0, index) if values.device.type == "cpu" else values[index]


def first_rows(values: Tensor, count: int) -> Tensor:
    # A slice of everything would still cost a copy in the backward pass.
    return values if len(values) == count else values[:count]


def add_at(target: Tensor, index: Tensor, values: Tensor) -> Tensor:
    """`target[index] += values`, in place."""
    if target.device.type == "cpu":
        return target.index_add_(0, index, values)
    return target.index_put_((index,), values, accumulate=True)
