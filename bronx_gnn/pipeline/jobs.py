"""What workers are asked to do. A job is plain data, so that it can be handed to other processes."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, PositiveInt

from bronx_gnn.config.resolve import SettingsSources
from bronx_gnn.errors import BadInput
from bronx_gnn.storage.location import Location
from bronx_gnn.tracking.options import TrackingOptions, now

DEFAULT_PEER_TIMEOUT = 120.0
MOST_SUGGESTIONS = 2_000
MOST_PARTNERS = 1_000
EXPLANATION_FILES = ("edges.csv", "features.csv", "neighbourhood.png")


class Resources(BaseModel, frozen=True):
    workers: PositiveInt = 1
    """The number on this machine."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    threads: int | None = None
    """The number for each worker."""
    peer_timeout: float = DEFAULT_PEER_TIMEOUT
    scratch: Path | None = None
    from_disk: bool = False
    """Whether to partition and evaluate from disk even a graph that would fit in memory."""
    own_process: bool = True
    """Whether the allocator may stay tuned after the job. Not in a caller's interpreter."""


class TrainJob(BaseModel, frozen=True):
    kind: Literal["train"] = "train"
    shards: Location
    out: Location
    is_out_given: bool = True
    """A folder that the user has named also names the run."""
    choices: SettingsSources
    overwrite: bool = False
    resume: bool = False
    lease_token: str | None = None
    """The token of `bronx run`, which holds the lease on `out` from before it cuts until training is over."""
    init_from: str | None = None
    """The run whose weights, settings and schema it starts from."""
    started_at: int = Field(default_factory=now)
    allow_import: bool = False
    tracking: TrackingOptions = TrackingOptions()
    resources: Resources = Resources()

    def __init__(self, **fields: Any) -> None:
        super().__init__(**fields)
        if self.resume and self.overwrite:  # Raised in a validator, pydantic would wrap it.
            raise BadInput("--resume continues a run and --overwrite replaces it. Give one of them.")

    @property
    def may_import(self) -> bool:
        return self.allow_import or self.choices.names_model


class PartitionJob(BaseModel, frozen=True):
    kind: Literal["partition"] = "partition"
    choices: SettingsSources
    out: Location
    assignment: Location | None = None
    like: str | None = None
    overwrite: bool = False
    resume: bool = False
    resources: Resources = Resources()


class RunJob(BaseModel, frozen=True):
    """`run` on several machines, whose workers partition and then train."""

    kind: Literal["run"] = "run"
    training: TrainJob
    assignment: Location | None = None
    in_memory: dict[str, Any] = {}
    """A program's own frames and matrices."""
    resources: Resources


class ScoringJob(BaseModel, frozen=True):
    run: str
    shards: Location | None = None
    graph: SettingsSources | None = None
    """Tables to score, in place of shards."""
    changes: dict[str, str | float | None] = {}
    """The settings that differ from the run's."""
    overwrite: bool = False
    allow_import: bool = False
    resources: Resources = Resources()


class PredictJob(ScoringJob, frozen=True):
    kind: Literal["predict"] = "predict"
    out: Location | None = None
    is_folder: bool = False
    """Whether `out` is to have a file for each part, written by its owner."""
    edges_out: Location | None = None
    drift_out: Location | None = None
    only: Location | None = None
    embeddings: bool = False
    top: int | None = None
    """For links, how many new partners to give for each source, in place of the examples' predictions."""


class EvalJob(ScoringJob, frozen=True):
    kind: Literal["eval"] = "eval"
    out: Location | None = None
    """The folder for a report, if there is to be one."""
    labels: Location | None = None
    recalibrate: bool = False
    tracking: TrackingOptions = TrackingOptions()

    @property
    def drift_out(self) -> Location | None:
        return self.out and self.out / "report" / "drift.csv"


class ExplainJob(ScoringJob, frozen=True):
    kind: Literal["explain"] = "explain"
    node: str
    out: Location


class SuggestJob(ScoringJob, frozen=True):
    kind: Literal["suggest"] = "suggest"
    count: int
    out: Location


Job = PartitionJob | RunJob | TrainJob | PredictJob | EvalJob | ExplainJob | SuggestJob
Metrics = dict[str, float]
