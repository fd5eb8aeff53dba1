"""Fitting the space in which nodes are compared, and placing nodes in it."""

import base64
import functools
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn

from bronx_gnn.columns.components import principal_components, rarity_in, tamed
from bronx_gnn.graph.evidence import Space
from bronx_gnn.graph.features import Inputs
from bronx_gnn.graph.local import SparseRows

MOST_NODES = 10_000
"""The most that a space is fitted to."""

_COMPONENTS = 128
_MOST_FEATURES = 4096


class Placed(NamedTuple):
    places: Float[Tensor, "nodes components"]
    """The principal components, at length 1."""

    words: SparseRows | None
    """Sparse features' TF-IDF rows, at length 1."""


def own_features(inputs: Inputs | None) -> range:
    """Give the positions of the nodes' own features. Summaries would bring an edge back as evidence for itself."""
    return range(0) if inputs is None else range(inputs.flags, inputs.without_summaries().width)


def fit_space(sample: Tensor | SparseRows, own: range) -> Space:
    """Fit a space to a sample of encoded nodes. Of many sparse features, the components take the commonest."""
    features = torch.tensor(own)
    rarity = None
    if isinstance(sample, SparseRows):
        rarity = torch.zeros(sample.pattern.num_columns).index_copy_(0, features, rarity_in(sample)[features])
        features = features[rarity[features].argsort(stable=True)[:_MOST_FEATURES]].sort().values
    rows = _columns(tamed(sample, rarity), features)
    basis, centre, _ = principal_components(rows, _COMPONENTS, is_words=False)
    return Space(
        features=features.tolist(),
        centre=centre.tolist(),
        basis=_packed(basis),
        rarity=None if rarity is None else _packed(rarity),
    )


def place(space: Space | None, features: Tensor | SparseRows | None, count: int) -> Placed:
    """Place so many nodes, whose features are encoded as the run's."""
    if space is None or features is None:
        return Placed(torch.zeros(count, 0), None)
    rows = tamed(features, None if space.rarity is None else _unpacked(space.rarity))
    chosen = tamed(_columns(rows, torch.tensor(space.features)), None)
    basis = _unpacked(space.basis).view(len(space.features), -1)
    places = nn.functional.normalize(times(chosen, basis) - torch.tensor(space.centre))
    return Placed(places, rows if isinstance(rows, SparseRows) else None)


def times(rows: Tensor | SparseRows, dense: Tensor) -> Tensor:
    """Multiply without Numba's pool, so on any thread."""
    if isinstance(rows, Tensor):
        return rows @ dense
    if not dense.numel():
        return dense.new_zeros(len(rows), dense.shape[1])
    pattern = rows.pattern
    return nn.functional.embedding_bag(
        pattern.columns.long(), dense, pattern.offsets[:-1], mode="sum", per_sample_weights=rows.values
    )


def _packed(values: Tensor) -> str:
    return base64.b64encode(values.numpy().astype("<f2").tobytes()).decode()


@functools.lru_cache(2)  # A space's basis and rarity serve every part.
def _unpacked(text: str) -> Tensor:
    return torch.from_numpy(np.frombuffer(base64.b64decode(text), "<f2").astype(np.float32))


def _columns(rows: Tensor | SparseRows, chosen: Tensor) -> Tensor | SparseRows:
    return rows.columns(chosen) if isinstance(rows, SparseRows) else rows[:, chosen]
