"""Sinkhorn-Knopp's four ways of covering a problem, which docs/kernels.md compares."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup, distributed_c10d

from comex_kernels.fused import sinkhorn_kernels as kernels
from comex_kernels.fused.custom_ops import register
from comex_kernels.fused.launch import block, buffer, cdiv, chunk, launch, matrices, two_blocks
from comex_kernels.fused.tile_table import choose
from comex_kernels.plain.sinkhorn_knopp import iterations_on_one_matrix, merge_over_ranks

_RESIDENT_CELLS, _RESIDENT_SIDE = 128 * 160, 512
_WIDEST_ROW, _TALLEST_STRIP = 4096, 1024
_WARP_COLUMNS = 128


class Tiling(NamedTuple):
    way: str
    programs: int
    """How many it aims at."""
    cells: int
    warps: int


def candidates(n: int, k: int, has_ranks: bool) -> list[Tiling]:
    found, cells = [], block(n, 2**30) * sum(two_blocks(k, 8))
    if cells <= _RESIDENT_CELLS and max(n, k) <= _RESIDENT_SIDE and not has_ranks:
        found.append(Tiling("resident", 0, 0, 8 if cells > 4096 else 4))
    if n <= _TALLEST_STRIP and n < k and not has_ranks:
        found.append(Tiling("strips", 528, 8192, 8))
    if k <= _WIDEST_ROW:
        found.append(Tiling("rows", 528, 2048, 4) if k <= 1024 else Tiling("rows", 528, 4096, 8))
        found += [Tiling("rows", 264, 4096, 8)] * (n >= k)
    return [*found, Tiling("tiles", 528, 4096, 4)]


class _Passes:
    """Goes over problems that are spread on the device, and keeps their sums."""

    def __init__(
        self, how: Tiling, logits: Tensor, prior: Tensor | None, first_sums: Tensor | None, scale: float,
        group: ProcessGroup | None,
    ) -> None:  # fmt: skip
        self.how, self.logits, self.scale, self.group = how, logits, scale, group
        self.count, self.n, self.k = count, n, k = logits.shape
        self.leading = logits, logits.stride(), prior
        self.first_sums = first_sums
        self.col_sums: Tensor | None = None
        self.row_sums: Tensor | None = None
        self.level = math.log(n / k) if group is None else 0.0
        """Of the columns' sums. Their share of the rows keeps the terms from drifting, but no rank knows all rows."""
        if how.way == "strips":  # As wide as still fills the card, but never narrower than one sector of memory.
            self.block_n = block(n, _TALLEST_STRIP)
            self.block_k = block(max(1, 2 * count * k // how.programs), min(how.cells // self.block_n, 256), least=8)
        else:
            self.block_k = block(k, _WIDEST_ROW if how.way == "rows" else _WARP_COLUMNS, least=8)
            filling = max(8, 2 * count * n * cdiv(k, self.block_k) // how.programs)  # Taller ones leave the card idle.
            self.block_n = block(min(n, filling), how.cells // self.block_k, least=1)

    def iterate(self, iters: int) -> None:
        way = self.how.way
        if self.first_sums is not None and way != "rows":
            self._sum_rows(with_columns=False)
        for iteration in range(iters):
            if way != "strips":
                self._sum_columns("later" if iteration else "first")
            if way != "rows":
                self._sum_rows(with_columns=way == "strips")

    def write_plan(self, out: Tensor, scales: Tensor | None) -> None:
        if self.how.way == "rows":
            self._down("plan", out, scales, self._row_chunk(), self.block_n, self.block_k, self.how.warps)
        else:
            self._down("plan", out, scales, 4, 4, block(self.k, 256), 4)

    def _row_chunk(self) -> int:
        return chunk(self.n, self.block_n, self.how.programs // (self.count * cdiv(self.k, self.block_k)))

    def _down(
        self, stage: str, out: Tensor, scales: Tensor | None, rows: int, block_n: int, block_k: int, warps: int
    ) -> None:
        lanes = min(block_k, _WARP_COLUMNS) if block_n >= warps else block_k
        launch(
            kernels.down_kernel, self.count * cdiv(self.n, rows) * cdiv(self.k, block_k), *self.leading,
            self.first_sums, self.col_sums, self.row_sums, out, scales, self.scale, self.level, stage,
            self.n, self.k, rows, block_n, block_k // lanes, lanes, num_warps=warps,
        )  # fmt: skip

    def _sum_columns(self, stage: str) -> None:
        rows, peak_scale = self._row_chunk(), self.scale if self.first_sums is None else 1.0
        parts = buffer(self.logits, self.count, cdiv(self.n, rows), 2, self.k)
        self._down(stage, parts, None, rows, self.block_n, self.block_k, self.how.warps)
        sums = _merged(parts, peak_scale)
        if self.group is not None:
            sums = torch.stack(merge_over_ranks(sums[:, :, 0], sums[:, :, 1], peak_scale, self.group), 2)
        self._keep(sums)

    def _sum_rows(self, with_columns: bool) -> None:
        if with_columns:
            self._keep(buffer(self.logits, self.count, 1, 2, self.k))
        row_blocks = self.count * cdiv(self.n, self.block_n)
        cols = chunk(self.k, self.block_k, self.how.programs // row_blocks)
        parts = buffer(self.logits, self.count, cdiv(self.k, cols), 2, self.n)
        launch(
            kernels.across_kernel, row_blocks * parts.shape[1], *self.leading, self.first_sums, self.col_sums,
            self.row_sums if with_columns else None, parts, self.scale, self.level, with_columns, self.n, self.k, cols,
            self.block_n, self.block_k, num_warps=self.how.warps if self.block_n * self.block_k > 2048 else 4,
        )  # fmt: skip
        self.row_sums = _merged(parts, 1.0)

    def _keep(self, sums: Tensor) -> None:
        self.first_sums, self.col_sums = (sums, None) if self.first_sums is None else (self.first_sums, sums)


def _merged(parts: Tensor, scale: float) -> Tensor:
    count, chunks, _, length = parts.shape
    if chunks == 1:
        return parts
    sums, all_chunks = buffer(parts, count, 1, 2, length), block(chunks, 2**30, least=2)
    places = block(length, 1024 // all_chunks, least=4)
    launch(kernels.merge_kernel, count * cdiv(length, places), parts, sums, scale, chunks, length, all_chunks, places)
    return sums


def _outputs(
    logits: Tensor, prior: Tensor | None, start: Tensor | None, epsilon: float, iters: int, with_scales: bool, *_: Any
) -> tuple[Tensor, Tensor]:
    return buffer(logits, *logits.shape), buffer(logits, *logits.shape[:-2], int(with_scales), logits.shape[-1])


def _forward(
    logits: Tensor, prior: Tensor | None, start: Tensor | None, epsilon: float, iters: int, with_scales: bool,
    group_name: str | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    out, scales = _outputs(logits, prior, start, epsilon, iters, with_scales)
    (logits, strides), wanted = matrices(logits), scales if with_scales else None
    count, n, k = logits.shape
    prior = None if prior is None else prior.float().contiguous()
    # Earlier scales take the place of the columns' maxima.
    first_sums = None if start is None else torch.cat([-epsilon * start, torch.ones_like(start)], -2).contiguous()
    how = choose("sinkhorn", (count, n, k), candidates(n, k, group_name is not None), logits)
    if how.way == "resident":
        launch(
            kernels.resident_kernel, count, logits, strides, prior, first_sums, out, wanted, 1 / epsilon, n, k, iters,
            iterations_on_one_matrix(prior), block(n, _RESIDENT_SIDE), *two_blocks(k, 8), num_warps=how.warps,
        )  # fmt: skip
        return out, scales
    group = None if group_name is None else distributed_c10d._resolve_process_group(group_name)  # type: ignore[arg-type]
    passes = _Passes(how, logits, prior, first_sums, 1 / epsilon, group)
    passes.iterate(iters)
    passes.write_plan(out, wanted)
    return out, scales


_op = register("sinkhorn", _forward, _outputs)


def sinkhorn(*args: Any, group: ProcessGroup | None = None) -> tuple[Tensor, Tensor]:
    return _op(*args, None if group is None else group.group_name)
