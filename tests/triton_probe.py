"""Run by `test_triton.py` under Triton's interpreter."""

import torch
from torch.testing import assert_close

from bronx_gnn.diffusion.solvers import Diffusion
from bronx_gnn.graph.adjacency import Adjacency
from bronx_gnn.kernels.backends import checked_triton
from bronx_gnn.kernels.gpu import hubs
from bronx_gnn.kernels.gpu.backend import TritonBackend
from bronx_gnn.kernels.self_check import disagreement
from bronx_gnn.noise import gpu_kernel
from bronx_gnn.noise.splitmix import uniform_in_torch
from tests.oracles import check_sample_edges, dense_diffusion, random_problem, value_and_gradients


def check(backend, lanes, channels, state_type=None, tolerance=1e-4):
    edge_index, *tensors = random_problem(5, 24, lanes, channels)
    adjacency, order = Adjacency.from_edges(edge_index[1], edge_index[0], 5, 5)
    diffusion = Diffusion(backend, time=0.5, source=1.0, tolerance=1e-5, state_type=state_type)
    found = value_and_gradients(lambda w, x: diffusion(adjacency, w[order], x), *tensors, torch.float32)
    expected = value_and_gradients(lambda w, x: dense_diffusion(edge_index, w, x, 0.5, 1.0), *tensors)
    assert_close(found, expected, rtol=tolerance, atol=2 * tolerance)


if __name__ == "__main__":
    backend = checked_triton(torch.device("cpu"))
    assert isinstance(backend, TritonBackend)
    check(backend, 3, 5)  # Masked on both sides.
    check(backend, 32, 16)  # Two strided blocks, and rows longer than a step.
    check(backend, 4, 4, torch.bfloat16, tolerance=0.05)
    check_sample_edges(backend, edges=250, samples=2, heads=3, channels=5)
    for stream in (-(2**63), 5, 2**63 - 1):
        drawn = (stream, torch.arange(-200, 200) ** 5, range(3, 10))
        assert torch.equal(gpu_kernel.uniform(*drawn), uniform_in_torch(*drawn))

    # Rows of 4 edges or more are now hubs, and one of 10 or more has so many segments that those are cut again.
    hubs.MOST_EDGES = 3
    check(backend, 3, 5)
    check(backend, 4, 4, torch.bfloat16, tolerance=0.05)
    assert disagreement(backend, torch.device("cpu")) is None
