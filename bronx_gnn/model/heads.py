"""Heads, which turn the states of an example's nodes into its outputs."""

from collections.abc import Callable, Sequence

from jaxtyping import Float
from torch import Tensor, nn

Dropout = Callable[[Tensor], Tensor]
"""Drops units of `[examples, samples, width]` in training, by the examples' keys."""


class Head(nn.Module):
    """The last layers. A head must treat each example by itself, since a worker sees only its own."""

    def forward(
        self, states: Sequence[Float[Tensor, "examples samples width"]], dropout: Dropout
    ) -> Float[Tensor, "examples samples outputs"]:
        """`states` has a tensor for each end of the examples."""
        raise NotImplementedError


class NodeHead(Head):
    def __init__(self, hidden: nn.Module, width: int, outputs: int, *, drops: bool) -> None:
        super().__init__()
        self.hidden = hidden
        self.output = nn.Linear(width, outputs)
        self._drops = drops

    def forward(self, states: Sequence[Tensor], dropout: Dropout) -> Tensor:
        [state] = states
        hidden = self.hidden(state)
        return self.output(dropout(hidden) if self._drops else hidden)
