"""What a run keeps of the graph that it was trained on, so that a later one can be compared with it."""

from pydantic import BaseModel

from bronx_gnn.storage.layout import Layout

PROFILE = Layout("a profile", format="bronx-profile", version=1, marker="profile.json")


class Distribution(BaseModel, frozen=True):
    """A column's distribution over a sample of the nodes."""

    nodes: int
    blank: float
    """A share of all. The others are of those that are not blank."""
    cuts: list[float] = []
    at_most: list[float] = []
    """Of numbers: some quantiles, and the share that does not pass each."""
    shares: dict[str, float] = {}
    """Of the commonest categories."""


class Profile(BaseModel, frozen=True):
    format: str = PROFILE.format
    version: int = PROFILE.version
    columns: dict[str, Distribution]
