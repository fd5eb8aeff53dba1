"""How a network's outputs give labels: as classes, or as numbers. Outputs are `[nodes, samples, outputs]`."""

from typing import NamedTuple

import torch
from jaxtyping import Float
from pyro.distributions import Categorical, Normal
from torch import Tensor

from bronx_gnn.graph.vocabulary import Vocabulary

_LEAST_SPREAD = 1e-3


class Predictive(NamedTuple):
    """For each node, means over samples."""

    moments: Float[Tensor, "nodes moments"]
    """The class probabilities, or a standardised target's predicted mean and the square of that."""
    aleatoric: Float[Tensor, " nodes"]
    """A single sample's entropy in nats, or its variance."""
    energy: Float[Tensor, " nodes"]
    """Higher where the network has found less evidence for anything."""

    def take(self, rows: Tensor | slice) -> "Predictive":
        return Predictive(*(each[rows] for each in self))


class Classes:
    def __init__(self, classes: int) -> None:
        self.outputs = self.moments = classes

    def distribution(self, outputs: Tensor) -> Categorical:
        return Categorical(logits=outputs, validate_args=False)

    def sums(self, outputs: Tensor) -> Predictive:
        each = outputs.softmax(-1)
        return Predictive(each.sum(1), torch.special.entr(each).sum((1, 2)), -outputs.logsumexp(-1).sum(1))

    def summary(self, outputs: Tensor) -> Tensor:
        """What should agree between samples."""
        return outputs.softmax(-1)

    def consensus(self, summaries: Tensor, temperature: float) -> Float[Tensor, "nodes 1 classes"]:
        """The mean over samples, sharpened."""
        mean = summaries.detach().mean(1, keepdim=True)
        sharpened = (mean / mean.amax(-1, keepdim=True)).pow(1 / temperature)
        return sharpened / sharpened.sum(-1, keepdim=True)


class Numbers:
    """A normal, whose spread the network gives too."""

    outputs = moments = 2

    def distribution(self, outputs: Tensor) -> Normal:
        mean, raw_spread = outputs.unbind(-1)
        return Normal(mean, torch.nn.functional.softplus(raw_spread) + _LEAST_SPREAD, validate_args=False)

    def sums(self, outputs: Tensor) -> Predictive:
        each = self.distribution(outputs)
        moments = torch.stack([each.loc.sum(1), each.loc.square().sum(1)], dim=1)
        return Predictive(moments, each.scale.square().sum(1), each.scale.log().sum(1))

    def summary(self, outputs: Tensor) -> Tensor:
        return outputs[..., :1]

    def consensus(self, summaries: Tensor, temperature: float) -> Tensor:
        return summaries.detach().mean(1, keepdim=True)


def likelihood_for(vocabulary: Vocabulary) -> Classes | Numbers:
    return Classes(len(vocabulary.classes)) if vocabulary.target is None else Numbers()
