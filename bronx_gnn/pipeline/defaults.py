"""Settings left at `auto` that follow from the graph. None follows from the machine or the number of workers."""

import math

from bronx_gnn.config import resolve
from bronx_gnn.config.schema import Settings
from bronx_gnn.errors import BadInput

_MOST_EDGES_IN_ONE_PART = 50_000
_MOST_EXACT_EDGES = 1_000_000
_EDGES_IN_A_PART = 1_000_000


def choose_parts(num_edges: int) -> int:
    if num_edges <= _MOST_EDGES_IN_ONE_PART:
        return 1
    if num_edges <= _MOST_EXACT_EDGES:
        return 4
    return max(16, 2 ** math.ceil(math.log2(num_edges / _EDGES_IN_A_PART)))


def settle(settings: Settings, num_edges: int, layout: str | None) -> Settings:
    """`layout` is that of the graph's features, if it has any."""
    has_features = layout is not None and settings.data.features != "none"
    automatic = {
        "partition.parts": choose_parts(num_edges),
        "halo.mode": "exact" if num_edges <= _MOST_EXACT_EDGES else "sampled",
        "data.scaling": "none" if not has_features else "row" if layout == "sparse" else "standard",
        "data.label_input": 0.0 if has_features else 0.5,
    }
    given = resolve.flatten(settings)
    settings = resolve.changed(settings, {key: value for key, value in automatic.items() if given[key] == "auto"})
    if not has_features and not settings.data.label_input:
        raise BadInput("With data.features=none and data.label_input=0 the model has no input. Raise data.label_input.")
    return settings
