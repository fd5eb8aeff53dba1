"""The schemas of shards and runs of format versions 1 and 2."""

from typing import Any

from bronx_gnn.graph.features import Column, FeatureSchema, Group, Matrix, Scaling
from bronx_gnn.graph.schema import LabelSchema, Relation, Schema


def schema_of_version_2(stored: dict[str, Any]) -> Schema:
    """Upgrade version 2, with plain or typed graphs, two groups of features, and attributes that were no columns."""
    is_typed = stored.get("is_typed", False)
    kinds = []
    for kind in stored["kinds"]:
        groups = {role: _group(kind[role], role) for role in ("features", "summaries") if kind.get(role)}
        kinds.append(kind | {"is_marked": is_typed, "groups": groups})
    relations = [
        each | {"is_bare": not is_typed, "weight": each.get("weight") and _column(each["weight"])}
        for each in stored["relations"]
    ]
    attributes = list(map(_attribute, stored.get("attributes", ())))
    return Schema.model_validate(stored | {"kinds": kinds, "relations": relations, "attributes": attributes})


def _group(stored: dict[str, Any], role: str) -> dict[str, Any]:
    columns = list(map(_column, stored["columns"]))
    for column in columns:
        if role == "summaries" and column["name"].endswith((": edges", ": neighbours")):
            column["type"] = "count"
    return stored | {"columns": columns}


def _column(stored: dict[str, Any]) -> dict[str, Any]:
    return stored | {"type": stored["kind"]}


def _attribute(stored: dict[str, Any]) -> Column:
    name = stored["name"]
    if stored["categories"] is not None:
        return Column(name=name, type="categorical", categories=stored["categories"])
    scaling = Scaling(shift=[stored["mean"]], scale=[stored["spread"]], unit=[stored["unit"]])
    return Column(name=name, type="numeric", decimal=stored["decimal"], scaling=scaling)


def schema_of_version_1(features: dict[str, Any] | None, labels: dict[str, Any], mean_weight: float | None) -> Schema:
    """Upgrade version 1, which had one list of statistics, no bounds for numbers and no counts of categories."""
    task = "classification" if labels.get("target") is None else "regression"
    schema = Schema(labels=LabelSchema.model_validate(labels | {"task": task}))
    if features is not None:
        schema = schema.with_groups({Group(0, "features"): _features(features)})
    if mean_weight is not None:
        schema = schema.with_relations([Relation().with_mean_weight(mean_weight)])
    return schema


def _features(stored: dict[str, Any]) -> FeatureSchema:
    def scaling(start: int, stop: int) -> Scaling:
        return Scaling(shift=stored["shift"][start:stop], scale=stored["scale"][start:stop])

    columns = []
    start = 0
    for column in (Column.model_validate(_column(each)) for each in stored["columns"]):
        numbers = 0 if column.is_categorical else column.length
        columns.append(column.model_copy(update={"scaling": scaling(start, start + numbers)}))
        start += column.width
    matrix = None
    if start < stored["width"]:
        matrix = Matrix(sparse=stored["layout"] == "sparse", scaling=scaling(start, stored["width"]))
    return FeatureSchema(columns=columns, matrix=matrix, layout=stored["layout"], entries=stored["entries"])
