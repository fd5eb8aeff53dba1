"""A request to a served model, as tables. What the model could not use is refused, and not dropped."""

import difflib
import itertools
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from bronx_gnn.api.graphs import Tables
from bronx_gnn.api.request_limits import check_limits, check_table_size, instances
from bronx_gnn.config.schema import Settings
from bronx_gnn.database.names import Names
from bronx_gnn.errors import BadInput
from bronx_gnn.graph.schema import Schema
from bronx_gnn.tables.table import plain
from bronx_gnn.tracking.example import OPTIONAL, example_request, example_row

_MOST_OTHER_COLUMNS = 100
_ALIKE = 0.8


class RequestReader:
    def __init__(self, schema: Schema, settings: Settings) -> None:
        self._schema = schema.of_tables
        self._settings = settings
        self._example = {name: each for name, each in example_request(schema, settings).items() if name not in OPTIONAL}

    def read(self, given: Any) -> tuple[Tables, dict[str, Any]]:
        """Give the graph, and what is asked of it, as `Run.predict` takes that."""
        request = {name: value for name, value in _one_record(given).items() if value is not None}
        check_limits(request)
        for name in request.keys() - {*self._example, *OPTIONAL, "only"}:
            takes = ", ".join([*self._example, *OPTIONAL])
            raise BadInput(f'The model takes no "{str(name)[:80]}". It takes: {takes} and only.')
        for name in self._example.keys() - request.keys():
            raise BadInput(f'The request has no "{name}". The model\'s input example shows what it takes.')
        tables = {role: self._tables(role, request[role]) for role in self._example}
        options: dict[str, Any] = {"node_type": None, "edge_type": None, "example_ids": []}
        if "examples" in request:
            options["examples"] = _table("examples", request["examples"], [example_row(self._schema, self._settings)])
        if "as_of" in request:
            if not isinstance(request["as_of"], str | int | float):
                raise BadInput('"as_of" should be a time, or one of now, last and own.')
            options["as_of"] = request["as_of"]
        if self._settings.data.label_input and tables.keys() & {"nodes", "tables"}:
            options["label"] = self._settings.tables.label or "label"
            for nodes in (tables.get("nodes") or tables.get("tables", {})).values():
                self._check_labels_are_used(nodes, options["label"])
        if "tables" in tables:
            absent = {name: _table(name, [], rows) for name, rows in self._example["tables"].items()}
            options["database"] = absent | tables["tables"]
        graph = Tables(tables.get("edges"), tables.get("nodes"), features=tables.get("features"), **options)
        return graph, {name: request.get(name) for name in ("only", "top")}

    def _tables(self, role: str, given: Any) -> dict[str | None, Any]:
        """Give the tables by name. Text in a request is never taken for the path of a file."""
        example = self._example[role]
        if not isinstance(example, Mapping):
            return {None: _table(role, given, example)}
        if not isinstance(given, Mapping):
            raise BadInput(f'"{role}" should have a list of rows under each of these names: {", ".join(example)}.')
        tables: dict[str | None, Any] = {}
        for name, rows in (given or dict.fromkeys(example if role == "edges" else (), ())).items():
            known = self._known_name(role, str(name))
            if known in tables:
                raise BadInput(f'"{role}" has {known} twice, in two spellings. Join them.')
            tables[known] = _table(role, rows, example.get(known, [{"id": "a"}]))
        return tables

    def _known_name(self, role: str, name: str) -> str:
        """Give the run's spelling of a kind or a relation. A relation's kinds may be left out where that is clear."""
        names = self._schema.kind_names if role == "nodes" else list(self._example[role])
        spelling = Names(names).spelling(name)
        if spelling in names:
            return spelling
        relations = [each for each in self._schema.relations if role == "edges" and not each.is_reversed]
        alike = [each for each in relations if Names([each.name]).position(name) == 0]
        if len(alike) != 1:
            raise BadInput(f'"{role}" has "{name[:80]}", which the model does not know. It takes: {", ".join(names)}.')
        return str(alike[0].spelt)

    def _check_labels_are_used(self, nodes: pd.DataFrame, label: str) -> None:
        present = {plain(str(name)): name for name in nodes.columns}
        column = self._settings.tables.split or self._settings.tables.time
        labels = [present[plain(name)] for name in (label, *label.split(",")) if plain(name) in present]
        if column and plain(column) not in present and nodes[labels].notna().any(axis=None):
            raise BadInput(f'The nodes have labels and no "{column}", which says which labels the model takes. Add it.')


def _one_record(request: Any) -> Mapping[str, Any]:
    if isinstance(request, Mapping):
        return request
    if not isinstance(request, pd.DataFrame) or len(request) != 1:
        raise BadInput('A request is one record with all "nodes" and "edges".')
    return dict(request.iloc[0].dropna())


def _table(role: str, rows: Any, example: list[Any]) -> Any:
    if isinstance(rows, pd.DataFrame):
        return rows
    rows = list(rows) if isinstance(rows, list | tuple | np.ndarray) else None
    if role == "features":
        try:
            return np.array(rows, np.float64, ndmin=2)
        except (TypeError, ValueError):
            raise BadInput('"features" should have a list of numbers for each node, all equally long.') from None
    if rows is None or len(instances(rows, Mapping)) < len(rows):
        raise BadInput(f'"{role}" should be a list of rows, such as {json.dumps(example[:1])[:300]}.')
    if not rows:
        return pd.DataFrame(columns=list(example[0]))
    spellings = _columns(role, rows, list(example[0]))
    check_table_size(role, len(rows), len(set(spellings.values())))
    kept = [{spellings[key]: value for key, value in row.items() if key in spellings} for row in rows]
    cells = list(itertools.chain.from_iterable(map(dict.values, kept)))
    if any(map(_is_nested, instances(cells, Mapping | list | tuple))):
        raise BadInput(f'A value in "{role}" should be a number, text, a truth value, or one list of those.')
    return pd.DataFrame(kept)


def _columns(role: str, rows: Sequence[Mapping[Any, Any]], wanted: list[str]) -> dict[Any, str]:
    """Map each key that is kept to its column. The others are left out unread, since rows may each have their own."""
    by_plain = {plain(name): name for name in wanted}
    keys = dict.fromkeys(itertools.chain.from_iterable(rows))
    spellings = {
        key: key if key in wanted else by_plain[plain(str(key))] for key in keys if plain(str(key)) in by_plain
    }
    others = [key for key in keys if key not in spellings]
    _refuse_misspelt(role, rows, spellings, wanted, others[:_MOST_OTHER_COLUMNS])
    names_nodes = wanted[: 2 if role == "edges" else 1]
    if set(names_nodes) <= set(spellings.values()):
        return spellings
    # The reader of tables can find ids and ends under other names.
    return spellings | {key: str(key) for key in others[:_MOST_OTHER_COLUMNS]}


def _refuse_misspelt(
    role: str, rows: Iterable[Mapping[Any, Any]], spellings: Mapping[Any, str], wanted: list[str], others: list[Any]
) -> None:
    """Refuse a key that is nearly the name of a column which its row lacks, and which would be read as blank."""
    for key in others:
        row = next(row for row in rows if key in row)
        present = {spellings[each] for each in row if each in spellings}
        lacking = {plain(name): name for name in wanted if name not in present}
        for name in difflib.get_close_matches(plain(str(key)[:80]), lacking, n=1, cutoff=_ALIKE):
            raise BadInput(f'A row of "{role}" has "{str(key)[:80]}" and no "{lacking[name]}". Correct the name.')


def _is_nested(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(isinstance(entry, Mapping | list | tuple) for entry in value)
    return isinstance(value, Mapping)
