"""Times each candidate tiling of the heads' ops on this card, and writes the fastest into the kernels' table."""

import argparse
import csv
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from triton.testing import do_bench_cudagraph

from bench import null_gpu
from bench.timed import op_cases
from bench.timed.measure import ON_GPU
from bench.timed.op_cases import Op, both_ways
from comex_kernels import cosine_logits, queue_aggregate, sinkhorn, swapped_cross_entropy
from comex_kernels.fused import tile_table
from comex_kernels.fused.tile_table import Entry

# Of the largest value in torch's result or gradient.
_TOLERANCE = 1e-3


class Work(NamedTuple):
    op: Op
    inputs: list[Tensor]


def workloads() -> Iterator[Work]:
    """At the benchmarks' shapes."""
    for shape in op_cases.SINKHORN_SHAPES.values():
        yield Work(sinkhorn, op_cases.sinkhorn_inputs(*shape))
    for scale in op_cases.SCALES:
        yield Work(queue_aggregate, op_cases.queue_inputs(scale)[:3])
        yield Work(cosine_logits, op_cases.cosine_inputs(scale))
        yield Work(partial(swapped_cross_entropy, num_base_classes=op_cases.BASE_CLASSES), op_cases.loss_inputs(scale))


def choices(work: Work) -> dict[Entry, int]:
    """Each of the op's candidates at this shape, with its position."""
    found = dict[Entry, int]()
    for position in range(tile_table.MOST_CANDIDATES):
        with tile_table.pinned(position) as chosen:
            work.op(*work.inputs, backend="triton")
        found.setdefault(chosen[0], position)
    return found


def fastest(work: Work) -> Entry | None:
    """Forward and backward, from a graph. A candidate that differs from torch does not count."""
    plain, fused = (partial(work.op, backend=backend) for backend in ("torch", "triton"))
    grad = torch.randn_like(plain(*work.inputs))
    expected, run = both_ways(plain, work.inputs, grad), partial(both_ways, fused, work.inputs, grad)
    microseconds = {}
    for entry, position in choices(work).items():
        with tile_table.pinned(position):
            if all(map(_agrees, run(), expected)):
                microseconds[entry] = 1000 * do_bench_cudagraph(run)
        print(*entry, f"{microseconds[entry]:.1f} us" if entry in microseconds else "differs from torch", sep=" | ")
    return min(microseconds, key=microseconds.__getitem__, default=None)


def _agrees(own: Tensor, expected: Tensor) -> bool:
    return bool((own - expected).abs().max() <= _TOLERANCE * expected.abs().max())


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.tiles", description=__doc__)
    parser.add_argument("--out", type=Path, default=tile_table.TABLE)
    out = parser.parse_args().out
    if not ON_GPU or null_gpu.is_active():
        parser.error("it needs a real card")
    table = {entry[:3]: entry for entry in [*tile_table.entries(), *map(fastest, workloads())] if entry}
    with out.open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([Entry._fields, *sorted(table.values())])


if __name__ == "__main__":
    main()
