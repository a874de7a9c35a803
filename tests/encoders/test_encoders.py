import pytest
import torch
import torchvision
from torch.utils.flop_counter import FlopCounterMode

from comex_fast.encoders.from_scratch import FROM_SCRATCH
from comex_fast.encoders.ops import EncoderOps
from comex_fast.encoders.resnet import ResNet18
from comex_fast.settings.groups import Preprocessing


@pytest.mark.parametrize("size", [8, 32, 33])
@pytest.mark.parametrize("name", FROM_SCRATCH)
def test_an_encoder_gives_as_many_features_as_it_declares(name, size):
    encoder = FROM_SCRATCH[name](Preprocessing(image_size=size))
    assert encoder(torch.rand(2, 3, size, size)).shape == (2, encoder.dim)


@pytest.mark.parametrize("name", ["poolnet", "slimnet"])
def test_a_summary_is_the_features_and_then_what_an_image_shares_with_its_mirror(name):
    torch.manual_seed(0)
    encoder, images = FROM_SCRATCH[name](Preprocessing(image_size=16)).eval(), torch.rand(2, 3, 16, 16)
    (features, summary), (mirrored, mirrored_summary) = encoder.summary(images), encoder.summary(images.flip(3))
    assert torch.equal(features, encoder(images)) and not torch.equal(features, mirrored)
    assert summary.shape[1] >= encoder.dim and torch.equal(summary, mirrored_summary)


def test_a_summary_can_leave_the_mirror_out():
    torch.manual_seed(0)
    encoder, images = FROM_SCRATCH["deepnet"](Preprocessing(image_size=16)).eval(), torch.rand(2, 3, 16, 16)
    plain, mirrored = (encoder.summary(own, mirrors=False)[1] for own in (images, images.flip(3)))
    assert not torch.allclose(plain, mirrored)
    torch.testing.assert_close(encoder.summary(images)[1], ((plain**2 + mirrored**2) / 2).sqrt())


def test_a_summary_tells_a_spot_in_the_middle_from_one_in_a_corner():
    torch.manual_seed(0)
    network, images = FROM_SCRATCH["deepnet"](Preprocessing(image_size=32)).network.eval(), torch.zeros(2, 3, 32, 32)
    images[0, :, 14:18, 14:18] = images[1, :, 2:6, 2:6] = torch.randn(3, 4, 4)
    whole, middle = network.with_layers(images)[1][:, :64].split(32, 1)
    torch.testing.assert_close(whole, network.patches(images).square().mean((2, 3)).sqrt())
    torch.testing.assert_close(whole[0], whole[1])
    assert (middle[0] > whole[0]).all() and (middle[1] < whole[1] / 2).all()


def test_slimnet_takes_under_a_third_of_smallnets_arithmetic():
    def operations(name):
        with FlopCounterMode(display=False) as counter:
            FROM_SCRATCH[name](Preprocessing(image_size=32))(torch.rand(2, 3, 32, 32))
        return counter.get_total_flops()

    assert 3 * operations("slimnet") < operations("smallnet")


@pytest.mark.parametrize("small_images", [False, True], ids=["strided stem", "small stem"])
def test_resnet18_trains_as_torchvisions_does(small_images, backend, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.manual_seed(0)
    ours, theirs = ResNet18(small_images).to(device), torchvision.models.resnet18()
    ours.ops, theirs.fc = EncoderOps.on(backend), torch.nn.Identity()
    if small_images:
        theirs.conv1, theirs.maxpool = torch.nn.Conv2d(3, 64, 3, padding=1, bias=False), torch.nn.Identity()
    theirs.to(device).double().load_state_dict(ours.state_dict())
    size = 9 if small_images else 34
    images, weights = torch.randn(4, 3, size, size, device=device), torch.randn(4, 512, device=device)

    def after_a_pass(network, images):
        features = network(images)
        (features * weights).sum().backward()
        gradients = {f"gradient of {name}": parameter.grad for name, parameter in network.named_parameters()}
        return {"features": features.detach()} | gradients | network.state_dict()

    actual, expected = after_a_pass(ours, images), after_a_pass(theirs, images.double())
    assert list(actual) == list(expected)
    for name, want in expected.items():
        assert (actual[name] - want).double().norm() <= 1e-3 * want.double().norm(), name
