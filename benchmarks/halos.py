"""ogbn-arxiv from its training labels alone: accuracy, NLL and step time against the halo's size. It resumes.

With `--blocks`, it compares blocks on sampled halos with blocks on exact ones instead.
"""

import argparse
import statistics
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.accuracy import run
from benchmarks.harness import hardware, table
from bronx_gnn.tracking.options import tracking_uri
from bronx_gnn.tracking.store import mlflow

EXPERIMENT = "arxiv-halos"
COLUMNS = ("val/accuracy", "test/ogb_accuracy", "test/nll", "speed/step_seconds")
SHORT = ("train.epochs=15", "train.parts_per_step=4", "train.cooldown=0")
"""For the comparison of sizes."""
WIDE = (
    "model.width=128",
    "model.heads=8",
    "model.edge_scale=3",
    "diffusion.symmetric=false",
    "diffusion.tolerance=1e-3",
)
WIDE += ("data.label_input=0.7", "train.edge_learning_rate=1e-3", "train.weight_decay=0", "eval.samples=8")
"""The model on which halos are compared."""
BLOCKS = {"sampled": ("halo.mode=sampled", "halo.size=0.5", "train.epochs=60"), "exact": ("halo.mode=exact",)}


def measure(name: str, *overrides: str, options: Sequence[str] = ("--workers=2",)) -> dict[str, float]:
    settings = [word for override in ("data.features=none", *overrides) for word in ("--set", override)]
    out = Path("runs", f"halos-{name}")
    metrics = run(out, "ogbn-arxiv", "--parts", 32, "--experiment", EXPERIMENT, *options, *settings)
    client = mlflow().MlflowClient(tracking_uri())
    experiment = client.get_experiment_by_name(EXPERIMENT).experiment_id
    [tracked] = client.search_runs([experiment], f"run_name = '{out.name}'", max_results=1)
    steps = client.get_metric_history(tracked.info.run_id, "speed/step_seconds")
    return metrics | {"speed/step_seconds": statistics.median(step.value for step in steps)}


def plot(sampled: dict[float, dict[str, float]], exact: dict[str, float], path: Path) -> None:
    figure = Figure(figsize=(9.6, 3), layout="constrained")
    for axes, name in zip(figure.subplots(1, 3), COLUMNS[1:], strict=True):
        axes.plot(list(sampled), [metrics[name] for metrics in sampled.values()], "o-", label="sampled, 15 epochs")
        axes.axhline(exact[name], color="grey", linestyle="--", label="exact")
        axes.set(xlabel="halo.size", title=name)
    axes.set_ylim(bottom=0)
    axes.legend(frameon=False, loc="center right")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=float, nargs="+", default=[0, 0.25, 0.5, 1])
    parser.add_argument("--exact-epochs", type=int, default=100, help="An exact epoch is 1 step, and a sampled one 8.")
    parser.add_argument("--plot", type=Path, default=Path("docs/images/halos.png"))
    parser.add_argument("--blocks", nargs="*", choices=BLOCKS, help="The halo modes to run, if not both.")
    args = parser.parse_args()
    if args.blocks is None:
        sampled = {
            size: measure(f"{size:g}", f"halo.size={size}", *WIDE, *SHORT, "eval.every=5") for size in args.sizes
        }
        exact = measure("exact", *WIDE, "halo.mode=exact", f"train.epochs={args.exact_epochs}", "eval.every=20")
        plot(sampled, exact, args.plot)
        results = sampled | {"exact": exact}
    else:
        results = {
            mode: measure(f"blocks-{mode}", "model.blocks=3", *BLOCKS[mode], options=["--preset=none"])
            for mode in args.blocks or BLOCKS
        }
    rows = [[halo, *(f"{metrics[name]:.4f}" for name in COLUMNS)] for halo, metrics in results.items()]
    print(hardware(), table(["Halo", *COLUMNS], rows), sep="\n")


if __name__ == "__main__":
    main()
