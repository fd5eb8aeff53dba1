"""What MLflow is to hold of a run. This much needs no MLflow."""

import time

from pydantic import BaseModel, Field

from bronx_gnn.storage.location import Location

Point = tuple[str, int, float, int]
"""Name, step, value, and milliseconds since 1970."""


def now() -> int:
    """Give the time as MLflow counts it."""
    return int(time.time() * 1000)


class Dataset(BaseModel, frozen=True):
    name: str
    digest: str
    place: str


class Identity(BaseModel, frozen=True):
    key: str
    experiment: str
    name: str
    parameters: dict[str, str]
    tags: dict[str, str]
    folder: Location
    started_at: int | None = None
    dataset: Dataset | None = None
    context: str = "training"
    """What the data set served for."""
    parent_key: str | None = None
    active_run: str | None = None
    """A caller's MLflow run. It becomes this one or, if it is another's already, its parent."""


def as_shown(points: list[Point]) -> list[Point]:
    """Name the points as MLflow shows them, with the validations during training under `curve/`.

    The best weights' final `val/*` are on other nodes, and at the end of those curves they would look like a jump.
    """
    final = {step for name, step, _, _ in points if name.startswith("val/raw_")}
    return [
        (f"curve/{name}" if name.startswith("val/") and step not in final else name, step, value, time)
        for name, step, value, time in points
    ]


class RunUpdate(BaseModel, frozen=True, ser_json_inf_nan="constants"):
    points: list[Point] = []
    artifacts: list[str] = []
    """Paths relative to the run folder."""
    has_model: bool = False
    """Whether the folder now holds a finished model."""
    at: int = Field(default_factory=now)
    """When it happened, which may be long before MLflow hears of it."""
    status: str | None = None
    """MLflow's: FINISHED, FAILED or KILLED. Nothing follows it."""
