"""Telling false edges from real ones. A real edge looks unlike a random pair, and a false one does not."""

from dataclasses import replace

import numpy as np
import torch
from jaxtyping import Float, Int64
from scipy.special import expit, logit
from torch import Tensor

from bronx_gnn.evidence.space import place
from bronx_gnn.evidence.surroundings import Pairs, Surroundings, of_edges
from bronx_gnn.graph.evidence import Classifier, EdgeEvidence
from bronx_gnn.graph.local import LocalGraph

NO_DOUBT = 30.0
"""The score of a self-loop, and of an edge whose relation has no classifier."""

_PAIRS_AT_ONCE = 1 << 13
_FEWEST_EDGES = 200
_LOW = 0.3
"""Below this quantile of the random pairs' scores there is next to no real edge."""

_MOST_TIED = 0.6
"""Where more of the random pairs share the low score, a real edge may well have it too, and would be called false.

So it is without features, where that score only says that the two ends have no common neighbour.
"""
_LEAST_AUROC = 0.6
_LEAST_AUROC_OF_REAL_EDGES = 0.88
"""Where real edges stand out less, many of them score low too, and would be counted as false."""

_SHARES = (0.002, 0.8)
_ROUNDS = 2
_TRUST = 1.0
"""The log odds that a neighbour is real, before its evidence."""

_NEWTON_STEPS = 12
_ROUNDING = 1e-5


def measure(surroundings: Surroundings, sources: Tensor, destinations: Tensor) -> Float[Tensor, "pairs 4"]:
    """Give the cosines of the words, of the places and of the places among their neighbours, and the shared ones."""
    found = [torch.zeros(0, 4)]
    for start in range(0, len(sources), _PAIRS_AT_ONCE):
        first, second = (each[start : start + _PAIRS_AT_ONCE] for each in (destinations, sources))
        rows = torch.arange(len(first))
        first_ends = surroundings.ends(first, second, 1)
        pairs = Pairs(surroundings, first_ends, rows, surroundings.ends(second, first, 1), rows)
        shared = (10 * pairs.shared_neighbours()).log1p()
        found.append(torch.stack([pairs.words(), pairs.cosine(0, 0), pairs.cosine(1, 1), shared], dim=1))
    return torch.cat(found)


def fit_classifier(of_edges: np.ndarray, of_pairs: np.ndarray, origins: np.ndarray) -> Classifier | None:
    """Fit a classifier to the measures of edges and of random pairs, or give None if they cannot tell false edges.

    `origins` has for each pair the two edges whose ends it joins. Every other row fits it, and the rest judge it.
    """
    if min(len(of_edges), len(of_pairs)) < _FEWEST_EDGES:
        return None
    weights = _logistic_regression(of_edges[::2], of_pairs[::2])
    scores, by_chance = (each @ weights[:-1] + weights[-1] for each in (of_edges, of_pairs))
    *_, share = _false_share(scores, by_chance, np.ones(len(by_chance)))
    # False edges may favour some nodes, so the pairs that count are those between the ends of doubtful edges.
    doubts = expit(logit(share) - scores)
    low_score, low_share, share = _false_share(scores, by_chance, doubts[origins].prod(axis=1))
    if low_share > _MOST_TIED:
        return None

    ranked = np.sort(by_chance[1::2])
    auroc = np.mean([np.searchsorted(ranked, scores[1::2], side) for side in ("left", "right")]) / len(ranked)
    of_real_edges = (auroc - share / 2) / (1 - share)
    if auroc < _LEAST_AUROC or of_real_edges < _LEAST_AUROC_OF_REAL_EDGES:
        return None
    slope, intercept = _line_of_real_edges(scores, by_chance, share)
    return Classifier(
        slope=slope,
        intercept=intercept,
        weights=weights[:-1].tolist(),
        bias=weights[-1],
        low_score=low_score,
        low_share=low_share,
        false_share=share,
    )


def _false_share(scores: np.ndarray, by_chance: np.ndarray, weights: np.ndarray) -> tuple[float, float, float]:
    """Give a low score, the share of the random pairs that are as low, and the false share that follows."""
    low_score = float(np.quantile(by_chance, _LOW, weights=weights, method="inverted_cdf"))
    low_share = float(np.average(by_chance <= low_score, weights=weights))
    return low_score, low_share, float(np.clip(np.mean(scores <= low_score) / low_share, *_SHARES))


