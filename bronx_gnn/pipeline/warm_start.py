"""Starting from an earlier run: its schema with the new graph's categories and classes, and its weights to match."""

import re
from collections.abc import Hashable, Mapping, Sequence

from torch import Tensor

from bronx_gnn import console
from bronx_gnn.errors import BadInput
from bronx_gnn.graph.features import Column, FeatureName, FeatureSchema
from bronx_gnn.graph.schema import Schema
from bronx_gnn.tasks.classes import grown_labels

_BY_FEATURE = (
    *("encoder.weight", "encoder.components.basis", "encoder.components.rarity"),
    *("likeness.components.basis", "likeness.components.rarity"),
)
_NORMS_OF_FEATURES = ("blocks.0.encoding.0.", "norms.0.")


def grown_schema(earlier: Schema, own: Schema) -> Schema:
    """`own` is the new graph's. Values are read as before, since the weights depend on that."""
    groups = {group: _grown_features(features, own.groups.get(group)) for group, features in earlier.groups.items()}
    grown = earlier.with_groups(groups).with_labels(grown_labels(earlier.labels, own.labels))
    is_same = grown.labels.classes == own.labels.classes
    return grown.model_copy(update={"split_cuts": own.split_cuts if is_same else {}})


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


def describe(earlier: Schema, grown: Schema) -> str:
    classes = len(grown.labels.classes) - len(earlier.labels.classes)
    counts = (
        console.count(classes, "new class", "new classes"),
        console.count(new_categories(earlier, grown), "new category", "new categories"),
    )
    return " and ".join(counts)


def new_categories(earlier: Schema, grown: Schema) -> int:
    return len(_names(grown)) - len(_names(earlier))


def _names(schema: Schema) -> list[FeatureName]:
    return schema.features.names if schema.features else []


def grown_weights(
    weights: Mapping[str, Tensor], fresh: Mapping[str, Tensor], earlier: Schema, grown: Schema
) -> dict[str, Tensor]:
    """`fresh` are those of a new network. A new class keeps its own, and a new category starts as an unseen one did."""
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
