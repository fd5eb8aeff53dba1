"""Whole commands under the defaults on large graphs, beside small ones and beside the latest release. It resumes.

Each worker has one thread. It needs a clone with its history.
"""

import json
import statistics
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path

from benchmarks import training
from benchmarks.harness import ROOT, Cost, bronx, export_release, kept, points_of, print_parts, table
from benchmarks.large_graphs import FOLDER, metric_of, words_for
from bronx_gnn.partition import report
from bronx_gnn.partition.read.shards import Shards
from bronx_gnn.runs import checkpoint
from bronx_gnn.runs.folder import RunFolder

PAPERS_PARTS = 4096
PAPERS_STEPS = 16
BYTES_A_SECOND = 125e6
"""What the projection takes each worker's network and disk to carry: one gigabit."""


@cache
def release() -> Path:
    tree = FOLDER / "release"
    return tree if tree.exists() else export_release(tree)


def out_of(name: str, tree: Path, variant: object = 0) -> Path:
    return FOLDER / name / f"{'now' if tree == ROOT else 'then'}-{variant}"


def run(name: str, tree: Path, variant: object, *words: str) -> dict[str, float]:
    """Give the cost and the metrics of `bronx run`."""
    out = out_of(name, tree, variant)

    def work() -> dict[str, float]:
        cost = bronx(tree, "run", *words_for(name), "--out", out, "--no-tracking", *words)
        return cost._asdict() | json.loads((out / "metrics.json").read_text())

    return kept(out.with_suffix(".json"), work)


def by_seed(name: str, seeds: int, tree: Path = ROOT) -> tuple[list[str], float]:
    """Give the cells of a row, and the median CPU time."""
    results = [run(name, tree, seed, f"--seed={seed}") for seed in range(seeds)]
    scores = [100 * each[f"test/{metric_of(name)}"] for each in results]
    cpu = statistics.median(each["cpu_seconds"] for each in results)
    return [f"{statistics.mean(scores):.1f}", " ".join(f"{each:.1f}" for each in scores), f"{cpu:.0f} s"], cpu


def sizes(seeds: int) -> str:
    rows = []
    for small, large in (("one-tolokers", "six-tolokers"), ("small-grid", "large-grid")):
        (of_small, small_cpu), (of_large, large_cpu) = (by_seed(name, seeds) for name in (small, large))
        rows += [[small, *of_small, ""], [large, *of_large, f"{large_cpu / small_cpu:.1f}×"]]
    return table(["Graph", "Test AUROC", "By seed", "CPU", "Over the small one's"], rows)


def beside_the_release(seeds: int) -> str:
    rows = []
    for name in ("facebook", "coauthor-cs", "wordnet", "ogbn-arxiv"):
        run(name, release(), "warm", "--set=train.epochs=1", "--set=eval.samples=4")
        (then, _, then_shown), then_cpu = by_seed(name, 1, release())
        cells, cpu = by_seed(name, seeds)
        rows.append([name, *cells, then, then_shown, f"{cpu / then_cpu:.2f}"])
    return table(["Graph", "Test accuracy", "By seed", "CPU", "The release's", "Its CPU", "Ours over that"], rows)


def trees(_: int) -> str:
    with_trees = run("one-tolokers", ROOT, 0, "--seed=0")["cpu_seconds"]
    without = run("one-tolokers", ROOT, "no-trees", "--set=model.trees=false")["cpu_seconds"]
    return f"A run on tolokers takes {with_trees:.1f} s with trees, and {without:.1f} s without."


def epoch_seconds(out: Path) -> float:
    """Give the mean time from one epoch's end to the next, with its share of the validations."""
    ends = [time for name, _, _, time in points_of(out) if name == "train/loss"]
    return (ends[-1] - ends[0]) / 1000 / (len(ends) - 1)


