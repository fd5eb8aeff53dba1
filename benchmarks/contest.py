"""BRONX and a GCN on one graph. What has been run is kept under `runs/`, so every benchmark built on this resumes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scipy.special

import bronx_gnn
from benchmarks import gcn
from benchmarks.shards import ByNode, read_whole
from bronx_gnn import machine
from bronx_gnn.api.reading import describe
from bronx_gnn.config.dotted import Flat, flatten
from bronx_gnn.config.resolve import SettingsSources
from bronx_gnn.config.schema import Data
from bronx_gnn.graph.split import TEST
from bronx_gnn.partition.manifest import SHARDS
from bronx_gnn.partition.read.shards import Shards
from bronx_gnn.pipeline.partition import partition
from bronx_gnn.pipeline.plan.settings import resolve_settings
from bronx_gnn.pipeline.source import Inputs


@dataclass(frozen=True)
class Contest:
    name: str
    seed: int
    """Of the weights, and of the split where that is drawn."""
    source: Callable[[], Any]
    settings: Mapping[str, Any]
    is_cut: bool = False
    """Whether it gets the default parts. With exact halos they change nothing, and one is quicker to make."""

    @property
    def folder(self) -> Path:
        return Path("runs", "contests", self.name, str(self.seed))

    @cached_property
    def shards(self) -> Path:
        shards = self.folder / "shards"
        if not SHARDS.holds(shards):
            task = self.settings.get("data.task", "classification")
            naming, in_memory = describe(self.source(), Data(task=task))
            fixed = {key: value for key, value in self.settings.items() if key in ("data.task", "data.unknown_nodes")}
            fixed |= {"data.split_seed": self.seed} | ({} if self.is_cut else {"partition.parts": 1})
            choices = SettingsSources.checked(None, {}, naming | fixed)
            partition(choices, Inputs(in_memory=in_memory), shards, overwrite=True)
        return shards

    @cached_property
    def graph(self) -> ByNode:
        return read_whole(Shards.open(self.shards), with_features=False)

    @property
    def test(self) -> np.ndarray:
        return self.graph.split == TEST

    @cached_property
    def run(self) -> bronx_gnn.Run:
        if (self.folder / "run/metrics.json").exists():
            return bronx_gnn.Run(self.folder / "run")
        machine.keep_freed_memory(large_blocks=True)
        settings = {"seed": self.seed, **self.settings}
        return bronx_gnn.fit(self.shards, out=self.folder / "run", settings=settings, resume=True, experiment=None)

    @cached_property
    def predictions(self) -> pd.DataFrame:
        """In the graph's own order."""
        table = pd.read_parquet(Path(self.run.path, "predictions.parquet"))
        return table.set_index("node_id").loc[self.graph.ids.to_pylist()]

    @cached_property
    def gcn_logits(self) -> np.ndarray:
        return gcn.logits_for(self.shards, self.seed, self.folder / "gcn.npy", self.folder.parent / "gcn-settings")

    def probabilities(self) -> dict[str, np.ndarray]:
        ours = np.stack(self.predictions["probabilities"]).astype(float)
        return {"BRONX": ours, "GCN": scipy.special.softmax(self.gcn_logits, axis=1)}


def preset_of(name: str) -> Flat:
    """For a graph that is this one under another name."""
    settings = flatten(resolve_settings(SettingsSources(), name))
    return {key: value for key, value in settings.items() if key.startswith(("model.", "diffusion.", "train."))}


def mean_of(values: list[float], digits: int = 3) -> str:
    return f"{np.mean(values):.{digits}f}" + (f" ± {np.std(values, ddof=1):.{digits}f}" if len(values) > 1 else "")
