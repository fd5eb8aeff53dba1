"""Run by `test_accelerator.py` under torchrun: jobs on two pretend accelerators, under NCCL's demands."""

import json
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import nn

import bronx_gnn
from bronx_gnn import machine
from bronx_gnn.train import trainer
from tests import pretend

calls = Counter()


def as_nccl(name):
    """Carry the tensors over gloo, but refuse those that NCCL would."""
    collective = getattr(dist, name)

    def call(*args, async_op=False, **kwargs):
        tensors = [each for each in args if isinstance(each, torch.Tensor)]
        assert all(isinstance(each, pretend.OnDevice) for each in tensors), f"{name} got a tensor of the host"
        assert all(each.is_contiguous() for each in tensors), f"{name} got a strided tensor"
        calls[name] += 1
        collective(*(getattr(each, "held", each) for each in args), **kwargs)
        done = torch.futures.Future()
        done.set_result(tensors)
        return SimpleNamespace(wait=lambda: True, get_future=lambda: done)

    setattr(dist, name, call)


class OneBucket(nn.Module):
    """Stands in for DDP, whose compiled reducer knows no such device. It calls our hook after the backward pass."""

    def __init__(self, module, **options):
        super().__init__()
        self.module = module

    def register_comm_hook(self, state, hook):
        def exchange():
            gradients = [weight.grad for weight in self.parameters()]
            flat = torch.cat([each.flatten() for each in gradients])
            total = hook(state, SimpleNamespace(buffer=lambda: flat)).wait()
            for gradient, piece in zip(gradients, total.split([each.numel() for each in gradients]), strict=True):
                gradient.copy_(piece.view_as(gradient))

        self.exchange = exchange

    def forward(self, *args):
        terms = self.module(*args)
        terms.loss.register_hook(lambda _: torch.autograd.Variable._execution_engine.queue_callback(self.exchange))
        return terms


if __name__ == "__main__":
    as_nccl("all_reduce")
    as_nccl("all_to_all_single")
    trainer.DistributedDataParallel = OneBucket
    with pretend.pretending(pretend.PretendBackend()):
        for name, (shards, settings) in json.loads(sys.argv[1]).items():
            bronx_gnn.fit(shards, out=f"device/{name}", settings=settings, experiment=None)
    Path("calls.json").write_text(json.dumps(calls))
    machine.exit_at_once(0)
