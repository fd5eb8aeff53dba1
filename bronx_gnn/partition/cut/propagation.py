"""Label propagation with a cap on each label's weight, over edges on disk and with one result on any workers.

The nodes are divided into blocks, and the blocks into rounds, by the graph alone. In a round, each block's nodes choose
their labels in turn, seeing their own block's choices and no other's. So any worker can take any block. All workers
then make all of the round's moves in one order, as far as there is room.
"""

from dataclasses import dataclass

import numpy as np

from bronx_gnn import console
from bronx_gnn.distributed.world import World
from bronx_gnn.graph.chunks import row_chunks
from bronx_gnn.graph.rows import Incoming
from bronx_gnn.jit import Kernel, over_rows
from bronx_gnn.storage import mapped

_ROUNDS = 16
_FEWEST_BLOCKS = 4 * _ROUNDS
_MOST_EDGES_IN_A_BLOCK = 1 << 21
_REFINING_SWEEPS = 6
_IMBALANCE = 1.05
_SETTLED = 0.002
"""The share of the nodes that may still move in the last sweep."""


@dataclass(frozen=True)
class Propagation:
    structure: Incoming
    """Symmetric."""
    sizes: np.ndarray
    """Each node's weight."""
    world: World
    shows: bool = False
    """Whether to show the progress."""

    def refine(self, assignment: np.ndarray, parts: int) -> None:
        """Move single nodes to cut fewer edges, in place. A collective call."""
        even = self.sizes.sum() / parts
        self.run("Refining", assignment, int(even / _IMBALANCE**2), int(even * _IMBALANCE), _REFINING_SWEEPS)

    def run(self, title: str, labels: np.ndarray, least: int, most: int, sweeps: int) -> None:
        """Change `labels` in place. None grows lighter than `least` or heavier than `most`. A collective call."""
        loads = np.bincount(labels, self.sizes).astype(np.int64)
        pull = np.zeros(len(loads), np.int32)
        edges = np.clip(self.structure.nnz // _FEWEST_BLOCKS, 1, _MOST_EDGES_IN_A_BLOCK)
        blocks = row_chunks(self.structure.indptr, int(edges))
        with console.progress(title, sweeps * _ROUNDS, show=self.shows) as advance:
            for sweep in range(sweeps):
                before = labels.copy()
                for turn in range(_ROUNDS):
                    own = blocks[turn::_ROUNDS][self.world.rank :: self.world.size]
                    wishes = {block.start: self._wishes(block, sweep, most, labels, loads, pull) for block in own}
                    wishes = {start: each for theirs in self.world.gather(wishes) for start, each in theirs.items()}
                    for start in sorted(wishes):
                        over_rows(_grant, (), 1, *wishes[start], self.sizes, least, most, labels, loads)
                    advance(sweep * _ROUNDS + turn + 1, "")
                if np.mean(labels != before) <= _SETTLED:
                    return

    def _wishes(
        self, block: slice, sweep: int, most: int, labels: np.ndarray, loads: np.ndarray, pull: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Find the block's nodes that would move, and where to."""
        rows = self.structure[block]
        mapped.release()
        nodes = (block.start + np.argsort(np.diff(rows.indptr), kind="stable")).astype(np.int32)
        wished = np.empty(len(nodes), np.int32)
        pattern = (block.start, rows.indptr.astype(np.int64), rows.indices.astype(np.int32, copy=False))
        over_rows(_wish, (), 1, *pattern, nodes, sweep, self.sizes, most, labels, loads, pull, wished)
        moves = wished != labels[nodes]
        return nodes[moves], wished[moves]


def _wish() -> Kernel:
    """Let each node in turn take the label that most of its neighbours have, if that has room. Then undo it all."""

    def kernel(
        _: np.ndarray,
        first: int,
        offsets: np.ndarray,
        columns: np.ndarray,
        nodes: np.ndarray,
        sweep: int,
        sizes: np.ndarray,
        most: int,
        labels: np.ndarray,
        loads: np.ndarray,
        pull: np.ndarray,
        wished: np.ndarray,
    ) -> None:
        before = labels[nodes]
        around = np.empty(np.diff(offsets).max(), np.int32)
        for node in nodes:
            start = offsets[node - first]
            degree = offsets[node - first + 1] - start
            for at in range(degree):
                around[at] = labels[columns[start + at]]
            for at in range(degree):
                pull[around[at]] += 1
            best = labels[node]
            loads[best] -= sizes[node]
            strongest = pull[best]
            # Ties go to the first one met. From the same place in every row, they would all go to low numbers.
            shift = (node * 2654435761 + sweep * 40503) % max(degree, 1)
            for step in range(degree):
                at = step + shift
                label = around[at if at < degree else at - degree]
                if pull[label] > strongest and loads[label] + sizes[node] <= most:
                    best = label
                    strongest = pull[label]
                pull[label] = 0
            labels[node] = best
            loads[best] += sizes[node]
        for at, node in enumerate(nodes):
            wished[at] = labels[node]
            loads[wished[at]] -= sizes[node]
            loads[before[at]] += sizes[node]
            labels[node] = before[at]

    return kernel


def _grant() -> Kernel:
    """Make the moves that have room. A label that all have left takes nobody, or two nodes would only swap theirs."""

    def kernel(
        _: np.ndarray,
        nodes: np.ndarray,
        wished: np.ndarray,
        sizes: np.ndarray,
        least: int,
        most: int,
        labels: np.ndarray,
        loads: np.ndarray,
    ) -> None:
        for at, node in enumerate(nodes):
            label = wished[at]
            may_leave = loads[labels[node]] - sizes[node] >= least
            if may_leave and 0 < loads[label] <= most - sizes[node]:
                loads[labels[node]] -= sizes[node]
                loads[label] += sizes[node]
                labels[node] = label

    return kernel
