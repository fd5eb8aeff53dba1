"""How much memory training and evaluation need, worked out before they start.

The factors count the arrays that each stage holds at its peak. `benchmarks/scale.py` checks them.
"""

import contextlib
import os
from collections.abc import Iterator
from typing import NamedTuple

import torch

from bronx_gnn import console, machine
from bronx_gnn.config import dotted
from bronx_gnn.config.defaults import BASELINES
from bronx_gnn.config.schema import Settings
from bronx_gnn.diffusion.series import coefficients, from_others
from bronx_gnn.distributed import devices, ranks
from bronx_gnn.distributed.world import World
from bronx_gnn.errors import BadInput
from bronx_gnn.eval.novelty import COMPONENTS
from bronx_gnn.eval.predictive import lane_bytes, lanes_that_fit
from bronx_gnn.graph.schema import Schema
from bronx_gnn.graph.split import TRAIN
from bronx_gnn.graph.whole import Size
from bronx_gnn.kernels.cpu import streamed
from bronx_gnn.kernels.fused import KEPT_HISTORY_BYTES
from bronx_gnn.partition.manifest import Manifest
from bronx_gnn.storage import files, scratch
from bronx_gnn.tasks.base import task_for

PROCESS_BYTES = 600e6
"""Python and the libraries."""
_CHUNKS_BYTES = 300e6
"""The chunks from disk that are being worked on."""
_TYPICAL_CLASSES = 50
_CUDA_BYTES = 800e6
"""CUDA's context and libraries, on the GPU and again on its host."""
_BYTES_PER_EDGE = 16
"""An edge's two ends and its key."""
_TENSORS_OF_OFFSETS = 12
"""For each head: the offsets of the edges' logits, their gradients, and the temporaries that they come from."""
SMALLER_EVALUATION = "Spread the workers over more machines"


class Needs(NamedTuple):
    """The bytes that each worker needs."""

    training: float
    evaluation: float
    training_on_device: float
    evaluation_on_device: float
    """The shares of the first two that a GPU takes off its host."""
    evaluation_from_disk: float
    evaluation_scratch: float


