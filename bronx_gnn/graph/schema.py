"""How a graph's values are read: its columns, their scales, its relations and its labels.

Shards hold raw values, and the schema that was fitted to them. A run takes that schema as its own and reads every
later graph by it, so nothing about a graph that is scored changes what a value means.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Literal, Self

from pydantic import BaseModel, Field

from bronx_gnn.graph.evidence import EdgeEvidence, LinkEvidence
from bronx_gnn.graph.features import SUMMARIES, Column, DecimalMark, FeatureSchema, Group, Inputs, Scaling

Label = bool | int | str

_MANY_LABELS_FOR_A_CLASS = 100


class NodeKind(BaseModel, frozen=True):
    name: str = "node"
    is_marked: bool = False
    """Whether its nodes' keys and inputs say which kind they are of."""
    is_example: bool = False
    """Whether each of its nodes stands for an example, and is none of the user's."""
    id_column: str | None = None
    time_column: str | None = None
    groups: dict[str, FeatureSchema] = {}
    """Its features, by their role."""
    has_labels: bool = True
    has_whole_ids: bool = False
    """Whether its ids are whole numbers. Beside another kind's text ids, they are stored as text."""
    summarised: list[Column] = []
    """Where its rows have times, the columns that its neighbours' summaries cover."""

    @property
    def features(self) -> FeatureSchema | None:
        return self.groups.get("features")

    @property
    def spelt(self) -> str | None:
        """The kind's name as `--nodes` and a request have it, or None if it goes without."""
        return self.name if self.is_marked else None


class Relation(BaseModel, frozen=True):
    name: str = "edge"
    source_kind: str = "node"
    destination_kind: str = "node"
    is_bare: bool = True
    """Whether its edges carry nothing but a weight. It is then its own way back, and the graph's only relation."""
    is_reversed: bool = False
    """Whether it is the way back along the user's edges, from their destination to their source."""
    end_columns: list[str] = []
    """The columns of the edge table that name the source and the destination."""
    time_column: str | None = None
    attributes: list[str] = []
    """Where time is unrolled, the attributes that its table has."""
    weight: Column | None = None
    """The column of the edges' own weights. They are divided by its `scaling.scale`, which is their mean."""

    @property
    def title(self) -> str:
        return f"{self.name} (reversed)" if self.is_reversed else self.name

    @property
    def key(self) -> tuple[str, str, str, bool]:
        return self.name, self.source_kind, self.destination_kind, self.is_reversed

    @property
    def spelt(self) -> str | None:
        """The relation's name as `--edges` and a request have it, or None if it goes without."""
        return None if self.is_bare else f"{self.source_kind}:{self.name}:{self.destination_kind}"

    @property
    def way_back(self) -> Self:
        ends = {"source_kind": self.destination_kind, "destination_kind": self.source_kind}
        return self if self.is_bare else self.model_copy(update={**ends, "is_reversed": not self.is_reversed})

    @property
    def mean_weight(self) -> float | None:
        return self.weight.scaling.scale[0] if self.weight and self.weight.scaling.scale else None

    def with_mean_weight(self, mean: float) -> Self:
        column = self.weight or Column(name="weight", type="numeric")
        scaling = Scaling(shift=[0.0], scale=[mean])
        return self.model_copy(update={"weight": column.model_copy(update={"scaling": scaling})})

    def summary_title(self, name: str) -> str:
        """Name the column that has one summary of a node's edges."""
        return name if self.is_bare else f"{self.title} from {self.source_kind}: {name}"

    def __str__(self) -> str:
        return f"{self.name} ({self.source_kind} → {self.destination_kind})"


ROLES_OF_ENDS = {1: ("node",), 2: ("source", "destination")}
"""What an example calls its nodes, by their number."""


