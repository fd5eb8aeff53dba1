"""Every setting, with its range and meaning. `docs/settings.md` is generated from this file."""

import datetime
import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from bronx_gnn.config.defaults import ABLATIONS, BASELINES
from bronx_gnn.config.layout import TableLayout


def _no_truth_value(value: Any) -> Any:
    if isinstance(value, bool):  # YAML reads `yes` and `on` as true, which would pass for 1.
        raise ValueError("should be a number")
    return value


def _text(value: Any) -> Any:
    """YAML reads a column named 2020, a class named true and a date as other things than text."""
    return str(value) if isinstance(value, int | float | datetime.date) else value


def _names(value: Any) -> Any:
    return [name.strip() for name in value.split(",") if name.strip()] if isinstance(value, str) else value


def _one_or_several(value: Any) -> Any:
    return value[0] if isinstance(value, list | tuple) and len(value) == 1 else value


def _on_validation(value: Any) -> Any:
    return f"val/{value}" if isinstance(value, str) and "/" not in value else value


def _kind(value: str) -> str:
    kinds = ("bronx", *ABLATIONS, *BASELINES)
    if value not in kinds and not re.fullmatch(r"[^\W\d][\w.]*:[^\W\d][\w.]*", value):
        raise ValueError(f"should be package.module:Class, or one of {', '.join(kinds)}")
    return value


def _encoding(value: str) -> str:
    try:
        if value != "auto":
            "".encode(value)
    except LookupError:
        raise ValueError("should be auto, or an encoding such as utf-8 or shift_jis") from None
    return value


def _delimiter(value: str) -> str:
    value = {"tab": "\t", "\\t": "\t", "space": " "}.get(value, value)
    if value != "auto" and not re.fullmatch(r"[\x01-\x09\x1f-!#-~]", value):
        raise ValueError("should be auto, tab, space or one ASCII character")
    return value


def _duration(value: str) -> str:
    value = value.strip().lower()
    if not re.fullmatch(r"all|(\d{1,15}\.?\d*|\.\d+) *(s|min|h|d|w)?", value):
        raise ValueError("should be all, or a number, alone or with one of the units s, min, h, d and w")
    return value


def _class_weights(value: str) -> str:
    pair = r"[^,]+:\s*(?=[\d.]*[1-9])\d{0,9}\.?\d{1,9}\s*"
    if not re.fullmatch(rf"none|balanced|{pair}(,{pair})*", value):
        raise ValueError("should be none, balanced, or positive weights such as fraud:20,spam:5")
    return value


def _threshold(value: str) -> str:
    if not re.fullmatch(r"((precision|recall|budget):\s*)?(0?\.\d*[1-9]\d*|1(\.0*)?)", value):
        raise ValueError("should be a share above 0, alone or as in precision:0.9, recall:0.8 or budget:0.02")
    return value


Text = Annotated[str, BeforeValidator(_text)]
Names = Annotated[list[Text], BeforeValidator(_names)]
Files = Annotated[str | list[str] | None, BeforeValidator(_one_or_several)]
Monitor = Literal[
    "val/nll",
    "val/accuracy",
    "val/macro_f1",
    "val/micro_f1",
    "val/brier",
    "val/average_precision",
    "val/auroc",
    "val/rmse",
    "val/mae",
    "val/r2",
]
Whole = Annotated[int, BeforeValidator(_no_truth_value), Field(ge=0)]
Count = Annotated[Whole, Field(ge=1)]
Amount = Annotated[float, BeforeValidator(_no_truth_value), Field(ge=0, allow_inf_nan=False)]
Positive = Annotated[Amount, Field(gt=0)]
Share = Annotated[Amount, Field(lt=1)]
Auto = Literal["auto"]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)


