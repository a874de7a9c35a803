"""One classifier for all classes, in place of the experts' summed logits, which lean towards the novel ones.

It is a logistic regression on the training images' unit features: base images with their labels, and novel images
with the clusters that discovery gave them.
"""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, linear, normalize

from comex_fast.machine.transfer import upload

_FEWEST_IMAGES, _MOST_IMAGES, _IMAGES_PER_CLASS = 5000, 100_000, 100
_PENALTY = 0.05
_ITERATIONS = 60
# Unit features need large weights, and L-BFGS reaches them sooner when it works on a tenth of their size.
_SCALE = 10.0
# A class without images has no best bias: a search would lower it for as long as it went on.
_EMPTY_BIAS = -1e4


def choose_images(base: int, novel: int, seed: int, classes: int | None) -> tuple[np.ndarray, np.ndarray]:
    """Positions in the two sets: all of them, or a sample that keeps the sets' proportion.

    Where each image costs a pass through the encoder, the number of `classes` bounds the sample.
    """
    most = _MOST_IMAGES if classes is None else min(_MOST_IMAGES, max(_FEWEST_IMAGES, _IMAGES_PER_CLASS * classes))
    chosen = np.sort(np.random.default_rng(seed).permutation(base + novel)[:most])
    return chosen[chosen < base], chosen[chosen >= base] - base


def fit_readout(readout: nn.Linear, features: Tensor, labels: Tensor) -> None:
    """features [N, D], labels [N] over base classes and then clusters"""
    units = normalize(features.to(readout.weight), dim=-1)
    present, places = (own.to(units.device, non_blocking=True) for own in labels.cpu().unique(return_inverse=True))
    centre = units.mean(0)  # Uncentred, the weights and the bias trade against each other, and converge slowly.
    weight, bias = _regression(units - centre, places, len(present))
    with torch.no_grad():
        readout.weight.zero_()[present] = weight
        readout.bias.fill_(_EMPTY_BIAS)[present] = bias - weight @ centre


def _regression(inputs: Tensor, labels: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """L-BFGS reads a dozen numbers in each iteration, so it runs on the host, and only the loss on the device."""
    guess = torch.zeros(classes * (inputs.shape[1] + 1), dtype=inputs.dtype, requires_grad=True)
    optimiser = torch.optim.LBFGS([guess], max_iter=_ITERATIONS, line_search_fn="strong_wolfe")

    def parts(flat: Tensor) -> tuple[Tensor, Tensor]:
        return flat[:-classes].view(classes, -1), flat[-classes:]

    def objective() -> Tensor:
        flat = upload(guess.detach().numpy(), inputs.device).requires_grad_()
        weight, bias = parts(flat)
        penalty = _PENALTY * (_SCALE * weight).square().sum() / len(labels)
        loss = cross_entropy(linear(inputs, _SCALE * weight, bias), labels) + penalty
        both = torch.cat([loss.detach()[None], *torch.autograd.grad(loss, flat)]).cpu()
        guess.grad = both[1:]
        return both[0]

    optimiser.step(objective)
    weight, bias = parts(guess.detach().to(inputs.device))
    return _SCALE * weight, bias
