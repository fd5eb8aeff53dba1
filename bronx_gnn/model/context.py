"""What differs from one use of the forward pass to the next: the graph, the noise, how edges are sampled, and how
much is worked on at once."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from jaxtyping import Float, Int64
from torch import Tensor

from bronx_gnn.distributed.halo import HaloExchange
from bronx_gnn.graph import on_disk
from bronx_gnn.graph.local import LocalGraph, Nodes
from bronx_gnn.kernels.reference import EdgeNoise
from bronx_gnn.model.edge_posterior import EdgeSite
from bronx_gnn.noise.addressed import Noise
from bronx_gnn.tasks.base import Task

EdgeSampler = Callable[[EdgeSite], Float[Tensor, "edges samples heads"]]


def draw(site: EdgeSite) -> Tensor:
    """The sampler of predictions, which keeps nothing and has no gradient."""
    return site.posterior.sample()


class Pieces(NamedTuple):
    """How a pass without gradients bounds its memory. Nodes' states stay on the host, and `device` has one piece.

    Where the graph is on disk, so are they.
    """

    device: torch.device
    rows: int
    heads: int


@dataclass(frozen=True)
class ForwardContext:
    graph: LocalGraph
    halo: HaloExchange | None
    noise: Noise
    samples: range
    """The numbers of this pass's samples. A sample has the same noise in whichever pass it is."""
    training: bool = False
    task: Task | None = None
    """Without one, no label is fed in."""
    fold: int | None = None
    """In a prediction, the fold of training nodes whose labels are held back."""
    sample_edges: EdgeSampler = draw
    pieces: Pieces | None = None
    share: float = 1.0
    """The owned nodes over those of the whole graph. A KL of weights is shared out by it, to count once."""
    block: int | None = None
    """The number of the block that the pass is in."""
    wanted: Int64[Tensor, " wanted"] | None = None
    """The owned rows whose logits will be read, if not all. A model may give zeros for the others."""

    def named(self, purpose: str) -> str:
        """A name for noise or for a site that is this block's own."""
        return purpose if self.block is None else f"{purpose}/{self.block}"

    @property
    def dropout(self) -> Noise | None:
        return self.noise if self.training else None

    @property
    def num_samples(self) -> int:
        return len(self.samples)

    def in_one_piece(self) -> "ForwardContext":
        """The same with all of the graph on the device, for a model that cannot work in pieces."""
        return self if self.pieces is None else replace(self, graph=self.graph.to(self.pieces.device), pieces=None)

    def edge_noise(self, heads: range, all_heads: int) -> EdgeNoise:
        """The noise of some heads. Lane `s · all_heads + h` is sample `s` of head `h`, however the lanes are cut."""
        assert self.num_samples == 1 or len(heads) == all_heads
        first = self.samples.start * all_heads + heads.start
        lanes = range(first, first + self.num_samples * len(heads))
        return EdgeNoise(self.noise, self.named("edges"), self.graph.edges.keys, lanes)

    def by_rows(self, function: Callable[..., Tensor], *inputs: Tensor | Nodes) -> Tensor:
        """`function(*inputs)`, for a function that treats each node by itself."""
        if self.pieces is None:
            return function(*inputs)
        device, size, _ = self.pieces
        rows = len(inputs[0])
        starts = range(0, max(rows, 1), size)
        results = (function(*(each[start : start + size].to(device) for each in inputs)) for start in starts)
        return self._joined(results, rows, dim=0)

    def by_heads(self, function: Callable[[range], Tensor], heads: int) -> Float[Tensor, "nodes samples heads ..."]:
        """`function(range(heads))`, for a function that treats each head by itself."""
        if self.pieces is None:
            return function(range(heads))
        size = self.pieces.heads
        return self._joined((function(range(start, start + size)) for start in range(0, heads, size)), heads, dim=2)

    def _joined(self, results: Iterator[Tensor], length: int, dim: int) -> Tensor:
        """`torch.cat` on the host, without ever holding all of the pieces beside the whole."""
        host = self.graph.nodes.ids.device
        piece: Tensor | None = next(results)
        assert piece is not None
        if piece.shape[dim] == length:
            return piece.to(host)
        shape = (*piece.shape[:dim], length, *piece.shape[dim + 1 :])
        whole = (
            on_disk.empty(shape, piece.dtype) if self.graph.edges.are_on_disk else piece.new_empty(shape, device=host)
        )
        start = 0
        while piece is not None:
            on_disk.copy(piece, whole.narrow(dim, start, piece.shape[dim]))
            start += piece.shape[dim]
            del piece
            piece = next(results, None)
        return whole


def of_heads(values: Float[Tensor, "nodes samples heads ..."], heads: range) -> Tensor:
    # A slice of everything would still cost a copy in the backward pass.
    return values if len(heads) == values.shape[2] else values[:, :, heads.start : heads.stop]
