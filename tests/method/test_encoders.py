import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from comex_fast.config import Preprocessing
from comex_fast.method.encoders import FROM_SCRATCH


@pytest.mark.parametrize("size", [8, 32, 33])
@pytest.mark.parametrize("name", FROM_SCRATCH)
def test_an_encoder_gives_as_many_features_as_it_declares(name, size):
    encoder = FROM_SCRATCH[name](Preprocessing(image_size=size))
    assert encoder(torch.rand(2, 3, size, size)).shape == (2, encoder.dim)


def test_slimnet_takes_under_a_third_of_smallnets_arithmetic():
    def operations(name):
        with FlopCounterMode(display=False) as counter:
            FROM_SCRATCH[name](Preprocessing(image_size=32))(torch.rand(2, 3, 32, 32))
        return counter.get_total_flops()

    assert 3 * operations("slimnet") < operations("smallnet")