class Data(Section):
    source: str = "generated"
    """The graph. SOURCE on the command line sets it."""
    task: Literal["classification", "regression", "multilabel"] = "classification"
    """`regression` takes a table's label as a number, and `multilabel` as a list. Fixed when the shards are made."""
    positive: Text | None = None
    """The class that `auroc` and `average_precision` are for. Of two, it is otherwise true, the larger number, or
    the rarer text."""
    unknown_nodes: Literal["error", "drop", "add"] = "error"
    """What to do with an edge whose end is not in the node table: `drop` it, or `add` the node, with nothing known."""
    split_seed: Whole = 0
    """Draws the split of a graph that has none of its own, or picks one of several. Fixed when the shards are made."""
    features: Literal["auto", "none"] = "auto"
    """`none` leaves the node features out, and learns from the training labels alone."""
    scaling: Literal["auto", "unit", "row", "standard", "none"] = "auto"
    """`unit` gives a node's features length 1, and `row` an absolute sum of 1. `standard` gives each feature unit
    spread over the whole graph, and centres dense ones. `auto` is `unit` for a bag of words, or else `standard`,
    for each kind of node."""
    label_input: Share | Auto = "auto"
    """The share of training labels fed in at each step; the loss is taken on the others. `auto` is 0.5 without
    features and 0 with them. The default [follows the graph](method.md#defaults)."""
    noise_keys: Literal["id", "row"] = "id"
    """`id` makes a run the same for any order of the rows and columns. Under `row` their order matters."""


class Tables(Section):
    """How tables are read. All are fixed when the shards are made, and most have a flag, such as `--edge-weight`."""

    database: Text | None = None
    """[Every table of a database](databases.md), joined by its keys: a folder of tables, a SQLite or DuckDB file, or a
    PostgreSQL URL."""
    layout: list[TableLayout] = []
    """The database's tables, with their ids, times and keys. It is worked out unless a file of settings has it."""
    edges: Files = None
    """The edge table, or several. `RELATION=FILE` names a relation, and `KIND:RELATION:KIND=FILE` its ends too."""
    nodes: Files = None
    """The node table, or several. `KIND=FILE` names a kind of node. It may be left out if the edges name the nodes."""
    examples: Files = None
    """A table with a row for each prediction: one or two ids, and perhaps a time, label, split and features."""
    example_ids: Names = []
    """The one or two columns of `examples` that name nodes, each perhaps as `KIND=COLUMN`."""
    label: Text | None = None
    """The column to predict, in a node table, the examples or an edge table. For `multilabel` there may be several,
    with commas between. A blank is no label."""
    id: Text | None = None
    """The column that edges refer to. Otherwise one named like `id`, or else the first."""
    links: Text | None = None
    """In place of a label, predict [the missing edges](links.md) of this relation, or of `all`. With times, it predicts
    the next ones."""

    feature_file: Files = None
    """Features as `.npy`, sparse `.npz`, JSON, or a table that starts with the ids. The node table's columns are
    then features only if they are named. `KIND=FILE` gives one kind's."""
    feature_columns: Names = []
    """The columns that are features. Otherwise all but ids, names and copies of the label."""
    drop_columns: Names = []
    """Columns that are not features."""
    categorical: Names = []
    """Columns of numbers that are categories."""
    text: Names = []
    """Columns of free text, which become counts of words."""
    node_type: Text | None = None
    """The column that has each node's kind."""
    split: Text | None = None
    """A column of `train`, `val` and `test`, or three columns that mask them, with commas between."""
    time: Text | None = None
    """The time of each node or example, in numbers or ISO dates. Of `A,B`, each table takes whichever it has, and
    `TABLE.COLUMN` names one table's. Each example then sees [only its own past](time.md)."""
    val_from: Text | None = None
    """The time at which validation starts. Without it and `test_from`, a split by time is 70/15/15."""
    test_from: Text | None = None
    """The time at which testing starts."""
    observe: Annotated[Text, AfterValidator(_duration)] = "0"
    """How long after its own time an example is predicted, as in `14d`, `36h` or a number. `all` is the next
    cut-off."""
    as_of: Text | None = None
    """When a run scores these tables: a time for all examples, `now`, `last` for just after the last row, or `own`
    for the rule of training."""
    neighbours: Annotated[Count, Field(le=256)] = 6
    """With times, how many of its latest rows in each relation a node takes messages from."""
    hops: Annotated[Whole, Field(le=4)] = 2
    """With times, how far from an example those messages start."""
    edge_columns: Names = []
    """The source and destination columns of the edge table. Where it has no header, they are 1, 2 and so on."""
    edge_weight: Text | None = None
    """A column of positive weights."""
    edge_type: Text | None = None
    """The column that has each edge's relation."""
    edge_features: Names = []
    """Columns that describe an edge."""
    outcomes: Names = []
    """Edge columns that are known only afterwards. Later examples see them, and the row's own does not."""
    edge_time: Text | None = None
    """The time of each edge, named as `time` is. An edge table with one column of dates needs no name."""
    directed: bool = False
    """Keep edges one-way, so that features flow from source to destination only."""
    unlabelled: Names = []
    """Values of the label that mean no label, such as `unknown` or `-1`."""
    classes: Names = []
    """Values of the label that are classes though they could mean no label, such as `NA` or `unknown`."""
    decimal: Literal["auto", "point", "comma"] = "auto"
    """The decimal mark, where the numbers leave it open."""
    encoding: Annotated[str, AfterValidator(_encoding)] = "auto"
    """The encoding of text tables, such as `shift_jis`. `auto` tells UTF-8, UTF-16, UTF-32 and Windows-1252 apart by
    the first 4 MB."""
    delimiter: Annotated[str, AfterValidator(_delimiter)] = "auto"
    """The delimiter of text tables: one character, `tab` or `space`."""
    header: Literal["auto", "nodes", "edges"] | bool = "auto"
    """Whether text tables have a header: `true`, `false`, or the only one that does."""

    @property
    def are_timed(self) -> bool:
        return bool(self.time or self.edge_time or any(table.time for table in self.layout))


