"""What a served model takes and gives, worked out from its schema. No value here comes from the user's data."""

from typing import Any

from bronx_gnn.config.layout import TableLayout
from bronx_gnn.config.schema import Settings
from bronx_gnn.graph.features import Column
from bronx_gnn.graph.schema import LabelSchema, NodeKind, Relation, Schema

OPTIONAL = ("as_of", "examples", "top")
"""What a request may have besides its tables and `only`."""
_IDS = ("a", "b")
_DAY = "2000-01-01"


def example_request(schema: Schema, settings: Settings) -> dict[str, Any]:
    """Give two nodes of each kind and an edge of each relation: lists of rows, by name if the user gave names."""
    schema = schema.of_tables
    kinds = [
        kind for kind in schema.kinds if kind.id_column or kind.features or (kind.has_labels and not kind.is_marked)
    ]
    relations = [relation for relation in schema.relations if not relation.is_reversed]
    named: dict[str, Any] = {
        "nodes": {kind.spelt: [_node(each, kind, schema, settings) for each in _IDS] for kind in kinds},
        "edges": {each.spelt: [_edge(each, schema, settings)] for each in relations},
        "features": {
            kind.spelt: [[0.0] * kind.features.matrix_width for _ in _IDS]
            for kind in kinds
            if kind.features and kind.features.matrix
        },
    }
    if settings.tables.layout:
        kind_of = {kind.name: kind for kind in schema.kinds}
        rows = {
            table.name: [_row(each, table, kind_of[table.name], schema, settings) for each in _IDS]
            for table in settings.tables.layout
        }
        named = {"tables": rows}
    request = {name: tables.get(None, tables) for name, tables in named.items() if tables}
    if schema.examples.source == "examples" or schema.links is not None:
        request["examples"] = [example_row(schema, settings)]
    elif schema.examples.source == "nodes" and (schema.times or settings.tables.edge_time):
        request["as_of"] = "last"
    return request


def example_row(schema: Schema, settings: Settings) -> dict[str, Any]:
    """Give a row of a table of examples."""
    examples = schema.examples
    own = next((kind.id_column for kind in schema.kinds if kind.has_labels and kind.id_column), "id")
    row: dict[str, Any] = dict(zip(examples.id_columns or [own], _IDS, strict=False))
    if examples.time_column or (schema.times and examples.source == "nodes"):
        row[examples.time_column or "as_of"] = _early(schema, settings)
    return row | {column.name: _value(column) for column in (examples.features.columns if examples.features else ())}


def _node(name: str, kind: NodeKind, schema: Schema, settings: Settings) -> dict[str, Any]:
    row: dict[str, Any] = {kind.id_column or settings.tables.id or "id": name}
    row |= {column.name: _value(column) for column in (kind.features.columns if kind.features else ())}
    if kind.time_column:
        row[kind.time_column] = _early(schema, settings)
    if settings.data.label_input and kind.has_labels:
        tables = settings.tables
        row |= _labels(name, schema.labels, tables.label or "label")
        roles = {tables.split: "train", None if schema.times else tables.time: _early(schema, settings)}
        row |= {column: value for column, value in roles.items() if column}
    return row


def _row(name: str, table: TableLayout, kind: NodeKind, schema: Schema, settings: Settings) -> dict[str, Any]:
    """Give a row of a database's table. Its keys refer to the other tables' rows of the same name."""
    row = _node(name, kind.model_copy(update={"time_column": table.time}), schema, settings)
    if table.id is None:
        del row[kind.id_column or "id"]
    referred = [key.to for each in settings.tables.layout for key in each.keys if key.table == table.name and key.to]
    return row | dict.fromkeys([*referred, *(key.column for key in table.keys)], name)


def _labels(node: str, labels: LabelSchema, column: str) -> dict[str, Any]:
    label = labels.classes[_IDS.index(node) % len(labels.classes)] if labels.classes else 0
    if labels.all_train_nodes is None:
        return {column: label}
    named = {name.strip().casefold() for name in column.split(",")}
    has_a_column_each = named == {str(name).casefold() for name in labels.classes}
    return {str(name): int(name == label) for name in labels.classes} if has_a_column_each else {column: [label]}


def _edge(relation: Relation, schema: Schema, settings: Settings) -> dict[str, Any]:
    tables = settings.tables
    row: dict[str, Any] = dict(zip(relation.end_columns or ["source", "target"], _IDS, strict=True))
    named = relation.attributes if schema.times else tables.edge_features
    row |= {each.name: _value(each) for each in schema.attributes if each.name in named}
    if relation.weight is not None:
        row[relation.weight.name] = 1.0
    time = relation.time_column if schema.times else tables.edge_time
    return row | ({time: _early(schema, settings)} if time else {})


def _early(schema: Schema, settings: Settings) -> str | int:
    are_numbers = schema.times == "numbers" or (settings.tables.val_from or "").replace(".", "").isdecimal()
    return 0 if are_numbers else _DAY


def _value(column: Column) -> Any:
    values = {"numeric": 0.0, "boolean": False, "list": [0.0] * column.length, "date": _DAY}
    return values.get(column.type, "a")


def prediction_types(schema: Schema, settings: Settings) -> dict[str, tuple[str, bool]]:
    """List each column that is served, with MLflow's name for its type and whether it is a list of that."""
    labels = schema.labels
    of_class = {bool: "boolean", int: "long", str: "string"}[type(labels.classes[0])] if labels.classes else "double"
    number = ("double", False)
    text = ("string", False)
    tables = schema.of_tables
    columns = dict.fromkeys(tables.examples.id_columns, text)
    if len(tables.examples.id_columns) < 2:
        columns |= dict.fromkeys(["node_id", "node_type"][: len(tables.kinds)], text)
    columns |= {"as_of": text} if schema.times else {}
    columns["prediction"] = (of_class, labels.all_train_nodes is not None)
    if labels.classes:
        columns |= {"confidence": number, "probabilities": ("double", True), "entropy": number}
        columns |= {"epistemic": number, "aleatoric": number, "ood_score": number, "prediction_set": (of_class, True)}
    else:
        columns |= dict.fromkeys(("std", "epistemic", "aleatoric", "lower", "upper", "ood_score"), number)
    if labels.positive is not None:
        columns["positive_probability"] = number
        columns |= {"flagged": ("boolean", False)} if settings.eval.threshold else {}
    return columns | ({} if tables.examples.id_columns else {"has_row": ("boolean", False)}) | {"run_id": text}
