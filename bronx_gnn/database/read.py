"""Reading opened tables by a schema, which may have been inferred from them or be a run's."""

import difflib
import shlex
from collections import Counter
from collections.abc import Iterator
from functools import partial

import numpy as np
import pyarrow as pa
from scipy.sparse import csr_array

from bronx_gnn import console
from bronx_gnn.columns.codecs import categories_in, codec_of
from bronx_gnn.database.feature_file import like_the_schemas
from bronx_gnn.database.open import Database, EdgeChunk
from bronx_gnn.database.targets import Targets
from bronx_gnn.errors import BadInput
from bronx_gnn.graph.categories import category_codes, names_at
from bronx_gnn.graph.features import Column, Group
from bronx_gnn.graph.raw import RawColumn, RawFeatures, is_bag_of_words
from bronx_gnn.graph.records import EdgeRows, Records
from bronx_gnn.graph.schema import NodeKind, Relation, Schema
from bronx_gnn.graph.whole import GraphExamples, GraphNodes
from bronx_gnn.noise.keys import keys_within_kinds, mixed_keys, node_keys
from bronx_gnn.tables.derived import joined_cells
from bronx_gnn.tables.times import as_arrow

_UNSEEN = -1
_ALIKE = 0.6


def read(database: Database, schema: Schema, targets: Targets, name: str) -> Records:
    """Read the nodes, edges and examples. Kinds and relations that the schema lacks are left out, and counted."""
    options = database.reading.options
    named = sorted({*options.edge_features, *options.outcomes} - {*(() if schema.times else options.outcomes)})
    attributes = schema.attributes[: len(named)]  # Any others are worked out later.
    lacks_times = len(attributes) < len(schema.attributes) and not options.edge_time
    if [each.name for each in attributes] != named or lacks_times:
        raise BadInput("--edge-features names other columns than the run had. Leave it out.")
    nodes, index_of = _nodes(database, schema)
    examples, features, kept = _examples(database, schema, targets, nodes, index_of)
    return Records(
        name=name,
        schema=schema.model_copy(update={"labels": targets.schema, "split_cuts": targets.cuts}),
        nodes=nodes,
        edges=partial(_edges, database, schema, attributes, index_of),
        examples=examples,
        example_features=features,
        as_of=None if targets.as_of is None else targets.as_of[kept],
        delay=database.timeline.delay(options) if database.timeline else 0.0,
        has_dates=database.timeline is not None and database.timeline.is_date,
        is_directed=options.directed,
    )


def _nodes(database: Database, schema: Schema) -> tuple[GraphNodes, np.ndarray | None]:
    """Read the nodes. Unless all are kept, also give each of the database's nodes its new index, or −1."""
    index = database.nodes
    for absent in (kind for kind in schema.kinds if kind.features and kind.name not in index.tables):
        option = shlex.quote("=".join(filter(None, [absent.spelt, "FILE"])))
        raise BadInput(f"The run has features of each {absent.name}. Give those nodes, as in --nodes {option}.")
    for kind, table in index.tables.items():
        if kind not in schema.kind_names:
            database.reading.notes.append(f"nodes: {len(table):,} left out, since the run never saw the kind {kind}")
    positions = [schema.kind_names.index(kind) if kind in schema.kind_names else -1 for kind in index.names.spellings]
    kinds = np.array(positions, np.int16)[index.kinds]
    ids = index.ids
    times = database.timeline.nodes if database.timeline else None
    index_of = None
    if np.any(kinds < 0):
        kept = kinds >= 0
        index_of = np.append(np.where(kept, kept.cumsum() - 1, -1), -1).astype(np.int32)
        kinds = kinds[kept]
        ids = ids.filter(kept)
        times = None if times is None else times[kept]
    keys = node_keys(ids)
    if any(kind.is_marked for kind in schema.kinds):
        keys = keys_within_kinds(keys, kinds, schema.kind_names)
    groups = {Group(at): _features(database, kind) for at, kind in enumerate(schema.kinds) if kind.name in index.tables}
    groups = {group: raw for group, raw in groups.items() if not raw.is_empty}
    return GraphNodes(kinds, ids, keys, groups, times), index_of


