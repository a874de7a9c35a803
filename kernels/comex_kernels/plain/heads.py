"""The ops of the heads and objective in plain torch. `comex_kernels.ops` documents and checks the arguments."""

import torch
from torch import Tensor

NORM_FLOOR = 1e-12
# Keeps the logarithm in the sharpening finite where a mixed target has underflowed to zero.
MIXTURE_FLOOR = 1e-30


def sinkhorn(logits: Tensor, prior: Tensor | None, epsilon: float, iters: int) -> Tensor:
    logits = _widen(logits)
    # Shifting before dividing keeps the digits that a small epsilon would push out of float32.
    log_plan = (logits - logits.amax(-2, keepdim=True)) / epsilon
    if prior is None:
        for _ in range(iters):
            log_plan = log_plan.log_softmax(-2).log_softmax(-1)
        return log_plan.exp()
    log_prior = _widen(prior).log()
    for _ in range(iters):
        # The prior stays out of log_plan, where a weight of zero would leave a column of -inf to normalise.
        log_plan = log_plan.log_softmax(-2)
        log_plan = log_plan - (log_plan + log_prior).logsumexp(-1, keepdim=True)
    return (log_plan + log_prior).softmax(-1)


def queue_aggregate(
    feats: Tensor,
    queue_feats: Tensor,
    queue_targets: Tensor,
    targets: Tensor | None,
    ready: Tensor | None,
    temperature: float,
    alpha: float,
    sharp: float,
) -> Tensor:
    weights = _matmul(_widen(feats) / temperature, queue_feats.mT).softmax(-1)
    neighbours = _matmul(weights, queue_targets)
    if targets is None:
        return neighbours
    mixture = alpha * _widen(targets) + (1 - alpha) * neighbours
    sharpened = (mixture.clamp_min(MIXTURE_FLOOR).log() / sharp).softmax(-1)
    return sharpened if ready is None else torch.where(ready, sharpened, targets)


def cosine_logits(feats: Tensor, prototypes: Tensor) -> Tensor:
    feats = _widen(feats)
    return _matmul(feats, prototypes.mT) / torch.linalg.vector_norm(feats, dim=-1, keepdim=True).clamp_min(NORM_FLOOR)


def swapped_cross_entropy(
    base_logits: Tensor,
    novel_logits: Tensor,
    labels: Tensor,
    targets: Tensor,
    num_base_classes: int,
    temperature: float,
) -> Tensor:
    base, novel, targets = _widen(base_logits) / temperature, _widen(novel_logits) / temperature, _widen(targets)
    heads, target_views, _, clusters = targets.shape
    views, base_rows = len(base), len(labels)

    if base.shape[1] > base_rows:  # The class experts share every row.
        log_sums = torch.logaddexp(base.logsumexp(-1), novel.logsumexp(-1))
        base_log_sums, novel_log_sums = log_sums[..., :base_rows], log_sums[..., base_rows:]
        base, novel = base[:, :base_rows], novel[:, :, base_rows:]
    else:
        base_log_sums, novel_log_sums = base.logsumexp(-1), novel.logsumexp(-1)
        if zeros := num_base_classes + clusters - base.shape[-1]:
            base_log_sums = torch.logaddexp(base_log_sums, base.new_full((), zeros).log())

    # others[v, u] says whether view v predicts the targets of view u.
    others = 1 - torch.eye(views, target_views, dtype=targets.dtype, device=targets.device)
    swapped = (others[:, :, None, None] * targets[:, None]).sum(2)
    labelled = base.gather(-1, labels.long()[:, None].expand(views, -1, 1)).squeeze(-1)
    base_losses = (base_log_sums - labelled) * others.sum(1, keepdim=True)
    novel_losses = (swapped * (novel_log_sums[..., None] - novel[..., -clusters:])).sum(-1)
    losses = torch.cat([base_losses.expand(heads, -1, -1), novel_losses], -1)
    return losses * (views / (target_views * (views - 1)))


def _widen(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _matmul(left: Tensor, right: Tensor) -> Tensor:
    dtype = torch.promote_types(left.dtype, right.dtype)
    with torch.autocast(left.device.type, enabled=False):
        return left.to(dtype) @ right.to(dtype)
