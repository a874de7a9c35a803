"""The end of discovery with stored targets: the novel experts alone learn the last clusters, from fixed features.

Without it, the heads would answer by clusters from before the encoder's last epochs, and only as far as they had learnt
them through the augmentation. The experts also learn here to answer as one for both sets.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from comex_fast.machine.flop import count_flop
from comex_fast.machine.transfer import upload
from comex_fast.methods.batch import Batch, Rows
from comex_fast.methods.comex import ExpertLoss, own_rows
from comex_fast.methods.method import Tools
from comex_fast.methods.ops import Ops

_RATE = 5e-3
# A few epochs of a small set are too few steps for its smallest class.
_FEWEST_STEPS = 200


def fit_heads(method: ExpertLoss, base: np.ndarray, features: Tensor, tools: Tools) -> int:
    """`features` are those of the base images at the places `base`, and then of all novel ones. Returns the FLOP."""
    experts, sampler, task, device = method.experts, tools.sampler, tools.sampler.task, features.device
    steps = max(_FEWEST_STEPS, method.settings.head_epochs * sampler.steps_per_epoch)
    rng = np.random.default_rng([*sampler.seed, 2])
    known = rng.integers(len(base), size=(steps, sampler.base_rows))
    novel = rng.integers(len(task.novel), size=(steps, sampler.novel_rows))
    indices = task.indices[np.hstack([task.base[base][known], task.novel[novel]])]
    epochs, rates = np.full(steps, method.setup.config.schedule.epochs - 1), _RATE * (1 - np.arange(steps) / steps)
    draws = rates.astype(np.float32), np.hstack([known, len(base) + novel]), task.base_labels[base][known], novel
    columns = [upload(column, device) for column in (*draws, indices, epochs)]

    rate, weights = torch.zeros((), device=device), [*experts.novel, *experts.projectors.parameters()]
    optimiser = torch.optim.Adam([{"params": weights, "lr": rate}], fused=True, capturable=device.type == "cuda")
    method.train().ops = Ops.on("torch")  # In float32 these are other kernels, which so few steps would not repay.

    def take(own_rate: Tensor, places: Tensor, *rows: Tensor) -> None:
        rate.copy_(own_rate)
        batch = method.batch(features[places][None], Rows(*rows))
        method.with_extra_loss(_loss_as_one(method, batch), batch).backward()
        optimiser.step()
        method.zero_grad()
        experts.normalise_prototypes()

    first, *others = zip(*(column.unbind() for column in columns), strict=True)
    each_step, replayed = count_flop(lambda: take(*first)), tools.replayed(take)
    for step in others:
        replayed(*step)
    return steps * each_step


def _loss_as_one(method: ExpertLoss, batch: Batch) -> Tensor:
    """The classes' loss, and that of all the experts' summed logits, which otherwise lean towards the novel set."""
    logits, targets, num_base = batch.granularities[0], batch.all_targets[0], method.experts.num_base
    pairs = [pair for pair in own_rows(logits, len(batch.labels)) if pair is not None]
    apart = torch.stack([method.row_losses(pair, batch.labels, targets) for pair in pairs]).mean()
    wanted = torch.cat([one_hot(batch.labels, num_base + targets.shape[1]), pad(targets, (num_base, 0))])
    return apart - (wanted * (logits.summed() / method.settings.temperature).log_softmax(-1)).sum(-1).mean()
