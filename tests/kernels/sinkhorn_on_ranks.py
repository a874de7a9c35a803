"""What test_sinkhorn_ranks.py runs on three ranks. Each compares its own rows with those of one process in float64."""

import sys
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
from torch import distributed

from comex_kernels import sinkhorn

sys.path.insert(0, str(Path(__file__).parent.parent))
from kernel_cases import assert_close, sinkhorn64

CLUSTERS = 9


def own_rows(tensor, counts, group):
    return tensor.split(counts, -2)[group.rank()]


def check(op, group, counts, leading=(), reach=1.0, **options):
    logits = reach * (2 * torch.rand(*leading, sum(counts), CLUSTERS, generator=torch.Generator().manual_seed(0)) - 1)
    logits[..., : counts[0], 0] = -torch.inf  # The first rank knows nothing of this cluster.
    plan = op(own_rows(logits, counts, group), group=group, **options)
    assert_close(plan, own_rows(sinkhorn64(logits, **options), counts, group), scale=1.0)


def check_going_on(op, group, counts):
    logits = 2 * torch.rand(sum(counts), CLUSTERS, generator=torch.Generator().manual_seed(0)) - 1
    own = own_rows(logits, counts, group)
    _, scales = op(own, iters=2, return_scales=True, group=group)
    plan = op(own, iters=2, start=scales, group=group)
    assert_close(plan, own_rows(sinkhorn64(logits, iters=4), counts, group), scale=1.0)
    assert_close(scales, sinkhorn(logits.double(), iters=2, return_scales=True)[1])  # Also on a rank without rows.


def main(backend):
    op, world, pair = partial(sinkhorn, backend=backend), distributed.group.WORLD, distributed.new_group([0, 2])
    with patch.object(distributed, "all_reduce", wraps=distributed.all_reduce) as exchange:
        check(op, world, [40, 1, 13])
    assert {call.args[0].numel() for call in exchange.call_args_list} == {CLUSTERS}
    check(op, world, [5, 0, 8], leading=(2,), iters=5, prior=torch.arange(1.0, CLUSTERS + 1))
    check(op, world, [7, 20, 3], reach=30.0)
    check_going_on(op, world, [11, 0, 6])
    check(torch.compile(op, backend="aot_eager", fullgraph=True), world, [4, 6, 3])
    if world.rank() != 1:
        check(op, pair, [3, 6])


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    for name in sys.argv[1:]:
        main(name)
    distributed.destroy_process_group()
