"""The table of predictions: a row for each node."""

import json
from collections.abc import Sequence

import pyarrow as pa
import torch

from bronx_gnn.eval.predictive import Predictive
from bronx_gnn.graph.vocabulary import Label

FORMAT_VERSION = 1


def prediction_table(known: pa.Table, predictive: Predictive, classes: Sequence[Label]) -> pa.Table:
    """`known` has the same nodes' `node_id`, `split` and `label`."""
    probabilities, aleatoric = predictive.probabilities.cpu().float(), predictive.aleatoric.cpu().float()
    confidence, predicted = probabilities.max(1)
    entropy = torch.special.entr(probabilities).sum(1)
    aleatoric = aleatoric.minimum(entropy)  # Jensen's inequality says so already, but for rounding.
    columns = {
        **{name: known[name] for name in ("node_id", "split", "label")},
        "prediction": pa.array(classes).take(predicted.numpy()),
        "confidence": confidence.numpy(),
        "probabilities": pa.FixedSizeListArray.from_arrays(probabilities.numpy().ravel(), len(classes)),
        "entropy": entropy.numpy(),
        "epistemic": (entropy - aleatoric).numpy(),
        "aleatoric": aleatoric.numpy(),
    }
    return pa.table(columns, metadata={"classes": json.dumps(list(classes)), "version": str(FORMAT_VERSION)})
