"""Counts the bytes that a step's kernels read and write, by part of the step.

A tensor counts once for each kernel that it is given to, as if caches saved nothing between kernels and everything
within one. Convolutions and the optimiser are left out: no choice here changes what they move.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from torch._inductor import ir
from triton import JITFunction

from comex_kernels.fused import crops

_PART_OF_MODULE = {"crops": "input", "colour": "input"} | dict.fromkeys(
    ["channel_sums", "norm", "norm_pool"], "encoder"
)


@contextmanager
def of_compiled_kernels() -> Iterator[Counter[str]]:
    """What one run of each graph moves that Inductor compiles inside the block, by Inductor's own account."""
    moved = Counter[str]()

    def count(nodes: list[Any]) -> list[Any]:
        for node in filter(_is_counted, nodes):
            moved[_part_of(node)] += node.get_read_write_buffers_sizes()
        return nodes

    with ExitStack() as stack:
        stack.enter_context(torch._inductor.config.patch(_post_fusion_custom_pass=count, fx_graph_cache=False))
        stack.enter_context(torch._functorch.config.patch(enable_autograd_cache=False))
        yield moved


@contextmanager
def of_our_kernels() -> Iterator[Counter[str]]:
    """What the launches of `comex_kernels` inside the block move."""
    moved, run, regions_of = Counter[str](), JITFunction.run, crops._regions

    def count_and_run(kernel: Any, *args: Any, **options: Any) -> Any:
        package, _, module = kernel.fn.__module__.rpartition(".")
        if package == "comex_kernels.fused":
            moved[_PART_OF_MODULE.get(module, "heads")] += sum(arg.nbytes for arg in args if isinstance(arg, Tensor))
        return run(kernel, *args, **options)

    def count_regions(*args: Any) -> np.ndarray:
        """The crop kernel gets its pictures as addresses."""
        regions = regions_of(*args)
        moved["input"] += 3 * int((regions[..., 1] * abs(regions[..., 2])).sum())
        return regions

    with patch.object(JITFunction, "run", count_and_run), patch.object(crops, "_regions", count_regions):
        yield moved


def _is_counted(node: Any) -> bool:
    """Our own ops count at their launches, and picking one output of several moves nothing."""
    if not node.is_extern():
        return True
    op = str(node.node.op_overload)
    return not (isinstance(node.node, ir.MultiOutput) or "convolution" in op or op.startswith("comex."))


def _part_of(node: Any) -> str:
    """A kernel that cannot be placed counts against the encoder."""
    origins = (origin for part in node.get_nodes() for origin in part.node.get_origins())
    sources = " ".join(origin.meta.get("stack_trace") or "" for origin in origins)
    if "colour.py" in sources and "resnet.py" not in sources:
        return "input"
    return "heads" if "/methods/" in sources and "embedder.py" not in sources else "encoder"
