from pathlib import Path

from comex_kernels.backends import triton_is_interpreted
from helpers import torchrun


def test_three_ranks_with_unequal_rows_equal_one_process():
    backends = ["torch", "triton"] if triton_is_interpreted() else ["torch"]
    torchrun(3, Path(__file__).with_name("sinkhorn_on_ranks.py"), *backends)
