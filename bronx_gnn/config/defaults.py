"""Defaults that take the place of the schema's own, for some graphs and some kinds of model."""

from typing import Any

_FROM_LABELS = {
    "model.output_dropout": 0.5,
    "train.learning_rate": 0.01,
    "train.kl_weight": 1e-3,
    "train.agreement": 0.0,
}
"""What goes with edges that learn from the labels alone."""

MANY_LABELS = _FROM_LABELS | {
    "model.width": 64,
    "model.node_dropout": 0.0,
    "diffusion.time": 2.0,
    "train.samples": 1,
    "train.consistency": 0.0,
    "train.weight_decay": 2e-5,
    "train.epochs": 500,
    "train.edge_learning_rate": 1e-3,
}
"""Where labels are plenty, what guards against too few of them only does harm."""

COMMON_WORDS = {"train.weight_decay": 1e-4}
"""Rows of length 1 that share most of their words differ little, and the usual decay would hide what does."""

UNBALANCED = {"train.consistency": 0.0}


BLOCKS: dict[str, Any] = {
    "model.heads": 4,
    "model.edge_scale": 1.0,
    "model.input_dropout": 0.0,
    "model.node_dropout": 0.0,
    "model.output_dropout": 0.2,
    "train.samples": 1,
    "train.learning_rate": 0.01,
    "train.edge_learning_rate": 0.01,
    "train.rate_warmup": 10,
    "train.averaging": 0.9,
    "train.cooldown": 0.5,
    "train.weight_decay": 0.0,
    "train.consistency": 0.0,
    "train.agreement": 0.0,
    "train.epochs": 300,
    "train.patience": 40,
    "eval.every": 5,
    "eval.validation_samples": 2,
    "eval.samples": 16,
}
DEEP = {"model.norm": "batch"}
"""Batch norm takes out what all nodes have in common, which is much in rows of words and in a mean over neighbours."""
NEAR = {"model.blocks": 2, "model.node_dropout": 0.3, "model.amount_dropout": 0.3}
FAR = {"model.blocks": 2, "model.block_time": 2.0, "model.node_dropout": 0.5}
LONG_STEPS = {"train.learning_rate": 0.02, "train.rate_warmup": 0}
"""A mean over many neighbours, after batch norm, is steady enough for these from the start."""
IN_TIME = NEAR | {"model.node_dropout": 0.5, "train.epochs": 120, "train.patience": 30}
"""An example has hundreds of summaries, of which a few matter. Its neighbours' versions are easily learned by heart."""
LINKS = {
    "model.blocks": 1,
    "model.heads": 1,
    "model.edge_channels": 1,
    "train.epochs": 150,
    "eval.validation_samples": 1,
    "eval.samples": 1,
}
"""A link is a node without edges, so one sample is as good as many."""

FEW_STEPS = {
    "model.edge_scale": 1.0,
    "model.output_dropout": 0.2,
    "diffusion.tolerance": 0.02,
    "train.learning_rate": 0.04,
    "train.edge_learning_rate": 0.01,
    "train.cooldown": 0.5,
    "train.epochs": 100,
    "eval.validation_samples": 1,
    "eval.samples": "auto",
}
"""For one diffusion over many labels. A step's gradient is then steady enough for long strides, the posterior's too."""

MANY_STEPS = FEW_STEPS | {
    "halo.size": 0.25,
    "train.learning_rate": 0.02,
    "train.edge_learning_rate": 5e-3,
    "train.epochs": 20,
    "train.patience": 10,
    "eval.every": 5,
}
"""For one diffusion over many nodes. The choice of parts and halos is noise enough, so there is less of the others."""

ABLATIONS = ("bronx-mle", "bronx-prior", "bronx-plain-prior", "bronx-weights")
"""They take BRONX's own defaults and presets."""

_BASELINE = _FROM_LABELS | {"train.edge_learning_rate": 5e-4, "train.epochs": 400}
_PLAIN = _BASELINE | {"model.width": 64, "model.node_dropout": 0.0, "train.samples": 1, "train.consistency": 0.0}
BASELINES: dict[str, dict[str, Any]] = {
    "gcn": _PLAIN,
    "sgc": _PLAIN | {"diffusion.time": 2.0, "model.input_dropout": 0.0},
    "fastgcn": _PLAIN | {"model.node_dropout": 0.5},
    "gat": _PLAIN
    | {
        "model.heads": 8,
        "model.input_dropout": 0.6,
        "model.output_dropout": 0.6,
        "model.edge_dropout": 0.6,
        "train.learning_rate": 0.005,
        "train.epochs": 1000,
    },
    "dropedge": _PLAIN,
    "gdc": _PLAIN,
    "grand-diffusion": _PLAIN | {"diffusion.time": 8.0},
    "grand-random": _BASELINE | {"diffusion.time": 8.0, "train.samples": 4, "train.epochs": 1000, "train.warmup": 0},
}
"""They have presets of their own, since the others were chosen for BRONX."""
