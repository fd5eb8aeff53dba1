"""What `predict --top` and `explain` do for a run on links. They read the graph itself, and make no shards."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from bronx_gnn.analysis.partners import top_partners
from bronx_gnn.config import dotted, resolve
from bronx_gnn.config.resolve import SettingsSources
from bronx_gnn.database.reader import AskedLinks
from bronx_gnn.distributed.world import World
from bronx_gnn.errors import BadInput
from bronx_gnn.eval.predictor import Predictor
from bronx_gnn.graph.categories import as_text
from bronx_gnn.pipeline.claims import claim_outputs
from bronx_gnn.pipeline.jobs import ScoringJob
from bronx_gnn.pipeline.source import Inputs, Source
from bronx_gnn.runs.trained import Trained
from bronx_gnn.tables.ids import Lookup
from bronx_gnn.tables.inputs import InMemory


@dataclass(frozen=True)
class LinkScorer:
    predictor: Predictor
    asked: AskedLinks

    @classmethod
    def of(cls, run: Trained, job: ScoringJob, in_memory: InMemory, world: World) -> "LinkScorer":
        """The graph is the job's tables, or else the run's own source."""
        if run.schema.links is None:
            raise BadInput("--top is for a run that predicts links. Train one with --links.")
        if job.shards is not None:
            raise BadInput("Shards of links hold their evidence, and not the graph. Give the tables, or nothing.")
        choices = job.graph or SettingsSources(flags={"data.source": resolve.TABLES})
        asked = Source.find(choices, Inputs(like=run, in_memory=in_memory, workers=1)).links()
        settings = dotted.changed(run.settings, job.changes)
        return cls(Predictor.load(run, settings, world=world, may_import=job.allow_import), asked)

    def top(self, count: int, only: pa.Array | None) -> Iterator[pa.Table]:
        """Yield the likeliest new partners of these nodes, or else of every source. With times, one has had a row."""
        graph = self.asked.graph
        sources = self.sources if only is None else self.find(only)
        time = self.asked.moment
        if time is not None:
            graph = graph.with_rows(graph.rows.times < time)
            born = graph.nodes.times
            sources = sources[np.isin(sources, graph.rows.sources)] if only is None else sources
            sources = sources if born is None else sources[born[sources] < time]
        return top_partners(self.predictor, graph, sources, count, time)

    @property
    def sources(self) -> np.ndarray:
        graph = self.asked.graph
        return np.flatnonzero(np.isin(graph.nodes.kinds, [source for source, _ in graph.ends]))

    def lookup(self) -> tuple[Lookup, np.ndarray]:
        """Give the sources' distinct ids, and each source's place among them."""
        encoded = as_text(self.asked.graph.nodes.ids.take(self.sources)).dictionary_encode()
        return Lookup(encoded.dictionary), encoded.indices.to_numpy()

    def find(self, ids: pa.Array) -> np.ndarray:
        lookup, places = self.lookup()
        wanted = lookup.rows(ids)
        if not len(ids):
            raise BadInput("--only names no node. Give an id on each line.")
        if wanted.min() < 0:
            name = as_text(ids)[int(wanted.argmin())].as_py() or ""
            raise BadInput(f'"{name[:80]}" is not a node that links start from.{lookup.hint(name)}')
        return self.sources[np.isin(places, wanted)]


@contextlib.contextmanager
def scoring_links(run: Trained, job: ScoringJob, world: World) -> Iterator[LinkScorer]:
    with contextlib.ExitStack() as stack:
        claim_outputs(job, stack)
        yield LinkScorer.of(run, job, {}, world)
