"""Telling labels that were picked by their value, such as the confirmed frauds, from a sample of the nodes."""

from collections.abc import Sequence

import numpy as np

from bronx_gnn.graph.schema import Label

_MOST_SHIFT = 8.0
"""In a class's odds. Its share may well double or triple over time, and a calibration should then follow."""
_BY_CHANCE = 1e-3


def find_skew(classes: Sequence[Label], counts: np.ndarray, nodes: int, usual_shares: np.ndarray) -> str | None:
    """Describe the commonest class whose count no shift of its usual share could explain."""
    from scipy.stats import binom

    usual = usual_shares.clip(1e-9, 1 - 1e-9)
    least, most = (usual * shift / (usual * shift + 1 - usual) for shift in (1 / _MOST_SHIFT, _MOST_SHIFT))
    chance = np.minimum(binom.cdf(counts, nodes, least), binom.sf(counts - 1, nodes, most))
    is_skewed = (chance < _BY_CHANCE) & (usual_shares > 0)
    if not is_skewed.any():
        return None
    at = int(np.where(is_skewed, counts, -1).argmax())
    return f"{classes[at]!r} is {counts[at] / nodes:.0%} of them, and was {usual_shares[at]:.1%} in training"
