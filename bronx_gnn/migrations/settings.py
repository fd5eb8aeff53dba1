"""Settings files of earlier versions, and the searches that stored settings."""

from typing import Any

from bronx_gnn import console

_BEFORE_VERSION: dict[int, dict[str, Any]] = {
    2: {"data.noise_keys": "row", "model.blocks": 0, "train.averaging": 0.0},
    3: {"model.likeness": False},
    4: {"model.components": 0},
    7: {"tables.observe": "all", "model.own_modules": "first_block"},
    8: {"model.evidence": False},
    9: {"model.trees": False, "model.feature_norm": False},
}
"""The value that gives the old behaviour, for each new setting whose default or preset may be another."""
ADDED_LATER = (
    *("tables.encoding", "tables.delimiter", "tables.header", "tables.unlabelled", "tables.classes"),
    *("tables.text", "tables.node_type", "tables.edge_type", "tables.edge_features", "tables.edge_time"),
    *("tables.examples", "tables.example_ids", "tables.outcomes", "tables.as_of", "tables.neighbours", "tables.hops"),
    *("tables.links", "tables.database", "tables.layout"),
    *("model.members", "model.block_time", "model.norm", "model.bins", "model.amount_dropout"),
    *("train.rate_warmup", "train.sparsity", "diffusion.states"),
    *("eval.threshold", "eval.drift", "eval.tolerance"),
)
"""The other settings that a stored run may lack. Their defaults give the old behaviour."""


def upgrade_settings(stored: dict[str, Any], version: int) -> dict[str, Any]:
    """Add what a file of this version meant by the settings that it could not have, and drop those that are gone."""
    meant = {key: value for since, old in _BEFORE_VERSION.items() if since > version for key, value in old.items()}
    upgraded = meant | stored
    if version < 9 and stored.get("model.kind", "grand-random") != "grand-random":
        upgraded["model.feature_norm"] = False  # No other kind took it.
    if version < 8 and upgraded.pop("train.reconstruction", 0):
        console.warn("train.reconstruction is gone, so any more training goes without it. Predictions do not change.")
    return upgraded
