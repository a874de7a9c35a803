"""Gives the null GPU values. Its memory is host memory, so a CPU op can compute in place what a kernel would have.

Each op first runs on CUDA, for torch's checks and the driver's counts, and then on the CPU. During a capture, the CPU
half is kept with its tensors' addresses and not their owners. A replay then reads whatever lies there, as a graph does.
"""

import threading
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

aten = torch.ops.aten
_NOTHING_TO_COMPUTE = {
    *(aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided, aten.resize_),
    *(aten._local_scalar_dense, aten._unsafe_view, aten.set_, aten.record_stream, aten.is_pinned, aten._pin_memory),
}
# These need cuDNN or cuSOLVER, or a kernel's result decides their shape.
_ONLY_ON_THE_HOST = {aten.convolution, aten.convolution_backward, aten.nonzero, aten.equal, aten.allclose}
_ONLY_ON_THE_HOST |= {aten._linalg_eigh, aten.bincount, aten._unique2, aten.repeat_interleave}
_ONLY_ON_THE_HOST |= {aten._embedding_bag, aten._embedding_bag_forward_only}
_recording: list[Callable[[], None]] = []


def install() -> None:
    torch.backends.cudnn.enabled = False
    _record_captures()
    _interpret_one_kernel_at_a_time()
    start_thread = threading.Thread.run

    def run_with_values(thread: threading.Thread) -> None:
        with _Values():
            start_thread(thread)

    threading.Thread.run = run_with_values  # type: ignore[method-assign, assignment]
    _Values().__enter__()


class _Values(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        device = next(filter(None, map(_card_of, tree_leaves((args, kwargs)))), None)
        changes_no_value = op.is_view or torch.Tag.inplace_view in op.tags or op.overloadpacket in _NOTHING_TO_COMPUTE
        if device is None or changes_no_value:
            return op(*args, **kwargs)

        if op.overloadpacket in _ONLY_ON_THE_HOST or op.namespace == "comex" or _indexes_by_mask(op, args):
            results = _on_host(op, *tree_map(_host_view, (args, kwargs)))
            outs = tree_map(partial(_memory_for, device=device), results)
            if not torch.cuda.is_current_stream_capturing():
                _store(tree_map(_host_view, outs), results)
                return outs
        else:
            outs = op(*args, **kwargs)
        compute = partial(_compute, op, *tree_map(_host_view, (args, kwargs, outs)))
        if torch.cuda.is_current_stream_capturing():
            _recording.append(compute)
        else:
            compute()
        return outs


def _card_of(value: Any) -> torch.device | None:
    device = value.device if type(value) in (Tensor, torch.nn.Parameter) else value
    return device if isinstance(device, torch.device) and device.type == "cuda" else None


def _indexes_by_mask(op: Any, args: Any) -> bool:
    """It waits for the device, as it would on a card."""
    if op is not aten.index.Tensor or not any(index is not None and index.dtype == torch.bool for index in args[1]):
        return False
    torch.cuda.current_stream().synchronize()
    return True


def _host_view(value: Any) -> Any:
    """A CUDA tensor as a CPU tensor at the same address, which does not keep that memory alive."""
    if isinstance(value, torch.Generator) and value.device.type == "cuda":
        return torch.Generator().manual_seed(value.initial_seed())
    if _card_of(value) is None:
        return value
    if isinstance(value, torch.device):
        return torch.device("cpu")
    storage = value.untyped_storage()
    memory = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), torch.device("cpu"), storage.nbytes())
    return torch.empty(0, dtype=value.dtype).set_(memory, value.storage_offset(), value.shape, value.stride())


def _memory_for(result: Any, device: torch.device) -> Any:
    return torch.empty_like(result, device=device) if isinstance(result, Tensor) else result


def _on_host(op: Any, args: Any, kwargs: Any) -> Any:
    if op.overloadpacket in (aten._softmax, aten._log_softmax) and args[2]:  # Only CUDA widens as it goes.
        args = args[0].float(), args[1], False
    if op.overloadpacket in (aten._softmax_backward_data, aten._log_softmax_backward_data):
        args = *args[:3], args[0].dtype
    with torch.autocast("cpu", enabled=False):
        return op(*args, **kwargs)


def _compute(op: Any, args: Any, kwargs: Any, outs: Any) -> None:
    if op.namespace == "c10d":
        _exchange(op, args)
    elif op._schema.is_mutable:
        _on_host(op, args, kwargs)
    else:
        _store(outs, _on_host(op, args, kwargs))


def _store(outs: Any, results: Any) -> None:
    for out, result in zip(tree_leaves(outs), tree_leaves(results), strict=True):
        # The two backends differ in which statistics of an evaluated norm they leave empty.
        if isinstance(out, Tensor) and result is not None and result.numel():
            out.copy_(result)


def _exchange(op: Any, args: Any) -> None:
    """A collective of NCCL, done by gloo."""
    if op is torch.ops.c10d.allreduce_.default:
        dist.all_reduce(args[0][0], group=_hosts())
    elif op is torch.ops.c10d.allgather_.default:
        dist.all_gather(args[0][0], args[1][0], group=_hosts())
    elif op is torch.ops.c10d._allgather_base_.default:
        dist.all_gather(list(args[0].view(-1, *args[1].shape)), args[1], group=_hosts())
    elif op is torch.ops.c10d.broadcast_.default:
        dist.broadcast(args[0][0], args[2], group=_hosts())
    else:
        raise NotImplementedError(f"the null GPU has no values for {op}")


@cache
def _hosts() -> Any:
    return dist.new_group(backend="gloo")


def _interpret_one_kernel_at_a_time() -> None:
    """Triton's interpreter patches the language while it runs, and the loaders launch from several threads."""
    from triton.runtime.interpreter import GridExecutor

    lock, interpret = threading.Lock(), GridExecutor.__call__

    def interpret_alone(*args: Any, **kwargs: Any) -> None:
        with lock:
            interpret(*map(_host_view, args), **kwargs)  # In place: it would otherwise work on copies.

    GridExecutor.__call__ = interpret_alone


def _record_captures() -> None:
    graph_type: Any = torch.cuda.CUDAGraph
    end_capture, replay = graph_type.capture_end, graph_type.replay

    def end_and_keep(graph: Any) -> None:
        graph.recording = list(_recording)
        _recording.clear()
        end_capture(graph)

    def replay_with_values(graph: Any) -> None:
        replay(graph)
        with torch.no_grad(), _disable_current_modes():
            for compute in graph.recording:
                compute()

    graph_type.capture_end, graph_type.replay = end_and_keep, replay_with_values
