"""Defaults that take the place of the schema's own, for some graphs and some kinds of model."""

from typing import Any

MANY_LABELS = {
    "model.width": 64,
    "model.heads": 4,
    "model.node_dropout": 0.0,
    "diffusion.time": 2.0,
    "train.samples": 1,
    "train.consistency": 0.0,
    "train.weight_decay": 2e-5,
    "train.epochs": 500,
    "train.patience": 100,
}
"""Where labels are plenty, what guards against too few of them only does harm."""

FEW_FEATURES = {"model.input_dropout": 0.0}
"""With many labels and a handful of features, to drop one is to lose what no other carries."""

ABLATIONS = ("bronx-mle", "bronx-prior", "bronx-plain-prior", "bronx-weights")
"""They take BRONX's own defaults and presets."""

_PLAIN = {"model.width": 64, "model.node_dropout": 0.0, "train.samples": 1, "train.consistency": 0.0}
BASELINES: dict[str, dict[str, Any]] = {
    "gcn": _PLAIN,
    "gat": _PLAIN
    | {
        "model.input_dropout": 0.6,
        "model.output_dropout": 0.6,
        "model.edge_dropout": 0.6,
        "train.learning_rate": 0.005,
    },
    "dropedge": _PLAIN,
    "gdc": _PLAIN | {"model.heads": 4},
    "grand-diffusion": _PLAIN,
    "grand-random": {},
}
"""They take no data set's preset, since those were chosen for BRONX."""
