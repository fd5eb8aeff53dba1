"""BRONX, a Bayesian graph network, and the pipeline that trains it.

The public Python interface is what `__all__` names. Everything else may change from one release to the next.
"""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from bronx_gnn.errors import BadInput, JobFailed
from bronx_gnn.version import __version__

# Under conda, SQLite may need a newer libstdc++ than the system's, which pip's torch loads. The first to load is kept.
if "torch" not in sys.modules:
    import sqlite3  # noqa: F401

if TYPE_CHECKING:
    from bronx_gnn.api.graphs import Arrays, Tables
    from bronx_gnn.api.runs import Run, fit
    from bronx_gnn.diffusion.public import diffuse
    from bronx_gnn.model.bronx import Bronx

__all__ = ["Arrays", "BadInput", "Bronx", "JobFailed", "Run", "Tables", "__version__", "diffuse", "fit"]

_MODULES = {
    "Arrays": "api.graphs",
    "Tables": "api.graphs",
    "Run": "api.runs",
    "fit": "api.runs",
    "diffuse": "diffusion.public",
    "Bronx": "model.bronx",
}


def __getattr__(name: str) -> Any:
    # Late, so that `bronx --help` does not wait for torch.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
