"""Growing boosted trees on a sample of the examples, and finding how much they should count beside the network.

The sample is drawn by key and every worker holds all of it, so the trees are the same on any workers.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool
from torch import Tensor

from bronx_gnn import console
from bronx_gnn.config.defaults import BASELINES
from bronx_gnn.config.schema import Settings
from bronx_gnn.distributed.world import World
from bronx_gnn.eval.by_key import sample_of, share_by_key
from bronx_gnn.eval.forest import Forest, Table, TreeInputs, commonest
from bronx_gnn.graph import on_disk
from bronx_gnn.graph.halo import Halo
from bronx_gnn.graph.local import Examples, LocalGraph, Nodes, SparseRows
from bronx_gnn.graph.schema import Schema
from bronx_gnn.model.base import Model
from bronx_gnn.tasks.base import Task
from bronx_gnn.tasks.calibration import Predictive, Scored, concatenated, validation_roles

FOLDS = 5
_FEWEST_LABELS = 100
_MOST_SCORES = 200
_NODES_TO_SURVEY = 5000
_MOST_EXAMPLES = 200_000
_EXAMPLES_AT_THE_USUAL_RATE = 50_000
_HIGHEST_RATE = 0.3
_MOST_WALKS = 7.5e8
"""The most walks of an example down a tree, to predict the whole graph."""
_FEWEST_ROUNDS = 50
_WEIGHTS = np.linspace(0, 1, 11)
_LEAST_WEIGHT = 0.15
_LEAST_EVIDENCE = 2.0
"""In nats, by which a blend must beat the constant. Less is luck."""
_LONGEST_STEP = 4.0
"""In logits. An offset may start an example so far from its label that Newton's step has no curvature to go by."""
_OPTIONS = {
    "num_leaves": 8,
    "max_bin": 63,
    "feature_fraction": 0.3,
    "lambda_l2": 5.0,
    "deterministic": True,
    "force_col_wise": True,
    "verbose": -1,
}


class _Effort(NamedTuple):
    work: float
    """The most entries of the table, times the trees of a round."""
    features: int
    trees: int
    rate: float
    patience: int

    def hastened(self, examples: int, most_trees: float) -> "_Effort":
        """Grow fewer trees at a higher rate, where there are many examples to learn from or to predict."""
        rate = self.rate * max(1, examples / _EXAMPLES_AT_THE_USUAL_RATE, self.trees / most_trees)
        rate = min(rate, _HIGHEST_RATE)
        return self._replace(rate=rate, trees=math.ceil(min(most_trees, self.trees * self.rate / rate)))


_THOROUGH = _Effort(work=2e7, features=2048, trees=2000, rate=0.06, patience=25)
_QUICK = _Effort(work=5e6, features=512, trees=300, rate=0.3, patience=5)
"""For trees that only stand on the scoreboard."""


class _Weighed(NamedTuple):
    weight: float
    is_worth_having: bool


class _Sample(NamedTuple):
    nodes: Nodes
    means: Tensor
    examples: Examples
    network: Predictive


