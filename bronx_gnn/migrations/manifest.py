"""The manifests of shards of format versions 1 and 2.

This is apart from the tables' upgrade, so that a command can check its paths before it imports torch.
"""

import hashlib
from typing import Any

from bronx_gnn.migrations.schema import schema_of_version_1, schema_of_version_2

_TABLES = ("nodes", "edges", "halo_nodes", "halo_edges")
SNAPSHOTS = ("train", "val")
"""Where edges had times, version 2 stored the graph again as each of these splits saw it."""
EARLIER_FOLDERS = tuple(f"{snapshot}_{table}" for snapshot in SNAPSHOTS for table in _TABLES)


def upgrade_manifest(stored: Any) -> Any:
    """Upgrade a manifest, whose snapshots become sections. `version` stays, since it also describes the tables."""
    if not isinstance(stored, dict) or stored.get("version") not in (1, 2) or "fingerprint" in stored:
        return stored
    if "parts" not in stored:  # It is damaged, and validation says where.
        return stored
    if stored["version"] == 1:
        schema = schema_of_version_1(stored["features"], stored["labels"], stored["mean_weight"])
    else:
        schema = schema_of_version_2(stored["graph_schema"])
    earlier = [part for name in SNAPSHOTS for part in stored.get("snapshots", {}).get(name, ())]
    checksums = (part[table]["sha256"] for part in (*stored["parts"], *earlier) for table in _TABLES)
    # A node's row was also its example's.
    parts = [*earlier, *stored["parts"]]
    parts = [part | {"examples": part["nodes"], "halo_examples": part["halo_nodes"]} for part in parts]
    made_with = dict(stored["made_with"])
    if stored.get("added_nodes") is not None:
        nodes = sum(part["nodes"]["rows"] for part in stored["parts"])
        made_with["nodes_with_rows"] = str(nodes - stored["added_nodes"])
    return stored | {
        "graph_schema": schema,
        "fingerprint": hashlib.sha256("".join(checksums).encode()).hexdigest()[:16],
        "source_digest": None,  # It was of the graph in another form.
        "sections": 3 if earlier else 1,
        "parts": parts,
        "columns": stored["columns"] | {"examples": {}},
        "made_with": made_with,
    }
