"""The peers of `links`: common neighbours, PyG's graph autoencoder, and a rule for links in time."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse
import torch
from torch_geometric.nn import GAE, GCN

AUTOENCODERS = [
    {"layers": layers, "width": width, "rate": rate, "dropout": dropout}
    for layers, width, rate, dropout in (
        (1, 256, 0.005, 0.5),
        (1, 128, 0.01, 0.2),
        (2, 128, 0.005, 0.2),
        (2, 32, 0.01, 0),
    )
]


class Problem(NamedTuple):
    features: scipy.sparse.csr_array
    links: dict[str, np.ndarray]
    """`[2, pairs]` for each split."""

    negatives: dict[str, np.ndarray]

    def visible(self, split: str) -> np.ndarray:
        """Give both ways the edges that a split sees. As for BRONX, testing sees the validation links too."""
        edges = np.hstack([self.links[each] for each in ("train", "val")[: 1 + (split == "test")]])
        return np.hstack([edges, edges[::-1]])


def hits_at_100(of_links: np.ndarray, of_negatives: np.ndarray) -> float:
    return float(np.mean(of_links > np.sort(of_negatives)[-100]))


def common_neighbours(problem: Problem) -> float:
    edges = problem.visible("test")
    matrix = scipy.sparse.csr_array((np.ones(edges.shape[1]), tuple(edges)), (problem.features.shape[0],) * 2)
    return hits_at_100(*((matrix[u] * matrix[v]).sum(1) for u, v in (problem.links["test"], problem.negatives["test"])))


def autoencoder(problem: Problem, options: dict[str, float], seed: int) -> dict[str, float]:
    """Give the Hits@100 of both held-out splits, at the best epoch on the validation links."""
    torch.manual_seed(seed)
    rows = torch.nn.functional.normalize(torch.from_numpy(problem.features.toarray()))
    model = GAE(GCN(rows.shape[1], int(options["width"]), int(options["layers"])))
    optimiser = torch.optim.Adam(model.parameters(), options["rate"])
    edges = {split: torch.from_numpy(problem.visible(split)) for split in ("val", "test")}
    links = torch.from_numpy(problem.links["train"])

    @torch.no_grad()
    def score(split: str) -> float:
        states = model.encode(rows, edges[split])
        pairs = (torch.from_numpy(each[split]) for each in (problem.links, problem.negatives))
        return hits_at_100(*(model.decode(states, each, sigmoid=False).numpy() for each in pairs))

    best = {"val": 0.0}
    best_epoch = 0
    for epoch in range(1, 201):
        optimiser.zero_grad()
        states = model.encode(rows, edges["val"])
        states = torch.nn.functional.dropout(states, options["dropout"])
        model.recon_loss(states, links, torch.randint(len(rows), links.shape)).backward()
        optimiser.step()
        if epoch % 5 == 0 and (reached := score("val")) > best["val"]:
            best = {"val": reached, "test": score("test")}
            best_epoch = epoch
        if epoch - best_epoch >= 30:
            break
    return best


def last_partner(rows: pd.DataFrame, test_from: float) -> float:
    """Give the test MRR of "the partner that I saw last, and else whoever was active last", among all destinations."""
    sources, destinations = (pd.factorize(rows.iloc[:, end])[0] for end in range(2))
    times = rows["time"].to_numpy(float) - rows["time"].min() + 1
    of_pairs = np.zeros((sources.max() + 1, destinations.max() + 1))
    of_destinations = np.zeros(destinations.max() + 1)
    ranks = []
    for time, now in rows.reset_index(drop=True).groupby("time").indices.items():
        for row in now if time >= test_from else ():
            own = of_pairs[sources[row]]
            scores = np.where(own > 0, own + times.max(), of_destinations)
            right = scores[destinations[row]]
            ranks.append((1 + np.sum(scores > right) + np.sum(scores >= right)) / 2)
        of_pairs[sources[now], destinations[now]] = of_destinations[destinations[now]] = times[now]
    return float(np.mean(1 / np.array(ranks)))