@dataclass(frozen=True)
class TreeGrower:
    """Grows trees for one graph, and keeps them. Its methods and properties are collective calls."""

    network: Model
    schema: Schema
    settings: Settings
    task: Task
    graph: LocalGraph
    halo: Halo | None
    world: World
    alone: Predictive
    """The network's predictions."""
    seen_in_training: int
    """Nodes from this index on are of later times, and must have no say in what the trees are told."""

    @cached_property
    def is_possible(self) -> bool:
        has_inputs = self.graph.nodes.features is not None and not self.graph.examples.are_pairs
        is_bounded = self._may_help or self._has_few_scores
        return has_inputs and is_bounded and self._labels >= 2 * FOLDS and len(self._inputs.own) > 0

    @cached_property
    def with_neighbours(self) -> Forest:
        """The first fold of the trees that see the graph."""
        return self._grown(Forest(self._inputs), 1)

    @cached_property
    def without_edges(self) -> Forest | None:
        """The first fold of trees on the features that owe nothing to edges, if there are any."""
        assert self.schema.features is not None
        plain = self.schema.features.without_summaries()
        inputs = TreeInputs(self._inputs.own[self._inputs.own < plain.width])
        return self._grown(Forest(inputs), 1) if plain.groups and len(inputs.own) else None

    def member(self) -> Forest | None:
        """Give the trees that join the network, if any. The first fold shows whether the rest are worth growing."""
        if not (self._may_help and self.is_possible):
            return None
        if self.world.leads:
            console.say("Growing boosted trees")
        is_asked = self.settings.model.trees is True
        if not (is_asked or self._weighed(self.with_neighbours).is_worth_having):
            return None
        forest = self._grown(self.with_neighbours, FOLDS)
        weighed = self._weighed(forest)
        return replace(forest, weight=weighed.weight) if is_asked or weighed.is_worth_having else None

    def predict(self, forest: Forest, among: Bool[Tensor, " examples"]) -> Predictive:
        """Predict some of this worker's examples by the trees alone."""
        nodes = self.graph.nodes[self.graph.examples[among].rows].to(torch.device("cpu"))
        table = forest.inputs.table(nodes, on_disk.take(self.means_for(forest), among.cpu()))
        return forest.predict(self.task, table)

    def means_for(self, forest: Forest) -> Tensor:
        """Give the neighbours' means that these trees take, which are at hand if they were grown here."""
        is_ours = self.is_possible and forest.inputs is self._inputs
        return self._means if is_ours else forest.inputs.means(self.network, self.graph, self.halo)

    @cached_property
    def _labels(self) -> int:
        return self.world.count(self.graph.examples.trains)

    @cached_property
    def _may_help(self) -> bool:
        """Whether trees are to be tried as a member. On words alone they have not been seen to earn a weight.

        A training link is left out of its own ends' degrees. Trees that can tell the nodes apart learn that gap,
        and would find the training links even in a random graph.
        """
        model = self.settings.model
        if model.trees != "auto":
            return model.trees
        has_numbers = self.schema.features is not None and not self.schema.features.is_bag_of_words
        is_affordable = self._has_few_scores and self._affordable_trees >= _FEWEST_ROUNDS * self.task.boosted_scores
        is_learnable = self._labels >= _FEWEST_LABELS and is_affordable
        return has_numbers and is_learnable and not self.schema.links and model.kind not in BASELINES

    @cached_property
    def _affordable_trees(self) -> float:
        """The most trees in each fold."""
        return _MOST_WALKS / (FOLDS * max(1, self.world.count(torch.ones_like(self.graph.examples.trains))))

    @property
    def _has_few_scores(self) -> bool:
        return self.task.boosted_scores <= _MOST_SCORES

    @property
    def _effort(self) -> _Effort:
        return _THOROUGH if self._may_help else _QUICK

    @cached_property
    def _surveyed(self) -> Nodes:
        examples = self.graph.examples
        chosen = share_by_key("boosting", examples.keys, examples.trains, _NODES_TO_SURVEY, self.world)
        return sample_of(examples.rows[chosen], self.graph, self.world)

    @cached_property
    def _inputs(self) -> TreeInputs:
        inputs = TreeInputs(commonest(self._surveyed, self._effort.features))
        if self.schema.links:  # A link is a node without edges.
            return inputs
        nodes = self.graph.nodes
        chosen = share_by_key("boosting", nodes.keys, nodes.ids < self.seen_in_training, _NODES_TO_SURVEY, self.world)
        return inputs.with_neighbours(sample_of(chosen.nonzero().squeeze(1), self.graph, self.world))

    @cached_property
    def _means(self) -> Tensor:
        return self._inputs.means(self.network, self.graph, self.halo)

    @property
    def _most_examples(self) -> float:
        features = self._surveyed.features
        own = len(features.values) / len(features) if isinstance(features, SparseRows) else len(self._inputs.own)
        entries = own + self._inputs.hops * len(self._inputs.averaged)
        return min(_MOST_EXAMPLES, self._effort.work / (entries * self.task.boosted_scores))

    @cached_property
    def _training(self) -> _Sample:
        return self._sample(self.graph.examples.trains, self._most_examples)

    @cached_property
    def _validation(self) -> _Sample:
        """The examples that stop the boosting and settle the weight."""
        choosing, _ = validation_roles(self.graph.examples, self.settings.eval.conformal_share)
        return self._sample(choosing, self._most_examples / 2)

    def _sample(self, among: Tensor, most: float) -> _Sample:
        chosen = share_by_key("boosting", self.graph.examples.keys, among, most, self.world)
        own = self.graph.examples[chosen]
        examples = Examples.joined(self.world.gather(own.to(torch.device("cpu"))))
        order = torch.from_numpy(np.lexsort((examples.ids, examples.keys)))
        local = [on_disk.take(self._means, chosen.cpu()), *self.alone.take(chosen)]
        gathered = concatenated([on_disk.loaded(each) for each in local], self.world)
        means, *predictive = (each[order] for each in gathered)
        nodes = sample_of(own.rows, self.graph, self.world)
        return _Sample(nodes[order], means, examples[order], Predictive(*predictive))

    def _grown(self, forest: Forest, folds: int) -> Forest:
        """Add folds until there are so many. The workers share them out."""
        training, validation = self._training, self._validation
        table = forest.inputs.table(
            Nodes.joined([training.nodes, validation.nodes]), torch.cat([training.means, validation.means])
        )
        examples = Examples.joined([training.examples, validation.examples])
        wanted = range(len(forest.folds), folds)
        without = training.examples.keys.unique(return_inverse=True)[1] % FOLDS  # The folds take turns.
        own = wanted[self.world.rank :: self.world.size]
        effort = self._effort.hastened(len(training.examples), self._affordable_trees)
        padding = (0, len(validation.examples))
        local = {fold: self._fold(table, examples, np.pad(without != fold, padding), fold, effort) for fold in own}
        grown = {fold: texts for theirs in self.world.gather(local) for fold, texts in theirs.items()}
        return replace(forest, folds=(*forest.folds, *(grown[fold] for fold in wanted)))

    def _fold(self, table: Table, examples: Examples, learns: np.ndarray, fold: int, effort: _Effort) -> list[str]:
        """Boost on the marked examples, until the rest of the table stops gaining."""
        import lightgbm

        stops = ~learns
        objective, columns = self.task.boosting(examples.labels)
        options = _OPTIONS | objective | {"learning_rate": effort.rate, "num_threads": torch.get_num_threads()}
        options["min_data_in_leaf"] = int(np.clip(learns.sum() // 20, 2, 20))
        options["seed"] = (FOLDS * self.settings.seed + fold) % 2**31
        offsets = examples.offsets[:, -1].double().numpy() if examples.offsets.shape[1] else None
        if offsets is not None:
            options["max_delta_step"] = _LONGEST_STEP
        learning = lightgbm.Dataset(
            table[learns], init_score=None if offsets is None else offsets[learns], params=options
        )
        stopping = learning.create_valid(table[stops], init_score=None if offsets is None else offsets[stops])
        rounds = math.ceil(effort.trees / self.task.boosted_scores)
        texts = []
        for labels in columns.T.numpy():
            learning.set_label(labels[learns])
            stopping.set_label(labels[stops])
            early = lightgbm.early_stopping(effort.patience, verbose=False)
            texts.append(lightgbm.train(options, learning, rounds, [stopping], callbacks=[early]).model_to_string())
        return texts

    def _weighed(self, forest: Forest) -> _Weighed:
        """Find the trees' weight on the validation examples.

        It is the mean of its posterior under a flat prior. A few examples leave that near a half, and so cannot
        rule the trees out by luck, as asking for a gain in their NLL would.
        """
        task = self.task
        nodes, means, examples, network = self._validation
        if not len(examples):
            return _Weighed(0.5, False)

        def nll(predictive: Predictive) -> float:
            scored = Scored(predictive, examples.labels, examples.keys)
            return task.metrics(scored, task.calibrate(scored), World())["nll"]

        trees = forest.predict(task, forest.inputs.table(nodes, means))
        nlls = np.array([nll(task.blended(network, trees, float(weight))) for weight in _WEIGHTS])
        weight = float(np.average(_WEIGHTS, weights=np.exp(len(examples) * (nlls.min() - nlls))))
        of_constant = nll(task.sums(task.constant().expand(len(examples), 1, -1)))
        has_learned = len(examples) * (of_constant - nlls.min()) >= _LEAST_EVIDENCE
        return _Weighed(weight, bool(has_learned) and weight >= _LEAST_WEIGHT)
