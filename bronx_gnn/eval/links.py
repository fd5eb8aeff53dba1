"""Scoring pairs straight from their evidence, and the metrics by which links are ranked."""

import numpy as np
import pyarrow as pa
import torch

from bronx_gnn.columns.encode import encode_features
from bronx_gnn.distributed.world import World
from bronx_gnn.eval.predictor import Predictor
from bronx_gnn.graph.arrow import array
from bronx_gnn.graph.categories import positions_in
from bronx_gnn.graph.local import Examples
from bronx_gnn.graph.split import SPLITS, TEST, VAL
from bronx_gnn.graph.workspace import Columns
from bronx_gnn.links.examples import EVIDENCE, as_features, as_numbers
from bronx_gnn.links.graph import kind_columns
from bronx_gnn.links.pasts import Pasts
from bronx_gnn.model.inputs import graph_from_tensors
from bronx_gnn.partition.read.shards import Shards
from bronx_gnn.tasks.calibration import Calibration, Predictive

_HITS_AT = 100
_MOST_RANKED_PAIRS = {VAL: 2_500_000, TEST: 25_000_000}
"""Past this, a random sample of the split's links is ranked."""

_PAIRS_AT_ONCE = 1 << 15


def predict_pairs(predictor: Predictor, columns: Columns) -> Predictive:
    """Predict pairs from their evidence, without making shards of them."""
    inputs = predictor.schema.features
    assert inputs is not None
    raw = as_features(as_numbers(columns))
    features = encode_features(np.zeros(raw.rows, np.int16), {EVIDENCE: raw}, inputs, predictor.settings.data.scaling)
    assert isinstance(features, torch.Tensor)
    graph = graph_from_tensors(features, torch.zeros(2, 0, dtype=torch.int64), None).to(predictor.network.device)
    return predictor.predict_labels(graph)


def log_odds(predictive: Predictive) -> np.ndarray:
    """Give what links are ranked by. Probabilities near 1 would round to the same number."""
    return predictive.moments.cpu().double().clamp_min(1e-300).log().diff(dim=1).squeeze(1).numpy()


def probabilities(predictor: Predictor, predictive: Predictive) -> np.ndarray:
    return predictor.task.expected(predictive, predictor.calibration or Calibration())[:, 1].numpy()


def link_metrics(
    predictor: Predictor, shards: Shards, predictive: Predictive, examples: Examples, world: World
) -> dict[str, float]:
    """Rank each held-out link among its split's negatives or, with times, among all destinations. A collective call."""
    if "link" not in shards.manifest.columns["examples"]:
        return {}
    local = (log_odds(predictive), examples.labels.cpu().numpy(), examples.split.cpu().numpy())
    scores, labels, splits = map(np.concatenate, zip(*world.gather(local), strict=True))
    ranker = _Ranker(predictor, shards, world) if predictor.schema.times else None
    metrics = {}
    for split in (VAL, TEST):
        negatives, positives = (np.sort(scores[(splits == split) & (labels == label)]) for label in range(2))
        if len(negatives) and len(positives):
            as_high = len(negatives) - np.searchsorted(negatives, positives, "left")
            higher = len(negatives) - np.searchsorted(negatives, positives, "right")
            metrics[f"{SPLITS[split]}/hits_at_{_HITS_AT}"] = float(np.mean(as_high < _HITS_AT))
            ranks = 1 + (as_high + higher) / 2 if ranker is None else ranker.ranks(split)
            metrics[f"{SPLITS[split]}/mrr"] = float(np.mean(1 / ranks))
    return metrics


class _Ranker:
    """Ranks timed links among all destinations. Every row of the graph is an example, so the shards have its past."""

    def __init__(self, predictor: Predictor, shards: Shards, world: World) -> None:
        self._predictor = predictor
        self._world = world
        names = ["source_key", "destination_key", "time", "link", "key", "split", "label"]
        own = shards.read_all("examples", shards.own_parts(world), names)
        rows = pa.concat_tables(world.gather(own.filter(own["label"]))).sort_by("key")
        keys, ends = np.unique([array(rows[name]) for name in names[:2]], return_inverse=True)
        self._sources, self._destinations = ends.reshape(2, -1)
        self._times = array(rows["time"])
        self._combinations = array(rows["link"])
        self._splits = positions_in(rows["split"], SPLITS)
        self._pasts = Pasts(self._sources, self._destinations, self._times, keys)

    def ranks(self, split: int) -> np.ndarray:
        """Rank the split's links. A tie counts as its mean rank. A collective call."""
        world = self._world
        combinations = self._combinations
        choices = {each: np.unique(self._destinations[combinations == each]) for each in set(combinations.tolist())}
        most = max(1, _MOST_RANKED_PAIRS[split] // max(map(len, choices.values())))
        asked = np.flatnonzero(self._splits == split)[:most]
        local = [np.empty(0)]
        for combination, destinations in choices.items():
            own = asked[combinations[asked] == combination][world.rank :: world.size]
            step = max(1, _PAIRS_AT_ONCE // len(destinations))
            local += [self._ranks(own[start : start + step], destinations) for start in range(0, len(own), step)]
        return np.sort(np.concatenate(world.gather(np.concatenate(local))))

    def _ranks(self, rows: np.ndarray, destinations: np.ndarray) -> np.ndarray:
        each = np.repeat(rows, len(destinations))
        columns = self._pasts.columns(self._sources[each], np.tile(destinations, len(rows)), self._times[each])
        columns |= kind_columns(self._predictor.schema, self._combinations[each])
        scores = log_odds(predict_pairs(self._predictor, columns)).reshape(len(rows), -1)
        own = scores[np.arange(len(rows)), np.searchsorted(destinations, self._destinations[rows])][:, None]
        return (1 + (scores > own).sum(1) + (scores >= own).sum(1)) / 2
