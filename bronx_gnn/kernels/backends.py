"""What a backend does, and which one serves a device."""

import functools
import warnings
from collections.abc import Sequence
from typing import ClassVar, Protocol

import torch
from torch import Tensor

from bronx_gnn.errors import BadInput
from bronx_gnn.graph.adjacency import Adjacency
from bronx_gnn.graph.halo import Halo
from bronx_gnn.kernels.reference import EdgeFactors, EdgeNoise, EdgeSample, NormalParameters, Reference
from bronx_gnn.kernels.self_check import disagreement


class Backend(Protocol):
    """The operations that touch every edge, each differentiable. `Reference` gives their shapes."""

    name: ClassVar[str]

    def series(
        self,
        adjacency: Adjacency,
        weights: Tensor,
        x: Tensor,
        coefficients: Sequence[float],
        halo: Halo | None = None,
        sharing: int = 1,
        state_type: torch.dtype | None = None,
    ) -> Tensor:
        """`Σ coefficients[k] P^k x`, where `P` is `weights` divided by their sum over each row.

        `sharing` is the number of such calls in a step, among which the memory for the backward pass is divided.
        A `state_type` of bfloat16 lets the states between the products be rounded to that.
        """

    def edge_scores(self, adjacency: Adjacency, keys: Tensor, queries: Tensor) -> Tensor:
        """Dot the source's key with the destination's query, for each edge and lane."""

    def edge_normals(self, adjacency: Adjacency, factors: EdgeFactors) -> NormalParameters:
        """The mean and the log scale of each edge's logit."""

    def sample_edges(
        self, adjacency: Adjacency, posterior: EdgeFactors, prior: NormalParameters, counted: int, noise: EdgeNoise
    ) -> EdgeSample:
        """The sigmoid of a sample of each edge's normals, and the first `counted` edges' KL from their sources' prior.

        Where the noise has more lanes than the posterior, they are further samples of it.
        """


def choose_backend(name: str, device: torch.device) -> Backend:
    """`auto` gives way to the reference, with a warning, where Triton does not work. `triton` does not."""
    resolved = resolve_backend(name, device)
    if resolved == "numba":
        from bronx_gnn.kernels.cpu.backend import NumbaBackend

        return NumbaBackend()
    if resolved == "torch":
        return Reference()
    backend = checked_triton(device)
    if not isinstance(backend, str):
        return backend
    problem = f"The Triton backend cannot be used on {device}: {backend.rstrip('.')}."
    if name == "triton":
        raise BadInput(f"{problem} Mend that, or set diffusion.backend=torch, which is slower and needs more memory.")
    warnings.warn(f"{problem} The slower torch backend runs in its place.", RuntimeWarning, stacklevel=1)
    return Reference()


def resolve_backend(name: str, device: torch.device) -> str:
    """What `auto` means here. It touches no device."""
    fastest = {"cpu": "numba", "cuda": "triton"}.get(device.type, "torch")
    if name not in ("auto", "torch", fastest):
        raise BadInput(f"diffusion.backend={name} does not run on {device.type}. Set diffusion.backend=auto.")
    return fastest if name == "auto" else name


@functools.cache
def checked_triton(device: torch.device) -> Backend | str:
    """The Triton backend if it agrees with the reference on this device, and otherwise what is wrong."""
    try:
        from bronx_gnn.kernels.gpu.backend import TritonBackend
    except ImportError as error:
        return str(error)
    backend = TritonBackend()
    return disagreement(backend, device) or backend
