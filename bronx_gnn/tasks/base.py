"""What a task does. Nothing outside `tasks/` asks which kind of label it has.

A task is a module of this package whose `TASK` is a subclass of `Task`. `data.task` gives the module's name.
"""

import abc
import importlib
import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal, Protocol, get_args

import numpy as np
import pyarrow as pa
import torch
from jaxtyping import Float
from pyro.distributions import TorchDistribution
from torch import Tensor

from bronx_gnn import console
from bronx_gnn.config.schema import Data, Eval, Settings
from bronx_gnn.errors import BadInput
from bronx_gnn.graph.schema import Label, LabelSchema, Schema
from bronx_gnn.graph.split import NONE
from bronx_gnn.tasks.calibration import Calibration, Predictive, Scored, T, Workers

Files = dict[str, pa.Table | bytes]
_COVERAGE_SLACK = 0.1


class LabelCells(Protocol):
    """A column of a table, as `tables.cells` reads it."""

    @property
    def name(self) -> str: ...
    @property
    def values(self) -> pa.Array: ...
    @property
    def text(self) -> pa.Array: ...
    def share_of_numbers(self) -> float: ...
    def numbers(self, cure: str) -> np.ndarray: ...
    def truths(self, *, or_digits: bool = False) -> np.ndarray | None: ...
    def require(self, sound: np.ndarray, problem: str) -> None: ...


class LabelFormat(abc.ABC):
    """How labels are read from users' data, held in a `Graph` and stored in shards."""

    @abc.abstractmethod
    def blanks(self, nodes: int, classes: list[Label]) -> np.ndarray:
        """A `Graph`'s labels for nodes that have none."""

    @abc.abstractmethod
    def read(
        self, cells: LabelCells, like: LabelSchema | None, declared: set[str], notes: list[str]
    ) -> tuple[np.ndarray, list[Label]]:
        """A `Graph`'s labels and classes. With `like`, those of a run, the classes are that run's.

        `declared` has the lower-case names that are classes even if they look like blanks.
        """

    def read_several(
        self, columns: Sequence[LabelCells], like: LabelSchema | None, notes: list[str]
    ) -> tuple[np.ndarray, list[Label]]:
        """Read the labels as `read` does, where `--label` names several columns."""
        raise BadInput("--label names several columns. For a 0 or 1 in each, set data.task=multilabel.")

    def one_for_each_node(self, values: np.ndarray) -> np.ndarray:
        """Reshape an array from Python to a single entry for each node."""
        return values

    def with_blanks(self, values: pa.Array) -> pa.Array:
        """Put null for each value of an array from Python that by convention means no label."""
        return values

    @abc.abstractmethod
    def labelled(self, labels: np.ndarray) -> np.ndarray:
        """Whether each node has a label."""

    def strata(self, labels: np.ndarray) -> np.ndarray:
        """The groups that a seeded split divides each by itself, and `NONE` for a node without a label."""
        return np.where(self.labelled(labels), 0, NONE)

    def moved_strata(self, by_stratum: dict[int, T], positions: Sequence[int]) -> dict[int, T]:
        """Renumber the strata, after the classes have moved to these positions."""
        return by_stratum

    @abc.abstractmethod
    def is_copy(self, cells: LabelCells, labels: np.ndarray) -> bool:
        """Whether a column says the same as the labels, and so must not be a feature."""

    @abc.abstractmethod
    def assortativity(self, first: np.ndarray, second: np.ndarray) -> float | None:
        """How alike pairs of labels are, from 1 for the same to 0 for chance. None if the labels do not vary."""

    @abc.abstractmethod
    def fit(self, train_labels: np.ndarray, classes: list[Label]) -> dict[str, Any]:
        """The fields of the `LabelSchema` that follow from the training labels."""

    @abc.abstractmethod
    def to_arrow(self, labels: np.ndarray, classes: list[Label]) -> pa.Array:
        """Give the labels as shards and predictions have them."""

    @abc.abstractmethod
    def from_arrow(self, column: pa.ChunkedArray, classes: list[Label]) -> np.ndarray:
        """The inverse of `to_arrow`."""

    @abc.abstractmethod
    def describe(self, schema: LabelSchema) -> str:
        """What is predicted, in a few words."""

    @abc.abstractmethod
    def summarise(self, known: np.ndarray, classes: list[Label]) -> str:
        """A line on how the labels are distributed."""

    def remarks_on_split(self, in_a_split: np.ndarray, classes: list[Label]) -> list[str]:
        """What is odd about the labels that the splits hold."""
        return []

    def check_trainable(self, schema: LabelSchema, graph: str) -> None:  # noqa: B027 (most labels need no check)
        """Refuse labels from which nothing can be learned."""


