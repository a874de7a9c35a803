"""The ops of the heads and objective: what each computes, and the checks that both backends share.

Inputs may be float32, float16 or bfloat16 with any strides. Results are float32 whatever the autocast state.
The torch backend also takes float64 and then returns it.
"""

from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from comex_kernels import plain
from comex_kernels.backends import Backend, require_indices, select
from comex_kernels.plain.heads import packed_widths, widen


def sinkhorn(
    logits: Tensor,
    epsilon: float | Tensor = 0.05,
    iters: int = 3,
    *,
    prior: Tensor | None = None,
    start: Tensor | None = None,
    return_scales: bool = False,
    group: ProcessGroup | None = None,
    backend: Backend = "auto",
) -> Any:
    """Soft assignments of N rows to K clusters by Sinkhorn-Knopp, without gradient.

    Starts from `exp(logits / epsilon)`, then `iters` times scales the columns to equal sums and the rows to sum 1.
    `prior` [..., K] holds non-negative weights, on any scale, for the column sums to follow instead.
    A logit of -inf gets no mass, and a row or column that has no other is all zeros. An `epsilon` that follows a
    schedule can be a tensor of one number, which compiles once. It is never read, so one of 0 or less gives NaN.

    With `return_scales` the result is a pair, whose second part holds the logarithms of the columns' scales [..., K].
    Given those as `start`, a call goes on from them, so that two calls on the same logits equal one with all their
    iterations. Logits that have changed little then need few.

    With a process `group`, the columns are balanced over the rows of all its ranks, and each rank gets its own rows
    back. All must call it, with equal arguments but for the rows, of which a rank may have any number or none.

    logits [..., N, K] -> [..., N, K]
    """
    _require_matrices(logits=logits)
    has_no_rows = group is not None and logits.shape[-2] == 0
    if has_no_rows:  # The other ranks wait for its sums.
        logits = logits.new_full((*logits.shape[:-2], 1, logits.shape[-1]), -torch.inf)
    implementation = select(backend, logits=logits, prior=prior, start=start)
    if isinstance(epsilon, Tensor):
        if epsilon.numel() != 1:
            raise ValueError(f"epsilon must be one number, but its shape is {tuple(epsilon.shape)}")
        epsilon = epsilon.detach().reshape(())
        logits, epsilon = widen(logits.detach()) / torch.where(epsilon > 0, epsilon, torch.nan), 1.0
    _require_positive(epsilon=epsilon, iters=iters)
    columns = {name: own for name, own in (("prior", prior), ("start", start)) if own is not None}
    for name, own in columns.items():
        if own.shape[-1:] != logits.shape[-1:]:
            raise ValueError(f"{name} {tuple(own.shape)} needs one number for each of {logits.shape[-1]} clusters")
        own = widen(own.detach()).unsqueeze(-2)
        columns[name] = own / own.mean(-1, keepdim=True) if name == "prior" else own
    logits, *broadcast = _broadcast(logits=logits.detach() if logits.requires_grad else logits, **columns)
    columns = dict(zip(columns, broadcast, strict=True))
    arguments = logits, columns.get("prior"), columns.get("start"), float(epsilon), iters, return_scales
    plan, scales = implementation.sinkhorn(*arguments, group=group)
    plan = plan[..., :0, :] if has_no_rows else plan
    return (plan, (scales - scales.amax(-1, keepdim=True)).squeeze(-2)) if return_scales else plan


def pack_queue(queue_feats: Tensor, queue_targets: Tensor, *, backend: Backend = "auto") -> Tensor:
    """Slots of a queue in the form that the kernels read: each number as a high and a low half in bfloat16.

    queue_feats [..., Q, D], queue_targets [..., Q, K] -> [..., Q, 2, about D + K]
    """
    implementation = select(backend, queue_feats=queue_feats, queue_targets=queue_targets)
    _require_matrices(queue_feats=queue_feats, queue_targets=queue_targets)
    _require_equal("queue lengths", queue_feats=queue_feats.shape[-2], queue_targets=queue_targets.shape[-2])
    return implementation.pack_queue(
        *_broadcast(queue_feats=queue_feats.detach(), queue_targets=queue_targets.detach())
    )


