"""The diffusion `dX/dt = (P − I) X + source · X0`, by either solver."""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from bronx_gnn.diffusion.series import coefficients
from bronx_gnn.graph.adjacency import Adjacency
from bronx_gnn.graph.halo import Halo
from bronx_gnn.kernels.backends import Backend


@dataclass(frozen=True)
class Diffusion:
    backend: Backend
    time: float
    source: float = 0.0
    tolerance: float = 1e-4
    solver: str = "series"
    state_type: torch.dtype | None = None

    def __call__(
        self,
        adjacency: Adjacency,
        weights: Float[Tensor, "edges lanes"],
        x: Float[Tensor, "rows lanes channels"],
        halo: Halo | None = None,
    ) -> Float[Tensor, "rows lanes channels"]:
        if self.solver == "dopri5" and halo is not None:
            # Workers that chose their own steps would ask each other for rows at different times.
            raise ValueError("dopri5 cannot span workers.")
        if self.solver == "dopri5" and self.time > 0 and x.numel():
            return self._dopri5(adjacency, weights, x)
        terms = coefficients(self.time, self.source, self.tolerance)
        return self.backend.series(adjacency, weights, x, terms, halo, state_type=self.state_type)

    def _dopri5(self, adjacency: Adjacency, weights: Tensor, x: Tensor) -> Tensor:
        from torchdiffeq import odeint

        def slope(_: Tensor, state: Tensor) -> Tensor:
            return self.backend.series(adjacency, weights, state, (-1.0, 1.0)) + self.source * x

        # The tolerance means what it does for the series, a share of max|x| in every entry, but of each step.
        allowed = self.tolerance * (float(x.detach().abs().max()) or 1.0)
        # Left to itself, the solver works out its first step from the state, and autograd follows that too.
        options = {"norm": lambda error: error.abs().max(), "first_step": min(self.time, 0.25)}
        times = torch.tensor([0.0, self.time], dtype=torch.float64, device=x.device)
        return odeint(slope, x, times, method="dopri5", rtol=0.0, atol=allowed, options=options)[-1]
