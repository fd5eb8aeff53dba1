"""What `bronx tune` varies."""

from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution

from bronx_gnn.config.defaults import BASELINES
from bronx_gnn.config.resolve import WITHOUT_OUR_ADDITIONS, SettingsSources
from bronx_gnn.config.schema import Settings
from bronx_gnn.partition.manifest import Manifest
from bronx_gnn.pipeline.plan.facts import GraphFacts

_COMPONENTS = (0, 8, 16, 32, 64, 128)
_OF_BLOCKS: dict[str, BaseDistribution] = {
    "model.blocks": CategoricalDistribution([1, 2, 3, 4, 6, 8, 12, 15]),
    "model.block_time": CategoricalDistribution([0.0, 1.0, 2.0]),
    "model.bins": CategoricalDistribution([4, 8, 16, 32, 64]),
    "model.edge_channels": CategoricalDistribution([2, 4]),
    "model.edge_scale": FloatDistribution(0.1, 3.0, log=True),
    "model.node_dropout": FloatDistribution(0.0, 0.5),
    "data.label_input": CategoricalDistribution([0.0, 0.3, 0.5, 0.7]),
    "train.averaging": CategoricalDistribution([0.0, 0.9, 0.97]),
    "train.weight_decay": CategoricalDistribution([0.0, 1e-4, 1e-3, 3e-3]),
    "train.kl_weight": FloatDistribution(1e-7, 1e-3, log=True),
}


def search_space(base: Settings, manifest: Manifest, choices: SettingsSources) -> dict[str, BaseDistribution]:
    """The settings to vary, and their ranges. What the user has set stays as it is."""
    kind = base.model.kind
    features = None if base.data.features == "none" else manifest.graph_schema.features
    rate = FloatDistribution(0.0, 0.8)
    space: dict[str, BaseDistribution] = {
        "model.width": CategoricalDistribution(
            [base.model.heads * -(-width // base.model.heads) for width in (32, 64, 128)]
        ),
        "model.output_dropout": rate,
        "train.learning_rate": FloatDistribution(2e-3, 5e-2, log=True),
        "train.weight_decay": FloatDistribution(1e-5, 3e-2, log=True),
    }
    if features:
        space |= {"model.input_dropout": rate, "data.scaling": CategoricalDistribution(["unit", "standard", "none"])}
    if base.model.blocks:
        held = {*choices.given, "data.scaling"}
        if not features:
            held.add("data.label_input")
        elif len(features.amounts) == features.width:  # What goes through bins never drops out.
            held.add("model.input_dropout")
        space["model.norm"] = CategoricalDistribution(["layer", "batch"])
        return {key: each for key, each in (space | _OF_BLOCKS).items() if key not in held}
    is_wide = features is not None and features.width > max(_COMPONENTS)
    if base.model.components or (kind == "bronx" and is_wide and not GraphFacts.of_shards(manifest).has_many_labels):
        space["model.components"] = CategoricalDistribution(_COMPONENTS)
    if kind in ("gat", "dropedge", "gdc"):
        space["model.edge_dropout"] = rate
    if kind not in BASELINES or kind == "grand-random":
        space |= {
            "model.node_dropout": rate,
            "train.consistency": FloatDistribution(0.0, 2.0),
            "train.consistency_temperature": FloatDistribution(0.1, 1.0),
        }
    if kind not in BASELINES or kind.startswith("grand"):
        space["diffusion.time"] = FloatDistribution(1.0, 24.0, log=True)
    if kind not in BASELINES or kind == "grand-diffusion":
        space["train.distillation"] = FloatDistribution(0.0, 2.0)
        space["diffusion.symmetric"] = CategoricalDistribution([False, True])
        space["diffusion.source"] = FloatDistribution(0.0, 2.0)
        space["train.edge_learning_rate"] = FloatDistribution(1e-5, 1e-2, log=True)
    if kind not in BASELINES:
        space["model.edge_scale"] = FloatDistribution(0.3, 6.0, log=True)
        space["train.kl_weight"] = FloatDistribution(1e-6, 1e-2, log=True)
        if base.model.likeness:
            space["model.likeness"] = CategoricalDistribution([False, True])
        space["train.agreement"] = CategoricalDistribution([0.0, 0.3, 1.0])
    fixed = {*choices.given, *(WITHOUT_OUR_ADDITIONS if choices.preset == "paper" else ())}
    if not base.train.consistency and "train.consistency" not in space.keys() - fixed:
        fixed |= {"train.consistency_temperature", "train.distillation"}
    return {key: distribution for key, distribution in space.items() if key not in fixed}


def covers(distribution: BaseDistribution | None, value: Any) -> bool:
    if isinstance(distribution, FloatDistribution):
        return distribution.low <= value <= distribution.high
    return isinstance(distribution, CategoricalDistribution) and value in distribution.choices
