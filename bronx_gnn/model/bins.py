"""A map from numbers to a state: a straight line for each, bent by piecewise-linear bins between its quantiles."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from bronx_gnn.graph.adjacency import Adjacency
from bronx_gnn.graph.local import SparseRows
from bronx_gnn.kernels.sparse import dropped_linear, sparse_linear
from bronx_gnn.noise.addressed import Noise

_MOST_SPREADS = 4.0
"""How far from the mean the line reaches."""
_OUTLIERS = 1e-3
"""The share at each end that counts for no more than the next value, in the mean and the spread."""
_PACE_OF_BINS = 0.1
"""Adam moves every weight by the same step. Bins that kept pace with the line would fit noise before it fits at all."""
_PACE_OF_GAINS = 5.0
_ENTRIES_AT_ONCE = 1 << 16
LEAST_SQUARE = 1e-8
"""A length has no gradient at 0."""


class Placed(NamedTuple):
    """Numbers as `Bins` reads them. No weight has a part in it, so it holds for as long as the knots do."""

    standard: Float[Tensor, "nodes numbers"] | SparseRows
    """Each number's place on its line, less that of 0."""
    shares: SparseRows
    """Each number as shares of the two knots around it."""


class Bins(nn.Module):
    """A bin is 0 below its lower knot, 1 above its upper one, and linear in between (Gorishniy et al. 2022).

    The line is bounded too, so no number, however wild, says much more than the largest that was fitted. Each number
    also has a gain, by which training soon turns up the few that matter and turns down the rest, as trees do.

    What 0 gives is added once for each kind of node, and a number adds only its difference from that. So a sparse
    row costs no more than its entries.
    """

    has_number: Float[Tensor, "kinds numbers"]
    knots: Float[Tensor, "numbers bins+1"]
    means: Float[Tensor, "numbers bins"]
    """The mean of each bin. They are taken off, so that the state starts centred."""
    centres: Float[Tensor, " numbers"]
    spreads: Float[Tensor, " numbers"]

    def __init__(self, has_number: Bool[Tensor, "kinds numbers"], bins: int, width: int) -> None:
        """A node has 0 for the numbers that its kind lacks, and they add nothing."""
        super().__init__()
        numbers = has_number.shape[1]
        self.register_buffer("has_number", has_number.float(), persistent=False)
        bound = 1 / math.sqrt(numbers)
        self.slopes = nn.Parameter(torch.empty(numbers, width).uniform_(-bound, bound))
        self.weight = nn.Parameter(torch.zeros(numbers, bins, width))
        self.log_gains = nn.Parameter(torch.zeros(numbers, 1))
        self.register_buffer("knots", torch.empty(numbers, bins + 1))
        self.register_buffer("means", torch.empty(numbers, bins))
        self.register_buffer("centres", torch.empty(numbers))
        self.register_buffer("spreads", torch.empty(numbers))
        self.fit([torch.special.ndtri(torch.linspace(1e-3, 1 - 1e-3, 1000))])
        for buffer in (self.knots, self.means, self.centres, self.spreads):
            buffer[1:] = buffer[0]

    @torch.no_grad()
    def fit(self, samples: Iterable[Float[Tensor, " nodes"]]) -> None:
        """Put each number's knots at its sample's quantiles. Until then they suit standard normal numbers."""
        bins = self.means.shape[1]
        for number, values in enumerate(samples):
            values = values.cpu().sort().values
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
        rows, count = numbers.shape
        numbers = self._bounded(numbers.to(self.knots.dtype), slice(None))
        upper = torch.searchsorted(self.knots, numbers.T.contiguous()).T
        offsets = count * torch.arange(rows + 1, device=numbers.device)
        standard, shares = self._placed(numbers, torch.arange(count, device=numbers.device), upper, offsets)
        return Placed(standard, shares)

    def place_sparse(self, numbers: SparseRows, last: Float[Tensor, "nodes 1"]) -> Placed:
        """`last` is the last number, which every node has."""
        pattern = numbers.pattern
        offsets = pattern.offsets + torch.arange(len(pattern.offsets), device=last.device)
        moved = torch.arange(pattern.num_edges, device=last.device) + pattern.rows
        columns = pattern.columns.new_full((pattern.num_edges + len(last),), pattern.num_columns).index_put_(
            (moved,), pattern.columns
        )
        values = self.knots.new_empty(len(columns)).index_put_((moved,), numbers.values.to(self.knots.dtype))
        values[offsets[1:] - 1] = last.squeeze(1).to(values.dtype)
        values = self._bounded(values, columns)
        chunks = zip(columns.split(_ENTRIES_AT_ONCE), values.split(_ENTRIES_AT_ONCE), strict=True)
        upper = torch.cat(
            [(self.knots.index_select(0, own) < some.unsqueeze(1)).sum(1, dtype=torch.int32) for own, some in chunks]
        )
        standard, shares = self._placed(values, columns, upper, offsets)
        return Placed(SparseRows(Adjacency(offsets, columns, len(self.knots)), standard), shares)

    def forward(
        self,
        placed: Placed,
        kinds: Float[Tensor, "nodes kinds"],
        keys: Tensor,
        noise: Noise | None = None,
        rate: float = 0.0,
    ) -> Float[Tensor, "nodes width"]:
        """Map the numbers to a state. With `noise`, they drop out at `rate`, which makes them 0."""
        gains = (_PACE_OF_GAINS * self.log_gains).exp()
        slopes = gains * self.slopes
        # The bins are never made. Their map is an interpolation between two rows of the weights' running sum.
        weight = _PACE_OF_BINS * gains.unsqueeze(1) * self.weight
        bends_at_zero = (self._bins_at_zero().unsqueeze(2) * weight).sum(1)
        at_knots = nn.functional.pad(weight.cumsum(1), (0, 0, 1, 0)) - bends_at_zero.unsqueeze(1)
        at_zero = self._line_at_zero().unsqueeze(1) * slopes + bends_at_zero - (self.means.unsqueeze(2) * weight).sum(1)
        lines = dropped_linear(placed.standard, keys, slopes, noise, rate)
        bends = sparse_linear(placed.shares, keys, at_knots.flatten(0, 1), noise, rate)
        return torch.addmm(lines + bends, kinds.to(lines.dtype), self.has_number @ at_zero)

    def strengths(self) -> Float[Tensor, " numbers"]:
        """Give the length of each number's weights."""
        squares = self.slopes.square().sum(1) + _PACE_OF_BINS**2 * self.weight.square().sum((1, 2))
        return (_PACE_OF_GAINS * self.log_gains).exp().squeeze(1) * (squares + LEAST_SQUARE).sqrt()

    def _bins_at_zero(self) -> Float[Tensor, "numbers bins"]:
        widths = self.knots.diff()
        return (-self.knots[:, :-1] / widths.where(widths > 0, math.inf)).clamp(0, 1)

    def _bounded(self, values: Tensor, numbers: Tensor | slice) -> Tensor:
        return values.clamp(self.knots[:, 0][numbers], self.knots[:, -1][numbers])

    def _standard(self, values: Tensor, numbers: Tensor | slice) -> Tensor:
        return ((values - self.centres[numbers]) / self.spreads[numbers]).clamp_(-_MOST_SPREADS, _MOST_SPREADS)

    def _line_at_zero(self) -> Float[Tensor, " numbers"]:
        return self._standard(self._bounded(torch.zeros_like(self.centres), slice(None)), slice(None))

    def _placed(self, values: Tensor, numbers: Tensor, below: Tensor, offsets: Tensor) -> tuple[Tensor, SparseRows]:
        """Place values on their lines and between knots. Each is of one of `numbers`, with so many knots `below`."""
        standard = self._standard(values, numbers) - self._line_at_zero()[numbers]
        count, knots = self.knots.shape
        upper = (below.clamp(1, knots - 1) + knots * numbers).flatten().int()
        low = self.knots.flatten().index_select(0, upper - 1)
        width = self.knots.flatten().index_select(0, upper) - low
        share = ((values.flatten() - low) / width.where(width > 0, math.inf)).clamp_(0, 1)
        pattern = Adjacency(2 * offsets, torch.stack([upper - 1, upper], dim=1).flatten(), count * knots)
        return standard, SparseRows(pattern, torch.stack([1 - share, share], dim=1).flatten())
