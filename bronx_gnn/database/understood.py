"""The lines in which the reader says what it understood."""

import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow.compute as pc

from bronx_gnn import console
from bronx_gnn.columns.codecs import categories_in
from bronx_gnn.database.open import Database
from bronx_gnn.database.rows import date_columns
from bronx_gnn.database.targets import Targets
from bronx_gnn.graph.categories import canonical
from bronx_gnn.graph.features import Group
from bronx_gnn.graph.raw import RawFeatures
from bronx_gnn.graph.records import Records
from bronx_gnn.graph.split import SPLITS
from bronx_gnn.graph.whole import Graph
from bronx_gnn.storage.location import locate

Line = tuple[str, str]
"""A title and its text."""


def say(database: Database, records: Records, targets: Targets, sections: Sequence[Graph], more: list[Line]) -> None:
    lines = [*_of_nodes(database, records), *_of_edges(database, records), *_of_examples(database, records, targets)]
    lines += more
    if not any(graph.nodes.groups for graph in sections):
        lines.append(("features", "none, so it learns from the training labels alone"))
    console.say("\n".join(f"{title:9}{text}" for title, text in lines))
    say_notes(database)


def say_notes(database: Database) -> None:
    for note in dict.fromkeys(database.reading.notes):
        console.say(f"{'note':9}{note}")


def _of_nodes(database: Database, records: Records) -> Iterator[Line]:
    files = database.reading.options.feature_file
    for position, kind in enumerate(records.schema.kinds):
        count = len(database.nodes.ids_by_kind[kind.name])
        table = database.nodes.tables.get(kind.name)
        if table is None:
            yield "nodes", f"{kind.name}: {count:,} named by the edges, with no table"
            continue
        rows = console.count(len(table), "row")
        title = table.table.title
        text = f"{kind.name}: {rows} of {title}" if kind.is_marked else f"{title}: {rows}"
        if not database.reading.options.layout:  # A database's ids and times have been said.
            text += f", named by {table.roles['id']}" + _timed_by(table.roles)
        added = count - len(table)
        yield "nodes", text + (f", and {console.count(added, 'node')} added from the edges" if added else "")
        file = locate(files).name if isinstance(files, str) and not kind.is_marked else "the matrix"
        yield from _of_features(records.nodes.groups.get(Group(position), RawFeatures()), file)


def _of_edges(database: Database, records: Records) -> Iterator[Line]:
    options = database.reading.options
    schema = records.schema
    has_reversed = any(each.is_reversed for each in schema.relations)
    ways = "one-way" if options.directed else "each way back a relation of its own" if has_reversed else "made two-way"
    for table in () if options.layout else database.edges:
        roles = table.rows.roles
        weight = f", weighted by {roles['weight']}" if "weight" in roles else ""
        untimed = ", with no time but that of its ends" if schema.times and "time" not in roles else ""
        ends = " → ".join(table.end_columns)
        rows = console.count(len(table.ends), "row")
        yield "edges", f"{table.rows.table.title}: {rows}, {ends}{weight}{_timed_by(roles)}{untimed}, {ways}"
    named = [each for each in schema.relations if each.spelt and not each.is_reversed]
    if named and not options.layout:
        yield "", "  " + console.listing(named, 20)
    for title, is_outcome in (("attributes", False), ("outcomes", True)):
        chosen = [each for each in schema.attributes if each.is_outcome == is_outcome]
        names = [
            each.name + (f" ({len(each.number_names)})" if each.holds_text or each.length > 1 else "")
            for each in chosen
        ]
        if names:
            yield "", f"  {title}: {console.listing(names)}"
    if options.outcomes and not schema.times:
        yield "", f"  left out, since outcomes need times: {console.listing(options.outcomes)}"


def _of_examples(database: Database, records: Records, targets: Targets) -> Iterator[Line]:
    rows = database.examples
    examples = records.examples
    label_format = database.reading.format
    if rows.source != "nodes":
        titles = console.listing([each.table.title for each in rows.joined.tables], 3)
        named = " and ".join(rows.id_columns)
        count = console.count(len(examples.keys), "row")
        yield "examples", f"{titles}: {count}, named by {named}{_timed_by(rows.joined.roles)}"
        yield from _of_features(records.example_features, "")
    known = examples.labels[label_format.labelled(examples.labels)]
    summary = "all blank"
    if len(known):
        blank = len(examples.labels) - len(known)
        summary = label_format.summarise(known, targets.schema.classes) + (f"; {blank:,} unlabelled" if blank else "")
    names = [rows.joined.roles[role] for role in rows.joined.label_roles]
    if rows.links:
        yield "links", f"{console.listing(rows.links)}, each beside pairs that are drawn at random"
    else:
        yield "label", f"{console.listing(names)}: {summary}" if names else "none"
    sizes = ", ".join(f"{np.sum(examples.split == code):,} {name}" for code, name in enumerate(SPLITS))
    if len(known):
        yield "split", f"{sizes} ({targets.how})"
    is_random = targets.cuts or (rows.links and database.timeline is None and "split" not in rows.joined.roles)
    if is_random and database.reading.run is None:
        for table in rows.joined.tables:
            others = [name for name in table.table.columns[:200] if name != table.roles.get("time")]
            dates = date_columns(table.table, others)
            if dates:
                option = f"{'--edge-time' if rows.links else '--time'} {shlex.quote(dates[0])}"
                yield "note", f"a random split lets the future in. To test on later rows, give {option}"


def _timed_by(roles: dict[str, str]) -> str:
    return f", timed by {roles['time']}" if "time" in roles else ""


def _of_features(features: RawFeatures, file: str) -> Iterator[Line]:
    by_type = defaultdict(list)
    for column, values in features.columns:
        if column.is_categorical:
            remark = f" ({pc.count_distinct(canonical(categories_in(values, column))).as_py():,})"
        elif column.type in ("text", "list"):
            remark = f" ({column.length:,})"
        else:
            remark = " (blanks filled)" if np.isnan(values).any() else ""
        by_type[column.type].append(column.name + remark)
    for name, columns in by_type.items():
        yield "features", f"{name}: {console.listing(columns)}"
    if features.matrix is not None:
        yield "features", f"{features.matrix.shape[1]:,} from {file}"
