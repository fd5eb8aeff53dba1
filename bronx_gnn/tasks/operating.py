"""An operating point for the positive class: from which probability a node is flagged, and what that gives."""

import math
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from bronx_gnn.tasks import plots

_COLUMNS = ("threshold", "precision", "recall", "budget")
_MOST_POINTS = 1000
_BIN_EDGES = (0.001, 0.003, 0.01, 0.03, 0.1, 0.2, 0.4, 0.6, 0.8)
_THRESHOLDS = (0.01, 0.02, 0.05, *(step / 10 for step in range(1, 10)), 0.95, 0.98, 0.99)


def curve(probabilities: np.ndarray, is_positive: np.ndarray) -> np.ndarray:
    """`[points, 4]`, with the `_COLUMNS` of falling thresholds, more of them at the top. None lies on a probability."""
    from sklearn.metrics import precision_recall_curve

    precision, recall, ranked = precision_recall_curve(is_positive, probabilities)
    flagged = (len(probabilities) - np.searchsorted(np.sort(probabilities), ranked)) / len(probabilities)
    thresholds = (ranked + np.append(0.0, ranked[:-1])) / 2
    points = np.column_stack([thresholds, precision[:-1], recall[:-1], flagged])[::-1]
    if len(points) <= _MOST_POINTS:
        return points
    return points[np.unique(np.geomspace(1, len(points), 2 * _MOST_POINTS).round().astype(int)) - 1]


def threshold_for(wish: str, points: Sequence[Sequence[float]]) -> float:
    """`wish` is `eval.threshold`. Where no point meets it, the threshold is infinite."""
    measure, _, number = wish.rpartition(":")
    if not measure:
        return float(number)
    table = np.reshape(points, (-1, len(_COLUMNS)))
    values = table[:, _COLUMNS.index(measure)]
    meeting = table[values <= float(number) if measure == "budget" else values >= float(number), 0]
    if not len(meeting):
        return math.inf
    return float(meeting[0] if measure == "recall" else meeting[-1])


def report(probabilities: np.ndarray, is_positive: np.ndarray, name: str, split: str) -> dict[str, pa.Table | bytes]:
    if not is_positive.any():
        return {}
    found = np.pad(is_positive[np.argsort(-probabilities, kind="stable")].cumsum(), (1, 0))

    def of_the_top(counts: np.ndarray) -> dict[str, pa.Array]:
        precision = np.divide(found[counts], counts, out=np.full(len(counts), np.nan), where=counts > 0)
        columns = {"found": found[counts], "precision": precision, "recall": found[counts] / found[-1]}
        return {name: pa.array(values, from_pandas=True) for name, values in columns.items()}

    flagged = np.array([np.sum(probabilities >= threshold) for threshold in _THRESHOLDS])
    round_counts = [first * 10**power for power in range(1, 9) for first in (1, 2, 5)]
    tops = np.array([count for count in round_counts if count < len(probabilities)] + [len(probabilities)])
    _, precision, recall, _ = curve(probabilities, is_positive).T
    return {
        "thresholds.csv": pa.table({"threshold": _THRESHOLDS, "flagged": flagged, **of_the_top(flagged)}),
        "precision_at_k.csv": pa.table({"k": tops, **of_the_top(tops)}),
        "precision_recall.png": plots.precision_against_recall(precision, recall, name, split),
    }


def reliability(probabilities: np.ndarray, is_positive: np.ndarray) -> np.ndarray:
    """`[3, bins]`: the examples, their mean probability and their share of positives, in bins that are fine near 0."""
    bins = np.digitize(probabilities, _BIN_EDGES)
    counts, promised, found = (np.bincount(bins, weights) for weights in (None, probabilities, is_positive))
    filled = counts > 0
    return np.stack([counts[filled], promised[filled] / counts[filled], found[filled] / counts[filled]])


def pictures(raw: np.ndarray, scaled: np.ndarray, is_positive: np.ndarray, split: str) -> dict[str, bytes]:
    """Draw the positive class's probabilities, which are given before and after scaling."""
    before, after = (reliability(each, is_positive) for each in (raw, scaled))
    drawn = {"reliability.png": plots.reliability_of_positive(before, after, split)}
    if is_positive.any():
        _, precision, recall, flagged = curve(scaled, is_positive).T
        drawn["selective.png"] = plots.found_against_share_flagged(flagged, precision, recall, split)
    return drawn