class Partition(Section):
    parts: Count | Auto = "auto"
    """How many parts to cut. `--parts` sets it. Fixed when the shards are made."""


class Halo(Section):
    mode: Literal["auto", "exact", "sampled"] = "auto"
    """`auto` is `exact` up to a million directed edges, and `sampled` above. Blocks stay exact up to five million,
    or ten in a dense graph."""
    size: Amount = 0.5
    """The nodes in a sampled halo, as a share of those in its part."""
    candidates: Amount = 1.0
    """The halo candidates stored with a part, as a share of its nodes. Fixed when the shards are made."""


class Model(Section):
    kind: Annotated[str, AfterValidator(_kind)] = "bronx"
    """BRONX, [a baseline or an ablation](results.md#models), or `package.module:Class` for a subclass of your own."""
    own_modules: Literal["every_block", "first_block"] = "every_block"
    """Where the `prior` and the `posterior` that a subclass assigns go."""
    members: Annotated[Count, Field(le=64)] = 1
    """Networks in an [ensemble](uncertainty.md#ensembles). Training takes that many times as long."""
    blocks: Annotated[Whole, Field(le=64)] = 0
    """Residual [blocks](method.md#blocks), each with its own edge posterior. 0 is the paper's single diffusion."""
    block_time: Annotated[Amount, Field(le=1000)] = 0.0
    """How long a block's messages diffuse. 0 is exactly one hop."""
    norm: Literal["layer", "batch"] = "layer"
    """What each block starts with. `batch` takes its statistics over the whole graph."""
    feature_norm: bool = False
    """Without blocks, [diffuse the features themselves](method.md#diffusing-the-features), and encode them afterwards
    between two batch norms. `grand-random` takes it too."""
    bins: Annotated[Count, Field(le=256)] = 16
    """With blocks, the pieces between quantiles into which each numeric column is cut."""
    components: Annotated[Whole, Field(le=1024)] = 0
    """Without blocks, encode only this many [principal components](method.md#components). 0 is the features."""
    width: Count = 32
    """The width of the state that diffuses. A multiple of `model.heads`."""
    heads: Count = 4
    """Each head has its own weight for every edge."""
    edge_channels: Count = 4
    """The length of each head's key and queries, whose dot products give an edge's mean and scale."""
    edge_scale: Annotated[Amount, Field(ge=0.01, le=20)] = 3.0
    """The spread of the edge logits when training starts."""
    evidence: bool | Auto = "auto"
    """Let an edge's weight follow [the evidence that it is real](edges.md). `auto` is true where a twentieth of the
    edges or more look false, in a graph of up to 5 million, unless a trial on the labels speaks against it."""

    trees: bool | Auto = "auto"
    """Blend [boosted trees](method.md#trees) into the predictions. `auto` tries them on 100 training labels or more,
    but not on links or words alone, and keeps them unless the validation examples give them next to no weight."""
    likeness: bool = False
    """Let an edge's weight follow [how alike its ends' surroundings are](method.md#likeness) without it."""
    input_dropout: Share = 0.5
    """Dropout on the features."""
    amount_dropout: Share = 0.0
    """With blocks, dropout on the numbers that go through bins. `input_dropout` is on the other features."""
    node_dropout: Share = 0.5
    """Dropout of whole nodes before the diffusion, drawn for each sample."""
    output_dropout: Share = 0.2
    """Dropout before the last layer, or else inside each block."""
    edge_dropout: Share = 0.2
    """For `gat`, `dropedge` and `gdc`."""
    readout: Literal["linear", "mlp"] = "linear"
    """`mlp` normalises each node's diffused state and adds a hidden layer."""

    @model_validator(mode="after")
    def _heads_divide_width(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"model.width={self.width} is not a multiple of model.heads={self.heads}")
        return self


