"""How `epistemic` follows the count of labels, strange features and false edges, on generated graphs. It resumes."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.sparse
from sklearn.metrics import roc_auc_score

import bronx_gnn
from benchmarks.figures import record
from benchmarks.harness import kept, print_parts, table
from bronx_gnn.datasets.generated import generate

FOLDER = Path("runs/doubt")
NODES = 8000
SHIFT = 6.0
"""In standard deviations of the features' noise."""


def graph(seed: int, labels: int) -> bronx_gnn.Arrays:
    """The test and validation nodes are the same for any number of labels."""
    made = generate(NODES, features=8, classes=2, seed=seed)
    order = np.random.default_rng(seed).permutation(NODES)
    split = np.select([order < 2000, order < 3000, order < 3000 + labels], ["test", "val", "train"], "")
    return bronx_gnn.Arrays(np.stack(scipy.sparse.triu(made.incoming).nonzero()), made.features, made.labels, split)


def of_test_nodes(run: bronx_gnn.Run, source: bronx_gnn.Arrays) -> pd.DataFrame:
    return (
        run.predict(source, settings={"eval.drift": "off"}).set_index("node_id").sort_index().query("split == 'test'")
    )


def measure(seed: int) -> dict[str, float]:
    rng = np.random.default_rng(seed)

    def fit(source: bronx_gnn.Arrays, name: object) -> bronx_gnn.Run:
        return bronx_gnn.fit(
            source, out=FOLDER / f"{seed}-{name}", settings={"seed": seed}, overwrite=True, experiment=None
        )

    found = {}
    for labels in (40, 400, 4000):
        source = graph(seed, labels)
        run = fit(source, labels)
        found[f"Mean with {labels:,} labels"] = of_test_nodes(run, source)["epistemic"].mean()
        is_moved = rng.random(NODES) < 0.1
        moves = SHIFT * rng.choice([-1, 1], source.features.shape) * is_moved[:, None]
        moved = of_test_nodes(run, replace(source, features=source.features + moves))
        found[f"AUROC for moved features, {labels:,} labels"] = roc_auc_score(is_moved[moved.index], moved["epistemic"])

    source = graph(seed, 400)
    is_touched = rng.random(NODES) < 0.5
    false = rng.choice(np.flatnonzero(is_touched), (2, source.edge_index.shape[1] // 4))
    noisy = replace(source, edge_index=np.hstack([source.edge_index, false]))
    doubts = of_test_nodes(fit(noisy, "false"), noisy)["epistemic"]
    touches = np.isin(doubts.index, false)
    found["Mean at false edges, over the rest"] = doubts[touches].mean() / doubts[~touches].mean()
    return {name: float(value) for name, value in found.items()}


def epistemic(seeds: int) -> str:
    results = [kept(FOLDER / f"{seed}.json", partial(measure, seed)) for seed in range(seeds)]
    by_seed = {name: [each[name] for each in results] for name in results[0]}
    for name, values in by_seed.items():
        record("generated", "BRONX", f"epistemic: {name}", values)
    return table(["`epistemic`", "Mean"], [[name, f"{np.mean(values):.3g}"] for name, values in by_seed.items()])


if __name__ == "__main__":
    print_parts(__doc__, epistemic, seeds=5)
