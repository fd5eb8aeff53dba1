"""A prior of your own: an edge is believed to be weak, unless its source is near one of a few learned prototypes.

In this folder: bronx run --set model.kind=custom_prior:PrototypeBronx
"""

import torch
from torch import nn

import bronx_gnn


class PrototypePrior(nn.Module):
    def __init__(self, width: int, heads: int, prototypes: int = 4) -> None:
        super().__init__()
        self.prototypes = nn.Parameter(torch.randn(heads, prototypes, width))

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """From `[nodes, width]` to the mean and the relative log scale of the logits, each `[nodes, heads]`."""
        likeness = torch.einsum("nw,hpw->nhp", x, nn.functional.normalize(self.prototypes, dim=-1))
        mean = likeness.logsumexp(-1) - 3
        return mean, torch.zeros_like(mean)


class PrototypeBronx(bronx_gnn.Bronx):
    def __init__(self, features: int, classes: int, settings: dict | None = None) -> None:
        super().__init__(features, classes, settings)
        self.prior = PrototypePrior(self.width, self.heads)


if __name__ == "__main__":
    run = bronx_gnn.fit("generated", settings={"model.kind": "custom_prior:PrototypeBronx", "train.epochs": 100})
    print(f"test accuracy {run.metrics['test/accuracy']:.2f}")
