"""One network beside five, and beside five GCNs, under each graph's preset or else the defaults. It resumes."""

import argparse
from functools import partial

import numpy as np

from benchmarks.contest import Contest
from benchmarks.harness import hardware, table
from benchmarks.own_graphs import CASES
from bronx_gnn.datasets.download import data_folder

GRAPHS = ("cora", "citeseer", "coauthor-cs", "amazon-photo", "tolokers")
MODELS = {"one": {}, "five": {"model.members": 5}, "five-gcns": {"model.members": 5, "model.kind": "gcn"}}


def cell(name: str, model: str, seeds: int) -> str:
    source = partial(CASES[name].source, data_folder()) if name in CASES else lambda: name
    runs = [Contest(f"{name}-{model}", seed, source, MODELS[model]).run.metrics for seed in range(seeds)]
    nll, accuracy = np.mean([[run["test/nll"], run["test/accuracy"]] for run in runs], axis=0)
    return f"{nll:.3f} ({100 * accuracy:.1f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graphs", nargs="*", default=GRAPHS)
    parser.add_argument("--seeds", type=int, default=1)
    args = parser.parse_args()
    rows = [[name, *(cell(name, model, args.seeds) for model in MODELS)] for name in args.graphs]
    print(hardware(), table(["Test NLL (accuracy)", *MODELS], rows), sep="\n")


if __name__ == "__main__":
    main()
