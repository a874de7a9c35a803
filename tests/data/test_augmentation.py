"""The colour stage and the crop boxes against torchvision, whose transforms the official code uses."""

from dataclasses import replace
from itertools import permutations

import numpy as np
import pytest
import torch
from PIL import ImageOps
from scipy.stats import ks_2samp
from torchvision import transforms
from torchvision.transforms.v2 import functional as vision

from comex_fast.data.batching.colour import Colour, draw_colours, pack_colours
from comex_fast.data.batching.crops import random_crops
from comex_fast.settings.groups import Augmentation, Preprocessing
from helpers import photo

PICTURE = photo(1, (24, 24))
CROP = vision.pil_to_tensor(PICTURE)
EVERYTHING = Augmentation(blur_prob=1, solarise_prob=1, equalise_prob=1)
RAW = Preprocessing(mean=(0, 0, 0), std=(1, 1, 1))


def coloured(changes=(0, 0, 0, 0), turns=(0, 1, 2, 3), grey=0, solarise_from=2, equalise=0, sigma=0, preprocessing=RAW):
    numbers = pack_colours(*(np.array([value]) for value in (changes, turns, grey, solarise_from, equalise, sigma)))
    return Colour(EVERYTHING, preprocessing)(CROP[None], torch.from_numpy(numbers))[0]


def assert_same(actual, expected):
    # Ours is rounded to 8 bits. torchvision's grey has 0.2989 of red, where Pillow's and ours have 0.299.
    torch.testing.assert_close(actual, expected, rtol=0, atol=0.5 / 255 + 3e-4)


@pytest.mark.parametrize("turns", list(permutations(range(4))))
def test_jitter_in_every_order(turns):
    changes = np.random.default_rng(turns).uniform(-1, 1, 4) * (0.4, 0.4, 0.4, 0.5)
    operations = vision.adjust_brightness, vision.adjust_contrast, vision.adjust_saturation, vision.adjust_hue
    expected = CROP / 255
    for index in np.argsort(turns):
        expected = operations[index](expected, float(changes[index]) + (index < 3))
    assert_same(coloured(changes, turns), expected)


def test_each_other_operation():
    assert_same(coloured(), CROP / 255)
    assert_same(coloured(changes=(0, 0, 0, 0.1)), vision.adjust_hue(CROP / 255, 0.1))
    assert_same(coloured(grey=1), vision.rgb_to_grayscale(CROP / 255, 3))
    assert_same(coloured(solarise_from=0.61), vision.solarize(CROP / 255, 0.61))
    assert_same(coloured(equalise=1), vision.pil_to_tensor(ImageOps.equalize(PICTURE)) / 255)
    padded = vision.pad(CROP / 255, [6], padding_mode="edge")
    assert_same(coloured(sigma=1.7), vision.gaussian_blur(padded, [13, 13], [1.7, 1.7])[:, 6:-6, 6:-6])
    imagenet = Preprocessing()
    assert_same(coloured(preprocessing=imagenet), vision.normalize(CROP / 255, imagenet.mean, imagenet.std))


def test_the_drawn_colours_have_torchvisions_statistics():
    torch.manual_seed(0)
    recipe, count = Augmentation(), 600
    theirs = transforms.Compose(
        [transforms.RandomApply([transforms.ColorJitter(*recipe.jitter)], 0.5), transforms.RandomGrayscale(0.1)]
    )
    expected = torch.stack([theirs(CROP / 255) for _ in range(count)])
    numbers = torch.from_numpy(draw_colours(np.random.default_rng(0), 1, count, recipe)[0])
    actual = Colour(recipe, RAW)(CROP.expand(count, -1, -1, -1), numbers)
    for statistic in (lambda x: x.mean((1, 2, 3)), lambda x: x.std((1, 2, 3)), lambda x: x[:, 0, 5, 5] - x[:, 1, 5, 5]):
        assert ks_2samp(statistic(actual).round(decimals=2), statistic(expected).round(decimals=2)).pvalue > 0.01


@pytest.mark.parametrize("size", [(500, 375), (32, 32), (900, 100)])
def test_resized_crops_have_torchvisions_statistics(size):
    torch.manual_seed(0)
    recipe, picture = replace(Augmentation(), pad_prob=0, flip_prob=0), torch.empty(1, size[1], size[0])
    drawn = [transforms.RandomResizedCrop.get_params(picture, (0.5, 1), (3 / 4, 4 / 3)) for _ in range(1000)]
    boxes = random_crops(np.random.default_rng(0), np.tile(size, (1000, 1)), 1, 8, recipe, (0.5, 1)).boxes[0]
    left, top, right, bottom = (boxes * (size * 2)).round().T
    for ours, theirs in zip((top, left, bottom - top, right - left), np.transpose(drawn), strict=True):
        assert ks_2samp(ours, theirs, method="asymp").pvalue > 0.01


def test_half_of_cifars_crops_are_shifts_and_half_are_mirrored():
    boxes = (
        32 * random_crops(np.random.default_rng(0), np.full((4000, 2), 32), 1, 32, Augmentation(), (0.5, 0.6)).boxes[0]
    )
    shifted = boxes[:, 3] - boxes[:, 1] == 32
    assert set(boxes[shifted, 1]) == set(range(-4, 5))
    assert (shifted.mean(), (boxes[:, 0] > boxes[:, 2]).mean()) == pytest.approx((0.5, 0.5), abs=0.03)
