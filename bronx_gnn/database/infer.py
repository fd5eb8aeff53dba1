"""Inferring a schema: the kinds and relations, which columns are features, and of what type.

Where rows have times, it looks at none that training may not see, except to find columns that were filled in later.
"""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from bronx_gnn import console
from bronx_gnn.columns.choose import check_categories, guess_column, is_list, reason_to_leave_out, with_commonest
from bronx_gnn.database.feature_file import MAX_WIDTH
from bronx_gnn.database.hindsight import filled_in_later
from bronx_gnn.database.names import MOST_NAMES
from bronx_gnn.database.open import Database, EdgeChunk
from bronx_gnn.database.rows import RowTable
from bronx_gnn.database.targets import Targets
from bronx_gnn.errors import BadInput
from bronx_gnn.graph.features import MOST_UNNAMED_AMOUNTS, Column, FeatureSchema, Matrix, Scaling
from bronx_gnn.graph.raw import RawFeatures
from bronx_gnn.graph.schema import ExampleSchema, NodeKind, Relation, Schema
from bronx_gnn.tables.cells import Cells
from bronx_gnn.tables.derived import joined_cells
from bronx_gnn.tables.times import read_dates

_FEWEST_LABELS_TO_COMPARE = 20
_EDGE_ROWS_TO_LOOK_AT = 1 << 20
_CATEGORIES_OF_AN_EDGE = 16
_BUCKETS_OF_AN_EDGE = 32
_SUMMARISED_COLUMNS = 24
_SUMMARISED_CATEGORIES = 6


def infer_schema(database: Database, targets: Targets) -> Schema:
    """Infer the kinds, relations and columns. Their statistics are fitted later, to the graph."""
    attributes = _attributes(database, targets)
    relations = _relations(database, targets, attributes)
    timeline = database.timeline
    return Schema(
        kinds=[_kind(database, targets, name) for name in _kind_names(database, relations)],
        relations=relations,
        attributes=attributes,
        labels=targets.schema,
        split_cuts=targets.cuts,
        examples=_examples(database, targets),
        times=None if timeline is None else "dates" if timeline.is_date else "numbers",
    )


def _kind_names(database: Database, relations: list[Relation]) -> list[str]:
    with_tables = set(database.nodes.tables)
    linked = {kind for relation in relations for kind in (relation.source_kind, relation.destination_kind)}
    unlinked = sorted(with_tables - linked)
    if unlinked and linked - with_tables:
        raise BadInput(
            f'No edge reaches the kind "{unlinked[0]}", and the edges name "{min(linked - with_tables)}", which has no '
            "table. If they are one kind, name it alike in --nodes and --edges. If not, leave the first out."
        )
    if unlinked:
        database.reading.notes.append(f"no edge reaches {console.listing(unlinked)}")
    return sorted(with_tables | linked, key=str.casefold)


def _kind(database: Database, targets: Targets, name: str) -> NodeKind:
    kind = NodeKind(
        name=name,
        is_marked=database.reading.inputs.names_relations,
        has_labels=False,
        has_whole_ids=pa.types.is_integer(database.nodes.ids_by_kind[name].type),
    )
    table = database.nodes.tables.get(name)
    if table is None:
        return kind
    is_timed = database.timeline is not None and "time" in table.roles
    early = database.timeline.nodes[table.indices] < targets.horizon if database.timeline and is_timed else None
    apart = database.matrices.get(name, RawFeatures())
    is_past = is_timed and database.examples.source == "examples" and not _has_examples(database, name)
    columns = list(_features(database, targets, table, early, only_named=apart.matrix is not None, is_past=is_past))
    if database.timeline is not None and not is_timed and not _has_examples(database, name):
        _refuse_later_dates(database, targets, name, columns)
    features = _feature_schema(columns, apart)
    found = {
        "id_column": table.roles["id"],
        "time_column": table.roles.get("time"),
        "has_labels": table.has_labels,
        "groups": {"features": features} if features else {},
        "summarised": list(_summarised(table, columns, early))[:_SUMMARISED_COLUMNS] if is_timed else [],
    }
    return kind.model_copy(update=found)


