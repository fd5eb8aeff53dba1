"""The script that `metis.py` runs: it reads a graph from the current folder and writes `assignment.npy` there."""

import contextlib
import json
import sys
from pathlib import Path

import numpy as np


def with_dgl(offsets: np.ndarray, columns: np.ndarray, sizes: np.ndarray, parts: int, whole: bool) -> np.ndarray:
    import dgl
    import torch

    num_nodes = len(sizes)
    dgl.seed(0)
    no_edge_ids = torch.empty(0, dtype=torch.int64)
    structure = (torch.from_numpy(offsets).long(), torch.from_numpy(columns.astype(np.int64)), no_edge_ids)
    graph = dgl.graph(("csr", structure), num_nodes=num_nodes)
    # DGL has no argument for the nodes' weights. To balance edges it takes their degrees, so ours stand in for those.
    dgl.DGLGraph.in_degrees = lambda *_, **__: torch.from_numpy(sizes)
    old_numbers = None
    if whole:
        # It fails when it comes to build a part that has no edges. The METIS step inside it does not mind them.
        with contextlib.suppress(IndexError, dgl.DGLError):
            old_numbers, _ = dgl.distributed.partition_graph(
                graph, "g", parts, "parts", return_mapping=True, balance_edges=True
            )
    if old_numbers is None:
        return dgl.metis_partition_assignment(graph, parts, balance_edges=True).numpy()

    # DGL renumbers the nodes so that each part is a range, and gives the old number of each.
    [ranges] = json.loads(Path("parts/g.json").read_text())["node_map"].values()
    assignment = np.empty(num_nodes, np.int32)
    for part, (start, stop) in enumerate(ranges):
        assignment[old_numbers[start:stop].numpy()] = part
    return assignment


def with_pymetis(offsets: np.ndarray, columns: np.ndarray, sizes: np.ndarray, parts: int) -> np.ndarray:
    import pymetis

    index = pymetis.zero_copy_dtype()
    strengths = _summable(np.load("strengths.npy")).astype(index) if Path("strengths.npy").exists() else None
    adjacency = pymetis.CSRAdjacency(offsets.astype(index), columns.astype(index))
    options = pymetis.Options(seed=0)
    weights = _summable(sizes).astype(index)
    cut = pymetis.part_graph(parts, adjacency, vweights=weights, eweights=strengths, options=options)
    return np.asarray(cut.vertex_part)


def _summable(weights: np.ndarray) -> np.ndarray:
    """Scale weights down where their sum would not fit the 32 bits that some builds of METIS have."""
    return -(-weights // (1 + weights.sum() // 2**29))


def main(method: str, parts: int) -> None:
    offsets = np.load("offsets.npy")
    columns = np.load("columns.npy", mmap_mode="r")
    sizes = np.load("sizes.npy")
    if method == "pymetis":
        assignment = with_pymetis(offsets, columns, sizes, parts)
    else:
        assignment = with_dgl(offsets, columns, sizes, parts, method.endswith("partition_graph"))
    np.save("assignment.npy", assignment.astype(np.int32))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
