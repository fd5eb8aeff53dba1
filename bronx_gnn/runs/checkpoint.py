"""Checkpoints: named tensors and a little JSON in one safetensors file, which cannot run code when it is loaded."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from bronx_gnn import storage
from bronx_gnn.errors import BadInput

VERSION = 1


class Checkpoint(NamedTuple):
    tensors: Mapping[str, Tensor]
    facts: Mapping[str, Any]


def save(path: Path, checkpoint: Checkpoint) -> None:
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in checkpoint.tensors.items()}
    facts = json.dumps(checkpoint.facts)
    metadata = {"version": str(VERSION), "facts": facts, "sha256": _checksum(tensors, facts)}
    with storage.atomic_file(path) as partial:
        partial.write_bytes(safetensors.torch.save(tensors, metadata))


def load(path: Path) -> Checkpoint:
    if not path.exists():
        raise BadInput(f"{path} does not exist: the run ended before its first checkpoint. Train it again.")
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
            version = metadata.get("version", "")
            storage.check_version(path, int(version) if version.isdecimal() else version, VERSION)
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118 (not a dict)
    except (OSError, safetensors.SafetensorError) as error:
        raise BadInput(f"{path} is damaged: {error}. Restore it from a copy, or train again.") from None
    if metadata.get("sha256") != _checksum(tensors, metadata.get("facts", "")):
        raise BadInput(f"{path} is damaged: its checksum is wrong. Restore it from a copy, or train again.")
    return Checkpoint(tensors, json.loads(metadata["facts"]))


def _checksum(tensors: Mapping[str, Tensor], facts: str) -> str:
    digest = hashlib.sha256(facts.encode())
    for name in sorted(tensors):
        digest.update(name.encode() + tensors[name].reshape(-1).view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()
