"""The manifest of shards of format version 1. It has no digest of the source, no added nodes and no homophily.

This is apart from the tables' upgrade, so that a command can check its paths before it imports torch.
"""

from typing import Any

from bronx_gnn.migrations.schema import upgrade_schema


def upgrade_manifest(stored: Any) -> Any:
    """`version` stays as it is, since it also describes the tables."""
    if isinstance(stored, dict) and stored.get("version") == 1 and "labels" in stored:
        return stored | {"graph_schema": upgrade_schema(stored["features"], stored["labels"], stored["mean_weight"])}
    return stored
