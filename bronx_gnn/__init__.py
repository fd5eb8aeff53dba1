"""BRONX, a Bayesian graph network, and the pipeline that trains it.

The public Python interface is what `__all__` names. Everything else is reached through the `bronx` command.
"""

from typing import TYPE_CHECKING, Any

from bronx_gnn.version import __version__

if TYPE_CHECKING:
    from bronx_gnn.diffusion.public import diffuse

__all__ = ["__version__", "diffuse"]


def __getattr__(name: str) -> Any:
    # Late, so that `bronx --help` does not wait for torch.
    if name == "diffuse":
        from bronx_gnn.diffusion.public import diffuse

        return diffuse
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
