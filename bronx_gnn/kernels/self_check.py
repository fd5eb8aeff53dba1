"""Trying a backend against the reference before it is trusted with a job."""

import torch
from torch import Tensor

from bronx_gnn.graph.adjacency import Adjacency
from bronx_gnn.kernels.reference import EdgeFactors, EdgeNoise, EdgeOffsets, NormalParameters, Reference
from bronx_gnn.noise.addressed import Noise


def disagreement(backend: Reference, device: torch.device) -> str | None:
    """What is wrong, if anything, on a small graph with a hub, an isolated node and sizes that are no powers of two."""
    try:
        # The caller may be anywhere: under `no_grad`, inference mode or autocast.
        with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False):
            found = _results(backend, device)
            expected = _results(Reference(), device)
    except Exception as error:  # A missing compiler, an old driver or an unknown GPU each raise something else.
        return f"it failed with {type(error).__name__}: {error}"
    wrong = [name for name in expected if not torch.allclose(found[name], expected[name], rtol=1e-3, atol=1e-4)]
    return f"it differs from the torch backend in the {', '.join(wrong)}" if wrong else None


def _results(backend: Reference, device: torch.device) -> dict[str, Tensor]:
    nodes = 12
    edges = 90
    lanes = 3
    channels = 5
    generator = torch.Generator().manual_seed(0)
    sources, destinations = torch.randint(nodes - 1, (2, edges), generator=generator, device="cpu")
    destinations[: edges // 2] = 0
    adjacency = Adjacency.from_edges(destinations, sources, nodes, nodes)[0].to(device)

    def leaf(*shape: int) -> Tensor:
        values = torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu")
        return values.add(0.1).to(device).requires_grad_()

    weights = leaf(edges, lanes)
    x, queries, scale_queries = (leaf(nodes, lanes, channels) for _ in range(3))
    prior = NormalParameters(leaf(nodes, lanes), leaf(nodes, lanes))
    noise = EdgeNoise(Noise(0, 0), "edges", torch.arange(edges, device=device) << 31, range(1, 1 + 2 * lanes))
    diffused = backend.series(adjacency, weights, x, (0.2, 0.5, 0.3))
    scores = backend.edge_scores(adjacency, x, queries)
    offsets = EdgeOffsets(leaf(edges, lanes), leaf(edges, lanes))
    factors = EdgeFactors(x, queries, scale_queries, -1.5, offsets)
    sample = backend.sample_edges(adjacency, factors, prior, edges - 9, noise)
    total = diffused.square().sum() + scores.square().mean() + sample.weights.square().sum() + sample.kl / 7
    gradients = torch.autograd.grad(total, (weights, x, queries, scale_queries, *prior, *offsets))
    return {
        "diffusion": diffused,
        "edge scores": scores,
        "sample of the edges": sample.weights,
        "KL": sample.kl,
        "gradients": torch.cat([each.flatten() for each in gradients]),
    }
