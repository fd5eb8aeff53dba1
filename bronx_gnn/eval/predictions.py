"""The table of predictions: a row for each node."""

import json

import pyarrow as pa

from bronx_gnn.config.schema import Eval
from bronx_gnn.eval.calibration import Calibration
from bronx_gnn.eval.classification import Classification
from bronx_gnn.eval.scoring import Task
from bronx_gnn.model.likelihoods import Predictive

FORMAT_VERSION = 1


def prediction_table(
    known: pa.Table, predictive: Predictive, task: Task, calibration: Calibration, settings: Eval
) -> pa.Table:
    """`known` has the same nodes' `node_id`, `split` and `label`."""
    predictive = Predictive(*(each.cpu() for each in predictive))
    columns = {name: known[name] for name in ("node_id", "split", "label")} | task.columns(predictive, calibration)
    columns["label"] = columns["label"].cast(columns["prediction"].type)  # Shards with no label cannot know its type.
    columns["ood_score"] = ((predictive.energy - calibration.energy_mean) / calibration.energy_spread).numpy()
    metadata = {"version": str(FORMAT_VERSION), "coverage": str(settings.coverage)}
    if isinstance(task, Classification):
        columns["prediction_set"] = columns.pop("prediction_set")
        metadata |= {"classes": json.dumps(task.classes), "conformal": settings.conformal}
    return pa.table(columns, metadata=metadata)
