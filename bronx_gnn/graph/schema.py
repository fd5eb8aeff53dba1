"""How a graph's values are read: its columns, their scales, its relations and its labels.

Shards hold raw values, and the schema that was fitted to them. A run takes that schema as its own and reads every
later graph by it, so nothing about a graph that is scored changes what a value means.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Self

from pydantic import BaseModel, Field

from bronx_gnn.graph.features import Column, DecimalMark, FeatureSchema, Group, Scaling, TypedFeatures

Label = bool | int | str

_MANY_LABELS_FOR_A_CLASS = 100


class NodeKind(BaseModel, frozen=True):
    name: str = "node"
    id_column: str | None = None
    features: FeatureSchema | None = None
    summaries: FeatureSchema | None = None
    """In a typed graph, the count of its edges in each relation, and the mean and the maximum of their attributes."""
    has_labels: bool = True
    has_whole_ids: bool = False
    """Whether its ids are whole numbers. Beside another kind's text ids, they are stored as text."""


class Attribute(BaseModel, frozen=True):
    """A column of the edge tables. A number `x` reaches the model as `(asinh(x / unit) − mean) / spread`."""

    name: str
    categories: list[str] | None = None
    """The commonest ones, if it is no number. Each becomes a share of the rows that an edge stands for."""
    decimal: DecimalMark | None = None
    unit: float = 1.0
    mean: float = 0.0
    spread: float = 1.0

    @property
    def names(self) -> list[str]:
        """Of the numbers that it is stored as."""
        return [self.name] if self.categories is None else [f"{self.name}={each}" for each in self.categories]


class Relation(BaseModel, frozen=True):
    name: str = "edge"
    source_kind: str = "node"
    destination_kind: str = "node"
    is_reversed: bool = False
    """Whether it is the way back along the user's edges, from their destination to their source."""
    end_columns: list[str] = []
    """The columns of the edge table that name the source and the destination."""
    weight: Column | None = None
    """The column of the edges' own weights. They are divided by its `scaling.scale`, which is their mean."""

    @property
    def title(self) -> str:
        return f"{self.name} (reversed)" if self.is_reversed else self.name

    @property
    def key(self) -> tuple[str, str, str, bool]:
        return self.name, self.source_kind, self.destination_kind, self.is_reversed

    @property
    def spelt(self) -> str:
        """As `--edges` and a request name it."""
        return f"{self.source_kind}:{self.name}:{self.destination_kind}"

    @property
    def way_back(self) -> Self:
        ends = {"source_kind": self.destination_kind, "destination_kind": self.source_kind}
        return self.model_copy(update={**ends, "is_reversed": not self.is_reversed})

    @property
    def mean_weight(self) -> float | None:
        return self.weight.scaling.scale[0] if self.weight and self.weight.scaling.scale else None

    def with_mean_weight(self, mean: float) -> Self:
        column = self.weight or Column(name="weight", kind="numeric")
        scaling = Scaling(shift=[0.0], scale=[mean])
        return self.model_copy(update={"weight": column.model_copy(update={"scaling": scaling})})


def summary_title(relation: Relation, name: str) -> str:
    """The name of the column that has one summary of a node's edges."""
    return f"{relation.title} from {relation.source_kind}: {name}"


class Target(BaseModel, frozen=True):
    """A numeric label, over the training nodes."""

    mean: float
    spread: float


class LabelSchema(BaseModel, frozen=True):
    """The labels. Only the task that it names looks at its other fields."""

    task: str = "classification"
    classes: list[Label] = []
    """Sorted."""
    train_nodes: list[int] = []
    """Of each class."""
    all_train_nodes: int | None = None
    """Where a node may have several classes, so that those do not add up to it."""
    target: Target | None = None
    decimal: DecimalMark | None = None
    positive: int | None = None
    """The position of the class that AUROC and average precision are for. A run chooses it."""
    class_weights: list[float] | None = None
    """What a training node of each class weighs in a run, where they differ."""


def has_many_labels(train_nodes: int, class_sizes: Sequence[int]) -> bool:
    return train_nodes >= _MANY_LABELS_FOR_A_CLASS * max(2, len(class_sizes))


def is_unbalanced(class_sizes: Sequence[int]) -> bool:
    """Whether some class has under half as many training nodes as another."""
    return 2 * min(class_sizes, default=0) < max(class_sizes, default=0)


class Schema(BaseModel, frozen=True):
    """A plain graph has one kind and one relation. A typed one has its own sorted by name."""

    is_typed: bool = False
    kinds: list[NodeKind] = Field(default=[NodeKind()], min_length=1)
    relations: list[Relation] = Field(default=[Relation()], min_length=1)
    attributes: list[Attribute] = []
    labels: LabelSchema = LabelSchema()
    split_cuts: dict[int, list[int]] = {}
    """For a seeded split, the hashes at which the validation and the test nodes of each stratum start."""

    @property
    def kind(self) -> NodeKind:
        """Of a plain graph."""
        return self.kinds[0]

    @property
    def relation(self) -> Relation:
        """Of a plain graph. In a typed one, all relations have weights if this one has."""
        return self.relations[0]

    @property
    def groups(self) -> dict[Group, FeatureSchema]:
        own = {Group(position, "features"): kind.features for position, kind in enumerate(self.kinds)}
        summaries = {Group(position, "summaries"): kind.summaries for position, kind in enumerate(self.kinds)}
        return {group: features for group, features in (own | summaries).items() if features is not None}

    @property
    def features(self) -> FeatureSchema | TypedFeatures | None:
        """What the model takes of a node."""
        if not self.is_typed:
            return self.kind.features
        return TypedFeatures(len(self.kinds), self.groups) if self.groups else None

    @property
    def kind_names(self) -> list[str]:
        return [kind.name for kind in self.kinds]

    @property
    def attribute_names(self) -> list[str]:
        return [name for attribute in self.attributes for name in attribute.names]

    @property
    def edge_width(self) -> int:
        """The numbers that the model takes of a typed edge: its count, and its attributes with their blanks."""
        return 1 + sum(len(attribute.names) + (attribute.categories is None) for attribute in self.attributes)

    @property
    def most_relations_into_a_kind(self) -> int:
        return max(Counter(relation.destination_kind for relation in self.relations).values())

    def with_groups(self, groups: dict[Group, FeatureSchema]) -> Self:
        """With these features and no others."""
        kinds = []
        for position, kind in enumerate(self.kinds):
            own = groups.get(Group(position, "features"))
            summaries = groups.get(Group(position, "summaries"))
            kinds.append(kind.model_copy(update={"features": own, "summaries": summaries}))
        return self.model_copy(update={"kinds": kinds})

    def with_relations(self, relations: list[Relation]) -> Self:
        return self.model_copy(update={"relations": relations})

    def with_labels(self, labels: LabelSchema) -> Self:
        return self.model_copy(update={"labels": labels})
