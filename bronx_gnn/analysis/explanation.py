"""What has moved one node's prediction: each edge and each column is taken out, under every sample of the posterior.

The samples stay the same meanwhile, since noise is addressed, so a difference is that of the edge or the column alone.
"""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from bronx_gnn.eval.predictor import Predictor
from bronx_gnn.graph.adjacency import Adjacency
from bronx_gnn.graph.local import Edges, LocalGraph, Nodes, SparseRows
from bronx_gnn.graph.schema import Schema
from bronx_gnn.model.folds import folds_of
from bronx_gnn.partition.read.deletion import EdgeDeleter
from bronx_gnn.tasks.calibration import Calibration, Predictive

MOST_EDGES = 40
MOST_COLUMNS = 60


class Effect(NamedTuple):
    """The prediction less what it would be without something."""

    mean: float
    spread: float


class ColumnEffect(NamedTuple):
    name: str
    everywhere: Effect
    own: Effect
    """The effect of the node's own value alone."""


@dataclass(frozen=True)
class Explanation:
    predictor: Predictor
    graph: LocalGraph
    """The node's neighbourhood."""
    deleter: EdgeDeleter
    row: int
    output: int
    """Which of the task's summaries is explained, such as the probability of which class."""

    def edges(self) -> dict[int, Effect]:
        """Give the edges' effects by their positions, the largest first. An edge goes together with its way back."""
        effects: dict[int, Effect] = {}
        is_tried = torch.zeros(self.graph.edges.adjacency.num_edges, dtype=torch.bool)
        for edge in self._promising_edges().tolist():
            if len(effects) == MOST_EDGES:
                break
            if not is_tried[edge]:
                gone, changed = self._deleting(edge)
                is_tried |= gone
                effects[edge] = self._effect(changed)
        return dict(sorted(effects.items(), key=lambda item: -abs(item[1].mean)))

    def _deleting(self, edge: int) -> tuple[Bool[Tensor, " edges"], LocalGraph]:
        """Give the edges that go with this one, and the graph as it would have been read without their rows."""
        nodes = self.graph.nodes
        adjacency = self.graph.edges.adjacency
        relations = self.graph.edges.data.relations
        relation = None if relations is None else int(relations[edge]) - 1
        ways = [(int(adjacency.columns[edge]), int(adjacency.rows[edge]), relation)]
        schema = self.predictor.schema
        back = schema.ways_back[relation or 0]
        if back is not None and not (self.predictor.settings.tables.directed or schema.times):
            ways.append((ways[0][1], ways[0][0], None if relation is None else back))
        gone = torch.zeros(adjacency.num_edges, dtype=torch.bool)
        order = torch.arange(len(nodes))
        ends: list[Nodes] = []
        for source, destination, relation in ways:
            is_it = (adjacency.columns == source) & (adjacency.rows == destination)
            gone |= is_it if relations is None or relation is None else is_it & (relations == relation + 1)
            order[destination] = len(nodes) + len(ends)
            end = nodes[destination : destination + 1]
            ends.append(self.deleter.without_edge(end, int(nodes.ids[source]), relation))
        return gone, _without_edges(replace(self.graph, nodes=Nodes.joined([nodes, *ends])[order]), gone)

    def columns(self) -> list[ColumnEffect]:
        """Give the columns' effects, the largest first. One is taken out by making its features 0, an amount's mean."""
        features = self.graph.nodes.features
        if features is None:
            return []
        is_own = torch.arange(len(self.graph.nodes)) == self.row
        effects = []
        for name, places in self._promising_columns(features).items():
            everywhere = self._effect(_without_features(self.graph, places, torch.ones_like(is_own)))
            own = self._effect(_without_features(self.graph, places, is_own))
            effects.append(ColumnEffect(name, everywhere, own))
        return sorted(effects, key=lambda each: -abs(each.everywhere.mean))

    def _promising_edges(self) -> Tensor:
        """Choose edges by the prediction's slope in their weights. The node's own lead: a sole edge has none."""
        edges = self.graph.edges
        adjacency = edges.adjacency
        gates = torch.ones(adjacency.num_edges, requires_grad=True)
        with torch.enable_grad():
            weights = gates if edges.data.weights is None else gates * edges.data.weights
            gated = replace(self.graph, edges=replace(edges, data=replace(edges.data, weights=weights)))
            values = self.predictor.task.summary(self._outputs(gated)[0])[:, self.output]
            [slopes] = torch.autograd.grad(values.sum(), gates)
        between = (adjacency.columns != adjacency.rows).nonzero().squeeze(1)
        ranked = between[slopes[between].abs().argsort(descending=True, stable=True)]
        own = ranked[adjacency.rows[ranked] == self.row]
        if edges.data.attributes is None:
            return torch.cat([own[: MOST_EDGES // 2], ranked])
        # An odd amount works through the node's summaries, which no slope shows.
        oddest = own[edges.data.attributes[own].abs().amax(1).argsort(descending=True, stable=True)]
        return torch.cat([own[: MOST_EDGES // 2], oddest[: MOST_EDGES // 4], ranked])

    def _promising_columns(self, features: Tensor | SparseRows) -> dict[str, Tensor]:
        """Choose columns, with their features. Of too many, take those largest in the node and its neighbours."""
        adjacency = self.graph.edges.adjacency
        near = adjacency.columns[adjacency.offsets[self.row] : adjacency.offsets[self.row + 1]].long()
        columns = _features_by_column(self.predictor.schema)
        rows = features.index_select(0, near)
        if isinstance(rows, SparseRows):
            rows = rows.dense_columns(torch.arange(rows.pattern.num_columns))
        sizes = rows[0].abs() + rows.abs().mean(0)
        ranked = sorted(columns, key=lambda name: -float(sizes[columns[name]].sum()))
        return {name: torch.tensor(columns[name]) for name in ranked[:MOST_COLUMNS]}

    @torch.no_grad()
    def _effect(self, changed: LocalGraph) -> Effect:
        differences = self._unchanged - self._predictions(changed)
        return Effect(float(differences[0]), float(differences[1:].std(correction=0)))

    @cached_property
    def _unchanged(self) -> Float[Tensor, " 1+samples"]:
        return self._predictions(self.graph)

    def _predictions(self, graph: LocalGraph) -> Float[Tensor, " 1+samples"]:
        """The number that `predict` gives, and then what each sample alone would."""
        task = self.predictor.task
        outputs, variances = self._outputs(graph)
        each = (*task.sums(outputs.unsqueeze(1)), variances)
        *fields, variance = (torch.cat([values.mean(0, keepdim=True), values]) for values in each)
        alone = task.widened(Predictive(*fields), variance)
        repeated = replace(graph, examples=graph.examples[torch.zeros(len(variance), dtype=torch.int64)])
        predictive = self.predictor.completed(alone, repeated, None)
        return task.unit * task.expected(predictive, self.predictor.calibration or Calibration())[:, self.output]

    def _outputs(self, graph: LocalGraph) -> tuple[Float[Tensor, "samples outputs"], Float[Tensor, " samples"]]:
        """Give the network's outputs, and their variance under the last layer's posterior."""
        predictor = self.predictor
        fold = next(iter(folds_of(graph.nodes[self.row : self.row + 1])), None)
        outputs = []
        variances = []
        for member, context in predictor.passes(graph, None, fold):
            found = member.run(context)
            outputs.append(found.logits[self.row])
            if predictor.doubt is not None and found.state is not None:
                variances.append(predictor.variance(member, found.state[self.row].unsqueeze(1)))
        return torch.cat(outputs), torch.cat(variances or [torch.zeros(len(each)) for each in outputs])


def _features_by_column(schema: Schema) -> dict[str, list[int]]:
    columns = defaultdict(list)
    for position, (group, column, place) in enumerate(schema.features.names if schema.features else ()):
        if group is None:
            continue
        matrix = schema.groups[group].matrix
        if column is None:
            assert matrix is not None
            column = matrix.names[int(place or 0)] if matrix.names else f"features[{place}]"
        columns[schema.title_of(group) + column].append(position)
    return columns


def _without_edges(graph: LocalGraph, gone: Bool[Tensor, " edges"]) -> LocalGraph:
    edges = graph.edges
    kept = ~gone
    offsets = torch.nn.functional.pad(kept.cumsum(0), (1, 0))[edges.adjacency.offsets]
    adjacency = Adjacency(offsets, edges.adjacency.columns[kept], edges.adjacency.num_columns)
    left = Edges(adjacency, edges.keys[kept], edges.data[kept])
    return replace(graph, edges=left, num_owned_edges=adjacency.num_edges)


def _without_features(graph: LocalGraph, places: Tensor, rows: Bool[Tensor, " nodes"]) -> LocalGraph:
    features = graph.nodes.features
    if isinstance(features, SparseRows):
        gone = torch.isin(features.pattern.columns, places) & rows[features.pattern.rows]
        features = SparseRows(features.pattern, features.values.masked_fill(gone, 0))
    elif features is not None:
        features = features.index_fill(1, places, 0).where(rows.unsqueeze(1), features)
    return replace(graph, nodes=replace(graph.nodes, features=features))
