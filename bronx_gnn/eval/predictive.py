"""The posterior predictive (equation 9): class probabilities averaged over edge samples, a block of lanes at a time."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from bronx_gnn.diffusion.fused import largest_divisor
from bronx_gnn.diffusion.halo import HaloExchange
from bronx_gnn.diffusion.noise import Noise
from bronx_gnn.diffusion.solvers import Diffusion
from bronx_gnn.graph.local import Edges, LocalGraph
from bronx_gnn.model.base import Model, Pass
from bronx_gnn.model.edges import draw_logits, weights_of
from bronx_gnn.model.likelihoods import Classes, Numbers, Predictive
from bronx_gnn.model.network import Bronx

BLOCK_BYTES = 512 << 20
_ROWS_AT_ONCE = 1 << 16
_EVALUATION_STEP = -1
"""No training step has it, and every evaluation sees the same noise, so that they differ only by the weights."""
_SMOOTHING_TIME = 4.0


def lane_bytes(rows: int, edges: int, channels: int) -> int:
    """The peak memory of one lane in a block: six numbers an edge and seven states a node."""
    return 4 * (6 * edges + 7 * rows * channels)


def lanes_that_fit(rows: int, edges: int, channels: int) -> int:
    return max(1, BLOCK_BYTES // max(1, lane_bytes(rows, edges, channels)))


@torch.no_grad()
def predict(
    network: Model, likelihood: Classes | Numbers, graph: LocalGraph, halo: HaloExchange | None, seed: int, samples: int
) -> Predictive:
    if isinstance(network, Bronx):
        return _in_blocks(network, likelihood, graph, halo, seed, samples)
    home, on_device, samples = graph.nodes.ids.device, graph.to(network.device), samples if network.stochastic else 1
    passes = (Pass(on_device, halo, Noise(seed, _EVALUATION_STEP - each), 1, training=False) for each in range(samples))
    sums = (likelihood.sums(network.run(each).logits[: graph.num_owned]) for each in passes)
    totals = functools.reduce(lambda first, second: Predictive(*map(torch.add, first, second)), sums)
    return Predictive(*(total.to(home) / samples for total in totals))


def _in_blocks(
    network: Bronx, likelihood: Classes | Numbers, graph: LocalGraph, halo: HaloExchange | None, seed: int, samples: int
) -> Predictive:
    """The graph may be on the host while the network is on a GPU, which then holds the edges and one block."""
    device, home, owned = network.device, graph.nodes.ids.device, graph.num_owned
    edges, noise, encoded = graph.edges.to(device), Noise(seed, _EVALUATION_STEP), encode(network, graph)
    head_blocks, lanes = blocks_of_heads(network, edges, halo)
    sample_blocks = _ranges(samples, largest_divisor(samples, min(max(1, lanes // network.heads), 4)))

    totals = Predictive(encoded.new_zeros(owned, likelihood.moments), *encoded.new_zeros(2, owned))
    state = encoded.new_empty(owned, len(sample_blocks[0]), network.heads, network.channels)
    block = None
    for some_samples in sample_blocks:
        for heads in head_blocks:
            if block is None or len(head_blocks) > 1:
                del block  # Before the next is made.
                block = HeadBlock(network, encoded, edges, halo, heads)
            state[:, :, heads.start : heads.stop] = block.diffuse(noise, some_samples)[:owned]
        for rows in _row_blocks(owned):
            sums = likelihood.sums(network.read_out(state[rows].to(device), graph.nodes.ids[rows]))
            for total, piece in zip(totals, sums, strict=True):
                total[rows] += piece.to(home)
    return Predictive(*(total.div_(samples) for total in totals))


@torch.no_grad()
def smooth(values: Tensor, network: Model, graph: LocalGraph, halo: HaloExchange | None) -> Tensor:
    """A number for each node, averaged over its neighbourhood. Nodes of an unseen kind tend to link to each other."""
    edges = graph.edges.to(network.device)
    weights = torch.ones_like(edges.keys, dtype=values.dtype) if edges.weights is None else edges.weights
    diffusion, start = Diffusion(network.backend, _SMOOTHING_TIME), values.to(network.device).view(-1, 1, 1)
    return diffusion(edges.adjacency, weights.unsqueeze(1), start, halo).flatten().to(values.device)


def encode(network: Bronx, graph: LocalGraph) -> Tensor:
    """On the graph's device."""
    home = graph.nodes.ids.device
    encoded = network.output.weight.new_empty(len(graph.nodes), network.width, device=home)
    for rows in _row_blocks(len(encoded)):
        some = graph.nodes.take(torch.arange(rows.start, rows.stop, device=home))
        encoded[rows] = network.encoder(some.to(network.device))
    return encoded


def blocks_of_heads(network: Bronx, edges: Edges, halo: HaloExchange | None) -> tuple[list[range], int]:
    """Also how many lanes fit. Workers exchange a block's rows, so they all cut the lanes alike."""
    rows, count = (
        (edges.adjacency.num_columns, edges.adjacency.num_edges) if halo is None else (halo.max_rows, halo.max_edges)
    )
    lanes = lanes_that_fit(rows, count, network.channels)
    return _ranges(network.heads, largest_divisor(network.heads, lanes)), lanes


class HeadBlock:
    """Some heads' starting state and edge posterior, on the network's device."""

    def __init__(self, network: Bronx, encoded: Tensor, edges: Edges, halo: HaloExchange | None, heads: range) -> None:
        self._network, self._edges, self._halo, self._heads = network, edges, halo, heads
        device, chosen = network.device, slice(heads.start, heads.stop)
        self._start = encoded.unflatten(1, (1, network.heads, network.channels))[:, :, chosen].to(device).contiguous()
        by_rows = (network.posterior(network.normalise(rows.to(device))) for rows in encoded.split(_ROWS_AT_ONCE))
        pieces = [[each[:, chosen].clone() for each in of_nodes] for of_nodes in by_rows]
        of_nodes = [torch.cat(each) for each in zip(*pieces, strict=True)]
        self.mean, self.log_scale = network.edge_posterior(of_nodes, edges, halo)

    def diffuse(self, noise: Noise, samples: range) -> Tensor:
        first = samples.start * self._network.heads + self._heads.start
        lanes = range(first, first + len(samples) * len(self._heads))
        logits = draw_logits(self._edges.keys, self.mean, self.log_scale, noise, lanes)
        return self._network.diffuse(weights_of(logits), self._start, self._edges, self._halo)


def _ranges(total: int, size: int) -> list[range]:
    return [range(start, start + size) for start in range(0, total, size)]


def _row_blocks(rows: int) -> Iterator[slice]:
    return (slice(start, min(start + _ROWS_AT_ONCE, rows)) for start in range(0, rows, _ROWS_AT_ONCE))
