"""The weights in checkpoints of version 1, under today's names.

The first layer's edge modules were the network's own, the relations' terms had a list apart, and there was no head.
"""

import re
from collections.abc import Mapping
from typing import TypeVar

T = TypeVar("T")

_NETWORK = r"^((?:network\.|averaged\.|best\.|adam\.)?(?:member\.\d+\.)?)"
_RENAMED = {
    r"(prior|posterior)\.": r"\1blocks.0.\2.",
    r"attention\.(?=weight)": r"\1blocks.0.posterior.",
    r"blocks\.(\d+)\.attention\.": r"\1blocks.\2.posterior.",
    r"relation_terms\.(\d+)\.": r"\1blocks.\2.relation_terms.",
    r"(hidden|output)\.": r"\1head.\2.",
}


def upgrade_weights(version: int, tensors: Mapping[str, T]) -> Mapping[str, T]:
    return tensors if version > 1 else {_renamed(name): tensor for name, tensor in tensors.items()}


def _renamed(name: str) -> str:
    for old, new in _RENAMED.items():
        name = re.sub(_NETWORK + old, new, name)
    return name
