"""What workers are asked to do. A job is plain data, so that it can be handed to other processes."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from bronx_gnn.config.schema import Settings
from bronx_gnn.tracking.options import TrackingOptions


class Resources(BaseModel, frozen=True):
    workers: int = 1
    """On this machine."""
    device: str = "auto"
    threads: int | None = None
    """For each worker."""


class TrainJob(BaseModel, frozen=True):
    kind: Literal["train"] = "train"
    shards: Path
    out: Path
    settings: Settings
    overwrite: bool = False
    tracking: TrackingOptions | None = None
    resources: Resources = Resources()


class EvalJob(BaseModel, frozen=True):
    kind: Literal["eval"] = "eval"
    run: Path
    shards: Path | None = None
    resources: Resources = Resources()


Job = Annotated[TrainJob | EvalJob, Field(discriminator="kind")]
Metrics = dict[str, float]
