"""From a user's tables to the graphs that are partitioned, for training and for scoring alike."""

import itertools
import shlex
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from bronx_gnn import console
from bronx_gnn.config import dotted
from bronx_gnn.config.dotted import Flat
from bronx_gnn.database import understood
from bronx_gnn.database.infer import infer_schema
from bronx_gnn.database.open import Database, open_database
from bronx_gnn.database.read import read
from bronx_gnn.database.rows import Reading
from bronx_gnn.database.static import bare_graph, summarised_graph, with_example_nodes
from bronx_gnn.database.targets import Targets, find_targets, labels_of_examples, read_labels, with_classes_of
from bronx_gnn.database.unroll import Unroller
from bronx_gnn.errors import BadInput
from bronx_gnn.graph.records import Records
from bronx_gnn.graph.schema import LabelSchema, Schema
from bronx_gnn.graph.seen import SeenNodes
from bronx_gnn.graph.split import NONE, TRAIN, VAL
from bronx_gnn.graph.whole import Graph
from bronx_gnn.links.examples import link_sections
from bronx_gnn.links.graph import LinkGraph
from bronx_gnn.migrations.snapshots import has_snapshots, snapshots_of

_FEWEST_FOR_SIDES = 50
"""Among fewer links, it may be chance that no node is at both ends."""


class Start(NamedTuple):
    """What a run hands on to one that starts from it."""

    seen: SeenNodes | None
    labelled_until: float | None
    moves_cut_offs: bool
    """Not if the user has given them anew."""


class Graphs(NamedTuple):
    sections: list[Graph]
    """One graph, or what the training examples reach, what the validation examples do, and what the others do."""
    settled: Flat = {}  # noqa: RUF012 (a tuple's default)
    """The settings that reading has chosen."""
    labelled_until: float | None = None


class AskedLinks(NamedTuple):
    """A graph that a run on links is asked about, with its examples."""

    graph: LinkGraph
    pairs: np.ndarray
    times: np.ndarray | None
    moment: float | None
    """With times, the one that `--as-of` gives, or else just after the last row."""


def read_tables(name: str, reading: Reading, run: Schema | None, start: Start | None, *, in_sections: bool) -> Graphs:
    """Read by the schema of a run, or else by one that is inferred, and say what was understood."""
    database = open_database(reading)
    _check_as_of(database, run if start is None else None)
    records, targets, settled, until = _read(name, database, start)
    lines: list[understood.Line] = []
    sections = _graphs_of(records, database.reading, run, lines, in_sections=in_sections)
    understood.say(database, records, targets, sections, lines)
    return Graphs(sections, settled, until)


def read_links(name: str, reading: Reading) -> AskedLinks:
    """Read a graph by the schema of a run on links."""
    database = open_database(reading)
    assert reading.run is not None
    if reading.run.times is None:
        _check_as_of(database, reading.run)
    records, *_ = _read(name, database, None)
    graph = LinkGraph.of(records, is_new=False)
    understood.say_notes(database)
    as_of = reading.options.as_of
    timeline = database.timeline
    moment = None if timeline is None else timeline.moment("last" if as_of in (None, "own") else str(as_of))
    return AskedLinks(graph, records.examples.nodes, records.as_of, moment)


