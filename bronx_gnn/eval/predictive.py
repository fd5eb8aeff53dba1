"""The posterior predictive (equation 9): the forward pass, averaged over samples, in pieces that fit in memory."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from bronx_gnn import console
from bronx_gnn.distributed.ranks import leads
from bronx_gnn.errors import BadInput
from bronx_gnn.eval.executors import FromDisk, InChunks
from bronx_gnn.graph import on_disk
from bronx_gnn.graph.halo import Halo
from bronx_gnn.graph.local import LocalGraph
from bronx_gnn.kernels.fused import largest_divisor
from bronx_gnn.model.base import Model
from bronx_gnn.model.context import ForwardContext
from bronx_gnn.noise.addressed import Noise
from bronx_gnn.tasks.base import Task
from bronx_gnn.tasks.calibration import Predictive

PIECE_BYTES = 512 << 20
_ROWS_AT_ONCE = 1 << 16
_ROWS_IN_A_CACHE = 1 << 12
_CHANGED_AT_ONCE = 1 << 13
_MOST_SAMPLES_AT_ONCE = 4
_EVALUATION_STEP = -1
"""No training step has it, and every evaluation sees the same noise, so that they differ only by the weights."""


class Pass(NamedTuple):
    member: Model
    context: ForwardContext


StateReader = Callable[[Model, Float[Tensor, "nodes samples width"]], Tensor]
"""Gives something of each node from a member's last states, summed over their samples."""


class LargePredictive(Predictive):
    """A predictive that may lie on disk, and is then worked on in chunks."""

    def take(self, rows: Tensor | slice) -> Predictive:
        return type(self)(*(each[rows] if isinstance(rows, slice) else on_disk.take(each, rows) for each in self))

    def chunks(self) -> Iterator[Predictive]:
        return map(self.take, on_disk.chunks(self.moments))

    def changed(self, change: Callable[[slice, Predictive], Predictive]) -> "LargePredictive":
        """Give what a function makes of some rows at a time, which it gets on the host."""
        chunks = on_disk.by_chunks(lambda rows: change(rows, self.take(rows).to("cpu")), self.moments, _CHANGED_AT_ONCE)
        return type(self)(*(each.to(self.moments.device) for each in chunks))

    def of_examples(self, graph: LocalGraph) -> "LargePredictive":
        """Take each example's row. Pairs have been predicted as examples already."""
        return self if graph.examples.are_pairs else type(self)(*(on_disk.of_examples(each, graph) for each in self))


def lane_bytes(rows: int, edges: int, channels: int) -> int:
    """The peak memory of one lane in a piece: six numbers an edge and seven states a node."""
    return 4 * (6 * edges + 7 * rows * channels)


def lanes_that_fit(rows: int, edges: int, channels: int) -> int:
    return max(1, PIECE_BYTES // max(1, lane_bytes(rows, edges, channels)))


def predict(network: Model, task: Task, graph: LocalGraph, halo: Halo | None, seed: int, samples: int) -> Predictive:
    """Predict the examples with every training label fed in, as suits those that are held out."""
    passes = evaluation_passes(network, task, graph, halo, seed, samples)
    return LargePredictive(*mean_outputs(task, passes)).of_examples(graph)


@torch.no_grad()
def mean_outputs(task: Task, passes: Sequence[Pass], readers: Sequence[StateReader] = ()) -> list[Tensor]:
    """Give the fields of a `Predictive`, and after them the mean of what each reader gives.

    They are of the owned nodes, or of the examples if those are pairs, and lie on the device that has the nodes.
    """

    def sums(member: Model, context: ForwardContext) -> list[Tensor]:
        by_rows = context.executor.by_rows
        found = member.run(context)
        of_logits = by_rows(lambda rows: torch.column_stack(task.sums(rows)), found.logits)
        if not readers:
            return [of_logits]
        if found.state is None:
            raise BadInput(f"model.kind={member.settings.kind} has no hidden state to give. Leave out --embeddings.")
        return [of_logits, *(by_rows(partial(reader, member), found.state) for reader in readers)]

    samples = sum(each.context.num_samples for each in passes)
    totals: list[Tensor] = []
    encodings: dict[object, Tensor] = {}
    shows = isinstance(passes[0].context.executor, FromDisk) and leads()
    for member, context in console.counting(
        "Sample", passes, lambda each: each.context.num_samples, samples, show=shows
    ):
        found = sums(member, replace(context, encodings=encodings))
        for total in totals:
            _add(total, found.pop(0))
        totals = totals or found
    for total in totals:
        for rows in on_disk.chunks(total):
            total[rows] /= samples
    mean, *states = totals
    return [mean[:, :-2], on_disk.loaded(mean[:, -2]), on_disk.loaded(mean[:, -1]), *states]


def _add(total: Tensor, more: Tensor) -> None:
    for rows in on_disk.chunks(total):
        total[rows] += more[rows]


def evaluation_passes(
    network: Model, task: Task, graph: LocalGraph, halo: Halo | None, seed: int, samples: int, fold: int | None = None
) -> list[Pass]:
    """Plan passes that take `samples` samples together, or as many more as give each member the same number."""
    members = network.members()
    of_each = -(-samples // len(members)) if members[0].stochastic else 1
    executor = executor_for(network, graph, halo)
    if graph.edges.keys.device != network.device:
        graph = replace(graph, edges=graph.edges.to(network.device))
    lanes = _lanes_at_once(network, graph, halo)
    if members[0].samples_in_lanes:
        at_once = largest_divisor(of_each, min(max(1, lanes // network.heads), _MOST_SAMPLES_AT_ONCE))
        draws = [(_EVALUATION_STEP, range(start, start + at_once)) for start in range(0, of_each, at_once)]
    else:
        draws = [(_EVALUATION_STEP - sample, range(1)) for sample in range(of_each)]
    wanted = graph.examples.nodes if graph.examples.are_pairs else None
    context = partial(ForwardContext, graph, halo, task=task, executor=executor, wanted=wanted, fold=fold)
    return [
        Pass(member, context(Noise(seed, step).of_member(number), drawn))
        for number, member in enumerate(members)
        for step, drawn in draws
    ]


def executor_for(network: Model, graph: LocalGraph, halo: Halo | None) -> InChunks:
    """Choose the executor that bounds the memory of a pass without gradients."""
    heads = largest_divisor(network.heads, _lanes_at_once(network, graph, halo))
    kind = FromDisk if isinstance(graph.edges, on_disk.MappedEdges) else InChunks
    # Rows go through several small steps, and a CPU takes those quickest on a chunk that stays in its cache.
    is_cached = kind is InChunks and network.device.type == "cpu"
    rows = min(_ROWS_AT_ONCE, _ROWS_IN_A_CACHE * torch.get_num_threads()) if is_cached else _ROWS_AT_ONCE
    return kind(network.device, graph.nodes.ids.device, rows, heads)


def _lanes_at_once(network: Model, graph: LocalGraph, halo: Halo | None) -> int:
    """Workers exchange a piece's rows, so they all cut alike."""
    adjacency = graph.edges.adjacency
    rows, edges = (adjacency.num_columns, adjacency.num_edges) if halo is None else (halo.max_rows, halo.max_edges)
    return lanes_that_fit(rows, edges, network.channels)