def queue_aggregate(
    feats: Tensor,
    queue_feats: Tensor,
    queue_targets: Tensor,
    temperature: float = 0.1,
    *,
    targets: Tensor | None = None,
    alpha: float = 0.5,
    sharp: float = 1.0,
    ready: Tensor | None = None,
    packed: Tensor | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """The neighbours' targets, `n = softmax(feats @ queue_feats.mT / temperature) @ queue_targets`.

    Given the rows' own `targets` [..., N, K], it returns `(alpha * targets + (1 - alpha) * n) ** (1 / sharp)` with
    rows rescaled to sum 1. `ready` is a boolean scalar on the device: while it is false, `targets` pass unchanged.
    Gradient flows to `feats` only; the queue and `targets` are constants. The kernels pack the queue in each call,
    unless the caller keeps it so, by `pack_queue` of each new row, and gives that as `packed`.

    feats [..., N, D], queue_feats [..., Q, D], queue_targets [..., Q, K] -> [..., N, K]
    """
    tensors = {"feats": feats, "queue_feats": queue_feats, "queue_targets": queue_targets}
    if targets is not None:
        tensors["targets"] = targets
    implementation = select(backend, **tensors)
    _require_matrices(**tensors)
    _require_positive(temperature=temperature, sharp=sharp)
    _require_equal("feature widths", feats=feats.shape[-1], queue_feats=queue_feats.shape[-1])
    _require_equal("queue lengths", queue_feats=queue_feats.shape[-2], queue_targets=queue_targets.shape[-2])
    _require_constant(alpha=alpha)
    if not 0 <= alpha <= 1:
        raise ValueError(f"alpha must lie between 0 and 1, not {alpha}")
    if targets is not None:
        _require_equal("row counts", feats=feats.shape[-2], targets=targets.shape[-2])
        _require_equal("cluster counts", queue_targets=queue_targets.shape[-1], targets=targets.shape[-1])
    elif ready is not None or sharp != 1:
        raise ValueError("sharp and ready apply to the mixture, so they need targets")
    if ready is not None and (ready.dtype != torch.bool or ready.ndim != 0 or ready.device != feats.device):
        raise ValueError(f"ready must be a boolean scalar on {feats.device}")

    width = packed_widths(feats.shape[-1], queue_targets.shape[-1])[1]
    if max(queue_feats.shape[-2], feats.shape[-2]) * width >= 2**30 and implementation is not plain:
        raise ValueError("the kernels take a queue and rows of fewer than 2**30 numbers; use backend='torch'")
    if packed is not None:
        shape = *_broadcast(queue_feats=queue_feats, queue_targets=queue_targets)[0].shape[:-1], 2, width
        if (packed.shape, packed.dtype, packed.device) != (shape, torch.bfloat16, feats.device):
            raise ValueError(f"packed must be bfloat16 {shape} on {feats.device}, as pack_queue gives it")

    feats, *constants = _broadcast(**tensors)
    queue_feats, queue_targets, *own = (tensor.detach() if tensor.requires_grad else tensor for tensor in constants)
    arguments = feats, queue_feats, queue_targets, packed, own[0] if own else None, ready
    return implementation.queue_aggregate(*arguments, float(temperature), float(alpha), float(sharp))


def cosine_logits(feats: Tensor, prototypes: Tensor, *, backend: Backend = "auto") -> Tensor:
    """`unit(feats) @ prototypes.mT`, with gradient to both. The prototypes are used as they are.

    feats [..., N, D], prototypes [..., C, D] -> [..., N, C]
    """
    implementation = select(backend, feats=feats, prototypes=prototypes)
    _require_matrices(feats=feats, prototypes=prototypes)
    _require_equal("feature widths", feats=feats.shape[-1], prototypes=prototypes.shape[-1])
    return implementation.cosine_logits(*_broadcast(feats=feats, prototypes=prototypes))


def swapped_cross_entropy(
    base_logits: Tensor | None,
    novel_logits: Tensor,
    labels: Tensor | None,
    targets: Tensor,
    num_base_classes: int = 0,
    temperature: float = 0.1,
    *,
    label_smoothing: float = 0.0,
    backend: Backend = "auto",
) -> Tensor:
    """Each row's cross-entropy between one view's logits and the other views' targets.

    For each of H heads and V views, picture a table of `Nb + Nn` rows and `Cb + K` columns. `base_logits` fill its
    top-left corner, `novel_logits` its bottom-right corner, and any other cell is zero. There are two layouts:

        class experts   base_logits [V, Nb + Nn, Cb]            novel_logits [H, V, Nb + Nn, K]
        batch experts   base_logits [V, Nb, Cb + (0 to K)]      novel_logits [H, V, Nn, Cb + K]

    A base row's target is its entry of `labels` [Nb], below `Cb`. A novel row's is its entry of `targets`
    [H, T, Nn, K], over the last K columns. The first T <= V views give targets and every other view predicts them.
    Gradient flows to both logits and to `targets`. A logit of -inf masks its class, and costs nothing without a target.

    Stored `targets` [Nn, K] are constants that every head and view predicts, so one view is enough.
    `label_smoothing` spreads that share of a row's target evenly over the columns of its own set.
    With None for `base_logits` and `labels`, every row and column is novel, which gives SwAV's and DINO's loss.

    Returns [H, V, Nb + Nn], scaled so that its mean is the mean over all pairs of views.
    """
    labels = labels if labels is not None and labels.numel() else None
    base_logits = base_logits if base_logits is not None and base_logits.numel() else None
    implementation = select(backend, novel_logits=novel_logits, base_logits=base_logits, targets=targets)
    _require_positive(temperature=temperature)
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must lie between 0 and 1, not {label_smoothing}")
    if labels is not None:
        require_indices("labels", labels, targets.device)
    if not _is_expert_layout(base_logits, novel_logits, labels, targets, num_base_classes):
        shapes = _shapes(base_logits=base_logits, novel_logits=novel_logits, labels=labels, targets=targets)
        raise ValueError(
            f"with {num_base_classes} base classes, {shapes} are not two or more views of the class experts' "
            "or the batch experts' layout; see help(swapped_cross_entropy)"
        )
    tensors = novel_logits, base_logits, labels, targets.detach() if targets.ndim == 2 else targets
    return implementation.swapped_cross_entropy(*tensors, num_base_classes, float(temperature), float(label_smoothing))


def _is_expert_layout(base: Tensor | None, novel: Tensor, labels: Tensor | None, targets: Tensor, cb: int) -> bool:
    if novel.ndim != 4 or targets.ndim not in (2, 4) or (labels is not None and (labels.ndim != 1 or cb < 1)):
        return False
    (heads, views), (nn, k), nb = novel.shape[:2], targets.shape[-2:], 0 if labels is None else len(labels)
    if targets.ndim == 4 and (len(targets) != heads or views < max(2, targets.shape[1])):
        return False
    if base is None:
        return labels is None and cb >= 0 and novel.shape[2:] == (nn, cb + k)
    class_experts = base.shape == (views, nb + nn, cb) and novel.shape[2:] == (nb + nn, k)
    batch_experts = base.shape[:-1] == (views, nb) and cb <= base.shape[-1] <= cb + k
    return class_experts or (batch_experts and novel.shape[2:] == (nn, cb + k))


def _broadcast(**matrices: Tensor) -> list[Tensor]:
    """Give stacks of matrices the same leading axes."""
    leading = [tensor.shape[:-2] for tensor in matrices.values()]
    if all(shape == leading[0] for shape in leading):
        return list(matrices.values())
    try:
        common = torch.broadcast_shapes(*leading)
    except RuntimeError:
        raise ValueError(f"the leading axes of {_shapes(**matrices)} do not broadcast") from None
    return [tensor.expand(*common, -1, -1) for tensor in matrices.values()]


def _shapes(**tensors: Tensor | None) -> str:
    return ", ".join(f"{name} {tuple(tensor.shape)}" for name, tensor in tensors.items() if tensor is not None)


def _require_matrices(**tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if tensor.ndim < 2:
            raise ValueError(f"{name} needs at least two axes, but its shape is {tuple(tensor.shape)}")


def _require_constant(**values: object) -> None:
    for name, value in values.items():
        if isinstance(value, Tensor) and value.requires_grad:
            advice = "To learn a temperature, divide the logits or the features by it, and pass 1"
            raise TypeError(f"{name} is a constant of this op, so it would get no gradient. {advice}")


def _require_positive(**values: float) -> None:
    _require_constant(**values)
    for name, value in values.items():
        if not value > 0:
            raise ValueError(f"{name} must be positive, not {value}")


def _require_equal(what: str, **sizes: int) -> None:
    first, second = sizes.values()
    if first != second:
        raise ValueError(f"the {what} differ: " + ", ".join(f"{name} has {size}" for name, size in sizes.items()))
