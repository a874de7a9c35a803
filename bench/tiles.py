"""Times each candidate tiling of the heads' ops on this card, and writes the fastest into the kernels' table."""

import argparse
import csv
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from triton.testing import do_bench_cudagraph

from bench import null_gpu, op_cases
from bench.measure import ON_GPU
from bench.op_cases import both_ways
from comex_fast.training.kernel_check import method_faults
from comex_fast.training.op_calls import Call
from comex_kernels.fused import tile_table
from comex_kernels.fused.tile_table import Entry


class Work(NamedTuple):
    op: str
    inputs: Callable[[], list[Tensor]]
    options: dict[str, int]

    def call(self) -> Call:
        return Call(self.op, tuple(self.inputs()), self.options)


def workloads() -> Iterator[Work]:
    """At the benchmarks' shapes."""
    for shape in op_cases.SINKHORN_SHAPES.values():
        yield Work("sinkhorn", partial(op_cases.sinkhorn_inputs, *shape), {})
    for scale in op_cases.SCALES:
        yield Work("queue_aggregate", lambda scale=scale: op_cases.queue_inputs(scale)[:3], {})  # type: ignore[misc]
        yield Work("cosine_logits", partial(op_cases.cosine_inputs, scale), {})
        options = {"num_base_classes": op_cases.BASE_CLASSES}
        yield Work("swapped_cross_entropy", partial(op_cases.loss_inputs, scale), options)


def choices(work: Work) -> dict[Entry, int]:
    """Each of the op's candidates at this shape, with its position."""
    found, call = dict[Entry, int](), work.call()
    for position in range(tile_table.MOST_CANDIDATES):
        with tile_table.pinned(position) as chosen:
            call.run("triton")
        found.setdefault(chosen[0], position)
    return found


def fastest(work: Work) -> Entry:
    """Forward and backward, from a graph. A candidate that differs from torch does not count."""
    call, microseconds = work.call(), {}
    grad = torch.randn_like(call.run("torch")[0])
    for entry, position in choices(work).items():
        with tile_table.pinned(position):
            if fault := method_faults({call.name: [call]}, apart=False):
                print(*entry, *fault.values())
                continue
            run = partial(both_ways, lambda *_: call.run("triton")[0], call.leaves, grad)
            microseconds[entry] = 1000 * do_bench_cudagraph(run)
        print(*entry, f"{microseconds[entry]:.1f} us", sep=" | ")
    return min(microseconds, key=microseconds.__getitem__)


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.tiles", description=__doc__)
    parser.add_argument("--out", type=Path, default=tile_table.TABLE)
    out = parser.parse_args().out
    if not ON_GPU or null_gpu.is_active():
        parser.error("it needs a real card")
    table = {entry[:3]: entry for entry in [*tile_table.entries(), *map(fastest, workloads())]}
    with out.open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([Entry._fields, *sorted(table.values())])


if __name__ == "__main__":
    main()
