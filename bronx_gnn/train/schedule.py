"""Which parts a step with sampled halos takes, and who takes them."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch

from bronx_gnn.config.schema import Settings
from bronx_gnn.noise.addressed import Noise
from bronx_gnn.partition.read.shards import Shards


@dataclass(frozen=True)
class Schedule:
    """Parts are dealt to `parts_per_step` slots. Each epoch shuffles every slot, and a step takes one from each.

    With 5 parts and 2 to a step, the slots are [0, 2, 4] and [1, 3, gap], and an epoch might be (2, 3), (0), (4, 1).
    Slots are dealt to workers, so a worker meets the same few parts again and again and never reads the rest, while
    what a step holds does not depend on the number of workers. A part is in one step of each epoch, so multiplying
    its terms by `steps_per_epoch` makes a step's loss unbiased, gaps or not.
    """

    parts: Sequence[int]
    parts_per_step: int
    seed: int
    others: Sequence[int] = ()
    """The parts that no step takes."""

    @classmethod
    def of(cls, shards: Shards, settings: Settings) -> Self:
        """Leave out the parts without training examples, unless the loss has terms that need no label."""
        train = settings.train
        parts = [
            part for part in shards.parts if train.learns_from_all_nodes or shards.manifest.parts[part].train_nodes
        ]
        return cls(parts, train.parts_in_a_step(len(parts)), settings.seed, sorted(set(shards.parts) - set(parts)))

    @property
    def steps_per_epoch(self) -> int:
        return -(-len(self.parts) // self.parts_per_step)

    def all_parts_of(self, rank: int, workers: int) -> list[int]:
        own = [part for at, part in enumerate(self.parts) if at % self.parts_per_step % workers == rank]
        return [*own, *self.others[rank::workers]]

    def parts_of(self, step: int, rank: int, workers: int) -> list[int]:
        epoch, position = divmod(step, self.steps_per_epoch)
        places = _shuffled(Noise(self.seed, epoch), self.steps_per_epoch, min(self.parts_per_step, len(self.parts)))
        return [self.parts[at] for at in places[position][rank::workers] if at < len(self.parts)]


@functools.lru_cache(maxsize=2)
def _shuffled(noise: Noise, steps: int, slots: int) -> list[list[int]]:
    """Give each step of an epoch one place from each slot."""
    tickets = noise.uniform("schedule", torch.arange(steps * slots)).view(steps, slots)
    return (tickets.argsort(dim=0, stable=True) * slots + torch.arange(slots)).tolist()
