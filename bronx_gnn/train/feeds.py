"""The graphs that a worker computes on at each step, in either halo mode."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from bronx_gnn.config.schema import Settings
from bronx_gnn.distributed.halo import HaloExchange
from bronx_gnn.distributed.world import World
from bronx_gnn.graph.categories import positions_in
from bronx_gnn.graph.local import LocalGraph
from bronx_gnn.graph.split import SPLITS, VAL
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


@dataclass(frozen=True)
class ExactFeed:
    graph: LocalGraph
    halo: HaloExchange | None
    steps_per_epoch: int = 1

    def training_graphs(self, noise: Noise) -> Iterator[tuple[LocalGraph, bool]]:
        yield self.graph, True

    def validation_graphs(self) -> Iterator[LocalGraph]:
        yield self.graph


class SampledFeed:
    halo = None

    def __init__(self, decoder: Decoder, settings: Settings, world: World) -> None:
        self._schedule = Schedule.of(decoder.shards, settings)
        self._cache = PartCache(decoder, int(settings.train.cache_gb * 1e9))
        self._decoder = decoder
        self._world = world
        self._share = settings.halo.size
        self.steps_per_epoch = self._schedule.steps_per_epoch

    def training_graphs(self, noise: Noise) -> Iterator[tuple[LocalGraph, bool]]:
        rank = self._world.rank
        workers = self._world.size
        parts, later = (self._schedule.parts_of(step, rank, workers) for step in (noise.step, noise.step + 1))
        if not parts:
            yield empty_graph(self._decoder).to(self._world.device), True
        for position, graph in enumerate(self._sampled(parts, later, noise)):
            yield graph, position == len(parts) - 1

    def validation_graphs(self) -> Iterator[LocalGraph]:
        parts = self._validating_parts
        return self._sampled(parts, [], None) if parts else iter([empty_graph(self._decoder).to(self._world.device)])

    @cached_property
    def _validating_parts(self) -> list[int]:
        read = self._decoder.shards.read
        own = self._schedule.all_parts_of(self._world.rank, self._world.size)
        return [part for part in own if VAL in positions_in(read("examples", part, ["split"])["split"], SPLITS)]

    def _sampled(self, parts: Sequence[int], later: Sequence[int], noise: Noise | None) -> Iterator[LocalGraph]:
        following = [*parts[1:], *later, None]
        for part, upcoming in zip(parts, following, strict=False):
            yield self._cache.get(part, upcoming).sample(self._share, noise).to(self._world.device)


class PartCache:
    """Reads one part ahead, and keeps the first parts that it reads until `budget` bytes are used.

    Every part is wanted once an epoch, so the one used last is the least likely to be wanted soon, and evicting by
    age would be the worst thing to do.
    """

    def __init__(self, decoder: Decoder, budget: int) -> None:
        self._decoder = decoder
        self._room = budget
        self._kept: dict[int, HaloPart] = {}
        self._ahead: dict[int, Future[HaloPart]] = {}
        self._reader = ThreadPoolExecutor(1, thread_name_prefix="read-ahead")

    def get(self, part: int, upcoming: int | None) -> HaloPart:
        ahead = self._ahead
        self._ahead = {}
        found = self._kept.get(part)
        if found is None:
            found = ahead[part].result() if part in ahead else HaloPart.read(self._decoder, part)
            if found.nbytes <= self._room:
                self._kept[part] = found
                self._room -= found.nbytes
        if upcoming is not None and upcoming not in self._kept:
            self._ahead[upcoming] = self._reader.submit(HaloPart.read, self._decoder, upcoming)
        return found