def _has_examples(database: Database, kind: str) -> bool:
    return bool(np.any(database.nodes.kinds[database.examples.nodes] == database.nodes.names.position(kind)))


def _refuse_later_dates(database: Database, targets: Targets, kind: str, columns: list[Column]) -> None:
    """Refuse what may be a table of events whose time was not named. Every example would see all of its rows."""
    rows = database.nodes.tables[kind]
    position = database.nodes.names.position(kind)
    untimed = (each.ends[:_EDGE_ROWS_TO_LOOK_AT] for each in database.edges if "time" not in each.rows.roles)
    if not any(np.any(database.nodes.kinds[ends] == position) for ends in untimed):
        return
    named = set(map(rows.table.find, database.reading.options.feature_columns))
    for name in (column.name for column in columns if column.type == "date" and column.name not in named):
        if np.any(read_dates(rows.cells(name)) >= targets.horizon):
            raise BadInput(
                f"{rows.table.name} has no time, and {name} has dates after the training period, so examples would "
                f"see later rows. Add {name} to --time, or else to --drop-columns."
            )


def _feature_schema(columns: list[Column], apart: RawFeatures) -> FeatureSchema | None:
    width = 0 if apart.matrix is None else apart.matrix.shape[1]
    in_all = width + sum(column.length for column in columns)
    if in_all > MAX_WIDTH:
        raise BadInput(f"There are {in_all:,} features, and the limit is {MAX_WIDTH:,}. Leave some out.")
    matrix = Matrix(sparse=False, scaling=Scaling(shift=[0.0] * width, scale=[1.0] * width), names=list(apart.names))
    return FeatureSchema(columns=columns, matrix=matrix if width else None) if in_all else None


def _features(
    database: Database, targets: Targets, rows: RowTable, early: np.ndarray | None, *, only_named: bool, is_past: bool
) -> Iterator[Column]:
    """Choose among a table's columns by the rows that are `early`, or by all.

    In a table of events that examples see only as their past, a column with the label's name is a feature like any
    other, as earlier orders' amounts are for the next month's amount. Elsewhere it may be the label itself.
    """
    reading = database.reading
    options = reading.options
    if reading.settings.data.features == "none":
        return
    named, dropped, categorical, texts = (
        set(filter(None, map(rows.table.find, names)))
        for names in (options.feature_columns, options.drop_columns, options.categorical, options.text)
    )
    categorical |= {*rows.table.categories}
    asked_for = named | categorical | texts
    like_labels = [] if is_past else rows.label_columns
    for label in asked_for.intersection(like_labels):
        raise BadInput(f"The label {label} cannot be a feature. For that, see data.label_input.")
    labels = targets.labels_in(rows, early)
    taken = {*rows.roles.values(), *(database.examples.id_columns if "id" not in rows.roles else ())}
    if labels is None and database.examples.source == "examples":
        taken -= set(rows.label_columns)
    if labels is not None and reading.format.labelled(labels).sum() < _FEWEST_LABELS_TO_COMPARE:
        labels = None
    later = {}
    if database.timeline is not None and rows.table.known_roles is None:  # A database's layout has decided.
        time, has_dates = rows.roles.get("time"), database.timeline.is_date
        later = filled_in_later(rows.table, rows.content, time, taken, keys=taken, hides_dates=has_dates)
    left_out = defaultdict(list)
    for name in (name for name in rows.columns if name in asked_for or name not in taken):
        cells = rows.head(name)
        holds_lists = name not in categorical | texts and is_list(cells)
        cells = cells if holds_lists else rows.cells(name).only(early)
        if name in dropped or name in asked_for:
            reason = "dropped" if name in dropped else None
        elif name in like_labels:
            reason = "named as the label"
        elif only_named or options.feature_columns:
            reason = "not among --feature-columns"
        elif name in later:
            reason = later[name]
        else:
            reason = reason_to_leave_out(cells)
            if not reason and labels is not None and not (holds_lists or pa.types.is_nested(cells.values.type)):
                reason = "the label again" if reading.format.is_copy(cells, labels) else None
        if reason:
            left_out[reason].append(name)
            continue
        column = guess_column(cells, categorical=name in categorical, text=name in texts)
        if column.is_categorical:
            check_categories(cells, column)
        yield column
    is_one_of_several = len(database.nodes.tables) + (database.examples.source == "examples") > 1
    where = f" of {rows.table.name}" if is_one_of_several else ""
    reading.notes.extend(f"left out{where} ({reason}): {console.listing(names)}" for reason, names in left_out.items())


