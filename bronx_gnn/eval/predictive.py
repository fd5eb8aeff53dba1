"""The posterior predictive (equation 9): class probabilities averaged over edge samples, a block of lanes at a time."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from bronx_gnn.diffusion.fused import largest_divisor
from bronx_gnn.diffusion.halo import HaloExchange
from bronx_gnn.diffusion.noise import Noise
from bronx_gnn.graph.local import Edges, LocalGraph
from bronx_gnn.model.edges import draw_logits
from bronx_gnn.model.network import Bronx, Projections

BLOCK_BYTES = 512 << 20
_ROWS_AT_ONCE = 1 << 16
_EVALUATION_STEP = -1
"""No training step has it, and every evaluation sees the same noise, so that they differ only by the weights."""


class Predictive(NamedTuple):
    probabilities: Float[Tensor, "owned classes"]
    aleatoric: Float[Tensor, " owned"]
    """The mean entropy of a single sample's probabilities, in nats."""


def lane_bytes(rows: int, edges: int, channels: int) -> int:
    """The peak memory of one lane in a block: six numbers an edge and seven states a node."""
    return 4 * (6 * edges + 7 * rows * channels)


def lanes_that_fit(rows: int, edges: int, channels: int) -> int:
    return max(1, BLOCK_BYTES // max(1, lane_bytes(rows, edges, channels)))


@torch.no_grad()
def predict(network: Bronx, graph: LocalGraph, halo: HaloExchange | None, seed: int, samples: int) -> Predictive:
    """The graph may be on the host while the network is on a GPU, which then holds the edges and one block."""
    device, home = network.output.weight.device, graph.nodes.ids.device
    edges, noise, owned = graph.edges.to(device), Noise(seed, _EVALUATION_STEP), graph.num_owned
    encoded = network.output.weight.new_empty(len(graph.nodes), network.settings.width, device=home)
    for rows in _row_blocks(len(encoded)):
        encoded[rows] = network.encoder(graph.nodes.take(torch.arange(rows.start, rows.stop, device=home)).to(device))

    # Workers exchange a block's rows, so they must all cut the lanes alike.
    size = edges.adjacency.num_columns, edges.adjacency.num_edges
    if halo is not None:
        size = halo.max_rows, halo.max_edges
    lanes = lanes_that_fit(*size, network.channels)
    head_blocks = _ranges(network.heads, largest_divisor(network.heads, lanes))
    sample_blocks = _ranges(samples, largest_divisor(samples, min(max(1, lanes // network.heads), 4)))

    probabilities, aleatoric = encoded.new_zeros(owned, network.classes), encoded.new_zeros(owned)
    state = encoded.new_empty(owned, len(sample_blocks[0]), network.heads, network.channels)
    block = None
    for some_samples in sample_blocks:
        for heads in head_blocks:
            if block is None or len(head_blocks) > 1:
                del block  # Before the next is made.
                block = _HeadBlock(network, encoded, edges, halo, heads)
            state[:, :, heads.start : heads.stop] = block.diffuse(noise, some_samples)[:owned]
        for rows in _row_blocks(owned):
            each = network.read_out(state[rows].to(device), graph.nodes.ids[rows]).softmax(-1)
            probabilities[rows] += each.sum(1).to(home)
            aleatoric[rows] += torch.special.entr(each).sum((1, 2)).to(home)
    return Predictive(probabilities.div_(samples), aleatoric.div_(samples))


class _HeadBlock:
    """Some heads' starting state and edge posterior, on the network's device."""

    def __init__(self, network: Bronx, encoded: Tensor, edges: Edges, halo: HaloExchange | None, heads: range) -> None:
        self._network, self._edges, self._halo, self._heads = network, edges, halo, heads
        device, chosen = edges.keys.device, slice(heads.start, heads.stop)
        self._start = encoded.unflatten(1, (1, network.heads, network.channels))[:, :, chosen].to(device).contiguous()
        shape = (len(encoded), len(heads), network.settings.edge_channels)
        projections = Projections(*(self._start.new_empty(shape) for _ in Projections._fields))
        for rows in _row_blocks(len(encoded)):
            pieces = network.project(network.normalise(encoded[rows].to(device)), chosen)
            for whole, piece in zip(projections, pieces, strict=True):
                whole[rows] = piece
        self._mean, self._log_scale = network.posterior(projections, edges, halo)

    def diffuse(self, noise: Noise, samples: range) -> Tensor:
        first = samples.start * self._network.heads + self._heads.start
        lanes = range(first, first + len(samples) * len(self._heads))
        logits = draw_logits(self._edges.keys, self._mean, self._log_scale, noise, lanes)
        return self._network.diffuse(logits, self._start, self._edges, self._halo)


def _ranges(total: int, size: int) -> list[range]:
    return [range(start, start + size) for start in range(0, total, size)]


def _row_blocks(rows: int) -> Iterator[slice]:
    return (slice(start, min(start + _ROWS_AT_ONCE, rows)) for start in range(0, rows, _ROWS_AT_ONCE))