def _read(name: str, database: Database, start: Start | None) -> tuple[Records, Targets, Flat, float | None]:
    """Give the records, their targets, and `settled` and `labelled_until` as `Graphs` has them."""
    reading = database.reading
    schema = reading.run
    is_scored = schema is not None and start is None
    joined = database.examples.joined
    if reading.options.links:
        _check_links(database)
        # Every row of a predicted relation is a true link. A table of pairs to score has no labels.
        of_rows = np.full(len(joined), 1 if database.examples.links else NONE)
        labels = LabelSchema(classes=[False, True])
    else:
        schema = with_classes_of(joined, reading, schema) if schema and start else schema
        of_rows, labels = read_labels(joined, reading, schema.labels if schema else None, reading.notes)

    settled: Flat = {}
    until = None
    if database.timeline is not None and not is_scored:
        is_labelled = reading.format.labelled(labels_of_examples(database.examples, reading, of_rows, labels))
        if schema is None and not is_labelled.any():
            raise BadInput(f"{name} has no training labels. Name a column that has some with --label.")
        until = database.timeline.labelled_until(is_labelled)
        settled = _cut_offs(database, is_labelled, until, start)
        reading = replace(reading, settings=dotted.changed(reading.settings, settled))
        database = replace(database, reading=reading)
    may_cut_again = start is not None and start.seen is not None
    targets = find_targets(database, of_rows, labels, schema.split_cuts if schema else {}, may_cut_again=may_cut_again)
    if schema is None and not reading.options.links:
        targets = _without_later_classes(database, targets)
        in_a_split = targets.labels[targets.splits != NONE]
        reading.notes.extend(reading.format.remarks_on_split(in_a_split, targets.schema.classes))

    records = read(database, schema or infer_schema(database, targets), targets, name)
    if start is not None and start.seen is not None and targets.cuts:
        records = _with_places_kept(records, start.seen)
    return records, targets, settled, until


def _check_links(database: Database) -> None:
    options = database.reading.options
    timeline = database.timeline
    if options.observe != "0":
        raise BadInput("With --observe, a link would see itself. Leave it out.")
    if timeline is not None and database.examples.links and np.isnan(timeline.examples).any():
        raise BadInput("Other rows have times, and some links have none. Name their column with --edge-time.")
    if database.reading.run is None:
        if not len(database.examples.nodes):
            raise BadInput("There is no edge between two nodes to learn links from. Check the edge tables.")
        if timeline is None:
            _check_sides(database)
        is_used = "the links' own rows and times" if timeline else "the nodes' features and which pairs have edges"
        database.reading.notes.append(f"links go by {is_used}, and by no other column")


def _check_sides(database: Database) -> None:
    """Refuse two kinds of node that are read as one. Most random pairs could then be ruled out by their kinds alone."""
    ends = database.examples.nodes
    kinds = database.nodes.kinds[ends]
    if len(ends) < _FEWEST_FOR_SIDES or kinds.min() != kinds.max() or np.isin(ends[:, 0], ends[:, 1]).any():
        return
    for table in (each for each in database.edges if each.rows.table.known_roles is None):
        source, destination = table.end_columns
        spelt = shlex.quote(f"{source}:link:{destination}={table.rows.table.name}")
        raise BadInput(
            f"No id is in both {source} and {destination}, so they are two kinds of node. "
            f"Name the kinds, as in --edges {spelt}, or with --node-type where one table has all nodes."
        )


def _check_as_of(database: Database, scoring: Schema | None) -> None:
    options = database.reading.options
    is_timed = scoring is not None and (scoring.times is not None or has_snapshots(scoring, options.edge_time))
    if options.as_of and not is_timed:
        why = "This run has no times" if scoring else "Training predicts each example at its own time"
        raise BadInput(f"{why}, so --as-of has no meaning. Leave it out.")
    has_own_times = database.examples.source != "nodes" and "time" in database.examples.joined.roles
    if is_timed and not options.as_of and not has_own_times:
        raise BadInput(
            "The run predicts from what was known at a time. Give --as-of, which is a time, now, last for just after "
            "the last row, or own for the rule of training. Or give --examples with a time for each."
        )
    if database.timeline is None and database.reading.run is None and options.observe not in ("0", "all"):
        raise BadInput("--observe needs times. Name them with --time or --edge-time.")


