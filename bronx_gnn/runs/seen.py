"""`seen.safetensors`. Its keys could be traced to ids, so it stays in the run folder and never goes to MLflow."""

import torch

from bronx_gnn.graph.seen import SeenNodes
from bronx_gnn.runs import checkpoint
from bronx_gnn.runs.checkpoint import Checkpoint
from bronx_gnn.runs.folder import RunFolder


def write_seen(folder: RunFolder, seen: SeenNodes, run_key: str) -> None:
    tensors = {name: torch.from_numpy(keys) for name, keys in seen._asdict().items()}
    checkpoint.save(folder.seen, Checkpoint(tensors, {"run": run_key}))


def read_seen(folder: RunFolder, run_key: str) -> SeenNodes | None:
    """Read the run's examples, or give None if the folder has no such file or now holds another run."""
    stored = checkpoint.load(folder.seen) if folder.seen.exists() else None
    if stored is None or stored.facts["run"] != run_key:
        return None
    return SeenNodes(**{name: keys.numpy() for name, keys in stored.tensors.items()})
