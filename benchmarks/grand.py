"""`grand-diffusion` under the protocol of Chamberlain et al.: the largest component, and a search. It resumes."""

import argparse
from functools import partial

import numpy as np
from scipy.sparse.csgraph import connected_components

import bronx_gnn
from benchmarks.contest import Contest, mean_of
from benchmarks.harness import hardware, kept, table
from benchmarks.own_graphs import TUNED, run_ours
from bronx_gnn import machine
from bronx_gnn.config.schema import Data
from bronx_gnn.datasets import sources
from bronx_gnn.graph.split import names_of


def largest_component(name: str) -> bronx_gnn.Arrays:
    """Its nodes keep their places in the public split."""
    graph = sources.load(Data(source=name))
    _, components = connected_components(graph.incoming)
    nodes = np.flatnonzero(components == np.bincount(components).argmax())
    edges = np.stack(graph.incoming[nodes][:, nodes].nonzero())
    split = names_of(graph.split[nodes])
    return bronx_gnn.Arrays(edges, graph.features[nodes], graph.labels[nodes], split)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graphs", nargs="*", default=["cora"])
    parser.add_argument("--minutes", type=float, default=10, help="Of search, for each graph.")
    parser.add_argument("--seeds", type=int, default=5)
    args = parser.parse_args()
    machine.use_threads(1, 1)
    rows = []
    for name in args.graphs:
        scores = []
        for seed in range(args.seeds):
            source = partial(largest_component, name)
            contest = Contest(f"{name}-component", seed, source, {"model.kind": "grand-diffusion"})
            result = kept(contest.folder / "result.json", partial(run_ours, contest, TUNED, 60 * args.minutes))
            scores.append(100 * result["accuracy"])
        rows.append([name, mean_of(scores, 1), " ".join(map("{:.1f}".format, scores))])
    print(hardware(), table(["Largest component", "Test accuracy, %", "By seed"], rows), sep="\n")


if __name__ == "__main__":
    main()
