"""Several networks of one shape, each with its own first weights and noise, that predict together."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import cast

import torch
from torch import nn

from bronx_gnn.model.base import Activations, Model
from bronx_gnn.model.context import ForwardContext


class Ensemble(Model):
    """Training and prediction take the members in turn, so that they need no more memory than one does."""

    def __init__(self, members: Sequence[Model]) -> None:
        nn.Module.__init__(self)  # It has no encoder of its own.
        self.member = nn.ModuleList(members)
        first = members[0]
        self.settings = first.settings
        self.diffusion = first.diffusion
        self.width = first.width
        self.heads = first.heads
        self.channels = first.channels

    def members(self) -> Sequence[Model]:
        return cast(list[Model], list(self.member))

    def run(self, context: ForwardContext) -> Activations:
        """Give every member's samples side by side, as the plain module needs."""
        results = [
            member.run(replace(context, noise=context.noise.of_member(number)))
            for number, member in enumerate(self.members())
        ]
        kls = [each.kl for each in results if each.kl is not None]
        return Activations(torch.cat([each.logits for each in results], dim=1), torch.stack(kls).sum() if kls else None)

    def reach(self) -> Sequence[float]:
        return self.members()[0].reach()

    @property
    def device(self) -> torch.device:
        return self.members()[0].device

    def edge_parameters(self) -> Iterator[nn.Parameter]:
        for member in self.members():
            yield from member.edge_parameters()