class Diffusion(Section):
    """Blocks take only `backend`, `tolerance` and `states` from here."""

    solver: Literal["series", "dopri5"] = "series"
    """`dopri5` trains only where a diffusion stays on one worker."""
    backend: Literal["auto", "numba", "triton", "torch"] = "auto"
    """`auto` is `numba` on CPUs and `triton` on GPUs. `torch` is the plain reference."""
    time: Annotated[Amount, Field(le=1000)] = 5.0
    """How long features diffuse: the mean number of hops."""
    source: Amount = 1.0
    """How strongly the encoded features keep flowing in. The paper's model has 0."""
    symmetric: bool = False
    """Scale what flows from u to v by the root of v's degree over u's, as a GCN does, so that hubs say less."""
    tolerance: Annotated[Positive, Field(lt=1)] = 1e-3
    """The largest error of any entry of the diffused state, as a share of the largest entry that went in."""
    states: Literal["float32", "bfloat16"] = "float32"
    """In training, the type of the states between a series' products. `bfloat16` halves their memory and what
    exact halos send, and rounds each by up to 0.4%. Evaluation is always in float32."""


class Train(Section):
    epochs: Count = 300
    """The most passes over all parts."""
    samples: Count = 2
    """Edge samples in each step."""
    parts_per_step: Count | Auto = "auto"
    """With sampled halos, the parts in each step, whatever the number of workers. Workers beyond it sit idle. `auto` is
    a sixteenth of the parts that are trained on, and at least 4."""
    learning_rate: Positive = 0.02
    """Adam's."""
    edge_learning_rate: Amount = 3e-3
    """Adam's, for the edge posterior and prior. 0 freezes them."""
    rate_warmup: Whole = 0
    """Steps over which both rates rise from 0."""
    averaging: Share = 0.0
    """The decay, for each step, of a moving average of the weights, which is what is validated and kept. 0 is none."""
    cooldown: Annotated[Amount, Field(le=1)] = 0.0
    """The last share of `train.epochs`, over which both rates fall towards 0. It calms the noise of sampled parts."""
    weight_decay: Amount = 1e-3
    """An L2 penalty on the encoder and the readout."""
    sparsity: Amount = 0.0
    """A penalty on the length of each input's weights in the encoder. It turns off the inputs that say little."""
    kl_weight: Amount = 1e-5
    """The weight of the KL in the loss. `train/elbo` always has the whole KL."""
    consistency: Amount = 1.0
    """The weight of the distance between each sample's probabilities and their sharpened mean, over all nodes."""
    consistency_temperature: Annotated[Amount, Field(ge=0.01)] = 0.5
    """The temperature that sharpens that mean."""
    distillation: Amount = 0.5
    """How much, beside the samples, that term counts what a node's own features predict with no diffusion."""
    agreement: Amount = 1.0
    """The weight of a term that teaches the edge posterior which edges join nodes of one predicted class."""
    warmup: Whole = 30
    """Steps over which the terms that need no label rise from 0, lest they draw all nodes into one class."""
    class_weights: Annotated[str, AfterValidator(_class_weights)] = "none"
    """`balanced` makes all classes weigh the same in the loss, and `fraud:20` weighs one. Scaling undoes the bias."""
    monitor: Annotated[Monitor, BeforeValidator(_on_validation)] = "val/nll"
    """The metric that picks the best weights and stops training: `val/` and then `nll`, `accuracy`, `macro_f1`,
    `micro_f1`, `brier`, `average_precision`, `auroc`, `rmse`, `mae` or `r2`."""
    patience: Whole = 100
    """Stop after this many epochs without a better `train.monitor`. 0 never stops early."""
    checkpoint_seconds: Amount = 60.0
    """The time between checkpoints. One is also written at the end, and when a signal stops the job."""
    cache_gb: Amount = 0.25
    """With sampled halos, the memory in which each worker keeps parts that it has read."""

    @property
    def learns_from_all_nodes(self) -> bool:
        """Whether the loss has terms that need no label."""
        return bool(self.consistency or self.agreement)

    def parts_in_a_step(self, parts: int) -> int:
        return max(4, -(-parts // 16)) if self.parts_per_step == "auto" else self.parts_per_step


class Eval(Section):
    every: Count = 10
    """Epochs between validations. The last epoch is always validated."""
    validation_samples: Count = 8
    """Edge samples in each validation during training."""
    samples: Count | Auto = 32
    """Edge samples in the final evaluation and the predictions. `auto` takes from 4 to 32, as many as bring the
    validation NLL within half a percent of its limit."""
    coverage: Annotated[Share, Field(gt=0)] = 0.9
    """How often a conformal set or interval should hold the truth."""
    conformal: Literal["auto", "marginal", "per_class"] = "auto"
    """`per_class` reaches that coverage for each class, and `marginal` over all nodes. `auto` is
    [by class where one is rare](uncertainty.md#what-a-conformal-set-promises)."""
    conformal_share: Share = 0.33
    """The share of validation nodes that is kept for sizing the sets, and so chooses nothing else."""
    threshold: Annotated[Text, AfterValidator(_threshold)] | None = None
    """Flags nodes by the positive class's probability: from a number, or from where the validation nodes reach
    `precision:0.9`, `recall:0.8` or `budget:0.02`, the share of nodes that can be looked at."""
    drift: Literal["warn", "error", "off"] = "warn"
    """What to do where a scored graph differs from the one that the run was trained on."""
    tolerance: Annotated[Share, Field(gt=0)] = 0.01
    """With `--only`, how far a probability may be from the one that the whole graph gives."""


class Settings(Section):
    seed: Annotated[Whole, Field(lt=2**63)] = 0
    """Seeds the first weights and all noise. `--seed` sets it."""
    data: Data = Data()
    tables: Tables = Tables()
    partition: Partition = Partition()
    halo: Halo = Halo()
    model: Model = Model()
    diffusion: Diffusion = Diffusion()
    train: Train = Train()
    eval: Eval = Eval()

    @property
    def takes_features(self) -> bool:
        """Whether the network does. For links it takes their evidence, to which the nodes' features only add."""
        return self.data.features != "none" or self.tables.links is not None

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        if self.tables.links and self.data.task != "classification":
            raise ValueError(f"tables.links={self.tables.links} cannot have data.task={self.data.task}")
        if self.tables.links and self.data.label_input not in (0, "auto"):
            raise ValueError(f"tables.links={self.tables.links} cannot have data.label_input={self.data.label_input}")
        if self.model.blocks and self.model.kind in BASELINES:
            raise ValueError(f"model.kind={self.model.kind} cannot have model.blocks={self.model.blocks}")
        if self.model.blocks and self.diffusion.solver != "series":
            raise ValueError(f"model.blocks={self.model.blocks} cannot use diffusion.solver={self.diffusion.solver}")
        if self.model.likeness and self.tables.directed:
            raise ValueError("model.likeness=true cannot have tables.directed=true, since it takes edges as two-way")
        return self
