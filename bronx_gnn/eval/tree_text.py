"""Reading the trees out of LightGBM's text. LightGBM itself takes a second to import, and far longer to predict."""

import functools
import re

import numpy as np

from bronx_gnn.errors import BadInput
from bronx_gnn.kernels.cpu.trees import Trees


@functools.lru_cache(1)  # A run in use is opened again for each prediction.
def read_trees(*texts: str) -> Trees:
    """Put the trees of several models together, with the models' scores side by side.

    Their splits are all on numbers, none of which is missing. Each tree is padded to the size of the largest.
    """
    scores: list[int] = []
    for text in texts:
        [in_a_round] = _numbers(text, "num_tree_per_iteration").astype(int)
        scores += list(max(scores, default=-1) + 1 + np.arange(text.count("\nTree=")) % in_a_round)
    whole = "".join(texts)
    sizes = _numbers(whole, "num_leaves")
    most = max(2, int(sizes.max()))
    is_leaf = np.arange(most) < sizes[:, None]
    is_split = is_leaf[:, 1:]

    def padded(key: str, is_given: np.ndarray, blank: int) -> np.ndarray:
        values = np.full(is_given.shape, blank, float)
        values[is_given] = _numbers(whole, key)
        return values

    left, right = (padded(key, is_split, ~0).astype(np.int64) for key in ("left_child", "right_child"))
    # The kernel does not check its bounds.
    if len(scores) != len(sizes) or min(left.min(), right.min()) < -most or max(left.max(), right.max()) >= most - 1:
        raise BadInput("The run's trees.safetensors is damaged. Copy the run again.")
    features = padded("split_feature", is_split, 0).astype(np.int64)
    thresholds = _rounded_down(padded("threshold", is_split, 0))
    leaves = padded("leaf_value", is_leaf, 0).astype(np.float32)
    return Trees(features, thresholds, left, right, leaves, np.array(scores, np.int64))


def _numbers(text: str, key: str) -> np.ndarray:
    return np.array(" ".join(re.findall(rf"\n{key}=(.*)", text)).split(), float)


def _rounded_down(thresholds: np.ndarray) -> np.ndarray:
    """Give the float32 thresholds that divide float32 numbers exactly as these do."""
    nearest = thresholds.astype(np.float32)
    return np.where(nearest > thresholds, np.nextafter(nearest, np.float32(-np.inf)), nearest)
