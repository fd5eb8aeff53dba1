"""One optimiser step, the same on any number of workers."""

import copy
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from bronx_gnn.config.schema import Settings
from bronx_gnn.distributed.world import World
from bronx_gnn.model.adam import Adam
from bronx_gnn.model.base import Model
from bronx_gnn.model.batch_norm import BatchNorm
from bronx_gnn.model.objective import Objective, Terms
from bronx_gnn.noise.addressed import Noise
from bronx_gnn.train.feeds import Feed

_ONE_BUCKET_MB = 1 << 20


class Trainer:
    def __init__(
        self,
        network: Model,
        objectives: Sequence[Objective],
        feed: Feed,
        validation: Feed,
        settings: Settings,
        world: World,
    ) -> None:
        """There is an objective for each of the network's members."""
        self.network = network
        self.feed = feed
        self.validation = validation
        """The same feed, unless the validation examples have a section, or a small reach, of their own."""
        self.world = world
        self._seed = settings.seed
        self.task = objectives[0].task
        self.averaged = copy.deepcopy(self.network) if settings.train.averaging else self.network
        """The weights that are validated and kept: with `train.averaging`, a moving average."""
        self.objectives = objectives
        self._exchanging = [_distributed(each, world) if world.size > 1 else each for each in objectives]

        of_edges = list(self.network.edge_parameters())
        others = [weight for weight in self.network.parameters() if all(weight is not edge for edge in of_edges)]
        self.optimisers = [
            Adam(others, settings.train.learning_rate, settings.train.weight_decay),
            Adam(of_edges, settings.train.edge_learning_rate),
        ]
        self._rates = [optimiser.rate for optimiser in self.optimisers]
        self._train = settings.train

    def gradients(self, step: int) -> Tensor:
        """Leave the step's whole-graph gradient on the weights, and give this worker's share of its `Terms`."""
        self.network.zero_grad()
        noise = Noise(self._seed, step)
        local_terms = torch.zeros(len(Terms._fields), device=self.world.device)
        for graph, is_last in self.feed.training_graphs(noise):
            # DDP's forward pass may be a collective call even under `no_sync`, and workers differ in their counts of
            # graphs. So only the last graph goes through it, and the members' calls come in one order everywhere.
            for member, objective in enumerate(self._exchanging if is_last else self.objectives):
                terms = objective(graph, self.feed.halo, noise.of_member(member))
                (terms.loss * self.feed.steps_per_epoch).backward()
                local_terms += torch.stack(tuple(terms)).detach()
        return local_terms / len(self.objectives)

    def step(self, number: int) -> Terms:
        """Take a step, and give the terms of all workers. Those of an epoch add up to the whole graph's."""
        local_terms = self.gradients(number)
        for norm in _norms(self.network):
            norm.end_step(number, 1 / self.feed.steps_per_epoch, self.world.sum)
        for optimiser, rate in zip(self.optimisers, self._rates, strict=True):
            optimiser.rate = self._rate_at(rate, number)
            optimiser.step()
        if self.averaged is not self.network:
            # Early on the average is a short one, or it would remember the random start.
            newest = max(1 - self._train.averaging, 4 / (4 + number))
            with torch.no_grad():
                torch._foreach_lerp_(_learned(self.averaged), _learned(self.network), newest)
        # Weights that are not finite show as a loss that is not, so that one copy to the host tells both.
        with torch.no_grad():
            local_terms += 0 * torch.stack([weight.sum() for weight in self.network.parameters()]).sum()
        return Terms(*self.world.sum(local_terms.double()).cpu())

    def _rate_at(self, rate: float, step: int) -> float:
        train = self._train
        if step < train.rate_warmup:
            rate *= (step + 1) / train.rate_warmup
        left = 1 - step / (train.epochs * self.feed.steps_per_epoch)
        return rate * left / train.cooldown if 0 < left < train.cooldown else rate

    def state_dict(self) -> dict[str, Tensor]:
        """Give the weights and Adam's state. No generator has one, since noise is addressed by the step."""
        tensors = {f"network.{name}": tensor for name, tensor in self.network.state_dict().items()}
        if self.averaged is not self.network:
            tensors |= {f"averaged.{name}": tensor for name, tensor in self.averaged.state_dict().items()}
        for prefix, _, state in self._adam_states():
            tensors |= {prefix + key: value for key, value in state.items()}
        return tensors

    def load_state_dict(self, tensors: Mapping[str, Tensor]) -> None:
        self.averaged.load_state_dict(under("averaged.", tensors) or under("network.", tensors))
        self.network.load_state_dict(under("network.", tensors))
        for prefix, weight, state in self._adam_states():
            state.clear()
            state |= {key: value.to(weight.device) for key, value in under(prefix, tensors).items()}

    def _adam_states(self) -> Iterator[tuple[str, Tensor, dict[str, Tensor]]]:
        states = ChainMap(*(optimiser.state for optimiser in self.optimisers))
        for name, weight in self.network.named_parameters():
            yield f"adam.{name}/", weight, states[weight]


def _distributed(objective: Objective, world: World) -> nn.Module:
    ddp = DistributedDataParallel(objective, bucket_cap_mb=_ONE_BUCKET_MB, gradient_as_bucket_view=True)
    ddp.broadcast_buffers = False  # They have been sent once, and change only by sums that all workers have.
    ddp.register_comm_hook(world, _add_shares)
    return ddp


def _learned(network: nn.Module) -> list[Tensor]:
    return [*network.parameters(), *(statistic for norm in _norms(network) for statistic in norm.buffers())]


def _norms(network: nn.Module) -> list[BatchNorm]:
    return [module for module in network.modules() if isinstance(module, BatchNorm)]


def under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def _add_shares(world: World, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """Sum the gradients over ranks, where DDP would average them. With one bucket, no work is left to do meanwhile."""
    summed: torch.futures.Future[Tensor] = torch.futures.Future()
    summed.set_result(bucket.buffer().copy_(world.sum(bucket.buffer())))
    return summed
