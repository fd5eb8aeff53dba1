"""The options that describe a user's tables."""

import inspect
from typing import Annotated, Any

from typer import Option

from bronx_gnn.config.dotted import Flat
from bronx_gnn.config.schema import Tables

_PLACEHOLDERS = {
    "database": "FOLDER|FILE|URL",
    "edges": "[RELATION=]FILE",
    "nodes": "[KIND=]FILE",
    "examples": "FILE",
    "example_ids": "[KIND=]A[,B]",
    "label": "COLUMN",
    "links": "RELATION|all",
    "id": "COLUMN",
    "feature_file": "[KIND=]FILE",
    "feature_columns": "A,B",
    "drop_columns": "A,B",
    "categorical": "A,B",
    "text": "A,B",
    "node_type": "COLUMN",
    "split": "COLUMN",
    "time": "A,B",
    "val_from": "TIME",
    "test_from": "TIME",
    "observe": "DURATION|all",
    "as_of": "TIME|now|last|own",
    "edge_columns": "FROM,TO",
    "edge_weight": "COLUMN",
    "edge_type": "COLUMN",
    "edge_features": "A,B",
    "outcomes": "A,B",
    "edge_time": "A,B",
    "directed": None,
}
_FILES = ("edges", "nodes", "examples", "feature_file")
_LISTS = [name for name, placeholder in _PLACEHOLDERS.items() if placeholder == "A,B"]


def table_settings(**options: Any) -> Flat:
    """A group of options, with a flag for each `tables.*` setting."""
    joined = {name: ",".join(options[name] or ()) for name in _LISTS}
    return {f"tables.{name}": value or None for name, value in (options | joined).items()}


def _parameter(name: str) -> inspect.Parameter:
    meaning = " ".join(str(Tables.model_fields[name].description).split())
    placeholder = _PLACEHOLDERS[name]
    option = Option(
        f"--{name.replace('_', '-')}", metavar=placeholder, help=meaning, rich_help_panel="Tables, in place of SOURCE"
    )
    kind: Any = list[str] | None if name in (*_FILES, *_LISTS) else str | None if placeholder else bool
    default = None if placeholder else False
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, option])


table_settings.__signature__ = inspect.Signature(list(map(_parameter, _PLACEHOLDERS)))  # type: ignore[attr-defined]
