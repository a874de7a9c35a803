"""Counts what a piece of code asks of the device."""

from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
WAITING = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten.is_nonzero}


class OpCounter(TorchDispatchMode):
    """`work` holds the operations that compute or move data; a view does neither. Custom ops are left out."""

    def __init__(self):
        super().__init__()
        self.work, self.views, self.waits = Counter(), 0, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        packet, kwargs = func.overloadpacket, kwargs or {}
        indexes = packet in (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
        by_mask = indexes and any(index is not None and index.dtype == torch.bool for index in args[1])
        to_host = packet is aten._to_copy and kwargs.get("device") == torch.device("cpu") != args[0].device
        self.waits += packet in WAITING or by_mask or to_host
        if func.is_view or packet is aten._unsafe_view:
            self.views += 1
        elif func.namespace != "comex":
            self.work[packet.__name__] += 1
        return func(*args, **kwargs)
