"""A map from numbers to a state: a straight line for each, bent by piecewise-linear bins between its quantiles."""

import math
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor, nn

from bronx_gnn.graph.adjacency import Adjacency
from bronx_gnn.graph.local import SparseRows
from bronx_gnn.kernels.sparse import sparse_linear

_MOST_SPREADS = 4.0
"""How far from the mean the line reaches."""
_OUTLIERS = 1e-3
"""The share at each end that counts for no more than the next value, in the mean and the spread."""
_PACE_OF_BINS = 0.1
"""Adam moves every weight by the same step. Bins that kept pace with the line would fit noise before it fits at all."""
_PACE_OF_GAINS = 5.0


class Placed(NamedTuple):
    """Numbers as `Bins` reads them. No weight has a part in it, so it holds for as long as the knots do."""

    standard: Float[Tensor, "nodes numbers"]
    shares: SparseRows
    """Each number as shares of the two knots around it."""
    present: Float[Tensor, "nodes numbers"] | None
    """Where there may be gaps."""


class Bins(nn.Module):
    """A bin is 0 below its lower knot, 1 above its upper one, and linear in between (Gorishniy et al. 2022).

    The line is bounded too, so no number, however wild, says much more than the largest that was fitted. Each number
    also has a gain, by which training soon turns up the few that matter and turns down the rest, as trees do.
    """

    knots: Float[Tensor, "numbers bins+1"]
    means: Float[Tensor, "numbers bins"]
    """Of each bin. They are taken off, so that the state starts centred."""
    centres: Float[Tensor, " numbers"]
    spreads: Float[Tensor, " numbers"]

    def __init__(self, numbers: int, bins: int, width: int, *, has_gaps: bool = False) -> None:
        """With `has_gaps`, a number may be NaN, and then adds nothing."""
        super().__init__()
        self._has_gaps = has_gaps
        bound = 1 / math.sqrt(numbers)
        self.slopes = nn.Parameter(torch.empty(numbers, width).uniform_(-bound, bound))
        self.weight = nn.Parameter(torch.zeros(numbers, bins, width))
        self.log_gains = nn.Parameter(torch.zeros(numbers, 1))
        self.register_buffer("knots", torch.empty(numbers, bins + 1))
        self.register_buffer("means", torch.empty(numbers, bins))
        self.register_buffer("centres", torch.empty(numbers))
        self.register_buffer("spreads", torch.empty(numbers))
        self.fit(torch.special.ndtri(torch.linspace(1e-3, 1 - 1e-3, 1000)).unsqueeze(1).expand(-1, numbers))

    @torch.no_grad()
    def fit(self, sample: Float[Tensor, "nodes numbers"]) -> None:
        """Put the knots at the sample's quantiles. Until then they suit standard normal numbers."""
        bins = self.means.shape[1]
        for number, values in enumerate(sample.T.cpu().sort().values):
            values = values[~values.isnan()]
            if not len(values):
                continue
            ranks = torch.linspace(0, len(values) - 1, bins + 1).round().long()
            outliers = int(_OUTLIERS * len(values))
            distinct = values.unique_consecutive()
            knots = distinct if len(distinct) <= bins + 1 else values[ranks].unique_consecutive()
            knots = torch.cat([knots, knots[-1:].expand(bins + 1 - len(knots))])
            widths = knots.diff()
            inside = ((values.unsqueeze(1) - knots[:-1]) / widths.where(widths > 0, math.inf)).clamp(0, 1)
            self.knots[number] = knots
            self.means[number] = inside.mean(0)
            spread, centre = torch.std_mean(
                values.double().clamp(values[outliers], values[-1 - outliers]), correction=0
            )
            self.centres[number] = centre
            self.spreads[number] = spread if spread > 0 else 1.0

    def place(self, numbers: Float[Tensor, "nodes numbers"]) -> Placed:
        present = None
        if self._has_gaps:
            is_gap = numbers.isnan()
            present = (~is_gap).to(self.knots.dtype)
            numbers = numbers.masked_fill(is_gap, -math.inf)  # At its lowest knot a number bends nothing.
        numbers = numbers.to(self.knots.dtype).clamp(self.knots[:, 0], self.knots[:, -1])
        standard = ((numbers - self.centres) / self.spreads).clamp(-_MOST_SPREADS, _MOST_SPREADS)
        return Placed(standard if present is None else standard * present, self._shares(numbers), present)

    def forward(self, placed: Placed, keys: Tensor) -> Float[Tensor, "nodes width"]:
        gains = (_PACE_OF_GAINS * self.log_gains).exp()
        lines = placed.standard @ (gains * self.slopes)
        # The bins are never made. Their map is an interpolation between two rows of the weights' running sum.
        weight = _PACE_OF_BINS * gains.unsqueeze(1) * self.weight
        at_knots = nn.functional.pad(weight.cumsum(1), (0, 0, 1, 0)).flatten(0, 1)
        bends = sparse_linear(placed.shares, keys, at_knots, None, 0.0)
        if placed.present is None:
            return lines + bends - self.means.flatten() @ weight.flatten(0, 1)
        return lines + bends - placed.present @ (self.means.unsqueeze(2) * weight).sum(1)

    def _shares(self, numbers: Float[Tensor, "nodes numbers"]) -> SparseRows:
        count, knots = self.knots.shape
        values = numbers.T.contiguous()
        upper = torch.searchsorted(self.knots, values).clamp_(1, knots - 1)
        low = self.knots.gather(1, upper - 1)
        width = self.knots.gather(1, upper) - low
        share = (values - low) / width.where(width > 0, 1.0)
        upper += knots * torch.arange(count, device=upper.device).unsqueeze(1)
        columns = torch.stack([upper.T - 1, upper.T], dim=2).flatten().int()
        offsets = 2 * count * torch.arange(len(numbers) + 1, device=upper.device)
        return SparseRows(
            Adjacency(offsets, columns, count * knots), torch.stack([1 - share.T, share.T], dim=2).flatten()
        )
