"""The ops of the heads and objective: what each computes, and the checks that both backends share.

Inputs may be float32, float16 or bfloat16 with any strides. Results are float32 whatever the autocast state.
The torch backend also takes float64 and then returns it.
"""

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn.functional import pad

from comex_kernels.backends import Backend, select
from comex_kernels.plain.heads import widen
from comex_kernels.race import run


def sinkhorn(
    logits: Tensor,
    epsilon: float | Tensor = 0.05,
    iters: int = 3,
    *,
    prior: Tensor | None = None,
    group: ProcessGroup | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """Soft assignments of N rows to K clusters by Sinkhorn-Knopp, without gradient.

    Starts from `exp(logits / epsilon)`, then `iters` times scales the columns to equal sums and the rows to sum 1.
    `prior` [..., K] holds non-negative weights, on any scale, for the column sums to follow instead.
    A logit of -inf gets no mass, and a row or column that has no other is all zeros. An `epsilon` that follows a
    schedule can be a tensor of one number, which compiles once. It is never read, so one of 0 or less gives NaN.

    With a process `group`, the columns are balanced over the rows of all its ranks, and each rank gets its own rows
    back. All must call it, with equal arguments but for the rows, of which a rank may have any number or none.

    logits [..., N, K] -> [..., N, K]
    """
    _require_matrices(logits=logits)
    if group is not None and logits.shape[-2] == 0:  # The other ranks wait for its sums.
        masked_row = logits.new_full((*logits.shape[:-2], 1, logits.shape[-1]), -torch.inf)
        return sinkhorn(masked_row, epsilon, iters, prior=prior, group=group, backend=backend)[..., :0, :]
    implementation = select(backend, logits=logits, prior=prior)
    if isinstance(epsilon, Tensor):
        if epsilon.numel() != 1:
            raise ValueError(f"epsilon must be one number, but its shape is {tuple(epsilon.shape)}")
        epsilon = epsilon.detach().reshape(())
        logits, epsilon = widen(logits.detach()) / torch.where(epsilon > 0, epsilon, torch.nan), 1.0
    _require_positive(epsilon=epsilon, iters=iters)
    if prior is not None:
        if prior.shape[-1:] != logits.shape[-1:]:
            raise ValueError(f"prior {tuple(prior.shape)} needs one weight for each of {logits.shape[-1]} clusters")
        logits, prior = _broadcast(logits=logits, prior=prior.unsqueeze(-2))
    with torch.no_grad():
        if group is not None:
            return implementation.sinkhorn(logits, prior, float(epsilon), iters, group)
        return run(backend, implementation, "sinkhorn", logits, prior, float(epsilon), iters)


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
    backend: Backend = "auto",
) -> Tensor:
    """The neighbours' targets, `n = softmax(feats @ queue_feats.mT / temperature) @ queue_targets`.

    Given the rows' own `targets` [..., N, K], it returns `(alpha * targets + (1 - alpha) * n) ** (1 / sharp)` with
    rows rescaled to sum 1. `ready` is a boolean scalar on the device: while it is false, `targets` pass unchanged.
    Gradient flows to `feats` only; the queue and `targets` are constants.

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

    feats, *constants = _broadcast(**tensors)
    queue_feats, queue_targets, *own = (tensor.detach() if tensor.requires_grad else tensor for tensor in constants)
    arguments = feats, queue_feats, queue_targets, own[0] if own else None, ready
    return run(backend, implementation, "queue_aggregate", *arguments, float(temperature), float(alpha), float(sharp))


def cosine_logits(feats: Tensor, prototypes: Tensor, *, backend: Backend = "auto") -> Tensor:
    """`unit(feats) @ prototypes.mT`, with gradient to both. The prototypes are used as they are.

    feats [..., N, D], prototypes [..., C, D] -> [..., N, C]
    """
    implementation = select(backend, feats=feats, prototypes=prototypes)
    _require_matrices(feats=feats, prototypes=prototypes)
    _require_equal("feature widths", feats=feats.shape[-1], prototypes=prototypes.shape[-1])
    return run(backend, implementation, "cosine_logits", *_broadcast(feats=feats, prototypes=prototypes))


def swapped_cross_entropy(
    base_logits: Tensor,
    novel_logits: Tensor,
    labels: Tensor,
    targets: Tensor,
    num_base_classes: int,
    temperature: float = 0.1,
    *,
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
    `Nb` may be 0, and then so may `Cb`, which gives SwAV's and DINO's loss.

    Returns [H, V, Nb + Nn], scaled so that its mean is the mean over all pairs of views.
    """
    has_layout = _is_expert_layout(base_logits.shape, novel_logits.shape, labels.shape, targets.shape, num_base_classes)
    if has_layout and not len(labels):
        tables = _with_a_labelled_row(base_logits, novel_logits, num_base_classes)
        arguments = *tables, labels.new_zeros(1), targets, max(1, num_base_classes), temperature
        return swapped_cross_entropy(*arguments, backend=backend)[..., 1:]
    implementation = select(backend, base_logits=base_logits, novel_logits=novel_logits, targets=targets)
    _require_positive(temperature=temperature, num_base_classes=num_base_classes)
    if labels.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"labels must be int32 or int64, not {labels.dtype}")
    if labels.device != targets.device:
        raise ValueError(f"labels is on {labels.device}, but the other arguments are on {targets.device}")
    if not has_layout:
        shapes = _shapes(base_logits=base_logits, novel_logits=novel_logits, labels=labels, targets=targets)
        raise ValueError(
            f"with {num_base_classes} base classes, {shapes} are not two or more views of the class experts' "
            "or the batch experts' layout; see help(swapped_cross_entropy)"
        )
    tensors = base_logits, novel_logits, labels, targets
    return run(backend, implementation, "swapped_cross_entropy", *tensors, num_base_classes, float(temperature))


def _with_a_labelled_row(base: Tensor, novel: Tensor, num_base_classes: int) -> tuple[Tensor, Tensor]:
    """A first row of zeros, because the backends need one. Without base classes, it gets one that no other row has."""
    if not num_base_classes:
        base = novel.new_full((*novel.shape[1:3], 1), -torch.inf)
    shares_its_rows = base.shape[1] > 0
    return pad(base, (0, 0, 1, 0)), pad(novel, (0, 0, int(shares_its_rows), 0))


def _is_expert_layout(base: torch.Size, novel: torch.Size, labels: torch.Size, targets: torch.Size, cb: int) -> bool:
    if (len(base), len(novel), len(labels), len(targets)) != (3, 4, 1, 4):
        return False
    (views, _, base_width), (nb,), (heads, target_views, nn, k) = base, labels, targets
    class_experts = base == (views, nb + nn, cb) and novel == (heads, views, nb + nn, k)
    batch_experts = base[1] == nb and cb <= base_width <= cb + k and novel == (heads, views, nn, cb + k)
    return (class_experts or batch_experts) and views >= max(2, target_views)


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


def _shapes(**tensors: Tensor) -> str:
    return ", ".join(f"{name} {tuple(tensor.shape)}" for name, tensor in tensors.items())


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
