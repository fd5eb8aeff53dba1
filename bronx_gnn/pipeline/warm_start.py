"""Starting from an earlier run: its schema with the new graph's categories and classes, and its weights to match."""

import re
from collections.abc import Hashable, Mapping, Sequence

from torch import Tensor

from bronx_gnn import console
from bronx_gnn.config import dotted
from bronx_gnn.config.schema import Settings
from bronx_gnn.errors import BadInput
from bronx_gnn.graph.features import Column, FeatureName, FeatureSchema
from bronx_gnn.graph.schema import Schema
from bronx_gnn.model.encoder import ComponentEncoder
from bronx_gnn.partition.manifest import Manifest
from bronx_gnn.pipeline.plan.checks import with_own_labels
from bronx_gnn.runs.trained import Trained
from bronx_gnn.tasks.classes import grown_labels
from bronx_gnn.train.trainer import Trainer

_BY_FEATURE = (
    *("encoder.weight", "encoder.components.basis", "encoder.components.rarity"),
    *("likeness.components.basis", "likeness.components.rarity"),
)
_NORMS_OF_FEATURES = ("blocks.0.encoding.0.", "norms.0.")


def grown_schema(start: Trained, manifest: Manifest, settings: Settings) -> Schema:
    """Add the new graph's categories and classes to a run's schema. Values are read as its weights expect."""
    before, now = map(dotted.flatten, (start.settings, settings))
    for key in ("data.features", "data.scaling", "data.noise_keys", "tables.directed", "model.kind", "model.heads"):
        if before[key] != now[key]:
            raise BadInput(f"The run to start from has {key}={before[key]}, not {now[key]}. Leave one of them out.")
    earlier = start.schema_for(manifest)
    own = manifest.graph_schema
    groups = {group: _grown_features(features, own.groups.get(group)) for group, features in earlier.groups.items()}
    grown = earlier.with_groups(groups).with_labels(grown_labels(earlier.labels, own.labels))
    is_same = grown.labels.classes == own.labels.classes
    grown = grown.model_copy(update={"split_cuts": own.split_cuts if is_same else {}})
    return with_own_labels(manifest.name, grown, manifest.splits["train"], settings)


def _grown_features(earlier: FeatureSchema, own: FeatureSchema | None) -> FeatureSchema:
    if own is None:
        return earlier
    found = {column.name: column for column in own.columns}
    columns = [_grown_column(column, found.get(column.name, column)) for column in earlier.columns]
    entries = own.entries if own.layout == earlier.layout else earlier.entries
    return earlier.model_copy(update={"columns": columns, "entries": entries})


def _grown_column(earlier: Column, own: Column) -> Column:
    known = set(earlier.categories)
    own = own.pooling_rare() if earlier.pools_others else own
    new = [position for position, name in enumerate(own.categories) if name not in known]
    counts = earlier.counts + [own.counts[position] for position in new] if earlier.counts and own.counts else []
    categories = earlier.categories + [own.categories[position] for position in new]
    return earlier.model_copy(update={"categories": categories, "counts": counts}) if new else earlier


def start_from(start: Trained, trainer: Trainer, grown: Schema) -> None:
    """Give a trainer the weights of an earlier run."""
    weights = _grown_weights(start.weights, trainer.network.state_dict(), start.schema, grown)
    trainer.network.load_state_dict(weights)
    trainer.averaged.load_state_dict(weights)
    if not trainer.world.leads:
        return
    classes = len(grown.labels.classes) - len(start.schema.labels.classes)
    categories = len(_names(grown)) - len(_names(start.schema))
    console.say(
        f"Starting from the weights of {start.info.name}, with {console.count(classes, 'new class', 'new classes')} "
        f"and {console.count(categories, 'new category', 'new categories')}"
    )
    if categories > 0 and isinstance(trainer.network.members()[0].encoder, ComponentEncoder):
        console.warn("model.components stay those of the earlier run, so new categories add nothing. Train anew.")


def _names(schema: Schema) -> list[FeatureName]:
    return schema.features.names if schema.features else []


def _grown_weights(
    weights: Mapping[str, Tensor], fresh: Mapping[str, Tensor], earlier: Schema, grown: Schema
) -> dict[str, Tensor]:
    """Fit weights to a grown schema. A new class takes its `fresh` ones, and a new category those of an unseen one."""
    features = (_names(earlier), _names(grown))
    classes = (earlier.labels.classes, grown.labels.classes)
    found = {}
    for name in sorted(weights.keys() | fresh.keys()):
        if name not in weights or name not in fresh:
            raise _other_model(name)
        old = weights[name]
        new = fresh[name].cpu().clone()
        changed = [dim for dim, sizes in enumerate(zip(old.shape, new.shape, strict=False)) if sizes[0] != sizes[1]]
        role = re.sub(r"^member\.\d+\.", "", name)
        is_by_feature = role in _BY_FEATURE or role.startswith(_NORMS_OF_FEATURES)
        before, after = features if is_by_feature or (role == "log_scale" and features[0]) else classes
        if old.shape == new.shape:
            found[name] = old
        elif len(changed) == 1 and (old.shape[changed[0]], new.shape[changed[0]]) == (len(before), len(after)):
            new = new.zero_() if role in _BY_FEATURE else new
            _copy_by_name(old.movedim(changed[0], 0), before, new.movedim(changed[0], 0), after)
            found[name] = new
        else:
            raise _other_model(name)
    return found


def _copy_by_name(old: Tensor, before: Sequence[Hashable], new: Tensor, after: Sequence[Hashable]) -> None:
    position_of = {name: position for position, name in enumerate(before)}
    for position, name in enumerate(after):
        source = position_of.get(name)
        if source is None and isinstance(name, FeatureName):
            source = position_of.get(name._replace(place=None))
        if source is not None:
            new[position] = old[source]


def _other_model(name: str) -> BadInput:
    return BadInput(
        f"The run to start from has another shape of model, as {name} shows. Leave out the model.* settings and "
        "data.label_input, or leave out --init-from."
    )
