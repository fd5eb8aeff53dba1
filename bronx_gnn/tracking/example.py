"""What a served model takes and gives, worked out from its schema. No value here comes from the user's data."""

from typing import Any

from bronx_gnn.config.schema import Settings
from bronx_gnn.graph.features import Column
from bronx_gnn.graph.schema import LabelSchema, NodeKind, Relation, Schema

_IDS = ("a", "b")
_DAY = "2000-01-01"


def example_request(schema: Schema, settings: Settings) -> dict[str, Any]:
    """Two nodes of each kind and an edge of each relation: lists of rows, or in a typed graph those by name."""
    kinds = [kind for kind in schema.kinds if kind.id_column or not schema.is_typed]
    relations = [relation for relation in schema.relations if not relation.is_reversed]
    request: dict[str, Any] = {
        "nodes": {kind.name: [_node(each, kind, schema, settings) for each in _IDS] for kind in kinds},
        "edges": {each.spelt: [_edge(each, schema, settings)] for each in relations},
        "features": {
            kind.name: [[0.0] * kind.features.matrix_width for _ in _IDS]
            for kind in kinds
            if kind.features and kind.features.matrix
        },
    }
    return {
        name: tables if schema.is_typed else next(iter(tables.values())) for name, tables in request.items() if tables
    }


def _node(name: str, kind: NodeKind, schema: Schema, settings: Settings) -> dict[str, Any]:
    row: dict[str, Any] = {kind.id_column or settings.tables.id or "id": name}
    row |= {column.name: _value(column) for column in (kind.features.columns if kind.features else ())}
    if settings.data.label_input and kind.has_labels:
        tables = settings.tables
        row |= _labels(name, schema.labels, tables.label or "label")
        roles = {tables.split: "train", tables.time: _early(settings)}
        row |= {column: value for column, value in roles.items() if column}
    return row


def _labels(node: str, labels: LabelSchema, column: str) -> dict[str, Any]:
    label = labels.classes[_IDS.index(node) % len(labels.classes)] if labels.classes else 0
    if labels.all_train_nodes is None:
        return {column: label}
    has_a_column_each = {name.strip().casefold() for name in column.split(",")} == {
        str(name).casefold() for name in labels.classes
    }
    return {str(name): int(name == label) for name in labels.classes} if has_a_column_each else {column: [label]}


def _edge(relation: Relation, schema: Schema, settings: Settings) -> dict[str, Any]:
    tables = settings.tables
    row: dict[str, Any] = dict(zip(relation.end_columns or ["source", "target"], _IDS, strict=True))
    row |= {
        each.name: 0.0 if each.categories is None else "a"
        for each in schema.attributes
        if each.name in tables.edge_features
    }
    if relation.weight is not None:
        row[relation.weight.name] = 1.0
    if tables.edge_time:
        row[tables.edge_time] = _early(settings)
    return row


def _early(settings: Settings) -> str | int:
    return 0 if (settings.tables.val_from or "").replace(".", "").isdecimal() else _DAY


def _value(column: Column) -> Any:
    values = {"numeric": 0.0, "boolean": False, "list": [0.0] * column.length, "date": _DAY}
    return values.get(column.kind, "a")


def prediction_types(schema: Schema, settings: Settings) -> dict[str, tuple[str, bool]]:
    """Each column that is served, with MLflow's name for its type and whether it is a list of that."""
    labels = schema.labels
    of_class = {bool: "boolean", int: "long", str: "string"}[type(labels.classes[0])] if labels.classes else "double"
    number = ("double", False)
    columns = {"node_id": ("string", False)} | ({"node_type": ("string", False)} if len(schema.kinds) > 1 else {})
    columns["prediction"] = (of_class, labels.all_train_nodes is not None)
    if labels.classes:
        columns |= {"confidence": number, "probabilities": ("double", True), "entropy": number}
        columns |= {"epistemic": number, "aleatoric": number, "ood_score": number, "prediction_set": (of_class, True)}
    else:
        columns |= dict.fromkeys(("std", "epistemic", "aleatoric", "lower", "upper", "ood_score"), number)
    if labels.positive is not None:
        columns |= {"positive_probability": number} | (
            {"flagged": ("boolean", False)} if settings.eval.threshold else {}
        )
    return columns | {"has_row": ("boolean", False), "run_id": ("string", False)}
