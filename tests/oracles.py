"""Independent answers, in dense float64."""

import torch


def dense_diffusion(edge_index, weights, x, time, source=0.0):
    """`exp(t [[P − I, βI], [0, 0]])` applied to `[x, x]`: the source term as a second state that stays put."""
    nodes, lanes, _ = x.shape
    sources, destinations = edge_index
    matrix = weights.new_zeros(nodes, nodes, lanes).index_put((destinations, sources), weights, accumulate=True)
    totals = matrix.sum(1, keepdim=True)
    shares = (matrix / totals.where(totals > 0, 1)).permute(2, 0, 1)
    eye = torch.eye(nodes, dtype=x.dtype).expand(lanes, -1, -1)
    top = torch.cat([shares - eye, source * eye], dim=2)
    flow = torch.linalg.matrix_exp(time * torch.cat([top, torch.zeros_like(top)], dim=1))
    return (flow[:, :nodes] @ torch.cat([x, x]).transpose(0, 1)).transpose(0, 1)


def random_problem(nodes, edges, lanes, channels, seed=0):
    """Repeats and self-loops come by chance. The last node has no edge."""
    generator = torch.Generator().manual_seed(seed)
    edge_index = torch.randint(max(nodes - 1, 1), (2, edges), generator=generator)
    weights = torch.rand(edges, lanes, generator=generator, dtype=torch.float64) + 0.05
    x, probe = torch.randn(2, nodes, lanes, channels, generator=generator, dtype=torch.float64)
    return edge_index, weights, x, probe


def value_and_gradients(function, weights, x, probe, dtype=torch.float64, device="cpu"):
    weights, x = (tensor.detach().to(device, dtype).requires_grad_() for tensor in (weights, x))
    value = function(weights, x)
    gradients = torch.autograd.grad(value, (weights, x), probe.to(device, dtype), materialize_grads=True)
    return [tensor.detach().cpu().double() for tensor in (value, *gradients)]


def relative_error(found, expected):
    return float((found - expected).norm() / expected.norm())