class Task(abc.ABC):
    """The likelihood of one run's labels, with their calibration, metrics and output columns.

    A network's outputs are `[nodes, samples, outputs]`. Methods that take a `Workers` are collective calls.
    """

    format: ClassVar[LabelFormat]
    monitors: ClassVar[Mapping[str, Literal["minimize", "maximize"]]]
    """The metrics that may choose the weights."""
    calibrated_metrics: ClassVar[Sequence[str]] = ("nll",)
    """The metrics that calibration changes, which are therefore also reported without it."""
    has_agreement: ClassVar[bool] = False
    """Whether the dot product of two nodes' `consensus` is the chance that they have the same label."""

    def __init__(self, schema: LabelSchema, settings: Eval) -> None:
        if settings.threshold is not None and schema.positive is None:
            raise BadInput(
                "eval.threshold is for one class against the rest. Leave it out, or train with data.positive."
            )
        self.schema = schema
        self.settings = settings

    @classmethod
    def choose(cls, schema: LabelSchema, settings: Settings) -> LabelSchema:
        """A graph's schema with what a run's settings add to it. Settings that make no sense here are refused."""
        if settings.train.monitor not in cls.monitors:
            raise BadInput(
                f"train.monitor={settings.train.monitor} has no meaning for {cls.format.describe(schema)}. "
                f"Choose from: {', '.join(cls.monitors)}."
            )
        return schema

    def advice(self, settings: Settings) -> list[str]:
        """Lines to print before training."""
        return []

    @property
    @abc.abstractmethod
    def outputs(self) -> int:
        """The numbers that the network gives for a node."""

    @abc.abstractmethod
    def targets(self, column: pa.ChunkedArray) -> Tensor:
        """The shards' labels, as the likelihood takes them."""

    @abc.abstractmethod
    def as_input(self, targets: Tensor) -> Float[Tensor, "nodes outputs"]:
        """Labels as features, for `data.label_input`."""

    def groups(self, targets: Tensor) -> Float[Tensor, "nodes groups"]:
        """Ones for the groups of alike nodes that each belongs to, which are one or more."""
        belongs = self.as_input(targets) > 0 if self.schema.classes else targets.new_zeros(len(targets), 0)
        return torch.column_stack([belongs, belongs.sum(1) == 0]).float()

    @abc.abstractmethod
    def likelihood(self, outputs: Tensor) -> TorchDistribution:
        """Give the distribution of the labels, with the batch shape `[nodes, samples]`."""

    def loss_weights(self, targets: Tensor) -> Tensor | None:
        """What each node weighs in the loss, where they differ."""
        return None

    @abc.abstractmethod
    def summary(self, outputs: Tensor) -> Float[Tensor, "nodes samples numbers"]:
        """What should agree between a node's samples."""

    def consensus(self, summaries: Tensor, temperature: float) -> Float[Tensor, "nodes 1 numbers"]:
        """Give the target that a node's samples are drawn towards. It has no gradient."""
        return summaries.detach().mean(1, keepdim=True)

    @abc.abstractmethod
    def sums(self, outputs: Tensor) -> Predictive:
        """The predictive, summed over the samples."""

    @abc.abstractmethod
    def widened(self, predictive: Predictive, variance: Float[Tensor, " nodes"]) -> Predictive:
        """Give the predictive of outputs that have so much more normal noise, which counts as epistemic."""

    @abc.abstractmethod
    def curvature(self, outputs: Tensor) -> Float[Tensor, "nodes samples"]:
        """Give the Fisher information of a label, as a mean over the directions in which the outputs matter."""

    @abc.abstractmethod
    def blended(self, network: Predictive, trees: Predictive, weight: float) -> Predictive:
        """Mix two predictives on the scale of the outputs, with so much of the trees'. The energy is the network's."""

    @abc.abstractmethod
    def boosting(self, targets: Tensor) -> tuple[dict[str, Any], Float[Tensor, "nodes columns"]]:
        """Give LightGBM's objective, and these labels as columns that are each learned by trees of their own."""

    @property
    def boosted_scores(self) -> int:
        """The trees that one round of boosting grows, each of which adds to a score."""
        return self.outputs

    @abc.abstractmethod
    def from_boosted(self, scores: Float[Tensor, "nodes folds scores"]) -> Tensor:
        """Turn the raw scores of trees, those of each column of `boosting` side by side, into outputs."""

    def from_least_squares(self, fitted: Float[Tensor, "nodes outputs"]) -> Tensor:
        """Turn estimates of what `as_input` gives into outputs, roughly. Calibration does the rest."""
        return 8 * (fitted - 0.5)

    @abc.abstractmethod
    def constant(self) -> Float[Tensor, " outputs"]:
        """The outputs that fit the training labels best where nothing is known of a node."""

    @property
    @abc.abstractmethod
    def headline(self) -> str:
        """The one metric by which models are compared, for these labels."""

    @abc.abstractmethod
    def calibrate(self, choosing: Scored) -> Calibration:
        """The scaling that gives these nodes the least NLL."""

    def skewed_label(self, sample: Scored) -> str | None:
        """Say what shows that these labels are no sample of the nodes, if anything does."""
        return None

    @abc.abstractmethod
    def with_scores(self, calibration: Calibration, kept: Scored) -> Calibration:
        """Add the conformity scores of examples that have chosen nothing."""

    @abc.abstractmethod
    def metrics(self, scored: Scored, calibration: Calibration, workers: Workers) -> dict[str, float]:
        """Measure the predictions, or give nothing if there are no examples."""

    @abc.abstractmethod
    def conformal_metrics(self, scored: Scored, calibration: Calibration, workers: Workers) -> dict[str, float]:
        """The coverage and the size of the sets or intervals."""

    @abc.abstractmethod
    def point_predictions(self, predictive: Predictive, calibration: Calibration) -> Tensor:
        """The best single guess for each node, in the terms of `targets`."""

    @abc.abstractmethod
    def expected(self, predictive: Predictive, calibration: Calibration) -> Float[Tensor, "nodes numbers"]:
        """The calibrated probabilities, or a number's mean in standard deviations of the training labels."""

    @abc.abstractmethod
    def columns(self, predictive: Predictive, calibration: Calibration, ood_score: pa.Array) -> dict[str, pa.Array]:
        """The columns of the predictions, from `prediction` on."""

    @property
    def unit(self) -> float:
        """What 1 in `expected` is in the predictions."""
        return 1.0

    def subject(self, predictive: Predictive, calibration: Calibration) -> tuple[int, str]:
        """Choose which number of `summary` an explanation of one example is of, and say what that is in words."""
        position = self.schema.positive
        if position is None:
            position = int(self.expected(predictive, calibration).argmax())
        return position, f"the probability of {self.schema.classes[position]!r}"

    def with_thresholds(self, calibration: Calibration, validation: Scored) -> Calibration:
        """Add the operating points that `eval.threshold` goes by."""
        return calibration

    def threshold_warning(self, calibration: Calibration) -> str | None:
        return None

    def coverage_warning(self, scored: Scored, calibration: Calibration, workers: Workers) -> str | None:
        """Say where the sets or intervals hold the label far less often than they should."""
        count = int(workers.sum(torch.tensor([len(scored.keys)])))
        wanted = self.settings.coverage
        covered = self.conformal_metrics(scored, calibration, workers).get("coverage", 1.0)
        if covered >= wanted - _COVERAGE_SLACK - 3 * math.sqrt(wanted * (1 - wanted) / max(1, count)):
            return None
        return (
            f"the sets or intervals cover {covered:.2f} of the test examples, and not {wanted:g}. Those differ from "
            "the validation examples: see report/groups.csv, and `bronx eval --recalibrate`."
        )

    def metadata(self) -> dict[str, str]:
        """What a file of predictions needs to be understood."""
        return {}

    @abc.abstractmethod
    def report(self, scored: Scored, calibration: Calibration, split: str, workers: Workers) -> Files:
        """Give the tables and pictures for `report/`, by the names of their files."""

    def conformal_warning(self, calibration: Calibration) -> str | None:
        """What is wrong with sets that rest on too few nodes."""
        coverage = self.settings.coverage
        if math.isfinite(calibration.threshold(coverage)):
            return None
        nodes = console.count(len(calibration.scores), "node")
        return f"conformal sets rest on {nodes}, too few for {coverage:g} coverage, so they exclude nothing."


def task_class(name: str) -> type[Task]:
    # The name may come from a file, so it is held to this package's own modules.
    if name not in get_args(Data.model_fields["task"].annotation):
        raise BadInput(f'This release has no task "{name}". Upgrade bronx-gnn.')
    return importlib.import_module(f"{__package__}.{name}").TASK


def task_for(schema: Schema, settings: Settings) -> Task:
    return task_class(schema.labels.task)(schema.labels, settings.eval)


def format_of(schema: Schema) -> LabelFormat:
    return task_class(schema.labels.task).format
