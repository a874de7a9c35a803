"""Makes a kernel's silent faults loud: cells that it never writes, and memory that it should not touch."""

import numpy as np
import torch

from comex_kernels.fused import (
    attention,
    channel_sums,
    colour,
    cosine,
    crops,
    cross_entropy,
    launch,
    norm,
    norm_pool,
    queue,
    sinkhorn_knopp,
)

KERNEL_MODULES = (attention, channel_sums, colour, cosine, crops, cross_entropy, norm, norm_pool, queue, sinkhorn_knopp)


def install(monkeypatch):
    for module in KERNEL_MODULES:
        monkeypatch.setattr(module, "buffer", _spoilt_buffer)
    if launch.INTERPRETED:
        _check_bounds(monkeypatch)


def _spoilt_buffer(*args, **kwargs):
    tensor = launch.buffer(*args, **kwargs)
    return tensor.fill_(torch.nan if tensor.is_floating_point() else 111)


def _check_bounds(monkeypatch):
    from triton.runtime.interpreter import InterpreterBuilder

    extents, pictures, regions = [], [], crops._regions

    def noted_regions(given, boxes):
        """The crop kernel gets its pictures as addresses in a table."""
        pictures[:] = given
        return regions(given, boxes)

    def checked_launch(kernel, programs, *args, **options):
        extents[:] = [_extent(arg) for arg in (*args, *pictures) if isinstance(arg, torch.Tensor)]
        launch.launch(kernel, programs, *args, **options)

    def check(pointers, mask):
        active = pointers.data[np.broadcast_to(mask.data.astype(bool), pointers.data.shape)]
        inside = np.zeros(active.shape, bool)
        for first, last in extents:
            inside |= (active >= first) & (active <= last)
        assert inside.all(), "a kernel touched memory outside its tensors"

    load, store = InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store

    def checked_load(self, pointers, mask, other, *rest):
        check(pointers, mask)
        assert other is not None or mask.data.all(), "a masked load without other= is undefined on a GPU"
        return load(self, pointers, mask, other, *rest)

    def checked_store(self, pointers, value, mask, *rest):
        check(pointers, mask)
        return store(self, pointers, value, mask, *rest)

    monkeypatch.setattr(InterpreterBuilder, "create_masked_load", checked_load)
    monkeypatch.setattr(InterpreterBuilder, "create_masked_store", checked_store)
    monkeypatch.setattr(crops, "_regions", noted_regions)
    for module in KERNEL_MODULES:
        monkeypatch.setattr(module, "launch", checked_launch)


def _extent(tensor):
    reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + reach * tensor.element_size()
