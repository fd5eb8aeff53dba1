"""Run by `test_triton.py` under torchrun: each exchange that a job makes, over NCCL, or over gloo without a GPU."""

import os

import torch
import torch.distributed as dist

from bronx_gnn.distributed.devices import choose_device
from bronx_gnn.distributed.halo import HaloExchange
from bronx_gnn.distributed.sums import sum_over
from bronx_gnn.graph.halo import with_halo

if __name__ == "__main__":
    device = choose_device("auto", int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"]))
    on_gpu = device.type == "cuda"
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo", device_id=device if on_gpu else None)
    rank = dist.get_rank()
    owner = (rank + 1) % dist.get_world_size()
    owned, wanted = (10 * each + torch.arange(count, device=device) for each, count in ((rank, 10), (owner, 3)))
    halo = HaloExchange(owned, wanted, torch.full_like(wanted, owner), num_edges=0, group=dist.new_group())
    values = owned.float().requires_grad_()
    rows = with_halo(values, halo)
    rows.sum().backward()
    assert rows[10:].tolist() == wanted.tolist()
    assert values.grad.tolist() == [2] * 3 + [1] * 7
    for length in (1, 1_000_003):  # A long one is summed in pieces.
        assert (sum_over(None, values.new_ones(length)) == dist.get_world_size()).all()
    dist.destroy_process_group()
