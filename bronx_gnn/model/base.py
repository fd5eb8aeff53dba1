"""What every kind of model has: an encoder, a backend, and one pass from a graph to outputs."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor, nn

from bronx_gnn.config import resolve
from bronx_gnn.diffusion.backends import Backend, choose_backend
from bronx_gnn.diffusion.halo import HaloExchange
from bronx_gnn.diffusion.noise import Noise
from bronx_gnn.graph.local import LocalGraph
from bronx_gnn.model.encoder import Encoder
from bronx_gnn.model.inputs import edges_from_tensors, nodes_from_tensors


class Output(NamedTuple):
    logits: Float[Tensor, "nodes samples classes"]
    kl: Float[Tensor, ""]
    """Of the posterior from its prior, summed."""


@dataclass(frozen=True)
class Pass:
    graph: LocalGraph
    halo: HaloExchange | None
    noise: Noise
    samples: int
    training: bool
    share: float = 1.0
    """The owned nodes over those of the whole graph. A KL of weights is shared out by it, to count once."""

    @property
    def dropout(self) -> Noise | None:
        return self.noise if self.training else None


class Model(nn.Module):
    stochastic: ClassVar[bool] = False
    """Whether samples differ once training is over."""

    def __init__(self, features: int, classes: int, settings: Mapping[str, Any] | None = None) -> None:
        super().__init__()
        everything = resolve.build(settings or {})
        self.settings, self.diffusion = (model := everything.model), everything.diffusion
        self.backend_name: str = everything.diffusion.backend
        self.width, self.heads, self.channels = model.width, model.heads, model.width // model.heads
        label_share = 0.0 if everything.data.label_input == "auto" else everything.data.label_input
        self.encoder = Encoder(features, classes, model.width, model.input_dropout, label_share)

    def run(self, step: Pass) -> Output:
        """Logits for every node of the graph, and the KL of what it owns."""
        raise NotImplementedError

    def forward(self, x: Tensor, edge_index: Tensor, edge_weight: Tensor | None = None, samples: int = 4) -> Output:
        """Each call draws fresh samples, from torch's generator. Dropout is on in training mode.

        Args:
            x: `[nodes, features]`, dense or sparse.
            edge_index: `[2, edges]`, sources and then destinations. Every node is given one self-loop.
            edge_weight: `[edges]`, positive.
            samples: How many samples of the edge weights to diffuse over.
        """
        nodes, edges = nodes_from_tensors(x), edges_from_tensors(edge_index, edge_weight, x.shape[0])
        graph, noise = LocalGraph(nodes, edges, len(nodes), len(edges.keys)), Noise(int(torch.randint(2**62, ())), 0)
        return self.run(Pass(graph, None, noise, samples, self.training))

    @property
    def device(self) -> torch.device:
        return self.encoder.bias.device

    @property
    def backend(self) -> Backend:
        return choose_backend(self.backend_name, self.device)

    def edge_parameters(self) -> Iterator[nn.Parameter]:
        """They have a learning rate of their own, and no weight decay."""
        return iter(())

    def drop_nodes(
        self, state: Float[Tensor, "nodes samples_or_1 ..."], ids: Tensor, samples: int, noise: Noise | None
    ) -> Tensor:
        if noise is None or not (rate := self.settings.node_dropout):
            return state
        return state * noise.dropout("node_dropout", ids, samples, rate).view(
            len(ids), samples, *[1] * (state.ndim - 2)
        )

    def drop_units(self, hidden: Float[Tensor, "nodes samples width"], ids: Tensor, noise: Noise | None) -> Tensor:
        if noise is None or not (rate := self.settings.output_dropout):
            return hidden
        return hidden * noise.dropout("output_dropout", ids, hidden.shape[1] * hidden.shape[2], rate).view(hidden.shape)
