"""Pictures of a run, as PNG."""

import io
from statistics import NormalDist
from typing import Any, Literal

import numpy as np

from bronx_gnn.tasks.tally import BINS, Tally


def reliability_diagrams(raw: Tally, scaled: Tally, split: str) -> bytes:
    """Accuracy against confidence, above the number of nodes in each bin."""
    figure = _with_margins(9, 5.4)
    panels = figure.subplots(2, 2, sharex=True, sharey="row", height_ratios=[4, 1]).T
    for (top, bottom), tally, title in zip(panels, (raw, scaled), ("Before scaling", "After scaling"), strict=True):
        nodes, confidence, right = tally.by_confidence.numpy()
        filled = nodes > 0
        top.plot([0, 1], [0, 1], color="grey", linestyle="--", linewidth=1)
        top.plot(confidence[filled] / nodes[filled], right[filled] / nodes[filled], "o-", clip_on=False)
        top.set(xlim=(0, 1), ylim=(0, 1), title=f"{title}: ECE {tally.metrics()['ece']:.3f}")
        bottom.bar((np.arange(BINS) + 0.5) / BINS, nodes, width=0.9 / BINS)
        bottom.set(xlabel="confidence")
    panels[0, 0].set(ylabel="accuracy")
    panels[0, 1].set(ylabel=f"{split} nodes")
    return png(figure)


def accuracy_against_share_kept(tally: Tally, split: str) -> bytes:
    nodes, _, right = tally.by_fine_confidence.numpy()[:, ::-1].cumsum(axis=1)
    figure = _with_margins(5, 4)
    some = nodes > 0
    axes = figure.subplots()
    axes.plot(nodes[some] / nodes[-1], right[some] / nodes[some])
    axes.set(xlim=(0, 1), xlabel=f"share of {split} nodes kept, the most confident first", ylabel="accuracy")
    axes.grid(alpha=0.3)
    return png(figure)


def reliability_of_positive(raw: np.ndarray, scaled: np.ndarray, split: str) -> bytes:
    """Draw the share of positives against their probability, from what `operating.reliability` gives."""
    figure = _with_margins(9, 5.4)
    panels = figure.subplots(2, 2, sharex=True, sharey="row", height_ratios=[4, 1]).T
    ticks = [0, 0.001, 0.01, 0.1, 1]
    for (top, bottom), bins, title in zip(panels, (raw, scaled), ("Before scaling", "After scaling"), strict=True):
        counts, promised, found = bins
        top.plot([0, 1], [0, 1], color="grey", linestyle="--", linewidth=1)
        top.plot(promised, found, "o-", clip_on=False)
        for axis, set_scale in ((top.xaxis, top.set_xscale), (top.yaxis, top.set_yscale)):
            set_scale("symlog", linthresh=ticks[1])
            axis.set_ticks(ticks, map(str, ticks))
        top.set(xlim=(0, 1), ylim=(0, 1), title=title)
        bottom.vlines(promised, 0.5, counts, linewidth=4)
        bottom.set(xlabel="probability of the positive class", yscale="log")
    panels[0, 0].set(ylabel="share that is positive")
    panels[0, 1].set(ylabel=f"{split} nodes")
    return png(figure)


def found_against_share_flagged(flagged: np.ndarray, precision: np.ndarray, recall: np.ndarray, split: str) -> bytes:
    figure = _with_margins(5, 4)
    axes = figure.subplots()
    axes.plot(flagged, precision, label="precision", clip_on=False)
    axes.plot(flagged, recall, label="recall", clip_on=False)
    axes.set(xscale="log", ylim=(0, 1), xlabel=f"share of {split} nodes flagged, the likeliest first")
    axes.legend(frameon=False)
    axes.grid(alpha=0.3)
    return png(figure)


def precision_against_recall(precision: np.ndarray, recall: np.ndarray, name: str, split: str) -> bytes:
    figure = _with_margins(5, 4)
    axes = figure.subplots()
    axes.step(recall, precision, clip_on=False)
    axes.axhline(precision[-1], color="grey", linestyle="--", linewidth=1, label="by chance")
    axes.set(xlim=(0, 1), ylim=(0, 1), xlabel="recall", ylabel="precision")
    axes.set_title(f"The class {name}, on the {split} nodes", parse_math=False)
    axes.legend(frameon=False)
    axes.grid(alpha=0.3)
    return png(figure)


def predictions_against_labels(predictions: np.ndarray, labels: np.ndarray, split: str) -> bytes:
    figure = new_figure(5, 4.5)
    axes = figure.subplots()
    axes.scatter(predictions, labels, s=8, alpha=min(1.0, max(0.03, 500 / len(labels))), linewidths=0)
    axes.axline((labels[0], labels[0]), slope=1, color="grey", linestyle="--", linewidth=1)
    axes.set(xlabel="prediction", ylabel="label", title=f"The {split} nodes")
    return png(figure)


def coverage_of_intervals(scores: np.ndarray, split: str) -> bytes:
    """Draw how often normal intervals hold the label. `scores` are the errors, in standard deviations."""
    figure = _with_margins(5, 4)
    axes = figure.subplots()
    promised = np.linspace(0, 0.99, 100)
    held = np.searchsorted(np.sort(scores), [NormalDist().inv_cdf((1 + each) / 2) for each in promised]) / len(scores)
    axes.plot([0, 1], [0, 1], color="grey", linestyle="--", linewidth=1)
    axes.plot(promised, held)
    axes.set(xlim=(0, 1), ylim=(0, 1), xlabel="probability of a normal interval", ylabel=f"{split} labels inside it")
    return png(figure)


def errors_against_share_kept(errors: np.ndarray, spreads: np.ndarray, split: str) -> bytes:
    figure = new_figure(5, 4)
    axes = figure.subplots()
    kept = np.arange(1, len(errors) + 1)
    axes.plot(kept / len(errors), np.sqrt(np.square(errors[spreads.argsort()]).cumsum() / kept))
    axes.set(xlim=(0, 1), xlabel=f"share of {split} nodes kept, the smallest std first", ylabel="RMSE")
    axes.grid(alpha=0.3)
    return png(figure)


def new_figure(width: float, height: float, layout: Literal["constrained"] | None = "constrained") -> Any:
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), layout=layout)


def _with_margins(width: float, height: float) -> Any:
    """Leave fixed room for axes of shares and counts. Fitting the margins to their labels draws a picture twice."""
    figure = new_figure(width, height, layout=None)
    figure.subplots_adjust(0.9 / width, 0.55 / height, 1 - 0.2 / width, 1 - 0.35 / height, wspace=0.1, hspace=0.12)
    return figure


def png(figure: Any) -> bytes:
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=110)
    return picture.getvalue()
