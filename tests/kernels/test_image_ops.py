"""Crops against Pillow, and the colour kernel against its twin, which tests/data checks against torchvision."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from comex_fast.data.batching.colour import draw_colours
from comex_fast.settings.groups import Augmentation
from comex_kernels import Shares, colour_views, resized_crops
from helpers import needs_triton
from kernel_cases import DTYPES, assert_close

RAW = (0, 0, 0), (1 / 255,) * 3
EVERYTHING = Augmentation(
    jitter=(0.4, 0.4, 0.4, 0.5), grey_prob=0.3, blur_prob=0.4, solarise_prob=0.3, equalise_prob=0.3
)


def pillows(pixels, box, size, interpolation):
    """Each channel is resized in floats, so that Pillow neither rounds nor clips between its two passes."""
    left, top, right, bottom = box.tolist()
    planes = []
    for plane in pixels:
        region = Image.fromarray(plane.astype(np.float32)).crop((min(left, right), top, max(left, right), bottom))
        resized = region.resize((size, size), Image.Resampling[interpolation.upper()])
        planes.append(np.asarray(ImageOps.mirror(resized) if left > right else resized))
    return torch.from_numpy(np.stack(planes)).clamp(0, 255)


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
@pytest.mark.parametrize(("size", "box_order"), [(1, "C"), (7, "F"), (35, "C")])
def test_crops_of_noise_are_pillows_rounded(size, box_order, interpolation, backend, device):
    rng = np.random.default_rng(size)
    arrays = [rng.integers(256, size=(3, *shape), dtype=np.uint8) for shape in [(1, 1), (9, 20), (17, 12)]]
    pictures = [torch.from_numpy(array).to(device) for array in arrays]
    pictures[1] = pictures[1].permute(1, 2, 0).contiguous().permute(2, 0, 1)
    boxes = np.array([[[0, 0, 1, 1], [0, 0, 20, 9], [2, 3, 11, 15]], [[1, 0, 0, 1], [20, 4, 3, 9], [5, 0, 0, 17]]])

    crops = resized_crops(pictures, boxes.copy(box_order), size, interpolation, backend=backend)
    assert (crops.dtype, crops.shape) == (torch.uint8, (2, 3, 3, size, size))
    assert crops.movedim(2, -1).is_contiguous()
    for view, position in np.ndindex(2, 3):
        expected = pillows(arrays[position], boxes[view, position], size, interpolation)
        torch.testing.assert_close(crops[view, position].cpu().float(), expected, rtol=0, atol=0.502)


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
@pytest.mark.parametrize("size", [3, 14, 40])
def test_crops_of_interleaved_pictures_up_to_their_edges(size, interpolation, backend, device):
    array = np.random.default_rng(size).integers(256, size=(17, 22, 3), dtype=np.uint8)
    boxes = np.array([[[0, 0, 22, 17]], [[22, 5, 18, 17]]])
    picture = torch.from_numpy(array).to(device).permute(2, 0, 1)
    for crop, box in zip(resized_crops([picture], boxes, size, interpolation, backend=backend), boxes, strict=True):
        expected = pillows(array.transpose(2, 0, 1), box[0], size, interpolation)
        torch.testing.assert_close(crop[0].cpu().float(), expected, rtol=0, atol=0.502)


def views(device, count, shape, recipe=EVERYTHING):
    rng = np.random.default_rng(shape)
    crops = torch.from_numpy(rng.integers(20, 230, size=(count, *shape, 3), dtype=np.uint8)).permute(0, 3, 1, 2)
    return crops.to(device), torch.from_numpy(draw_colours(rng, 1, count, recipe)[0]).to(device)


@pytest.mark.parametrize("shape", [(1, 1), (5, 19), (31, 23)], ids=str)
@pytest.mark.parametrize("operation", Shares._fields)
def test_each_colour_operation_equals_its_twin(operation, shape, kernels, device):
    crops, colours = views(device, 16, shape)
    shares = Shares(0, 0, 0, 0, 0)._replace(**{operation: 1})
    ours, twin = (colour_views(crops, colours, *RAW, shares=shares, backend=name) for name in (kernels, "torch"))
    assert ours.permute(0, 2, 3, 1).is_contiguous()
    # A value that lies halfway between two levels may be rounded either way.
    difference = (ours - twin).abs().round()
    assert difference.max() <= (operation in ("jitter", "grey", "blur"))
    assert difference.mean() < 0.003
    assert shape == (1, 1) or (operation, shape) == ("equalise", (5, 19)) or (ours - crops).abs().max() > 10


@pytest.mark.parametrize("dtype", DTYPES)
def test_all_operations_with_grain_and_normalisation(dtype, kernels, device):
    crops, colours = views(device, 24, (18, 30))
    torch.manual_seed(0)
    arguments = crops.contiguous(), colours, (0.5, 0.4, 0.3), (0.2, 0.3, 0.4), torch.randn(24, 30, 18).to(device).mT
    ours, twin = colour_views(*arguments, dtype=dtype, backend=kernels), colour_views(*arguments, backend="torch")
    assert ours.dtype == dtype
    # A level rounded the other way can cross the solarising threshold, or move a bin of the histogram.
    agrees = (ours - twin).abs() < 1e-4 + torch.finfo(dtype).eps * twin.abs()
    assert agrees.float().mean() > 0.995


def test_views_that_draw_nothing_are_only_normalised(kernels, device):
    crops, colours = views(device, 3, (9, 9), Augmentation(jitter_prob=0, grey_prob=0))
    assert_close(colour_views(crops, colours, (0.5,) * 3, (0.25,) * 3, backend=kernels), (crops / 255 - 0.5) * 4)


@needs_triton
def test_opcheck(device):
    arguments = *views(device, 2, (4, 6)), None, [0.5] * 3, [0.25] * 3, [True] * 5, torch.float16
    assert set(torch.library.opcheck(torch.ops.comex.colour_views.default, arguments).values()) == {"SUCCESS"}


PICTURE = torch.zeros(3, 4, 6, dtype=torch.uint8)


@pytest.mark.parametrize("box", [(0, 0, 7, 4), (7, 0, 0, 4), (0, 0, 6, 5), (-1, 0, 6, 4), (2, 0, 2, 4), (0, 3, 6, 1)])
def test_a_box_that_is_empty_or_leaves_its_picture_is_refused(box):
    with pytest.raises(ValueError, match="lie inside its picture"):
        resized_crops([PICTURE], np.array([[box]]), 4)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: resized_crops([PICTURE], np.ones((1, 1, 4)), 4), "integer boxes"),
        (lambda: resized_crops([PICTURE[:1]], np.array([[[0, 0, 1, 1]]]), 4), r"uint8 \[3, H, W\]"),
        (lambda: resized_crops([PICTURE], np.array([[[0, 0, 1, 1]]]), 4, "nearest"), "bilinear or bicubic"),
        (lambda: colour_views(PICTURE[None].float(), torch.zeros(1, 43), *RAW), "crops must be uint8"),
        (lambda: colour_views(PICTURE[None], torch.zeros(2, 43), *RAW), r"float32 \[1, 43\]"),
        (lambda: colour_views(PICTURE[None], torch.zeros(1, 43), *RAW, torch.zeros(4, 6)), "grain must be"),
        (lambda: colour_views(PICTURE[None], torch.zeros(1, 43), (0, 0, 0), (1, 0, 1)), "std above 0"),
    ],
)
def test_bad_arguments(call, words):
    with pytest.raises(ValueError, match=words):
        call()
