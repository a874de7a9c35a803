"""Counts arithmetic with torch's FLOP counter, where a multiply-add is two. It is slow, so give it a small trial."""

from collections.abc import Callable

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode


def count_flop(work: Callable[[], object]) -> int:
    searches, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, False  # A trial's shapes are its own.
    try:
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:  # It lacks some fused attention.
            # Its hooks for each module's share fail where a teacher reads the student's tensors without gradient.
            counter.mod_tracker.__exit__()
            work()
    finally:
        torch.backends.cudnn.benchmark = searches
    return counter.get_total_flops()
