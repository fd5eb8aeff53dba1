"""The paper's tables, as `bronx reproduce` runs them, with each seed's figures kept among the docs. It resumes."""

import argparse
from pathlib import Path

from benchmarks.figures import record
from benchmarks.harness import hardware
from bronx_gnn.pipeline.jobs import Resources
from bronx_gnn.reproduce import published
from bronx_gnn.reproduce.accuracy import Experiment
from bronx_gnn.tracking.options import TrackingOptions


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graphs", nargs="*", default=published.DATASETS)
    parser.add_argument("--models", nargs="+", default=["bronx"])
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--members", type=int, default=1)
    args = parser.parse_args()
    is_ensemble = args.members > 1
    experiment = Experiment(
        name="table1",
        out=Path("runs", f"paper-{args.members}"),
        datasets=args.graphs,
        models=args.models,
        seeds=args.seeds,
        overrides={"model.members": args.members} if is_ensemble else {},
        tracking=TrackingOptions(enabled=False),
        resources=Resources(threads=1),
    )
    print(hardware(), experiment.run(), sep="\n")
    for graph in args.graphs:
        for model in args.models:
            runs = experiment.results(graph, model)
            name = f"{model}, {args.members} members" if is_ensemble else model
            for metric in ("accuracy", "nll", "ece"):
                record(graph, name, metric, [run[f"test/{metric}"] for run in runs])


if __name__ == "__main__":
    main()
