"""What an edge's relation and attributes add to its logit, in the posterior and in the prior."""

import torch
from jaxtyping import Float
from torch import Tensor, nn

from bronx_gnn.graph.local import Edges
from bronx_gnn.graph.schema import Schema
from bronx_gnn.kernels.reference import EdgeOffsets
from bronx_gnn.kernels.sparse import sparse_linear

_LEANING = 5.0
"""How much lower a head's logits start in the relations that it does not lean to."""


class RelationTerms(nn.Module):
    """A term for each relation and head, which the prior has too, and a linear map of the attributes for each.

    So a relation's usual weight costs no KL, and what sets one of its edges apart does.
    """

    def __init__(self, schema: Schema, heads: int) -> None:
        super().__init__()
        self.typical = nn.Parameter(_leanings(schema, heads))
        self.weight = nn.Parameter(torch.zeros(len(self.typical) * schema.edge_width, heads))

    def forward(self, edges: Edges, heads: range, samples: int) -> EdgeOffsets:
        if edges.data.relations is None:
            raise ValueError("This network was trained on edges with relations, and needs them. Use Run.predict.")
        # A product, since the backward pass of indexing would sum each relation's edges on one thread of a GPU.
        typical, own = (
            sparse_linear(rows, edges.keys, weight[:, heads.start : heads.stop], None, 0.0)
            for rows, weight in ((edges.data.relation_flags, self.typical), (edges.data.by_relation, self.weight))
        )
        return EdgeOffsets((typical + own).repeat(1, samples), typical.repeat(1, samples))


def _leanings(schema: Schema, heads: int) -> Float[Tensor, "1+relations heads"]:
    """A kind's relations are dealt out to the heads, so that its messages start apart. Row 0 is the self-loops'."""
    leanings = torch.zeros(1 + len(schema.relations), heads)
    for kind in schema.kind_names:
        rows = [1 + at for at, relation in enumerate(schema.relations) if relation.destination_kind == kind]
        turns = min(heads, len(rows))
        for rank, row in enumerate(rows):
            leanings[row] = -_LEANING * (torch.arange(heads) % turns != rank % turns)
    return leanings
