"""Assigning nodes to parts with METIS, in a child process.

The child gives its memory back when it ends, keeps DGL's printing and stray files out of the user's way, and turns a
crash inside METIS into an error of ours.
"""

import errno
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from scipy.sparse import csr_array

from bronx_gnn.distributed.world import World
from bronx_gnn.errors import JobFailed
from bronx_gnn.graph.rows import Incoming
from bronx_gnn.partition.cut.propagation import Propagation
from bronx_gnn.storage import files, mapped

BYTES_PER_EDGE = {"dgl.distributed.partition_graph": 200, "dgl.metis_partition_assignment": 100, "pymetis": 100}
"""The child's peak memory for each directed edge."""

_MOST_BYTES_FOR_PARTITION_GRAPH = 4e9
_MOST_EDGES_IN_CLEARED_MEMORY = 20_000_000
_MAKE_ROOM = "Make room, and run the command again."


def choose_method(num_edges: int, parts: int, memory: float) -> str:
    """Choose how METIS is called. `partition_graph` also builds every part, so past a few GB only its METIS step runs.

    Both give the same assignment, so the choice may depend on the machine.
    """
    if parts == 1:
        return "none"
    if importlib.util.find_spec("dgl") is None:
        return "pymetis"
    room = min(memory / 2, _MOST_BYTES_FOR_PARTITION_GRAPH)
    whole = "dgl.distributed.partition_graph"
    return whole if BYTES_PER_EDGE[whole] * num_edges <= room else "dgl.metis_partition_assignment"


def node_weights(offsets: np.ndarray) -> np.ndarray:
    """Weigh a node by its degree plus the mean degree, so that nodes and edges are balanced as a sum.

    Each further thing to balance costs edges, and training nodes need none, since losses are divided by global counts.
    """
    return np.diff(offsets).astype(np.int64) + max(1, int(offsets[-1]) // (len(offsets) - 1))


def cut_whole(incoming: Incoming, parts: int, method: str, scratch: Path) -> np.ndarray:
    nodes = incoming.shape[0]
    if parts == 1 or nodes < parts or not incoming.nnz:  # METIS would crash, or have nothing to go by.
        return (np.arange(nodes) * parts // max(1, nodes)).astype(np.int32)

    # METIS corrupts its heap on edges that are repeated or one-way.
    structure = incoming[0:nodes].astype(bool, copy=False)
    structure = structure + structure.T
    sizes = node_weights(structure.indptr)
    arrays = {"offsets": structure.indptr, "columns": structure.indices, "sizes": sizes}
    assignment = _in_child(arrays, parts, method, scratch, _environment(incoming.nnz))
    # DGL has METIS refine only once at each level, which leaves some edges to gain.
    Propagation(structure, sizes, World()).refine(assignment, parts)
    return assignment


def cut_weighted(strengths: csr_array, sizes: np.ndarray, parts: int, scratch: Path) -> np.ndarray:
    """Cut a symmetric graph whose edges and nodes have whole weights. DGL's wrapper takes none for edges."""
    arrays = {"offsets": strengths.indptr, "columns": strengths.indices, "strengths": strengths.data, "sizes": sizes}
    return _in_child(arrays, parts, "pymetis", scratch, dict(os.environ))


def _in_child(
    arrays: dict[str, np.ndarray], parts: int, method: str, scratch: Path, environment: dict[str, str]
) -> np.ndarray:
    with files.reporting_full_disk(scratch, _MAKE_ROOM), tempfile.TemporaryDirectory(dir=scratch) as temporary:
        folder = Path(temporary).absolute()
        for name, array in arrays.items():
            mapped.save_array(folder / f"{name}.npy", array)
        # -P: the script's folder, whose modules would shadow others, stays off the path.
        child = subprocess.run(
            [sys.executable, "-P", str(Path(__file__).with_name("metis_child.py")), method, str(parts)],
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
        if child.returncode and shutil.disk_usage(folder).free < 1 << 20:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        if child.returncode:
            cause = "it was killed, most likely for want of memory" if child.returncode == -9 else child.stderr[-2000:]
            raise JobFailed(f"METIS failed in {method} with exit code {child.returncode}: {cause}")
        return np.load(folder / "assignment.npy")


def _environment(num_edges: int) -> dict[str, str]:
    """Clear the child's heap. DGL's METIS reads memory that it has not written, so one graph gets several cuts.

    glibc can clear every block that it hands out, but for those from a thread's cache. That also commits the pages
    which METIS reserves and never uses, which the largest graphs cannot spare.
    """
    cleared = {"MALLOC_PERTURB_": "255", "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"}
    return os.environ | {"DGLBACKEND": "pytorch"} | (cleared if num_edges <= _MOST_EDGES_IN_CLEARED_MEMORY else {})
