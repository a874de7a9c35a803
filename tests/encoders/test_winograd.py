import pytest
import torch
from torch.nn.functional import conv2d

from comex_fast.encoders import winograd
from comex_fast.encoders.from_scratch import deepnet
from comex_fast.settings.groups import Preprocessing


@pytest.mark.parametrize("size", [(1, 1), (2, 3), (4, 4), (6, 6), (7, 12), (16, 5)])
def test_it_is_the_direct_convolution_forwards_and_backwards(size):
    torch.manual_seed(0)
    maps, weight = torch.randn(*size, 3, 5, requires_grad=True), torch.randn(7, 5, 3, 3, requires_grad=True)
    out = winograd.convolve(maps, weight)[0]
    exact = conv2d(maps.double().permute(2, 3, 0, 1), weight.double(), padding=1).permute(2, 3, 0, 1)
    grad = torch.randn_like(out)
    actual, expected = ([own, *torch.autograd.grad(own, [maps, weight], grad.to(own))] for own in (out, exact))
    for got, wanted in zip(actual, expected, strict=True):
        assert (got - wanted).abs().max() < 1e-5 * wanted.abs().max()


def test_deepnet_gives_the_same_features_with_either_convolution(monkeypatch):
    torch.manual_seed(0)
    network, images = deepnet(Preprocessing(20), 16).network, torch.randn(6, 3, 20, 20)
    network.patches.fit(images)
    fast = network.with_layers(images)[1]
    monkeypatch.setattr(winograd, "suits", lambda _: False)
    torch.testing.assert_close(fast, network.with_layers(images)[1], atol=1e-4, rtol=0)
