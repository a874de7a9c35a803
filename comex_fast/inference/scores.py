"""The experts' logits in evaluation, and the sums of them that predictions use."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor

from comex_fast.methods.experts import Experts
from comex_fast.methods.ops import Ops


@dataclass(frozen=True)
class Scores:
    """Summed cosines at K = Cn, for N images. Experts that are switched off add nothing."""

    base: Tensor
    """[N, Cb]: the two base experts, on the base columns."""
    novel: Tensor
    """[H, N, Cn]: the two novel experts, on the novel columns."""
    joint: Tensor
    """[H, N, Cb + Cn]: all four experts."""
    base_batch: Tensor
    """[N, Cb]: the base-batch expert's share of `base`."""
    novel_batch: Tensor
    """[H, N, Cn]: the novel-batch expert's share of `novel`."""

    @classmethod
    def of(cls, experts: Experts, features: Tensor, batch_weight: float) -> Self:
        """features [N, D], on the experts' device."""
        class_experts, batch_experts = logits = experts.eval()(features[None], Ops.on("torch"))[0][0]
        heads, cb, cn = experts.num_heads, experts.num_base, experts.num_novel
        zeros = features.new_zeros(heads, features.shape[0], cb + cn)
        base_class, novel_class = zeros[0, :, :cb], zeros[..., cb:]
        base_batch, novel_batch = zeros[0], zeros
        if class_experts is not None:
            base_class, novel_class = class_experts.base[0], class_experts.novel[:, 0]
        if batch_experts is not None:
            base_batch, novel_batch = batch_weight * batch_experts.base[0], batch_weight * batch_experts.novel[:, 0]
        own_base, own_novel, joint = base_batch[:, :cb], novel_batch[..., cb:], logits.summed(batch_weight)[:, 0]
        return cls(base_class + own_base, novel_class + own_novel, joint, own_base, own_novel)