def _features(database: Database, kind: NodeKind) -> RawFeatures:
    reading = database.reading
    apart = like_the_schemas(database.matrices.get(kind.name, RawFeatures()), kind.features, reading)
    rows = database.nodes.tables[kind.name]
    count = len(database.nodes.ids_by_kind[kind.name])
    columns = [rows.read(column, count) for column in (kind.features.columns if kind.features else ())]
    for column, values in (raw for raw in columns if raw.column.categories or raw.column.pools_others):
        unseen = np.sum(category_codes(categories_in(values, column).drop_null(), column.categories) < 0)
        if unseen:
            fate = "or rare ones, read as one" if column.pools_others else "read as blank"
            reading.notes.append(f"{unseen:,} values of {column.name} are new categories, {fate}")
    is_words = isinstance(apart.matrix, np.ndarray) and not columns and is_bag_of_words([apart.matrix])
    return RawFeatures(columns, csr_array(apart.matrix) if is_words else apart.matrix, apart.names)


def _examples(
    database: Database, schema: Schema, targets: Targets, nodes: GraphNodes, index_of: np.ndarray | None
) -> tuple[GraphExamples, RawFeatures, np.ndarray]:
    """Read the examples, their own features, and their places among the database's."""
    rows = database.examples
    index = database.nodes
    timeline = database.timeline
    combinations = schema.examples.ends or [[kind.name] for kind in schema.kinds if kind.has_labels]
    of_ends = index.kinds[rows.nodes]
    is_known = np.zeros(len(of_ends), bool)
    for kinds in (each for each in combinations if len(each) == of_ends.shape[1]):
        is_known |= (of_ends == list(map(index.names.position, kinds))).all(axis=1)
    if not is_known.any() and len(is_known):
        raise BadInput(f"The run predicts for {' and '.join(combinations[0])}, and these examples are of others.")
    if not is_known.all():
        database.reading.notes.append(f"examples: {np.sum(~is_known):,} left out, since training never saw their kinds")
    kept = np.flatnonzero(is_known)
    found = rows.nodes[kept]
    ends = found if index_of is None else index_of[found]

    ids = [index.ids_of(end, [kinds[at] for kinds in combinations]) for at, end in enumerate(found.T)]
    positions = ends[:, 0] if rows.source == "nodes" else rows.rows[kept]
    columns = {"index": pa.array(positions, pa.int64()), "node_id": ids[0]}
    if len(schema.kinds) > 1 and len(ids) == 1:
        columns["node_type"] = names_at(nodes.kinds[ends[:, 0]], schema.kind_names)
    columns["has_row"] = pa.array(found[:, 0] < index.with_rows)
    keys = mixed_keys(nodes.keys[ends[:, 0]], *nodes.keys[ends[:, 1:]].T)
    if database.reading.options.links and timeline is None and not database.reading.options.directed:
        keys = mixed_keys(*np.sort(nodes.keys[ends], axis=1).T)
    if rows.links:
        columns["link"] = pa.array(np.zeros(len(ends), np.int16))
    given = dict(zip(rows.id_columns, ids, strict=False))
    if timeline is not None:
        own = timeline.examples[kept]
        columns["time"] = pa.array(own, from_pandas=True)
        if rows.source != "nodes" and "time" in rows.joined.roles:
            keys = mixed_keys(keys, own)
            typed = rows.joined.cells("time").values.take(rows.rows[kept])
            is_text = any(each.table.is_text for each in rows.joined.tables)
            given[rows.joined.roles["time"]] = pa.array(own) if is_text and not timeline.is_date else typed
        if schema.times is not None and targets.as_of is not None:
            columns["as_of"] = as_arrow(targets.as_of[kept], is_date=timeline.is_date)
    if given:
        columns["given"] = pa.StructArray.from_arrays(list(given.values()), list(given))
    examples = GraphExamples(ends, keys, targets.labels[kept], targets.splits[kept], pa.table(columns))
    own_columns = schema.examples.features.columns if schema.examples.features else []
    return examples, RawFeatures([_of_examples(database, each) for each in own_columns]).take(rows.rows[kept]), kept


def _of_examples(database: Database, column: Column) -> RawColumn:
    pieces = [rows.read(column, len(rows)).values for rows in database.examples.joined.tables]
    return RawColumn(column, joined_cells(pieces) if column.holds_text else np.concatenate(pieces))


