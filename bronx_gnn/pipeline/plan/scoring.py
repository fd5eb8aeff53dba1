"""Whether a graph can be scored by a run that was trained on another."""

from bronx_gnn import console
from bronx_gnn.config import dotted
from bronx_gnn.config.dotted import Flat
from bronx_gnn.errors import BadInput
from bronx_gnn.graph.seen import SeenNodes
from bronx_gnn.partition.read.shards import Shards
from bronx_gnn.runs.trained import Trained

_CUT_OFFS = ("tables.val_from", "tables.test_from")
_SPLIT_SETTINGS = ("data.split_seed", "tables.split", "tables.time", *_CUT_OFFS)


def check_comparable(trained: Trained, shards: Shards) -> None:
    """Refuse shards on which the run's predictions or metrics would be wrong without a sign of it."""
    manifest = shards.manifest
    settings = trained.settings
    cure = "Make the shards with `bronx partition --like RUN`."
    if manifest.fingerprint == trained.info.fingerprint:
        return
    if manifest.fixed.tables.directed != settings.tables.directed:
        ways = ("one", "two") if settings.tables.directed else ("two", "one")
        raise BadInput(
            f"The run was trained on {ways[0]}-way edges, and {shards.folder} has {ways[1]}-way ones. {cure}"
        )
    if settings.data.label_input and not manifest.splits["train"]:
        lack = f"The run takes training labels as input, and {shards.folder} has none."
        if trained.schema.features is None:
            raise BadInput(f"{lack} Give the labels and the split that it was trained with.")
        console.warn(f"{lack} It predicts better with the labels and the split that it was trained with.")
    of_run = dotted.flatten(settings)
    has_another_split = any(manifest.settings.get(key, of_run[key]) != of_run[key] for key in _SPLIT_SETTINGS)
    if holds_out_nodes(shards) and has_another_split and manifest.made_with.get("like") != trained.info.key:
        raise BadInput(f"{shards.folder} has another split than the run. {cure}")


def seen_by_run(trained: Trained, shards: Shards) -> SeenNodes | None:
    """Give the run's nodes, if any that it learned from could be among those that the shards hold out."""
    is_own = shards.manifest.fingerprint == trained.info.fingerprint
    if not holds_out_nodes(shards) or (is_own and trained.info.started_from is None):
        return None
    return trained.seen


def check_metrics_are_held_out(trained: Trained, shards: Shards, *, has_late_labels: bool) -> None:
    """Refuse to score where the run's nodes are out of reach, and the graph's own split does not show them."""
    manifest = shards.manifest
    if manifest.fingerprint == trained.info.fingerprint or trained.seen is not None:
        return
    is_same = _puts_nodes_where_they_were(dotted.flatten(trained.settings), manifest.settings)
    labels = trained.schema.labels
    has_all_labels = manifest.splits["train"] >= max(1, labels.all_train_nodes or sum(labels.train_nodes))
    if not is_same or (has_late_labels and not has_all_labels):
        other_cure = ", or give a node table with all the labels that it was trained with" if is_same else ""
        raise BadInput(
            f"The nodes that the run learned from cannot be told from the others, since {trained.folder.path} and its "
            f"shards are out of reach. Restore either{other_cure}."
        )


def _puts_nodes_where_they_were(of_run: Flat, of_shards: Flat) -> bool:
    """Whether the split is the run's: by the same seed, or by cut-offs no earlier. A column may be drawn anew."""
    now = of_run | of_shards
    if of_run["tables.split"] or any(now[key] != of_run[key] for key in _SPLIT_SETTINGS if key not in _CUT_OFFS):
        return False
    pairs = [(of_run[key] or "", now[key] or "") for key in _CUT_OFFS]
    try:
        return all(float(before) <= float(after) for before, after in pairs)
    except ValueError:  # ISO dates sort as text.
        return all(before <= after for before, after in pairs)


def holds_out_nodes(shards: Shards) -> bool:
    return shards.manifest.splits["val"] + shards.manifest.splits["test"] > 0
