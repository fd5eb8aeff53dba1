"""Short random walks from single nodes, held to their likeliest ends, and the dot products of sparse rows.

They keep to one thread, since the thread that samples halos calls them, and may not use Numba's pool.
"""

import numpy as np
import torch
from jaxtyping import Float, Int64
from numpy import ndarray
from torch import Tensor

from bronx_gnn.graph.adjacency import Adjacency
from bronx_gnn.graph.local import SparseRows
from bronx_gnn.jit import Kernel, run_kernel


def walk(
    neighbours: Adjacency, starts: Int64[Tensor, " walks"], avoided: Int64[Tensor, " walks"], hops: int, width: int
) -> list[SparseRows]:
    """Give for each hop the chances of the `width` likeliest nodes, with a row for each start.

    A walk never takes an edge between its start and the node that it avoids, in either direction. From each node it
    takes one of the first `width` other edges. No sum and no tie depends on how the nodes are numbered.
    """
    nodes = torch.zeros(hops, len(starts), width, dtype=torch.int32)
    chances = torch.zeros(hops, len(starts), width)
    arguments = (neighbours.offsets, neighbours.columns, starts.contiguous(), avoided.contiguous(), nodes, chances)
    run_kernel(_walk, (), np.array([0, len(starts)]), *arguments)
    found = []
    for of_nodes, of_chances in zip(nodes.numpy(), chances.numpy(), strict=True):
        is_used = of_chances > 0
        offsets = torch.from_numpy(np.pad(is_used.sum(1).cumsum(), (1, 0)))
        pattern = Adjacency(offsets, torch.from_numpy(of_nodes[is_used]), neighbours.num_rows)
        found.append(SparseRows(pattern, torch.from_numpy(of_chances[is_used])))
    return found


def row_dots(first: SparseRows, of_first: Tensor, second: SparseRows, of_second: Tensor) -> Float[Tensor, " pairs"]:
    """Dot the rows `first[of_first]` with `second[of_second]`. It is quickest where `of_first` comes in runs."""
    dots = torch.empty(len(of_first))
    arguments = [
        each
        for matrix, rows in ((first, of_first), (second, of_second))
        for each in (rows.contiguous(), matrix.pattern.offsets, matrix.pattern.columns, matrix.values)
    ]
    run_kernel(_row_dots, (), np.array([0, len(dots)]), *arguments, first.pattern.num_columns, dots)
    return dots


def meeting_chances(
    offsets: ndarray,
    neighbours: ndarray,
    moments: ndarray,
    pairs: tuple[ndarray, ndarray, ndarray],
    width: int,
) -> Float[ndarray, "2 pairs"]:
    """Give the chance that one hop from a pair's destination ends where one hop from its source does, and where two do.

    A node's edges are in the order of their moments, and a hop takes one of the last `width` before the pair's own.
    `pairs` are the sources, destinations and moments. It is quickest where the same source and moment come in runs.
    """
    chances = np.zeros((2, len(pairs[0])), np.float32)
    arguments = [np.ascontiguousarray(each, np.int64) for each in (offsets, neighbours, moments, *pairs)]
    run_kernel(_meeting_chances, (), np.array([0, len(pairs[0])]), *arguments, width, chances)
    return chances


def _walk() -> Kernel:
    def kernel(
        bounds: ndarray,
        offsets: ndarray,
        columns: ndarray,
        starts: ndarray,
        avoided: ndarray,
        nodes: ndarray,
        chances: ndarray,
    ) -> None:
        hops, _, width = nodes.shape
        place_of = np.zeros(len(offsets) - 1, np.int32)  # Counted from 1, so that untouched pages cost nothing.
        reached = np.empty(width * width, np.int32)
        arrived = np.empty(width * width, np.float32)
        taken = np.empty(width, np.int32)
        for row in range(bounds[0], bounds[1]):
            start = starts[row]
            other = avoided[row]
            walking = 1
            for hop in range(hops):
                count = 0
                for at in range(walking):
                    node = nodes[hop - 1, row, at] if hop else start
                    barred = other if node == start else start if node == other else -1
                    ways = 0
                    for edge in range(offsets[node], offsets[node + 1]):
                        if columns[edge] != barred and ways < width:
                            taken[ways] = columns[edge]
                            ways += 1
                    share = np.float32((chances[hop - 1, row, at] if hop else 1.0) / max(ways, 1))
                    for way in range(ways):
                        if not place_of[taken[way]]:
                            reached[count] = taken[way]
                            arrived[count] = 0
                            count += 1
                            place_of[taken[way]] = count
                        arrived[place_of[taken[way]] - 1] += share

                least = np.partition(arrived[:count], count - width)[count - width] if count > width else 0.0
                ties = width - np.sum(arrived[:count] > least) if count > width else 0
                walking = 0
                for at in range(count):
                    place_of[reached[at]] = 0
                    if arrived[at] > least or (arrived[at] == least and ties > 0):
                        ties -= arrived[at] == least
                        nodes[hop, row, walking] = reached[at]
                        chances[hop, row, walking] = arrived[at]
                        walking += 1

    return kernel


def _meeting_chances() -> Kernel:
    def kernel(
        bounds: ndarray,
        offsets: ndarray,
        neighbours: ndarray,
        moments: ndarray,
        sources: ndarray,
        destinations: ndarray,
        asked_at: ndarray,
        width: int,
        chances: ndarray,
    ) -> None:
        def latest(node: int, moment: int) -> ndarray:
            start = offsets[node]
            stop = start + np.searchsorted(moments[start : offsets[node + 1]], moment)
            return neighbours[max(start, stop - width) : stop]

        arrived = np.zeros((len(offsets) - 1, 2), np.float32)
        reached = np.empty(width + width * width, np.int64)
        count = 0
        for pair in range(bounds[0], bounds[1]):
            source = sources[pair]
            moment = asked_at[pair]
            if pair == bounds[0] or source != sources[pair - 1] or moment != asked_at[pair - 1]:
                for node in reached[:count]:
                    arrived[node, 0] = arrived[node, 1] = 0
                count = 0
                near = latest(source, moment)
                for middle in near:
                    arrived[middle, 0] += 1 / len(near)
                    reached[count] = middle
                    count += 1
                    far = latest(middle, moment)
                    for node in far:
                        arrived[node, 1] += (node != source) / (len(near) * len(far))
                        reached[count] = node
                        count += 1
            theirs = latest(destinations[pair], moment)
            for node in theirs:
                for hop in range(2):
                    chances[hop, pair] += arrived[node, hop] / len(theirs)

    return kernel


def _row_dots() -> Kernel:
    def kernel(
        bounds: ndarray,
        rows: ndarray,
        offsets: ndarray,
        columns: ndarray,
        values: ndarray,
        other_rows: ndarray,
        other_offsets: ndarray,
        other_columns: ndarray,
        other_values: ndarray,
        width: int,
        dots: ndarray,
    ) -> None:
        dense = np.zeros(width, np.float32)
        start = stop = 0
        for pair in range(bounds[0], bounds[1]):
            if pair == bounds[0] or rows[pair] != rows[pair - 1]:
                for entry in range(start, stop):
                    dense[columns[entry]] = 0
                start = offsets[rows[pair]]
                stop = offsets[rows[pair] + 1]
                for entry in range(start, stop):
                    dense[columns[entry]] = values[entry]
            total = 0.0
            for entry in range(other_offsets[other_rows[pair]], other_offsets[other_rows[pair] + 1]):
                total += dense[other_columns[entry]] * other_values[entry]
            dots[pair] = total

    return kernel
