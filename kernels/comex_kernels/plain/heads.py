"""The ops of the heads and objective in plain torch. `comex_kernels.ops` documents and checks the arguments."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

NORM_FLOOR = 1e-12
# Keeps the logarithm in the sharpening finite where a mixed target has underflowed to zero.
MIXTURE_FLOOR = 1e-30


def packed_widths(features: int, clusters: int) -> tuple[int, int]:
    """Where a packed slot's targets begin, and where they end. Both parts are padded for aligned loads."""
    start = features + -features % 16
    return start, start + clusters + -clusters % 16


def pack_queue(queue_feats: Tensor, queue_targets: Tensor) -> Tensor:
    both = torch.cat([pad(own.float(), (0, -own.shape[-1] % 16)) for own in (queue_feats, queue_targets)], -1)
    # Compiled, a cast there and back would be dropped, and the low half with it.
    high = ((both.view(torch.int32) + 0x8000) & -0x10000).view(torch.float32)
    return torch.stack([high, both - high], -2).bfloat16()


def queue_aggregate(
    feats: Tensor,
    queue_feats: Tensor,
    queue_targets: Tensor,
    packed: Tensor | None,
    targets: Tensor | None,
    ready: Tensor | None,
    temperature: float,
    alpha: float,
    sharp: float,
) -> Tensor:
    weights = matmul(widen(feats) / temperature, queue_feats.mT).softmax(-1)
    neighbours = matmul(weights, queue_targets)
    if targets is None:
        return neighbours
    mixture = alpha * widen(targets) + (1 - alpha) * neighbours
    sharpened = (mixture.clamp_min(MIXTURE_FLOOR).log() / sharp).softmax(-1)
    return sharpened if ready is None else torch.where(ready, sharpened, targets)


def cosine_logits(feats: Tensor, prototypes: Tensor) -> Tensor:
    feats = widen(feats)
    return matmul(feats, prototypes.mT) / torch.linalg.vector_norm(feats, dim=-1, keepdim=True).clamp_min(NORM_FLOOR)


def swapped_cross_entropy(
    novel_logits: Tensor,
    base_logits: Tensor | None,
    labels: Tensor | None,
    targets: Tensor,
    num_base_classes: int,
    temperature: float,
    smoothing: float,
) -> Tensor:
    novel, targets = widen(novel_logits) / temperature, widen(targets)
    (heads, views), clusters, base_rows = novel.shape[:2], targets.shape[-1], 0 if labels is None else len(labels)
    if base_logits is None:
        novel_logs = novel.log_softmax(-1)
    elif (base := widen(base_logits) / temperature).shape[1] > base_rows:  # The class experts share every row.
        logs = torch.cat([base.expand(heads, -1, -1, -1), novel], -1).log_softmax(-1)
        base_logs, novel_logs = logs.split([base_rows, logs.shape[2] - base_rows], 2)
    else:
        base_logs = pad(base, (0, num_base_classes + clusters - base.shape[-1])).log_softmax(-1)[None]
        novel_logs = novel.log_softmax(-1)

    wanted = targets * (1 - smoothing) + smoothing / clusters if smoothing else targets
    pairs: Tensor | float = 1.0
    weight = 1.0
    if targets.ndim == 4:  # others[v, u] says whether view v predicts the targets of view u.
        others = 1 - torch.eye(views, targets.shape[1], dtype=targets.dtype, device=targets.device)
        wanted, pairs = (others[:, :, None, None] * wanted[:, None]).sum(2), others.sum(1, keepdim=True)
        weight = views / (targets.shape[1] * (views - 1))
    cluster_logs = novel_logs[..., -clusters:]
    # A masked logit costs nothing where it has no target.
    losses = (wanted * cluster_logs.masked_fill(cluster_logs.isneginf() & (wanted == 0), 0)).sum(-1)
    if labels is not None:
        labelled = base_logs.gather(-1, labels.long()[:, None].expand(*base_logs.shape[:3], 1)).squeeze(-1)
        if smoothing:
            labelled = (1 - smoothing) * labelled + smoothing * base_logs[..., :num_base_classes].mean(-1)
        losses = torch.cat([(labelled * pairs).expand(heads, -1, -1), losses], -1)
    return losses * -weight


def is_observed(tensor: Tensor) -> bool:
    """Whether a compiler, a tracer, a dispatch mode or a subclass needs to see each op, and may have no values."""
    if torch.compiler.is_compiling() or type(tensor) not in (Tensor, torch.nn.Parameter):
        return True
    return tensor.is_meta or torch._C._len_torch_dispatch_stack() > 0 or torch.jit.is_tracing()


def widen(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """In the wider of the two types, forwards and backwards, whatever the autocast state. The leading axes agree."""
    dtype = torch.promote_types(left.dtype, right.dtype)
    product = _CompiledProduct.apply if torch.compiler.is_compiling() else _product
    return product(left.to(dtype), right.to(dtype))


def _product(left: Tensor, right: Tensor) -> Tensor:
    with torch.autocast(left.device.type, enabled=False):
        return left @ right


class _CompiledProduct(torch.autograd.Function):
    """By default, torch.compile runs a backward pass under the autocast that surrounds the compiled call."""

    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor) -> Tensor:
        ctx.save_for_backward(left, right)
        return _product(left, right)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        left, right = ctx.saved_tensors
        return _product(grad, right.mT), _product(left.mT, grad)
