"""Which parts a step with sampled halos takes, and who takes them."""

from dataclasses import dataclass

import torch

from bronx_gnn.noise.addressed import Noise


@dataclass(frozen=True)
class Schedule:
    """Part `p` belongs to slot `p % parts_per_step`. Each epoch shuffles every slot, and a step takes one from each.

    With 5 parts and 2 to a step, the slots are [0, 2, 4] and [1, 3, gap], and an epoch might be (2, 3), (0), (4, 1).
    Slots are dealt to workers, so a worker meets the same few parts again and again and never reads the rest, while
    what a step holds does not depend on the number of workers. A part is in one step of each epoch, so multiplying
    its terms by `steps_per_epoch` makes a step's loss unbiased, gaps or not.
    """

    parts: range
    parts_per_step: int
    seed: int

    @property
    def steps_per_epoch(self) -> int:
        return -(-len(self.parts) // self.parts_per_step)

    def all_parts_of(self, rank: int, workers: int) -> list[int]:
        return [part for at, part in enumerate(self.parts) if at % self.parts_per_step % workers == rank]

    def parts_of(self, step: int, rank: int, workers: int) -> list[int]:
        epoch, position = divmod(step, self.steps_per_epoch)
        slots = min(self.parts_per_step, len(self.parts))
        tickets = Noise(self.seed, epoch).uniform("schedule", torch.arange(self.steps_per_epoch * slots))
        turn = tickets.view(self.steps_per_epoch, slots).argsort(dim=0, stable=True)[position]
        chosen = (turn * slots + torch.arange(slots))[rank::workers]
        return (self.parts.start + chosen[chosen < len(self.parts)]).tolist()
