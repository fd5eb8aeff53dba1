"""The one place where settings are resolved. Nothing here depends on the machine or the number of workers."""

from dataclasses import replace

from bronx_gnn.config import dotted
from bronx_gnn.config.defaults import BASELINES
from bronx_gnn.config.dotted import Flat
from bronx_gnn.config.resolve import SettingsSources
from bronx_gnn.config.schema import Settings
from bronx_gnn.errors import BadInput
from bronx_gnn.partition.manifest import Manifest
from bronx_gnn.pipeline.plan.defaults import defaults_for, merged
from bronx_gnn.pipeline.plan.facts import GraphFacts

_SCALINGS = {"words": "unit", "numbers": "standard", "both": "auto", None: "none"}
"""Under `auto`, each group of features gets its own."""


def resolve_settings(
    sources: SettingsSources,
    name: str,
    facts: GraphFacts | None = None,
    *,
    fixed: Flat | None = None,
    earlier: Settings | None = None,
) -> Settings:
    """The settings for the graph of this name. A pure function, so workers that call it agree.

    Later wins: defaults, those that follow from `facts`, the preset, the file and the flags.

    Args:
        sources: What the user asked for.
        name: The graph's name, which picks the preset.
        facts: Without them, as before the graph is read, whatever is `auto` stays so.
        fixed: What is settled already, as by existing shards. It overrides a file, and flags may not contradict it.
        earlier: The settings of a run that is resumed or imitated. They take the place of all defaults.
    """
    fixed = fixed or {}
    kind = str(sources.given.get("model.kind", earlier.model.kind if earlier else "bronx"))
    if earlier is None:
        layers = merged(defaults_for(sources, name, facts))
        layers |= BASELINES.get(kind, {}) | sources.preset_for(name, kind)
    else:
        layers = dotted.flatten(earlier) | sources.preset_for(name, kind, default="none")
    flags = {key: value for key, value in sources.flags.items() if not (key in fixed and value == "auto")}
    settings = dotted.build(layers | sources.file | fixed | flags)
    given = dotted.flatten(settings)
    for key, value in fixed.items():
        if given.get(key, value) != value:
            raise BadInput(f"The shards were made with {key}={value}, not {given[key]}. Partition again to change it.")
    if facts is None:
        return settings

    has_features = facts.features is not None and settings.takes_features
    automatic = {
        "partition.parts": facts.parts,
        "halo.mode": facts.automatic_halo(has_blocks=settings.model.blocks > 0),
        "data.scaling": _SCALINGS[facts.features if has_features else None],
        "data.label_input": 0.0 if has_features else 0.5,
    }
    if earlier is not None and earlier.data.scaling == "auto":  # Each of its groups has kept its own.
        del automatic["data.scaling"]
    settings = dotted.changed(settings, {key: value for key, value in automatic.items() if given[key] == "auto"})
    if not settings.data.label_input and not has_features:
        raise BadInput("With data.features=none and data.label_input=0 the model has no input. Raise data.label_input.")
    return settings


def settings_for_shards(
    sources: SettingsSources, manifest: Manifest, earlier: Settings | None = None, winner: str | None = None
) -> Settings:
    facts = replace(GraphFacts.of_shards(manifest), winner=winner)
    return resolve_settings(sources, manifest.name, facts, fixed=manifest.settings, earlier=earlier)
