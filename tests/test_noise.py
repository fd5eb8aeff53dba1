import numpy as np
import pytest
import scipy.stats
import torch
from hypothesis import given
from hypothesis import strategies as st

from bronx_gnn.kernels.sparse import sparse_linear, times_in_torch
from bronx_gnn.model.inputs import features_from_tensor
from bronx_gnn.noise.addressed import Noise
from bronx_gnn.noise.keys import pair_keys
from bronx_gnn.noise.splitmix import uniform_in_torch

KEYS = pair_keys(torch.arange(20_000) // 100, torch.arange(20_000) % 100)


def test_a_keys_lanes_are_the_outputs_of_splitmix64():
    """Its mixing function leaves 0 at 0, so that key gives the generator's well-known outputs for seed 0."""
    outputs = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]
    found = uniform_in_torch(0, torch.tensor([0]), range(3))
    assert found.tolist() == [[((output >> 41) + 0.5) / 2**23 for output in outputs]]


@given(st.lists(st.integers(0, 2**62), max_size=20), st.integers(0, 99), st.integers(1, 40), st.integers(0, 2**40))
def test_a_number_depends_on_its_address_alone_and_not_on_the_implementation(keys, first, count, seed):
    keys, noise = torch.tensor(keys, dtype=torch.int64), Noise(seed, 5)
    some = noise.uniform("edges", keys.flip(0)[::2], range(first, first + count))
    everything = uniform_in_torch(noise.stream("edges"), keys, range(first + count))
    assert torch.equal(some, everything.flip(0)[::2, first:])


def test_normal_noise_is_normal():
    assert scipy.stats.kstest(Noise(0, 0).normal("edges", KEYS, range(8)).ravel(), "norm").pvalue > 0.01


def test_neighbouring_addresses_are_uncorrelated():
    draws = [
        *Noise(0, 0).normal("edges", KEYS, range(2)).T,
        Noise(1, 0).normal("edges", KEYS),
        Noise(0, 1).normal("edges", KEYS),
        Noise(0, 0).normal("halo", KEYS),
        Noise(0, 0).normal("edges", KEYS + 1),
        Noise(0, 0).normal("edges", KEYS + (1 << 32)),
    ]
    correlations = np.corrcoef([draw.ravel() for draw in draws]) - np.eye(len(draws))
    assert abs(correlations).max() < 4 / len(KEYS) ** 0.5


def test_dropout_drops_its_share_and_keeps_the_mean():
    mask = Noise(0, 0).dropout("node_dropout", KEYS, 8, 0.3)
    assert (mask == 0).float().mean() == pytest.approx(0.3, abs=0.005)
    assert mask.mean() == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize(("width", "rate"), [(8, 0.0), (8, 0.4), (192, 0.4)])
def test_sparse_dropout_is_the_dense_product_under_the_mask_of_each_node_and_feature(width, rate, monkeypatch):
    monkeypatch.setattr("bronx_gnn.kernels.sparse._ENTRIES_IN_A_BAG", 100 if rate else 1)
    generator, noise = torch.Generator().manual_seed(0), Noise(3, 7)
    x = torch.randn(20, 600, generator=generator) * (torch.rand(20, 600, generator=generator) < 0.6)
    x[4] = 0
    weight, ids = torch.randn(600, width, generator=generator, requires_grad=True), 1000 * torch.arange(20).flip(0)
    keys = pair_keys(ids.repeat_interleave(600), torch.arange(600).repeat(20))
    expected = (x * noise.dropout("input_dropout", keys, 1, rate).view(x.shape)) @ weight

    features = features_from_tensor(x.to_sparse())
    found = sparse_linear(features, ids, weight, noise, rate)
    for_gpus = times_in_torch(features, weight, ids << 32, torch.arange(600), noise.stream("input_dropout"), rate)
    grad = torch.randn(expected.shape, generator=generator)
    pairs = [(found, expected), (for_gpus, expected), [torch.autograd.grad(y, weight, grad) for y in (found, expected)]]
    for pair in pairs:
        torch.testing.assert_close(*pair, atol=1e-4, rtol=1e-4)  # Sums of 360 float32 terms.
