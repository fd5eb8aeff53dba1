"""What a run keeps of the graph that it was trained on, so that a later one can be compared with it."""

from pydantic import BaseModel

from bronx_gnn.storage.layout import Layout

PROFILE = Layout("a profile", format="bronx-profile", version=1, marker="profile.json")


class Distribution(BaseModel, frozen=True):
    """A column's distribution over a sample of the nodes."""

    nodes: int
    blank: float
    """The share of blank values. The other shares are among the values that are not blank."""
    cuts: list[float] = []
    at_most: list[float] = []
    """For numbers, the share that does not pass each quantile in `cuts`."""
    shares: dict[str, float] = {}
    """The share of each of the commonest categories."""


class Profile(BaseModel, frozen=True):
    format: str = PROFILE.format
    version: int = PROFILE.version
    columns: dict[str, Distribution]
