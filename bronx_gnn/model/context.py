"""What differs from one use of the forward pass to the next: the graph, the noise, how edges are sampled, and how
much is worked on at once."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from jaxtyping import Float, Int64
from torch import Tensor

from bronx_gnn.graph.halo import Halo
from bronx_gnn.graph.local import LocalGraph
from bronx_gnn.kernels.reference import EdgeNoise
from bronx_gnn.model.edge_posterior import EdgeSite
from bronx_gnn.model.executor import AT_ONCE, Executor
from bronx_gnn.noise.addressed import Noise
from bronx_gnn.tasks.base import Task

EdgeSampler = Callable[[EdgeSite], Float[Tensor, "edges samples heads"]]


def draw(site: EdgeSite) -> Tensor:
    """The sampler of predictions, which keeps nothing and has no gradient."""
    return site.posterior.sample()


@dataclass(frozen=True)
class ForwardContext:
    graph: LocalGraph
    halo: Halo | None
    noise: Noise
    samples: range
    """The numbers of this pass's samples. A sample has the same noise in whichever pass it is."""
    training: bool = False
    task: Task | None = None
    """Without one, no label is fed in."""
    fold: int | None = None
    """In a prediction, the fold of training nodes whose labels are held back."""
    sample_edges: EdgeSampler = draw
    executor: Executor = AT_ONCE
    share: float = 1.0
    """The owned nodes over those of the whole graph. A KL of weights is shared out by it, to count once."""
    block: int | None = None
    """The number of the block that the pass is in."""
    wanted: Int64[Tensor, "wanted ends"] | None = None
    """The nodes of the examples to predict. Otherwise each owned node is predicted."""

    encodings: dict[object, Tensor] | None = None
    """Shared by the passes of one prediction, so that each network encodes the nodes once."""

    def named(self, purpose: str) -> str:
        """A name for noise or for a site that is this block's own."""
        return purpose if self.block is None else f"{purpose}/{self.block}"

    @property
    def dropout(self) -> Noise | None:
        return self.noise if self.training else None

    @property
    def num_samples(self) -> int:
        return len(self.samples)

    def in_one_piece(self) -> "ForwardContext":
        """The same with all of the graph on the device, for a model that cannot work in pieces."""
        return replace(self, graph=self.executor.whole_on_device(self.graph), executor=AT_ONCE)

    def edge_noise(self, heads: range, all_heads: int) -> EdgeNoise:
        """The noise of some heads. Lane `s · all_heads + h` is sample `s` of head `h`, however the lanes are cut."""
        assert self.num_samples == 1 or len(heads) == all_heads
        first = self.samples.start * all_heads + heads.start
        lanes = range(first, first + self.num_samples * len(heads))
        return EdgeNoise(self.noise, self.named("edges"), self.graph.edges.keys, lanes)


def of_heads(values: Float[Tensor, "nodes samples heads ..."], heads: range) -> Tensor:
    # A slice of everything would still cost a copy in the backward pass.
    return values if len(heads) == values.shape[2] else values[:, :, heads.start : heads.stop]
