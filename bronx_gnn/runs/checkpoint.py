"""Checkpoints: named tensors and a little JSON in one safetensors file, which cannot run code when it is loaded."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import safetensors.torch
from torch import Tensor

from bronx_gnn.config import dotted
from bronx_gnn.config.schema import Settings
from bronx_gnn.errors import BadInput
from bronx_gnn.migrations.weights import upgrade_weights
from bronx_gnn.storage import files
from bronx_gnn.storage.layout import check_version
from bronx_gnn.storage.location import Downloads, Location

VERSION = 2
_SHAPING = ("model.", "diffusion.", "data.scaling", "data.label_input", "data.noise_keys")


class Checkpoint(NamedTuple):
    tensors: Mapping[str, Tensor]
    facts: Mapping[str, Any]


class Damaged(BadInput):
    def __init__(self, path: Location, reason: object) -> None:
        self.finding = f"{path} is damaged: {reason}."
        super().__init__(f"{self.finding} Restore it from a copy, or run --resume to write it again.")


def save(path: Location, checkpoint: Checkpoint) -> None:
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in checkpoint.tensors.items()}
    facts = json.dumps(checkpoint.facts)
    metadata = {"version": str(VERSION), "facts": facts, "sha256": _checksum(tensors, facts)}
    files.write(path, safetensors.torch.save(tensors, metadata))


def load(path: Location) -> Checkpoint:
    if not path.exists():
        raise BadInput(f"{path} does not exist: the run ended before its first validation. Continue it with --resume.")
    downloads = Downloads()
    try:
        with safetensors.safe_open(downloads.local(path), framework="pt") as file:
            metadata = file.metadata() or {}
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118 (not a dict)
    except (OSError, safetensors.SafetensorError) as error:
        raise Damaged(path, error) from None
    version = metadata.get("version", "")
    if not version.isdecimal():
        raise Damaged(path, "it has no format version")
    check_version(path, int(version), VERSION)
    if metadata.get("sha256") != _checksum(tensors, metadata.get("facts", "")):
        raise Damaged(path, "its checksum is wrong")
    return Checkpoint(upgrade_weights(int(version), tensors), json.loads(metadata["facts"]))


def origin(run_key: str, settings: Settings) -> dict[str, Any]:
    """The facts that tie weights to their run, and to the settings under which they mean what they do."""
    shaping = {key: value for key, value in dotted.flatten(settings).items() if key.startswith(_SHAPING)}
    del shaping["diffusion.backend"]
    return {"run": run_key, "settings": shaping}


def check_origin(checkpoint: Checkpoint, path: Location, run_key: str, settings: Settings) -> None:
    """Refuse the checkpoint of another run or other settings. One that names neither passes."""
    if checkpoint.facts.get("run", run_key) != run_key:
        raise BadInput(f"{path} belongs to another run. Restore this run's own.")
    now = dotted.flatten(settings)
    for key, value in checkpoint.facts.get("settings", {}).items():
        if now.get(key, value) != value:
            raise BadInput(f"{path} was trained with {key}={value}, and config.yaml has {now[key]}. Undo the edit.")


def _checksum(tensors: Mapping[str, Tensor], facts: str) -> str:
    digest = hashlib.sha256(facts.encode())
    for name in sorted(tensors):
        digest.update(name.encode() + tensors[name].numpy().tobytes())
    return digest.hexdigest()