def _summarised(rows: RowTable, columns: list[Column], early: np.ndarray | None) -> Iterator[Column]:
    for column in columns:
        if column.type in ("numeric", "boolean"):
            yield column
        elif column.is_categorical:
            yield with_commonest(column, rows.cells(column.name).only(early), _SUMMARISED_CATEGORIES)


def _is_early(database: Database, targets: Targets, chunk: EdgeChunk) -> np.ndarray:
    if database.timeline is None or chunk.times is None:
        return np.ones(len(chunk.ends), bool)
    return np.maximum(chunk.times, database.timeline.nodes[chunk.ends].max(axis=1)) < targets.horizon


def _relations(database: Database, targets: Targets, attributes: list[Column]) -> list[Relation]:
    options = database.reading.options
    weight = None
    if options.edge_weight:
        marks = (cells.decimal_mark for cells in _early_cells(database, targets, options.edge_weight))
        weight = Column(name=options.edge_weight, type="numeric", decimal=next(filter(None, marks), None))
    if not database.reading.inputs.names_relations:
        [table] = database.edges
        return [Relation(end_columns=table.end_columns, time_column=table.rows.roles.get("time"), weight=weight)]

    found: dict[tuple[str, str, str, bool], Relation] = {}
    for chunk in database.edge_chunks():
        codes, relations = database.relations_in(chunk)
        has = [each.name for each in attributes if chunk.table.rows.table.find(each.name)] if database.timeline else []
        early_codes = np.unique(codes[_is_early(database, targets, chunk)])
        for relation in filter(None, (relations[code] for code in early_codes)):
            found.setdefault(relation.key, relation.model_copy(update={"weight": weight, "attributes": has}))
    if not found:
        when = f" before --val-from {options.val_from}" if options.val_from else ""
        raise BadInput(f"There is no edge between two nodes{when}. Check the edge tables.")
    if len(found) > MOST_NAMES:
        raise BadInput(f"There are {len(found):,} relations, and the limit is {MOST_NAMES:,}. Merge some.")
    both_ways = [*found.values(), *(() if options.directed else (each.way_back for each in found.values()))]
    return sorted(both_ways, key=lambda relation: (relation.name.casefold(), relation.is_reversed, relation.key))


def _early_cells(database: Database, targets: Targets, name: str) -> Iterator[Cells]:
    for chunk in database.edge_chunks():
        column = chunk.table.rows.table.find(name)
        if column is not None:
            is_early = _is_early(database, targets, chunk) if database.timeline else None
            yield chunk.table.rows.cells(column, rows=chunk.rows).only(is_early)


def _attributes(database: Database, targets: Targets) -> list[Column]:
    options = database.reading.options
    outcomes = options.outcomes if database.timeline else []  # Without times, nothing says who may see them.
    return [
        _attribute(database, targets, name).model_copy(update={"name": name, "is_outcome": name in outcomes})
        for name in sorted({*options.edge_features} - {*options.outcomes} | {*outcomes})
    ]