class ExampleSchema(BaseModel, frozen=True):
    """The source of the examples in a user's tables."""

    source: Literal["nodes", "examples", "edges"] = "nodes"
    ends: list[list[str]] = []
    """The kinds of an example's one or two nodes, in each combination that there is."""
    id_columns: list[str] = []
    relations: list[str] = []
    """The names of those whose rows are examples."""
    time_column: str | None = None
    features: FeatureSchema | None = None
    """The columns of an example's own row."""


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
    """Kinds and relations are sorted by name. A graph for which the user has named none has one of each."""

    kinds: list[NodeKind] = Field(default=[NodeKind()], min_length=1)
    relations: list[Relation] = Field(default=[Relation()], min_length=1)
    attributes: list[Column] = []
    labels: LabelSchema = LabelSchema()
    split_cuts: dict[int, list[int]] = {}
    """For a seeded split, the hashes at which the validation and the test nodes of each stratum start."""
    examples: ExampleSchema = ExampleSchema()
    times: Literal["dates", "numbers"] | None = None
    """What the times are, where each example sees only its own past."""
    evidence: EdgeEvidence | None = None
    """A run fits it as it starts. It has none if no relation's false edges can be told."""

    links: LinkEvidence | None = None
    """Where the examples are links."""

    tables: "Schema | None" = None
    """The schema of the user's tables, where the graph also has nodes for examples or for versions."""

    @property
    def of_tables(self) -> "Schema":
        """The schema by which tables are read."""
        if self.tables is None:
            return self
        return self.tables.model_copy(update={"labels": self.labels, "split_cuts": self.split_cuts})

    @property
    def groups(self) -> dict[Group, FeatureSchema]:
        """The groups of features in the model's order, which has the summaries last."""
        found = {Group(at, role): each for at, kind in enumerate(self.kinds) for role, each in kind.groups.items()}
        return dict(sorted(found.items(), key=lambda item: (item[0].role == SUMMARIES, item[0])))

    @property
    def features(self) -> Inputs | None:
        return Inputs(sum(kind.is_marked for kind in self.kinds), self.groups) if self.groups else None

    @property
    def kind_names(self) -> list[str]:
        return [kind.name for kind in self.kinds]

    @property
    def attribute_names(self) -> list[str]:
        return [name for attribute in self.attributes for name in attribute.number_names]

    @property
    def edge_width(self) -> int:
        """The numbers that the model takes of an edge: its count, and its attributes with their blanks."""
        of_attributes = sum(len(each.number_names) + (not each.holds_text) for each in self.attributes)
        return 0 if self.relations[0].is_bare else 1 + of_attributes

    @property
    def edges_differ(self) -> bool:
        """Whether one edge may differ from another by its relation or its attributes."""
        return len(self.relations) > 1 or bool(self.attributes)

    @property
    def is_weighted(self) -> bool:
        return self.relations[0].mean_weight is not None

    @property
    def ways_back(self) -> list[int | None]:
        """The position of each relation's way back, if the graph has that."""
        position_of = {relation.key: position for position, relation in enumerate(self.relations)}
        return [position_of.get(relation.way_back.key) for relation in self.relations]

    @property
    def most_relations_into_a_kind(self) -> int:
        return max(Counter(relation.destination_kind for relation in self.relations).values())

    def title_of(self, group: Group) -> str:
        """Give what goes before the name of one of its columns, where that alone would be ambiguous."""
        role = f"{group.role}: " if group.role in ROLES_OF_ENDS[2] else ""
        return f"{self.kinds[group.kind].name}: {role}" if len(self.kinds) > 1 else ""

    def with_groups(self, groups: Mapping[Group, FeatureSchema]) -> Self:
        """Give the schema these features and no others."""
        kinds = [
            kind.model_copy(update={"groups": {role: each for (of, role), each in groups.items() if of == at}})
            for at, kind in enumerate(self.kinds)
        ]
        return self.model_copy(update={"kinds": kinds})

    def with_relations(self, relations: list[Relation]) -> Self:
        return self.model_copy(update={"relations": relations})

    def with_example_kinds(self, *, is_directed: bool) -> "Schema":
        """Start the schema of a graph with a node for each example. Its first kinds and relations are the tables'."""
        relations = self.relations
        if relations[0].is_bare:
            named = relations[0].model_copy(update={"is_bare": False})
            relations = [named] if is_directed else [named, named.way_back]
        kinds = [kind.model_copy(update={"is_marked": True, "has_labels": False, "groups": {}}) for kind in self.kinds]
        kinds += [
            NodeKind(name=f"({' and '.join(ends)})", is_marked=True, is_example=True) for ends in self.examples.ends
        ]
        return self.model_copy(update={"kinds": kinds, "relations": relations, "tables": self})

    def with_labels(self, labels: LabelSchema) -> Self:
        return self.model_copy(update={"labels": labels})
