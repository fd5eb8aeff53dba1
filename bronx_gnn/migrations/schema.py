"""The schema of shards and runs of format version 1, which kept one list of statistics for all features.

It has no bounds for numbers and no counts of categories, so its numbers are not clipped and no category is rare.
"""

from typing import Any

from bronx_gnn.graph.features import Column, FeatureSchema, Group, Matrix, Scaling
from bronx_gnn.graph.schema import LabelSchema, Relation, Schema


def upgrade_schema(features: dict[str, Any] | None, labels: dict[str, Any], mean_weight: float | None) -> Schema:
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
    for column in map(Column.model_validate, stored["columns"]):
        numbers = 0 if column.is_categorical else column.length
        columns.append(column.model_copy(update={"scaling": scaling(start, start + numbers)}))
        start += column.width
    matrix = None
    if start < stored["width"]:
        matrix = Matrix(sparse=stored["layout"] == "sparse", scaling=scaling(start, stored["width"]))
    return FeatureSchema(columns=columns, matrix=matrix, layout=stored["layout"], entries=stored["entries"])
