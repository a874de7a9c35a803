"""Fused and plain training agree over 32 steps, in every loss and in the last weights."""

import pytest
import torch
from torch.nn.functional import normalize

from comex_kernels import cosine_logits, pack_queue, queue_aggregate, sinkhorn, swapped_cross_entropy
from kernel_cases import assert_close

STEPS, VIEWS, BASE_ROWS, NOVEL_ROWS, SLOTS, INPUTS, WIDTH, BASE_CLASSES, CLUSTERS = 32, 2, 3, 5, 15, 12, 16, 2, 3


class QueuedTargets:
    """The paper's targets: Sinkhorn's plan, mixed with the neighbours' once the queue is full."""

    smoothing = 0.0

    def __init__(self, backend, device):
        self.backend, self.count = backend, 0
        self.feats, self.targets = (torch.zeros(1, VIEWS, SLOTS, size, device=device) for size in (WIDTH, CLUSTERS))
        self.packed = pack_queue(self.feats, self.targets, backend="torch")

    def __call__(self, feats, logits, _):
        queries, own = normalize(feats, dim=-1), sinkhorn(logits, backend=self.backend)
        slots = slice(self.count % SLOTS, self.count % SLOTS + NOVEL_ROWS)
        self.feats[:, :, slots], self.targets[:, :, slots] = queries.detach(), own
        self.packed[:, :, slots] = pack_queue(queries, own, backend="torch")
        self.count += NOVEL_ROWS
        mixing = {"targets": own, "sharp": 0.5, "ready": torch.tensor(self.count >= SLOTS, device=own.device)}
        return queue_aggregate(queries, self.feats, self.targets, **mixing, packed=self.packed, backend=self.backend)


class StoredTargets:
    """The fast recipe's targets, which are constants of each image."""

    smoothing = 0.1

    def __init__(self, backend, device):
        self.table = (4 * torch.eye(CLUSTERS, device=device)).softmax(-1)

    def __call__(self, feats, logits, clusters):
        return self.table[clusters]


def train(kind, backend, device):
    """The losses, and the weights before and after, of a projector and two class experts on noisy classes."""
    generator, targets_of = torch.Generator().manual_seed(0), kind(backend, device)

    def noise(*shape):
        return torch.randn(shape, generator=generator).to(device)

    centres = noise(BASE_CLASSES + CLUSTERS, INPUTS)
    first = [noise(INPUTS, WIDTH) / INPUTS**0.5, normalize(noise(BASE_CLASSES + CLUSTERS, WIDTH), dim=-1)]
    projector, prototypes = weights = [weight.clone().requires_grad_() for weight in first]
    optimiser, losses = torch.optim.SGD(weights, lr=0.02, momentum=0.9), []
    for step in range(STEPS):
        labels = (step + torch.arange(BASE_ROWS, device=device)) % BASE_CLASSES
        clusters = (step + torch.arange(NOVEL_ROWS, device=device)) % CLUSTERS
        inputs = centres[torch.cat([labels, BASE_CLASSES + clusters])]
        feats = (inputs + 0.3 * noise(VIEWS, *inputs.shape)) @ projector
        logits = cosine_logits(feats.flatten(0, 1), normalize(prototypes, dim=-1), backend=backend)
        base, novel = logits.unflatten(0, (VIEWS, -1)).split([BASE_CLASSES, CLUSTERS], -1)
        targets = targets_of(feats[None, :, BASE_ROWS:], novel[None, :, BASE_ROWS:], clusters)
        loss = swapped_cross_entropy(
            base, novel[None], labels, targets, BASE_CLASSES, label_smoothing=kind.smoothing, backend=backend
        ).mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.detach())
    return torch.stack(losses), first, [weight.detach() for weight in weights]


@pytest.mark.parametrize("kind", [pytest.param(QueuedTargets, marks=pytest.mark.slow), StoredTargets])
def test_fused_and_plain_training_agree(kind, kernels, device):
    expected_losses, first, expected_weights = train(kind, "torch", device)
    losses, _, weights = train(kind, kernels, device)
    assert expected_losses[-4:].mean() < expected_losses[:4].mean() / 2
    assert_close(losses, expected_losses)
    for weight, expected, start in zip(weights, expected_weights, first, strict=True):
        assert (expected - start).abs().max() > 0.05
        assert_close(weight, expected)
