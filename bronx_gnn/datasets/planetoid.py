"""Cora, CiteSeer and PubMed with their public split (Yang et al. 2016), from the original Python 2 pickles."""

import collections
import pickle
from pathlib import Path
from typing import Any

import numpy as np
from scipy.sparse import csr_array, vstack

from bronx_gnn.datasets.dataset import Dataset
from bronx_gnn.errors import BadInput
from bronx_gnn.graph.rows import two_way
from bronx_gnn.graph.split import NONE, TEST, TRAIN, VAL

_VALIDATION_NODES = 500


class _Matrix:
    """Stands in for SciPy's matrix: it takes the pickled fields and runs nothing."""

    data: np.ndarray
    indices: np.ndarray
    indptr: np.ndarray
    _shape: tuple[int, int]

    def checked(self) -> csr_array:
        matrix = csr_array((self.data, self.indices, self.indptr), shape=self._shape, dtype=np.float32)
        matrix.check_format(full_check=True)
        return matrix


class _Unpickler(pickle.Unpickler):
    """A pickle may call whatever it can name, so it may name only these."""

    def find_class(self, module: str, name: str) -> Any:
        allowed = {
            ("numpy", "ndarray"): np.ndarray,
            ("numpy", "dtype"): np.dtype,
            ("numpy.core.multiarray", "_reconstruct"): np.empty(0).__reduce__()[0],
            ("scipy.sparse.csr", "csr_matrix"): _Matrix,
            ("collections", "defaultdict"): collections.defaultdict,
            ("__builtin__", "list"): list,
        }
        if (module, name) not in allowed:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, which no Planetoid file needs")
        return allowed[module, name]


def unpickle(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            return _Unpickler(file, encoding="latin1").load()
    except Exception as error:  # A damaged pickle can raise anything.
        raise BadInput(f"{path} is damaged: {error}. Delete it to have it downloaded again.") from None


def read_planetoid(folder: Path, name: str) -> Dataset:
    allx, ally, tx, ty, y, neighbours = (
        unpickle(folder / f"ind.{name}.{suffix}") for suffix in ("allx", "ally", "tx", "ty", "y", "graph")
    )
    # Row i of tx and ty is node test_nodes[i]. CiteSeer's list has gaps: nodes with no features and no label.
    test_nodes = np.loadtxt(folder / f"ind.{name}.test.index", dtype=np.int64)
    nodes = np.concatenate([np.arange(len(ally)), test_nodes])
    num_nodes = int(nodes.max()) + 1

    rows = vstack([allx.checked(), tx.checked()], format="coo")
    features = csr_array((rows.data, (nodes[rows.row], rows.col)), shape=(num_nodes, rows.shape[1]))
    labels = np.full(num_nodes, NONE)
    labels[nodes] = np.concatenate([ally, ty]).argmax(axis=1)

    split = np.full(num_nodes, NONE, np.int8)
    split[: len(y)] = TRAIN
    split[len(y) : len(y) + _VALIDATION_NODES] = VAL
    split[test_nodes] = TEST

    sources, destinations = np.array([(node, other) for node, others in neighbours.items() for other in others]).T
    return Dataset(name, two_way(sources, destinations, num_nodes), features, labels, list(range(y.shape[1])), split)
