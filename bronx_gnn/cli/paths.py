"""Refusing a wrong path at once. Whatever reads it would do so too, but only after torch has been imported."""

from collections.abc import Iterable

from bronx_gnn.distributed.ranks import leads
from bronx_gnn.errors import BadInput
from bronx_gnn.runs.folder import RunFolder
from bronx_gnn.storage.location import Location, locate
from bronx_gnn.tracking.options import is_in_mlflow


def check_run(run: str | None) -> None:
    """Check that a run exists. Only the first machine needs to see it."""
    if run is not None and leads() and not is_in_mlflow(run):
        RunFolder.for_reading(locate(run)).info()


def check_exist(paths: Iterable[Location | None]) -> None:
    for path in filter(None, paths):
        if not path.exists():
            raise BadInput(f"{path} does not exist. Check the path.")