def size_of_shards(manifest: Manifest, settings: Settings, split: int | None = None) -> Size:
    """Measure what one split's examples reach, or else all."""
    nodes, edges = manifest.size_of(manifest.section(split))
    features = manifest.graph_schema.features
    values = 0
    if features and settings.takes_features:
        values = features.entries * (1 if features.layout == "dense" else 2)
    return Size(nodes, edges, values * nodes // max(1, manifest.size_of(manifest.section(TRAIN))[0]))


def worker_memory(
    size: Size,
    settings: Settings,
    workers: int,
    classes: int = _TYPICAL_CLASSES,
    backend: str = "numba",
    schema: Schema | None = None,
) -> Needs:
    settings = _as_wide_as_what_diffuses(settings, schema)
    parts = int(settings.partition.parts)
    model = settings.model
    share = -(-parts // workers) / parts
    owned = share * size.nodes
    edges = share * (size.edges + size.nodes)
    # At worst a worker's halo is every other node. It is seldom more than three times its own.
    rows = min(size.nodes, 4 * owned)
    edge_width = schema.edge_width if schema else 0
    has_offsets = edge_width > 0 or model.likeness or model.evidence is True
    # An edge's numbers are held with their places, in two orders. Blocks go without self-loops, in a copy.
    structure = (_BYTES_PER_EDGE + 20 * edge_width) * edges * (2 if model.blocks else 1)
    features = 4 * share * size.feature_values
    graph = structure + features + 4 * size.nodes
    channels = model.width // model.heads
    lanes = min(lanes_that_fit(int(rows), int(edges), channels), 4 * model.heads)
    state = 4 * owned * (model.width * (1 + max(1, lanes // model.heads)) + 3 * classes)
    state += 4 * owned * model.heads * (3 * model.edge_channels + 2)  # What the edges' distributions are made from.
    if model.blocks:  # The state, its norm, the values, the message and the next state.
        state += 4 * owned * model.width * 5 * max(1, lanes // model.heads)
    if size.feature_values:  # The measure of novelty comes afterwards, beside the predictive.
        state = max(state, 4 * owned * (COMPONENTS + model.width + classes))
    piece: float = lanes * lane_bytes(int(rows), int(edges), channels)
    if backend == "torch":  # A product's messages, before and after they are weighed.
        piece += 8 * edges * lanes * channels
    if has_offsets:
        piece += 4 * edges * lanes * _TENSORS_OF_OFFSETS / 3
    evaluation = PROCESS_BYTES + graph + state + piece
    from_disk = _from_disk(size.nodes, owned, rows, settings) if model.kind not in BASELINES else evaluation
    # Besides the graph and the states, one lane's weights and the offsets.
    on_disk = (from_disk, graph + state + 4 * edges * (4 if has_offsets else 1))

    if settings.halo.mode == "exact":
        own = Size(int(owned), int(edges), int(share * size.feature_values))
        step = _step(own, rows, settings, classes, backend, has_offsets=has_offsets)
        return Needs(PROCESS_BYTES + graph + step, evaluation, step + structure + features, piece + structure, *on_disk)
    with_halo = (1 + min(settings.halo.size, settings.halo.candidates, parts - 1)) / parts
    sampled = Size(*(int(with_halo * count) for count in (size.nodes, size.edges + size.nodes, size.feature_values)))
    step = _step(sampled, sampled.nodes, settings, classes, backend, has_offsets=has_offsets)
    stored = (1 + settings.halo.candidates) * (5 * size.edges + 4 * size.feature_values) / parts
    busy = min(workers, settings.train.parts_in_a_step(parts))
    cache = min(settings.train.cache_gb * 1e9, stored * parts / busy)
    return Needs(PROCESS_BYTES + step + cache + 6 * stored, evaluation, step, piece + structure, *on_disk)


def _as_wide_as_what_diffuses(settings: Settings, schema: Schema | None) -> Settings:
    model = settings.model
    if model.blocks or not (model.feature_norm and schema and schema.features):
        return settings
    channels = -(-(model.components or schema.features.width) // model.heads)
    return dotted.changed(settings, {"model.width": max(model.width, channels * model.heads)})


def _from_disk(nodes: float, owned: float, rows: float, settings: Settings) -> float:
    """What stays in memory: arrays over the nodes, and one lane's values, result, two states and outgoing rows."""
    channels = settings.model.width // settings.model.heads
    at_once = min(channels, max(1, streamed.MOST_STATE_BYTES // (4 * rows + 1)))
    lane = 4 * (2 * owned * channels + at_once * (2 * rows + (rows - owned)))
    return PROCESS_BYTES + _CHUNKS_BYTES + 4 * nodes + 70 * owned + 16 * rows + lane


def _step(size: Size, rows: float, settings: Settings, classes: int, backend: str, *, has_offsets: bool) -> float:
    nodes, edges, feature_values = size
    model = settings.model
    diffusion = settings.diffusion
    samples = settings.train.samples
    sites = max(1, model.blocks)
    if model.blocks:
        terms = sites * (len(from_others(model.block_time, diffusion.tolerance)) - 1)
        of_nodes = nodes * samples * (model.width * (6 + 11 * model.blocks) + 4 * classes)
        of_nodes += 12 * min(feature_values, 64 * nodes)  # Their places among the bins, in two orders.
    else:
        terms = len(coefficients(diffusion.time, diffusion.source, diffusion.tolerance))
        of_nodes = nodes * (model.width * (6 + 6 * samples) + 4 * samples * classes)
    state_bytes = 2 if diffusion.states == "bfloat16" else 4
    history = min(state_bytes * terms * rows * samples * model.width, 1.5 * KEPT_HISTORY_BYTES)
    # Each site keeps its weights. One at a time has their gradient, and the shares in two orders.
    of_edge = model.heads * (samples * (sites + 4) + (3 if settings.train.agreement else 0)) + 6
    if has_offsets:
        of_edge += samples * sites * model.heads * _TENSORS_OF_OFFSETS
    if backend == "triton":  # The four gradients that are then summed by source.
        of_edge += 5 * model.heads * (samples if model.blocks else 1)
    # Dropout keeps a mask as wide as the state. Without Triton, hashing it takes three tensors of 64 bits more.
    of_nodes += nodes * samples * model.width * (7 if backend == "torch" else 1) * (model.output_dropout > 0)
    if backend == "torch":  # Autograd keeps every product's messages twice, and each step of the sampling and the KL.
        history = 0
        of_edge += samples * (model.width * (2 * terms + 2) + sites * model.heads * (4 * model.edge_channels + 16))
    return history + 4 * (of_nodes + edges * of_edge + 2 * feature_values)


def check_workers(needs: Needs, settings: Settings, local_workers: int, device: torch.device) -> None:
    cure = _smaller_training(settings)
    _check_stage("Training", needs.training, needs.training_on_device, local_workers, device, cure)
    _check_evaluation(needs, local_workers, device)


def check_evaluation(manifest: Manifest, schema: Schema, settings: Settings, world: World, backend: str) -> bool:
    """Say whether the evaluation has to be from disk. If it would not fit that way either, it is refused."""
    settings = dotted.changed(settings, {"partition.parts": len(manifest.section(TRAIN))})
    outputs = task_for(schema, settings).outputs
    size = size_of_shards(manifest, settings)
    needs = worker_memory(size, settings, world.size, outputs, backend, manifest.graph_schema)
    return _check_evaluation(needs, ranks.local_workers(), world.device)


@contextlib.contextmanager
def advising_on_memory(cure: str) -> Iterator[None]:
    """Report running out of memory as bad input, since the same job would only run out again."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        on_host = isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error)
        if not (on_host or isinstance(error, torch.OutOfMemoryError) or "CUDA error: out of memory" in str(error)):
            raise
        raise BadInput(f"{'This machine' if on_host else 'The GPU'} ran out of memory. {cure}.") from None


def cure_of_training(settings: Settings) -> str:
    of_evaluation = SMALLER_EVALUATION[0].lower() + SMALLER_EVALUATION[1:]
    of_training = f"{_smaller_training(settings)}, or lower model.width or train.samples"
    return f"{of_training}. For the final evaluation, {of_evaluation}"


def _smaller_training(settings: Settings) -> str:
    return "Set halo.mode=sampled" if settings.halo.mode == "exact" else "Cut more parts, or lower train.cache_gb"


def _check_evaluation(needs: Needs, local_workers: int, device: torch.device) -> bool:
    stage = "The final evaluation"
    try:
        _check_stage(stage, needs.evaluation, needs.evaluation_on_device, local_workers, device, SMALLER_EVALUATION)
    except BadInput:
        check_memory(stage, needs.evaluation_from_disk * local_workers, SMALLER_EVALUATION)
    else:
        return False
    check_scratch(stage, needs.evaluation_scratch * local_workers)
    return True


def _check_stage(
    stage: str, in_all: float, on_device: float, local_workers: int, device: torch.device, cure: str
) -> None:
    if device.type != "cuda":
        check_memory(stage, in_all * local_workers, cure)
        return
    # What goes to the GPU is first read on the host, which the evaluation's estimate covers.
    check_memory(stage, (in_all - on_device + _CUDA_BYTES) * local_workers, cure)
    needed = on_device + _CUDA_BYTES
    available = devices.memory_of(device)
    if needed > available and "BRONX_MEMORY_GB" not in os.environ:
        raise BadInput(
            f"{stage} needs about {console.size(needed)} of each GPU's memory, and there is {console.size(available)}. "
            f"{cure}. To try anyway, set BRONX_MEMORY_GB to the host's memory."
        )


def check_memory(stage: str, needed: float, cure: str) -> None:
    available = machine.available_memory()
    if needed > available:
        raise BadInput(
            f"{stage} needs about {console.size(needed)} of memory here, and {console.size(available)} is available. "
            f"{cure}. To try anyway, set BRONX_MEMORY_GB to a higher figure."
        )


def check_scratch(stage: str, needed: float) -> None:
    free = files.free_bytes(scratch.folder())
    if needed > free:
        raise BadInput(
            f"{stage} needs about {console.size(needed)} of scratch space, and {scratch.folder()} has "
            f"{console.size(free)} free. Choose another --scratch."
        )