def _line_of_real_edges(scores: np.ndarray, by_chance: np.ndarray, share: float) -> list[float]:
    """Fit the log likelihood ratio of the real edges alone. The classifier's is of a mixture of real and false ones."""
    import scipy.optimize  # Late, since predicting does not need it.

    def cost(line: np.ndarray) -> float:
        of_edges, of_pairs = (
            np.logaddexp(np.log(share), np.log1p(-share) + line[0] * each + line[1]) for each in (scores, by_chance)
        )
        return float(np.logaddexp(0, -of_edges).mean() + np.logaddexp(0, of_pairs).mean())

    best = scipy.optimize.minimize(cost, [1.0, 0.0], method="L-BFGS-B", bounds=[(0.5, 5), (-10, 10)])
    return best.x.round(3).tolist()


def _logistic_regression(positive: np.ndarray, negative: np.ndarray) -> np.ndarray:
    """Fit balanced classes by Newton's method, and give the bias last. scikit-learn's takes a second to import."""
    inputs = np.pad(np.vstack([positive, negative]).astype(np.float64), ((0, 0), (0, 1)), constant_values=1)
    labels = np.arange(len(inputs)) < len(positive)
    counts = np.where(labels, 1, len(positive) / len(negative))
    weights = np.zeros(inputs.shape[1])
    ridge = 0.1 * np.eye(len(weights))
    for _ in range(_NEWTON_STEPS):
        chances = expit(inputs @ weights)
        curvature = inputs.T @ (inputs * (counts * chances * (1 - chances))[:, None]) + ridge
        weights -= np.linalg.solve(curvature, inputs.T @ (counts * (chances - labels)) + ridge @ weights)
    return weights


def scores_of(evidence: EdgeEvidence, measures: Tensor, relations: Int64[Tensor, " edges"]) -> Float[Tensor, " edges"]:
    """Give the log of how much likelier each edge's measures are if it is real than if it is a random pair."""
    rows = [[*each.weights, each.bias] if each else [0, 0, 0, 0, NO_DOUBT] for each in evidence.classifiers]
    weights = torch.tensor(rows)[relations]
    return (measures * weights[:, :-1]).sum(1) + weights[:, -1]


def with_trust(surroundings: Surroundings, evidence: EdgeEvidence, relations: Tensor) -> Surroundings:
    """Let each neighbour count by the chance that its edge is real, so that false edges vouch less for one another.

    The surroundings are of a whole graph, and `relations` has that of each neighbour's edge.
    """
    for _ in range(_ROUNDS):
        pieces = []
        for rows, edges, own in surroundings.neighbours.chunks():
            measures = measure(surroundings, own.columns.long(), own.rows.long() + rows.start)
            pieces.append(scores_of(evidence, measures, relations[edges].long()))
        surroundings = replace(surroundings, trust=torch.cat(pieces).add_(_TRUST).sigmoid_())
    return surroundings


def false_probabilities(evidence: EdgeEvidence, scores: np.ndarray, relations: np.ndarray) -> np.ndarray:
    """Apply Bayes' rule, with the run's false share for a prior. It gives NaN where a relation has no classifier."""
    classifiers = evidence.classifiers
    lines = [(each.slope, each.intercept - logit(each.false_share)) if each else (0, np.nan) for each in classifiers]
    slopes, intercepts = np.array(lines)[relations].T
    return expit(-slopes * scores - intercepts).astype(np.float32)


def false_counts(evidence: EdgeEvidence, scores: np.ndarray, relations: np.ndarray) -> np.ndarray:
    """Give for each edge a number whose mean over edges estimates their false share, or NaN."""
    lows = np.array([(each.low_score, each.low_share) if each else (0, np.nan) for each in evidence.classifiers])
    return (scores <= lows[relations, 0] + _ROUNDING) / lows[relations, 1]


def scores_in(graph: LocalGraph, evidence: EdgeEvidence) -> Float[Tensor, " edges"]:
    """Score the edges of a whole graph of one relation."""
    host = graph.to(torch.device("cpu"))
    nodes = host.nodes
    sources = host.edges.adjacency.columns.long()
    destinations = host.edges.adjacency.rows.long()
    between = sources != destinations
    ends = [each[between].numpy() for each in (sources, destinations)]
    placed = place(evidence.space, nodes.features, len(nodes))
    surroundings = of_edges(ends[0], ends[1], nodes.keys.numpy(), nodes.degrees.numpy(), placed)
    surroundings = with_trust(surroundings, evidence, torch.zeros_like(surroundings.neighbours.columns))
    scores = scores_of(evidence, measure(surroundings, sources, destinations), torch.zeros_like(sources))
    return scores.where(between, NO_DOUBT).to(graph.edges.keys.device)
