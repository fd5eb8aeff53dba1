"""Runs of format versions 1 and 2, read as those of the current version.

Those of version 1 have no time of starting, no user, no profile and no measure of novelty, and their checkpoints do
not name their run. They also lack the mean of the edges' weights, which only their shards kept.
"""

from collections.abc import Callable
from typing import Any

from bronx_gnn import console
from bronx_gnn.errors import BadInput
from bronx_gnn.graph.schema import Schema
from bronx_gnn.migrations.schema import schema_of_version_1, schema_of_version_2

_REPORT_FILES = ["classes.csv", "groups.csv", "reliability.png", "selective.png"]

FindSchema = Callable[[], Schema | None]
"""Gives the schema of the shards that a run was trained on, if they are still there."""


def upgrade_run_info(stored: Any) -> Any:
    """Upgrade a run's record. Version 1 keeps its number until one of the functions below has completed the schema."""
    is_old = isinstance(stored, dict) and stored.get("version") in (1, 2)
    if not is_old or isinstance(stored.get("graph_schema"), Schema):
        return stored
    if stored["version"] == 2:
        return stored | {"version": 3, "graph_schema": schema_of_version_2(stored["graph_schema"])}
    labels = dict(stored["vocabulary"])
    schema = schema_of_version_1(labels.pop("features"), labels, None)
    return stored | {"graph_schema": schema, "report_files": _REPORT_FILES}


def schema_for_scoring(version: int, schema: Schema, find_own: FindSchema, shards: str, scored: Schema) -> Schema:
    """Complete a run's schema. Where its own shards are gone, the graph that it scores stands in."""
    if version > 1:
        return schema
    own = find_own()
    if own is None and scored.is_weighted:
        console.warn(
            f"the run is of format version 1 and its shards are gone from {shards}, so edge weights are "
            "divided by this graph's mean and not by the run's. Restore the shards, or train again."
        )
    return schema.with_relations((own or scored).relations)


def schema_for_logging(version: int, schema: Schema, find_own: FindSchema, shards: str, *, is_weighted: bool) -> Schema:
    """Complete a run's schema for good, so that its model needs no shards."""
    if version > 1:
        return schema
    own = find_own()
    if own is None and is_weighted:
        raise BadInput(f"The run's shards are gone from {shards}, and its model needs them for the edges' weights.")
    return schema.with_relations((own or schema).relations)
