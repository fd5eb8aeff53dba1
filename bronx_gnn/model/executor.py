"""How the steps of a forward pass are run. A model says what treats each row or head alone, and no more."""

from collections.abc import Callable, Iterable, Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from bronx_gnn.graph.local import Edges, LocalGraph, Nodes
from bronx_gnn.kernels.backends import Backend, choose_backend


class Executor:
    """Runs all rows and heads at once, as training does. Those in `eval/executors.py` bound a prediction's memory."""

    def backend(self, name: str, device: torch.device) -> Backend:
        """Choose the kernels for `diffusion.backend`."""
        return choose_backend(name, device)

    def by_rows(self, function: Callable[..., Tensor], *inputs: Tensor | Nodes) -> Tensor:
        """Give `function(*inputs)`, for a function that treats each node by itself."""
        return function(*inputs)

    def by_heads(self, function: Callable[[range], Tensor], heads: int) -> Float[Tensor, "nodes samples heads ..."]:
        """Give `function(range(heads))`, for a function that treats each head by itself."""
        return function(range(heads))

    def by_edges(self, function: Callable[[Edges], Sequence[Tensor]], edges: Edges) -> Sequence[Tensor]:
        """Give `function(edges)`, for a function that treats each edge by itself and gives tensors of one shape."""
        return function(edges)

    def prepare(self, normalise: Callable[[Tensor], Tensor], state: Tensor) -> Tensor:
        """Give the state that `project` takes. It is normalised once here, or else chunk by chunk there."""
        return normalise(state)

    def project(
        self,
        key: object,
        function: Callable[[Tensor], Sequence[Tensor]],
        normalise: Callable[[Tensor], Tensor],
        prepared: Tensor,
    ) -> Sequence[Tensor]:
        """Apply a function of each node's normalised state, whose results have one shape. `key` names the function."""
        return function(prepared)

    def joined_edges(self, pieces: Iterable[Tensor]) -> Tensor:
        """Concatenate the values of consecutive edges."""
        return torch.cat(list(pieces))

    def divided(self, state: Tensor, divisor: float) -> Tensor:
        """Give `state / divisor`. It may overwrite `state`."""
        return state / divisor

    def on_device(self, values: Tensor) -> Tensor:
        """Bring a result of `by_rows` or `by_heads` to where the kernels run."""
        return values

    def whole_on_device(self, graph: LocalGraph) -> LocalGraph:
        return graph


AT_ONCE = Executor()
