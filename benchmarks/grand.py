"""`grand-diffusion` under the protocol of Chamberlain et al.: the largest component, and a search. It resumes."""

import argparse
import json
import time
from dataclasses import replace
from functools import partial

import numpy as np
from scipy.sparse.csgraph import connected_components

import bronx_gnn
from benchmarks.contest import Contest, mean_of
from benchmarks.figures import record
from benchmarks.harness import hardware, kept, table
from benchmarks.own_graphs import run_ours
from bronx_gnn import machine
from bronx_gnn.config.dotted import Flat
from bronx_gnn.config.resolve import SettingsSources
from bronx_gnn.config.schema import Data
from bronx_gnn.datasets import sources
from bronx_gnn.graph.split import names_of
from bronx_gnn.pipeline.jobs import Resources
from bronx_gnn.pipeline.tune import search
from bronx_gnn.storage import files
from bronx_gnn.tracking.options import TrackingOptions


def largest_component(name: str) -> bronx_gnn.Arrays:
    """Its nodes keep their places in the public split."""
    graph = sources.load(Data(source=name))
    _, components = connected_components(graph.incoming)
    nodes = np.flatnonzero(components == np.bincount(components).argmax())
    edges = np.stack(graph.incoming[nodes][:, nodes].nonzero())
    split = names_of(graph.split[nodes])
    return bronx_gnn.Arrays(edges, graph.features[nodes], graph.labels[nodes], split)


def tune(contest: Contest, seconds: float) -> Flat:
    """`bronx tune` on the first split, until it has had so many CPU seconds in all."""
    out = contest.folder.parent / "tuned.yaml"
    clock = out.with_name("tuned.seconds.json")
    choices = SettingsSources.checked(
        None, {}, {"data.source": str(replace(contest, seed=0).shards), **contest.settings}
    )
    spent, trials = kept(clock, lambda: (0.0, 0))
    while spent < seconds:
        started = time.process_time()
        trials += 1
        options = (False, False, TrackingOptions(enabled=False), Resources(threads=1))
        print(search.tune(search.TuneJob(choices, out, trials, None, *options)), flush=True)
        spent += time.process_time() - started
        files.write(clock, json.dumps((spent, trials)))
    return SettingsSources.parse(None, str(out), (), {}).without_source().file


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
            best = tune(contest, 60 * args.minutes)
            result = kept(contest.folder / "result.json", partial(run_ours, contest, "tuned", best))
            scores.append(result["accuracy"])
        record(f"{name}-component", "grand-diffusion", "accuracy", scores)
        rows.append([name, mean_of(scores)])
    print(hardware(), table(["Largest component", "Test accuracy"], rows), sep="\n")


if __name__ == "__main__":
    main()
