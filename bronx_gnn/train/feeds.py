"""The graphs that a worker computes on at each step, in either halo mode."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Protocol

from bronx_gnn.config.schema import Settings
from bronx_gnn.distributed.halo import HaloExchange
from bronx_gnn.distributed.world import World
from bronx_gnn.graph.categories import positions_in
from bronx_gnn.graph.local import LocalGraph
from bronx_gnn.graph.split import SPLITS, VAL
from bronx_gnn.graph.transfer import pin
from bronx_gnn.noise.addressed import Noise
from bronx_gnn.partition.read.decode import Decoder
from bronx_gnn.partition.read.sampled import HaloPart, empty_graph
from bronx_gnn.train.schedule import Schedule


class Feed(Protocol):
    @property
    def halo(self) -> HaloExchange | None: ...

    @property
    def steps_per_epoch(self) -> int: ...

    def training_graphs(self, noise: Noise) -> Iterator[tuple[LocalGraph, bool]]:
        """The step's graphs, at least one, each with whether it is this worker's last of the step."""

    def validation_graphs(self) -> Iterator[LocalGraph]:
        """Yield one graph or more. Over all workers, they have every validation example once."""


class _Wanted(NamedTuple):
    part: int
    noise: Noise | None


@dataclass(frozen=True)
class ExactFeed:
    graph: LocalGraph
    halo: HaloExchange | None
    is_whole: bool = True
    """False where the graph has only what some examples reach."""
    steps_per_epoch: int = 1

    def training_graphs(self, noise: Noise) -> Iterator[tuple[LocalGraph, bool]]:
        yield self.graph, True

    def validation_graphs(self) -> Iterator[LocalGraph]:
        yield self.graph


class SampledFeed:
    """While one graph is worked on, another thread reads the next part, draws its halo and pins it for a GPU."""

    halo = None

    def __init__(self, decoder: Decoder, settings: Settings, world: World) -> None:
        self._schedule = Schedule.of(decoder.shards, settings)
        self._cache = PartCache(decoder, int(settings.train.cache_gb * 1e9))
        self._decoder = decoder
        self._world = world
        self._share = settings.halo.size
        self._sampler = ThreadPoolExecutor(1, thread_name_prefix="sampler")
        self._ahead: dict[_Wanted, Future[LocalGraph]] = {}
        self.steps_per_epoch = self._schedule.steps_per_epoch

    def training_graphs(self, noise: Noise) -> Iterator[tuple[LocalGraph, bool]]:
        now, later = (self._of_step(each) for each in (noise, replace(noise, step=noise.step + 1)))
        for position, graph in enumerate(self._sampled(now, later)):
            yield graph, position >= len(now) - 1

    def validation_graphs(self) -> Iterator[LocalGraph]:
        return self._sampled([_Wanted(part, None) for part in self._validating_parts], [])

    def _of_step(self, noise: Noise) -> list[_Wanted]:
        parts = self._schedule.parts_of(noise.step, self._world.rank, self._world.size)
        return [_Wanted(part, noise) for part in parts]

    @cached_property
    def _validating_parts(self) -> list[int]:
        read = self._decoder.shards.read
        own = self._schedule.all_parts_of(self._world.rank, self._world.size)
        return [part for part in own if VAL in positions_in(read("examples", part, ["split"])["split"], SPLITS)]

    def _sampled(self, now: Sequence[_Wanted], later: Sequence[_Wanted]) -> Iterator[LocalGraph]:
        if not now:
            yield empty_graph(self._decoder).to(self._world.device)
        for position, wanted in enumerate(now):
            ready = self._ahead.get(wanted) or self._sampler.submit(self._prepare, wanted)
            upcoming = [*now[position + 1 : position + 2], *later][:1]
            self._ahead = {each: self._sampler.submit(self._prepare, each) for each in upcoming}
            yield ready.result().to(self._world.device)

    def _prepare(self, wanted: _Wanted) -> LocalGraph:
        graph = self._cache.get(wanted.part).sample(self._share, wanted.noise)
        pin(graph, self._world.device)
        return graph


class PartCache:
    """Keeps the first parts that it reads, until `budget` bytes are used.

    Every part is wanted once an epoch, so the one used last is the least likely to be wanted soon, and evicting by
    age would be the worst thing to do.
    """

    def __init__(self, decoder: Decoder, budget: int) -> None:
        self._decoder = decoder
        self._spare_bytes = budget
        self._kept: dict[int, HaloPart] = {}

    def get(self, part: int) -> HaloPart:
        if part in self._kept:
            return self._kept[part]
        found = HaloPart.read(self._decoder, part)
        if found.nbytes <= self._spare_bytes:
            self._kept[part] = found
            self._spare_bytes -= found.nbytes
        return found
