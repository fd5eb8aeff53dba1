"""The figure of each seed, which the benchmarks keep in one table among the docs."""

from collections.abc import Sequence

import pandas as pd
from filelock import FileLock

from benchmarks.harness import ROOT

FILE = ROOT / "docs/figures.csv"
_KEY = ["graph", "model", "metric"]


def record(graph: str, model: str, metric: str, by_seed: Sequence[float]) -> None:
    """Put these in the place of any earlier figures of the same thing."""
    new = pd.DataFrame(
        {"graph": graph, "model": model, "metric": metric, "seed": range(len(by_seed)), "value": by_seed}
    )
    (ROOT / "runs").mkdir(exist_ok=True)
    with FileLock(ROOT / "runs/figures.lock"):
        old = pd.read_csv(FILE)
        rows = pd.concat([old[(old[_KEY] != [graph, model, metric]).any(axis=1)], new])
        rows.sort_values([*_KEY, "seed"]).to_csv(FILE, index=False, float_format="%.4g")
