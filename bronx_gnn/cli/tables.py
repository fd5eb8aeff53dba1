"""The options that describe a user's tables."""

import inspect
from typing import Annotated, Any

from typer import Option

from bronx_gnn.config.dotted import Flat
from bronx_gnn.config.schema import Tables

_PLACEHOLDERS = {
    "edges": "[RELATION=]FILE",
    "nodes": "[KIND=]FILE",
    "label": "COLUMN",
    "id": "COLUMN",
    "feature_file": "[KIND=]FILE",
    "feature_columns": "A,B",
    "drop_columns": "A,B",
    "categorical": "A,B",
    "text": "A,B",
    "node_type": "COLUMN",
    "split": "COLUMN",
    "time": "COLUMN",
    "val_from": "TIME",
    "test_from": "TIME",
    "edge_columns": "FROM,TO",
    "edge_weight": "COLUMN",
    "edge_type": "COLUMN",
    "edge_features": "A,B",
    "edge_time": "COLUMN",
    "directed": None,
}
_REPEATABLE = ("edges", "nodes", "feature_file")


def table_settings(**options: Any) -> Flat:
    """A group of options, with a flag for each `tables.*` setting."""
    return {f"tables.{name}": value or None for name, value in options.items()}


def _parameter(name: str) -> inspect.Parameter:
    meaning = " ".join(str(Tables.model_fields[name].description).split())
    placeholder = _PLACEHOLDERS[name]
    option = Option(
        f"--{name.replace('_', '-')}", metavar=placeholder, help=meaning, rich_help_panel="Tables, in place of SOURCE"
    )
    kind: Any = list[str] | None if name in _REPEATABLE else str | None if placeholder else bool
    default = None if placeholder else False
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, option])


table_settings.__signature__ = inspect.Signature(list(map(_parameter, _PLACEHOLDERS)))  # type: ignore[attr-defined]
