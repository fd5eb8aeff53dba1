"""The examples that a run has seen, by their keys, so that none which it learned from is ever scored as held out."""

from typing import NamedTuple

import numpy as np

from bronx_gnn.graph.split import NONE, TEST, TRAIN, VAL


class SeenNodes(NamedTuple):
    """Sorted keys. A key depends on ids, kinds and an example's own time alone, so it holds in any later graph."""

    train: np.ndarray
    val: np.ndarray
    """Those that chose the weights or the calibration. Both include those of the runs that this one started from."""
    present: np.ndarray
    """All nodes of the run's own graph."""

    @classmethod
    def of(cls, keys: np.ndarray, split: np.ndarray, node_keys: np.ndarray) -> "SeenNodes":
        return cls(np.sort(keys[split == TRAIN]), np.sort(keys[split == VAL]), np.sort(node_keys))

    def after(self, earlier: "SeenNodes | None") -> "SeenNodes":
        if earlier is None:
            return self
        return self._replace(train=np.union1d(self.train, earlier.train), val=np.union1d(self.val, earlier.val))

    def with_validation(self, keys: np.ndarray) -> "SeenNodes":
        return self._replace(val=np.union1d(self.val, keys))

    def split_of(self, keys: np.ndarray) -> np.ndarray:
        """`TRAIN`, `VAL`, or `NONE` for a node whose label has had no part in the run."""
        return np.select([_is_among(keys, self.train), _is_among(keys, self.val)], [TRAIN, VAL], NONE)

    def is_spent(self, keys: np.ndarray, split: np.ndarray) -> np.ndarray:
        """Mark the nodes that `split` holds out, though the run has used their labels for more than that allows."""
        used = self.split_of(keys)
        return np.isin(split, (VAL, TEST)) & (used != NONE) & (used < split)

    def is_new(self, keys: np.ndarray) -> np.ndarray:
        return ~_is_among(keys, self.present)


def _is_among(keys: np.ndarray, rising: np.ndarray) -> np.ndarray:
    """Do as `np.isin`, which would sort `rising` again for each part."""
    return np.searchsorted(rising, keys, "right") > np.searchsorted(rising, keys, "left")
