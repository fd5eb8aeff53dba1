"""What the evidence for an edge adds to its logit, in the posterior and in the prior."""

import torch
from torch import Tensor, nn

from bronx_gnn.graph.local import Edges
from bronx_gnn.kernels.reference import EdgeOffsets

_FIRST_GAIN = 4.0
"""Enough to turn an edge off under the usual noise. From 0, a few labels would not get it there before they overfit."""

_PACE = 3.0
_LEAST_TRUSTED = 0.5
"""The score at which an edge is as likely off as on. It does not follow the false share, which an attack hides."""


def first_offsets(scores: Tensor) -> Tensor:
    """Give what these scores add to the edges' logits before any training."""
    return _FIRST_GAIN * _log_trust(scores)


def _log_trust(scores: Tensor) -> Tensor:
    return nn.functional.logsigmoid(scores - _LEAST_TRUSTED)


class EvidenceTerm(nn.Module):
    """A gain for each head, times the log of the chance that the edge is real. In the prior too, it costs no KL."""

    def __init__(self, heads: int) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.zeros(heads))

    def forward(self, edges: Edges, heads: range, samples: int) -> EdgeOffsets:
        assert edges.data.evidence is not None
        gain = _FIRST_GAIN + _PACE * self.gain[heads.start : heads.stop].repeat(samples)
        term = _log_trust(edges.data.evidence).outer(gain)
        return EdgeOffsets(term, term)
