"""Every setting, with its range and meaning. `docs/settings.md` is generated from this file."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator


def _no_truth_value(value: Any) -> Any:
    if isinstance(value, bool):  # YAML reads `yes` and `on` as true, which would pass for 1.
        raise ValueError("should be a number")
    return value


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
    split_seed: Whole = 0
    """Draws the split of a graph that has none of its own. Fixed when the shards are made."""
    features: Literal["auto", "none"] = "auto"
    """`none` leaves the node features out, and learns from the training labels alone."""
    scaling: Literal["auto", "row", "standard", "none"] = "auto"
    """`row` divides a node's features by their absolute sum. `standard` gives each feature unit spread over the whole
    graph, and centres dense ones. `auto` is `row` for sparse features and `standard` for dense."""
    label_input: Share | Auto = "auto"
    """The share of training labels fed in at each step; the loss is taken on the others. `auto` is 0.5 without
    features and 0 with them."""


class Partition(Section):
    parts: Count | Auto = "auto"
    """How many parts to cut. `--parts` sets it. Fixed when the shards are made."""


class Halo(Section):
    mode: Literal["auto", "exact", "sampled"] = "auto"
    """`auto` is `exact` up to a million directed edges and `sampled` above."""
    size: Amount = 0.5
    """The nodes in a sampled halo, as a share of those in its part."""
    candidates: Amount = 1.0
    """The halo candidates stored with a part, as a share of its nodes. Fixed when the shards are made."""


class Model(Section):
    kind: Literal["bronx"] = "bronx"
    """The model."""
    width: Count = 32
    """The width of the state that diffuses. A multiple of `model.heads`."""
    heads: Count = 8
    """Each head has its own weight for every edge."""
    edge_channels: Count = 4
    """The length of each head's key and queries, whose dot products give an edge's mean and scale."""
    edge_scale: Annotated[Amount, Field(ge=0.01, le=20)] = 3.0
    """The spread of the edge logits when training starts."""
    input_dropout: Share = 0.5
    """Dropout on the features."""
    node_dropout: Share = 0.5
    """Dropout of whole nodes before the diffusion, drawn for each sample."""
    output_dropout: Share = 0.5
    """Dropout before the last layer."""
    readout: Literal["linear", "mlp"] = "linear"
    """`mlp` normalises each node's diffused state and adds a hidden layer. It suits graphs with many labels."""

    @model_validator(mode="after")
    def _heads_divide_width(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"model.width={self.width} is not a multiple of model.heads={self.heads}")
        return self


class Diffusion(Section):
    solver: Literal["series", "dopri5"] = "series"
    """`dopri5` trains only where a diffusion stays on one worker."""
    backend: Literal["auto", "numba", "triton", "torch"] = "auto"
    """`auto` is `numba` on CPUs and `triton` on GPUs. `torch` is the plain reference."""
    time: Annotated[Amount, Field(le=1000)] = 8.0
    """How long features diffuse: the mean number of hops."""
    source: Amount = 1.0
    """How strongly the encoded features keep flowing in. The paper's model has 0."""
    tolerance: Annotated[Positive, Field(lt=1)] = 1e-3
    """The largest error of any entry of the diffused state, as a share of the largest entry that went in."""


class Train(Section):
    epochs: Count = 1000
    """The most passes over all parts."""
    samples: Count = 4
    """Edge samples in each step."""
    parts_per_step: Count = 4
    """With sampled halos, the parts in each step, whatever the number of workers. Workers beyond it sit idle."""
    learning_rate: Positive = 0.01
    """Adam's."""
    edge_learning_rate: Amount = 0.001
    """Adam's, for the edge posterior and prior. 0 freezes them."""
    weight_decay: Amount = 5e-4
    """An L2 penalty on the encoder and the readout."""
    kl_weight: Amount = 1e-3
    """The weight of the KL in the loss. `train/elbo` always has the whole KL."""
    consistency: Amount = 1.0
    """The weight of the distance between each sample's probabilities and their sharpened mean, over all nodes."""
    consistency_temperature: Annotated[Amount, Field(ge=0.01)] = 0.5
    """The temperature that sharpens that mean."""
    monitor: Literal["val/nll", "val/accuracy", "val/macro_f1", "val/brier"] = "val/nll"
    """The metric that picks the best weights and stops training."""
    patience: Whole = 200
    """Stop after this many epochs without a better `train.monitor`. 0 never stops early."""
    checkpoint_seconds: Amount = 60.0
    """The time between checkpoints. One is also written at the end, and when a signal stops the job."""
    cache_gb: Amount = 1.0
    """With sampled halos, the memory in which each worker keeps parts that it has read."""


class Eval(Section):
    every: Count = 10
    """Epochs between validations. The last epoch is always validated."""
    validation_samples: Count = 8
    """Edge samples in each validation during training."""
    samples: Count = 32
    """Edge samples in the final evaluation and the predictions."""


class Settings(Section):
    seed: Annotated[Whole, Field(lt=2**63)] = 0
    """Seeds the first weights and all noise. `--seed` sets it."""
    data: Data = Data()
    partition: Partition = Partition()
    halo: Halo = Halo()
    model: Model = Model()
    diffusion: Diffusion = Diffusion()
    train: Train = Train()
    eval: Eval = Eval()
