"""The file in which a search keeps its trials."""

from pydantic import BaseModel

from bronx_gnn.config.dotted import Flat
from bronx_gnn.migrations.settings import upgrade_settings
from bronx_gnn.storage.layout import Layout

STUDY = Layout("a study", format="bronx-study", version=2, marker="")


class Trial(BaseModel):
    settings: Flat
    state: str
    curve: dict[int, float]
    """The best of the monitored metric so far, by epoch."""


class Study(BaseModel):
    """Kept beside the result, after every trial."""

    format: str = STUDY.format
    version: int = STUDY.version
    key: str
    fingerprint: str
    base: Flat
    trials: list[Trial] = []

    @property
    def settings(self) -> Flat:
        return upgrade_settings(self.base, self.version)
