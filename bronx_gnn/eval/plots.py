"""Pictures of a run."""

import io

import numpy as np

from bronx_gnn.eval.metrics import BINS, Tally


def reliability_diagram(tally: Tally, split: str) -> bytes:
    """A PNG of accuracy against confidence, above the number of nodes in each bin."""
    from matplotlib.figure import Figure

    nodes, confidence, right = tally.by_confidence.numpy()
    filled = nodes > 0
    figure = Figure(figsize=(4.8, 5.6), layout="constrained")
    top, bottom = figure.subplots(2, sharex=True, height_ratios=[4, 1])
    top.plot([0, 1], [0, 1], color="grey", linestyle="--", linewidth=1, label="perfectly calibrated")
    top.plot(confidence[filled] / nodes[filled], right[filled] / nodes[filled], "o-", clip_on=False, label="model")
    ece = tally.metrics(split)[f"{split}/ece"]
    top.set(xlim=(0, 1), ylim=(0, 1), ylabel="accuracy", title=f"Reliability on {split} nodes (ECE {ece:.3f})")
    top.legend(loc="lower right", frameon=False)
    bottom.bar((np.arange(BINS) + 0.5) / BINS, nodes, width=0.9 / BINS)
    bottom.set(xlabel="confidence", ylabel="nodes")
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=130)
    return picture.getvalue()