def _cut_offs(database: Database, is_labelled: np.ndarray, until: float, start: Start | None) -> Flat:
    """Choose the cut-offs that the user has not given. A later run's move on by as much as the labels have."""
    timeline = database.timeline
    assert timeline is not None
    given = timeline.cut_offs(database.reading.options)
    usual = timeline.usual_cut_offs(is_labelled)
    if given is None:
        return {} if usual is None or database.reading.options.split else timeline.as_settings(usual)
    if start is None or not start.moves_cut_offs:
        return {}
    if start.labelled_until is None:
        moved = given if usual is None else np.maximum(given, usual)
    else:
        moved = given + max(0.0, until - start.labelled_until)
    return {} if np.array_equal(moved, given) else timeline.as_settings(moved)


def _without_later_classes(database: Database, targets: Targets) -> Targets:
    """Read a class that only comes after the training period as a blank, or it would shape the network."""
    if database.timeline is None:
        return targets
    reading = database.reading
    classes = targets.schema.classes
    early = targets.labels[reading.format.labelled(targets.labels) & ~(database.timeline.examples >= targets.horizon)]
    counts = reading.format.fit(early, classes).get("train_nodes", ())
    if all(counts) or not any(counts):
        return targets
    known = targets.schema.model_copy(update={"classes": list(itertools.compress(classes, counts))})
    of_rows, labels = read_labels(database.examples.joined, reading, known, reading.notes)
    return find_targets(database, of_rows, labels, {}, may_cut_again=False)


def _with_places_kept(records: Records, seen: SeenNodes) -> Records:
    """Put back the examples that a new cut, or a changed label, has moved to a split which they may not be in."""
    examples = records.examples
    split = np.where(seen.is_spent(examples.keys, examples.split), seen.split_of(examples.keys), examples.split)
    return replace(records, examples=examples._replace(split=split.astype(np.int8)))


def _graphs_of(
    records: Records, reading: Reading, run: Schema | None, lines: list[understood.Line], *, in_sections: bool
) -> list[Graph]:
    schema = records.schema
    workspace = reading.inputs.workspace
    has_features = reading.settings.data.features != "none"
    if reading.options.links:
        graph = LinkGraph.of(records, is_new=run is None)
        return link_sections(graph, records, reading.settings.data.split_seed, workspace)
    if schema.times is not None:
        split = records.examples.split
        sections = [np.flatnonzero(each) for each in (split == TRAIN, split == VAL, (split != TRAIN) & (split != VAL))]
        sections = sections if in_sections and len(sections[0]) else [np.arange(len(split))]
        unroller = Unroller(records, reading.options.neighbours, reading.options.hops, workspace)
        lines.append(_describe_history(unroller.rows_seen(sections[0]), reading, is_trained=run is None))
        return [unroller.graph(rows, with_features=has_features) for rows in sections]
    summarised = partial(summarised_graph, run=run, workspace=workspace, with_summaries=has_features)
    if has_snapshots(schema, reading.options.edge_time):
        return [summarised(each, each.edges_both_ways()) for each in snapshots_of(records)]
    records = replace(records, nodes=records.nodes._replace(times=None))
    if records.examples.nodes.shape[1] > 1 or not records.example_features.is_empty:
        return [summarised(*with_example_nodes(records))]
    if schema.edge_width:
        return [summarised(records, records.edges_both_ways())]
    return [bare_graph(records, workspace, reading.notes)]


def _describe_history(rows: np.ndarray, reading: Reading, *, is_trained: bool) -> understood.Line:
    if is_trained and len(rows) and not rows.any() and reading.options.observe != "all":
        raise BadInput(
            f"With --observe {reading.options.observe}, no training example sees any edge, since all come later. Say "
            "how long after its own time an example is predicted, as in --observe 14d, or give --observe all."
        )
    if not rows.any():
        return "history", "no example sees any edge"
    typical = console.count(int(np.median(rows[rows > 0])), "row")
    examples = "training examples" if is_trained else "examples"
    return "history", f"{np.mean(rows > 0):.0%} of the {examples} see earlier edges, typically {typical}"
