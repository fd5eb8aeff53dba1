"""Whole commands under the defaults on large graphs, with one thread for each worker. It resumes."""

import json
import statistics
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.figures import record
from benchmarks.harness import Cost, bronx, kept, points_of, print_parts, table
from benchmarks.large_graphs import FOLDER, metric_of, words_for
from bronx_gnn.partition import report
from bronx_gnn.partition.read.shards import Shards
from bronx_gnn.runs import checkpoint
from bronx_gnn.runs.folder import RunFolder

PAPERS_PARTS = 4096
PAPERS_STEPS = 16
BYTES_A_SECOND = 125e6
"""What the projection takes each worker's network and disk to carry: one gigabit."""


def out_of(name: str, variant: object = 0) -> Path:
    return FOLDER / name / f"run-{variant}"


def run(name: str, variant: object = 0, *words: str) -> dict[str, float]:
    """Give the cost and the metrics of `bronx run`."""
    out = out_of(name, variant)

    def work() -> dict[str, float]:
        cost = bronx("run", *words_for(name), "--out", out, "--no-tracking", *words)
        return cost._asdict() | json.loads((out / "metrics.json").read_text())

    return kept(out.with_suffix(".json"), work)


def over_seeds(name: str, seeds: int) -> tuple[str, float]:
    """Give the mean test figure in percent, and the median CPU time."""
    results = [run(name, seed, f"--seed={seed}") for seed in range(seeds)]
    scores = [each[f"test/{metric_of(name)}"] for each in results]
    record(name, "The whole command", metric_of(name), scores)
    return f"{100 * statistics.mean(scores):.1f}", statistics.median(each["cpu_seconds"] for each in results)


def sizes(seeds: int) -> str:
    rows = []
    for small, large in (("one-tolokers", "six-tolokers"), ("small-grid", "large-grid")):
        (of_small, small_cpu), (of_large, large_cpu) = (over_seeds(name, seeds) for name in (small, large))
        rows.append([small, of_small, f"{small_cpu:.0f} s", ""])
        rows.append([large, of_large, f"{large_cpu:.0f} s", f"{large_cpu / small_cpu:.1f}×"])
    return table(["Graph", "Test AUROC", "CPU", "Over the small one's"], rows)


def real_graphs(seeds: int) -> str:
    rows = []
    for name in ("facebook", "coauthor-cs", "wordnet", "ogbn-arxiv"):
        accuracy, cpu = over_seeds(name, seeds)
        rows.append([name, accuracy, f"{cpu:.0f} s"])
    return table(["Graph", "Test accuracy", "CPU"], rows)


def trees(_: int) -> str:
    with_trees = run("one-tolokers")["cpu_seconds"]
    without = run("one-tolokers", "no-trees", "--set=model.trees=false")["cpu_seconds"]
    return f"A run on tolokers takes {with_trees:.1f} s with trees, and {without:.1f} s without."


def epoch_seconds(out: Path) -> float:
    """Give the mean time from one epoch's end to the next, with its share of the validations."""
    ends = [time for name, _, _, time in points_of(out) if name == "train/loss"]
    return (ends[-1] - ends[0]) / 1000 / (len(ends) - 1)


def few_labels(_: int) -> str:
    names = ("patches", "large-grid")
    for name in names:
        run(name)
    few, full = (epoch_seconds(out_of(name)) for name in names)
    return f"An epoch takes {few:.2f} s with 1% of the grid labelled, and {full:.2f} s with all: {few / full:.3f}."


def workers(_: int) -> str:
    rows = []
    for name in ("wordnet", "one-tolokers", "large-grid"):
        run(name)

        def train(variant: str, count: int, name: str = name) -> list[float]:
            out = out_of(name, variant)
            words = ("train", out_of(name) / "shards", "--out", out, "--no-tracking", f"--workers={count}")
            return kept(out.with_suffix(".json"), lambda: [bronx(*words).seconds, epoch_seconds(out)])

        one, two = train("one", 1), train("two", 2)
        with ThreadPoolExecutor(2) as pool:
            side_by_side = list(pool.map(partial(train, count=1), ("left", "right")))
        for at, what in enumerate(("The whole command", "An epoch")):
            ours = one[at] / two[at]
            of_jobs = 2 * one[at] / statistics.mean(each[at] for each in side_by_side)
            rows.append([name, what, f"{one[at]:.2f} s", f"{ours:.2f}×", f"{of_jobs:.2f}×", f"{ours / of_jobs:.0%}"])
    return table(["Graph", "Time of", "One worker", "Speed-up with two", "Of two jobs", "Share"], rows)


def scoring(_: int) -> str:
    rows = []
    for variant, settings in {"diffusion": ["model.blocks=0"], "blocks": []}.items():
        nll = run("million", variant, *(f"--set={each}" for each in ("train.epochs=4", *settings)))["test/nll"]
        out = out_of("million", variant)
        predicting = partial(bronx, "predict", out, "--out", out.with_suffix(".parquet"))
        cost = Cost(*kept(out.with_suffix(".predict.json"), predicting))
        of_32 = out.with_name(f"{out.name}-32")
        kept(of_32.with_suffix(".json"), partial(bronx, "eval", out, "--set=eval.samples=32", "--out", of_32))
        settled = json.loads((of_32 / "metrics.json").read_text())["test/nll"]
        rows.append([variant, f"{cost.seconds:.1f} s", f"{nll:.4f}", f"{settled:.4f}"])
    return table(["Model", "`bronx predict`", "Test NLL", "With 32 samples"], rows)


def projection(_: int) -> str:
    """Every part is read anew at each step, as it would be in a graph too large for any cache."""
    options = ("halo.mode=sampled", "train.epochs=2", "train.cache_gb=0", "eval.samples=1")
    run("like-papers", 0, "--parts=8", *(f"--set={each}" for each in options))
    out = out_of("like-papers")
    of_part = min(value for name, _, value, _ in points_of(out) if name == "speed/step_seconds") / 4
    read = report.summarise(Shards.open(out / "shards").manifest)["bytes"] / 8
    gradients = sum(each.nbytes for each in checkpoint.load(RunFolder(out).best_checkpoint).tensors.values())
    rows = []
    for count in (8, 64):
        working, reading = (PAPERS_PARTS / count * each for each in (of_part, read / BYTES_A_SECOND))
        exchanging = PAPERS_STEPS * 2 * gradients / BYTES_A_SECOND
        rows.append(
            [count, *(f"{each:.1f} s" for each in (working, reading, exchanging, max(working, reading) + exchanging))]
        )
    measured = f"A part takes {of_part:.2f} s and {read / 1e6:.0f} MB, and the gradients {gradients / 1e6:.2f} MB.\n"
    return measured + table(["Workers", "Working", "Reading, meanwhile", "Exchanging", "An epoch"], rows)


if __name__ == "__main__":
    print_parts(__doc__, sizes, trees, real_graphs, few_labels, workers, scoring, projection, seeds=3)