def few_labels(_: int) -> str:
    names = ("patches", "large-grid")
    for name in names:
        run(name, ROOT, 0, "--seed=0")
    few, full = (epoch_seconds(out_of(name, ROOT)) for name in names)
    return f"An epoch takes {few:.2f} s with 1% of the grid labelled, and {full:.2f} s with all: {few / full:.3f}."


def workers(_: int) -> str:
    rows = []
    for name in ("wordnet", "one-tolokers", "large-grid"):
        run(name, ROOT, 0, "--seed=0")

        def train(variant: str, count: int, name: str = name) -> list[float]:
            out = out_of(name, ROOT, variant)
            words = ("train", out_of(name, ROOT) / "shards", "--out", out, "--no-tracking", f"--workers={count}")
            return kept(out.with_suffix(".json"), lambda: [bronx(ROOT, *words).seconds, epoch_seconds(out)])

        one, two = train("one", 1), train("two", 2)
        with ThreadPoolExecutor(2) as pool:
            side_by_side = list(pool.map(partial(train, count=1), ("left", "right")))
        for at, what in enumerate(("The whole command", "An epoch")):
            ours = one[at] / two[at]
            of_jobs = 2 * one[at] / statistics.mean(each[at] for each in side_by_side)
            rows.append([name, what, f"{one[at]:.2f} s", f"{ours:.2f}×", f"{of_jobs:.2f}×", f"{ours / of_jobs:.0%}"])
    return table(["Graph", "Time of", "One worker", "Speed-up with two", "Of two jobs", "Share"], rows)


def halo_bytes(_: int) -> str:
    shards = FOLDER / "one-tolokers/released-shards"
    bronx(release(), "partition", *words_for("one-tolokers"), "--parts=4", "--out", shards)
    blocks = ("model.blocks=3", "model.width=32", "model.heads=4")
    now, then = (training.measure(shards, "exact", 2, 1, 3, *blocks, tree=tree) for tree in (ROOT, release()))
    share = now["bytes_sent"] / then["bytes_sent"]
    return f"A step of 3 blocks on two workers sends {now['bytes_sent'] / 1e6:.1f} MB: {share:.0%} of the release's."


def scoring(_: int) -> str:
    """The release has no blocks at this size, so the like of its model comes first."""
    rows = []
    shapes = [
        (release(), "diffusion", ["model.blocks=0"]),
        (ROOT, "diffusion", ["model.blocks=0"]),
        (ROOT, "blocks", []),
    ]
    for tree, variant, settings in shapes:
        words = [f"--set={each}" for each in ("train.epochs=4", *settings)]
        nll = run("million", tree, variant, *words)["test/nll"]
        out = out_of("million", tree, variant)
        predicting = partial(bronx, tree, "predict", out, "--out", out.with_suffix(".parquet"))
        cost = Cost(*kept(out.with_suffix(".predict.json"), predicting))
        settled = ""
        if tree == ROOT and variant == "diffusion":
            of_32 = out.with_name(f"{out.name}-32")
            kept(of_32.with_suffix(".json"), partial(bronx, tree, "eval", out, "--set=eval.samples=32", "--out", of_32))
            settled = format(json.loads((of_32 / "metrics.json").read_text())["test/nll"], ".4f")
        rows.append([out.name, f"{cost.seconds:.1f} s", f"{nll:.4f}", settled])
    return table(["Model", "`bronx predict`", "Test NLL", "With 32 samples"], rows)


def projection(_: int) -> str:
    """Every part is read anew at each step, as it would be in a graph too large for any cache."""
    options = ("halo.mode=sampled", "train.epochs=2", "train.cache_gb=0", "eval.samples=1")
    run("like-papers", ROOT, 0, "--parts=8", *(f"--set={each}" for each in options))
    out = out_of("like-papers", ROOT)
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
    print_parts(
        __doc__, sizes, trees, beside_the_release, few_labels, workers, halo_bytes, scoring, projection, seeds=3
    )