def _attribute(database: Database, targets: Targets, name: str) -> Column:
    options = database.reading.options
    pieces: list[Cells] = []
    for cells in _early_cells(database, targets, name):
        pieces.append(cells.without_nulls())
        if sum(len(each.values) for each in pieces) >= _EDGE_ROWS_TO_LOOK_AT:
            break
    values = joined_cells([each.values for each in pieces])[:_EDGE_ROWS_TO_LOOK_AT]
    cells = Cells(pieces[0].table, name, values, pieces[0].decimal)
    column = guess_column(cells, categorical=name in options.categorical, text=name in options.text)
    if column.type == "list" and column.length > MOST_UNNAMED_AMOUNTS * 4:
        raise BadInput(f"{name} has {column.length:,} numbers, and an edge may have {MOST_UNNAMED_AMOUNTS * 4}.")
    if column.type == "text":
        return column.model_copy(update={"length": _BUCKETS_OF_AN_EDGE})
    return with_commonest(column, cells, _CATEGORIES_OF_AN_EDGE) if column.is_categorical else column


def _examples(database: Database, targets: Targets) -> ExampleSchema:
    examples = database.examples
    names = database.nodes.names.spellings
    early = None if database.timeline is None else ~(database.timeline.examples >= targets.horizon)
    if examples.source == "nodes":
        ends = [[name] for name, table in database.nodes.tables.items() if table.has_labels]
        return ExampleSchema(ends=sorted(ends))
    combinations = np.unique(database.nodes.kinds[examples.nodes[slice(None) if early is None else early]], axis=0)
    relations = sorted(examples.links)
    if examples.links:
        columns = []
    elif examples.source == "edges":
        tables = [each for each in database.edges if each.rows in examples.joined.tables]
        positions = np.unique(np.concatenate([each.names for each in tables]))
        relations = sorted(database.relation_names.spellings[position] for position in positions)
        columns = list(_own_attributes(database, targets))
    else:
        [rows] = examples.joined.tables
        is_early = np.zeros(len(rows), bool)
        is_early[examples.rows] = True if early is None else early
        columns = list(_features(database, targets, rows, is_early, only_named=False, is_past=False))
    return ExampleSchema(
        source=examples.source,
        ends=sorted([names[kind] for kind in each] for each in combinations),
        id_columns=examples.id_columns,
        relations=relations,
        time_column=examples.joined.roles.get("time"),
        features=_feature_schema(columns, RawFeatures()),
    )


def _own_attributes(database: Database, targets: Targets) -> Iterator[Column]:
    """Yield the attributes that a labelled edge may see of itself, and refuse one that gives its label away."""
    options = database.reading.options
    tables = database.examples.joined.tables
    for name in sorted({*options.edge_features} - {*options.outcomes}):
        if not all(each.table.find(name) for each in tables):
            continue
        column = _attribute(database, targets, name)
        for rows in tables:
            labels = targets.labels_in(rows, None)
            assert labels is not None
            known = database.reading.format.labelled(labels)
            if column.length == 1 and _gives_away(rows.read(column, len(rows)).values, labels, known):
                raise BadInput(
                    f"{rows.table.name}: {name} gives the label {options.label} away. If it is known only afterwards, "
                    f"name it with --outcomes and not --edge-features."
                )
        yield column.model_copy(update={"categories": []})


def _gives_away(values: np.ndarray | pa.Array, labels: np.ndarray, known: np.ndarray) -> bool:
    """Whether each value has one label, and not merely because values seldom repeat."""
    if isinstance(values, pa.Array):
        values = values.dictionary_encode(null_encoding="encode").indices.to_numpy()
    _, codes, counts = np.unique(labels[known], axis=0, return_inverse=True, return_counts=True)
    if known.sum() < _FEWEST_LABELS_TO_COMPARE or known.sum() - counts.max() < 5:
        return False
    distinct, places = np.unique(values.ravel()[known], return_inverse=True)
    label_of = np.empty(len(distinct), int)
    label_of[places] = codes.ravel()
    steps = np.diff(label_of)
    is_in_order = (steps >= 0).all() or (steps <= 0).all()
    return bool((label_of[places] == codes.ravel()).all() and (is_in_order or 5 * len(distinct) <= len(places)))