def _edges(
    database: Database, schema: Schema, attributes: list[Column], index_of: np.ndarray | None
) -> Iterator[EdgeRows]:
    dropped: Counter[str] = Counter()
    met: dict[tuple[str, str, str, bool], Relation] = {}
    for chunk in database.edge_chunks():
        sources, destinations = (chunk.ends if index_of is None else index_of[chunk.ends]).T
        is_kept = np.minimum(*chunk.ends.T) >= 0
        dropped["edges: {:,} to unknown nodes dropped"] += np.sum(~is_kept)
        codes, found = database.relations_in(chunk)
        met |= {relation.key: relation for relation in found if relation}
        relations = _positions_in(schema, found, codes, dropped)
        is_kept &= relations != _UNSEEN
        weights = _weights(chunk, schema.relations[0].weight)
        reasons = {"self-loops dropped, since every node gets one": sources == destinations}
        if weights is not None:
            reasons["of weight 0 dropped"] = weights == 0
        for reason, applies in reasons.items():
            dropped[f"edges: {{:,}} {reason}"] += np.sum(is_kept & applies)
            is_kept &= ~applies
        numbers = np.hstack([np.empty((len(sources), 0)), *(_attribute(chunk, each, dropped) for each in attributes)])
        rows = EdgeRows(sources, destinations, relations, numbers, weights, chunk.times)
        yield rows if is_kept.all() else rows.take(is_kept)
    if database.reading.run is not None and not database.reading.options.edge_type:
        _refuse_misspelt(list(met.values()), schema.relations)
    if met and not met.keys() & {relation.key for relation in schema.relations}:
        known = console.listing([each for each in schema.relations if not each.is_reversed])
        raise BadInput(f"The run never saw {console.listing(list(met.values()))}. Name the edges as it does: {known}.")
    database.reading.notes.extend(note.replace("{:,}", f"{count:,}", 1) for note, count in (+dropped).items())


def _positions_in(schema: Schema, found: list[Relation | None], codes: np.ndarray, dropped: Counter[str]) -> np.ndarray:
    """Give the position of each row's relation, and count the rows of those that the schema lacks."""
    position_of = {relation.key: position for position, relation in enumerate(schema.relations)}
    for code, relation in enumerate(found):
        if relation is not None and relation.key not in position_of:
            dropped[f"edges: {{:,}} dropped, since training never saw {relation}"] += np.sum(codes == code)
    return np.array([position_of.get(each.key, _UNSEEN) if each else _UNSEEN for each in found], np.int16)[codes]


def _refuse_misspelt(found: list[Relation], of_run: list[Relation]) -> None:
    """Refuse a relation that the run does not know while one with a like name is absent."""
    known = {relation.key for relation in of_run}
    present = {relation.key for relation in found}
    absent = {str(each.spelt).lower(): each for each in of_run if not each.is_reversed and each.key not in present}
    for relation in (each for each in found if each.key not in known):
        for name in difflib.get_close_matches(str(relation.spelt).lower(), absent, n=1, cutoff=_ALIKE):
            raise BadInput(
                f"The run never saw {relation}, and there is no edge of its {absent[name]}. If they are one relation, "
                "name it as the run does. If not, leave the first out."
            )


def _weights(chunk: EdgeChunk, column: Column | None) -> np.ndarray | None:
    """Read the weights. The rows of a table without the column weigh 1."""
    rows = chunk.table.rows
    name = rows.roles.get("weight")
    if name is None:
        return None if column is None else np.ones(len(chunk.ends), np.float32)
    cells = rows.cells(name, column.decimal if column else None, chunk.rows)
    values = cells.numbers("Correct it.").astype(np.float32)
    cells.require(values >= 0, "is not a weight. Give a number of 0 or more.")
    return values


def _attribute(chunk: EdgeChunk, column: Column, notes: Counter[str]) -> np.ndarray:
    rows = chunk.table.rows
    name = rows.table.find(column.name)
    if name is None:
        return np.full((len(chunk.ends), len(column.number_names)), np.nan)
    codec = codec_of(column)
    numbers = codec.as_numbers(codec.read(rows.cells(name, column.decimal, chunk.rows), column), column)
    if column.is_categorical:
        unseen = np.sum(numbers.sum(axis=1) == 0)
        notes[f"{{:,}} values of {column.name} are rare or new categories, read as one"] += unseen
    return numbers
