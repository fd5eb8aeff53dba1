"""Encoding the features after their hops, between two batch norms, as GRAND does (Feng et al. 2020)."""

from collections.abc import Iterable
from typing import cast

from jaxtyping import Float
from torch import Tensor, nn

from bronx_gnn.config.schema import Settings
from bronx_gnn.model.batch_norm import BatchNorm, batch_norm_for
from bronx_gnn.model.context import ForwardContext
from bronx_gnn.model.encoder import Encoder


class LateEncoding(nn.ModuleList):
    """Standardises features that have diffused, drops some, and maps them to a hidden layer that is standardised too.

    Hops average away dropout that comes before them. After them it keeps its strength, which matters with few labels.
    """

    def __init__(self, inputs: int, settings: Settings) -> None:
        norm = batch_norm_for(settings)
        super().__init__([norm(inputs), norm(settings.model.width)])

    def forward(
        self, encoder: Encoder, diffused: Float[Tensor, "nodes samples inputs"], bias: Tensor, context: ForwardContext
    ) -> Float[Tensor, "nodes samples width"]:
        assert encoder.weight is not None
        of_inputs, of_hidden = cast(Iterable[BatchNorm], self)
        if not context.training:
            return of_hidden((of_inputs(diffused) @ encoder.weight + bias).relu())
        inputs = of_inputs.fit_and_apply(diffused, context)
        keys = context.graph.nodes.keys
        mask = context.noise.dropout("input_dropout", keys, inputs.shape[1:].numel(), encoder.dropout)
        return of_hidden.fit_and_apply(((inputs * mask.view(inputs.shape)) @ encoder.weight + bias).relu(), context)
