"""What a backend does, and which one serves a device."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from bronx_gnn.diffusion.halo import HaloExchange
from bronx_gnn.diffusion.reference import Reference
from bronx_gnn.errors import BadInput
from bronx_gnn.graph.adjacency import Adjacency


class Backend(Protocol):
    """The three operations that touch every edge, each differentiable. `Reference` gives their shapes."""

    def series(
        self,
        adjacency: Adjacency,
        weights: Tensor,
        x: Tensor,
        coefficients: Sequence[float],
        halo: HaloExchange | None = None,
    ) -> Tensor:
        """`Σ coefficients[k] P^k x`, where `P` is `weights` divided by their sum over each row."""

    def edge_scores(self, adjacency: Adjacency, keys: Tensor, queries: Tensor) -> Tensor:
        """For each edge and lane, the source's key dotted with the destination's query."""

    def edge_kl(
        self, adjacency: Adjacency, mean: Tensor, log_scale: Tensor, prior_mean: Tensor, prior_log_scale: Tensor
    ) -> Tensor:
        """The KL of each edge's normal from its source's, summed over the first `len(mean)` edges."""


def choose_backend(name: str, device: torch.device) -> Backend:
    if name == "auto":
        name = "numba" if device.type == "cpu" else "torch"
    if name == "torch":
        return Reference()
    if device.type != "cpu":
        raise BadInput(f"diffusion.backend={name} does not run on {device.type}. Set diffusion.backend=auto.")
    from bronx_gnn.diffusion.cpu.backend import NumbaBackend

    return NumbaBackend()
