"""`doctor`: prints the environment, and checks each fast path against the plain one on this machine."""

import platform
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from comex_fast.config import preset
from comex_fast.data.batching.batch_loader import BatchLoader
from comex_fast.data.batching.crops import random_crops
from comex_fast.data.batching.torch_loader import TorchLoader
from comex_fast.data.finding.index import index_folder
from comex_fast.encoders.from_scratch import resnet18
from comex_fast.errors import TrainingError
from comex_fast.machine.process import using
from comex_fast.machine.runtime import Runtime, has_dali, resolve, unusable_card
from comex_fast.machine.world import World
from comex_fast.methods.batch import Rows
from comex_fast.methods.built_in import method_of
from comex_fast.methods.experts import Experts
from comex_fast.methods.method import Method, Setup
from comex_fast.methods.ops import Ops
from comex_fast.runs.provenance import package_versions
from comex_fast.settings.groups import Execution
from comex_fast.training.cuda_graph import WARM_UP_CALLS
from comex_fast.training.kernel_check import crop_faults, encoder_faults, method_faults
from comex_fast.training.loader_choice import build_loader
from comex_fast.training.op_calls import encoder_calls, method_calls
from comex_fast.training.optimisers import Rates
from comex_fast.training.step import Step
from comex_kernels.backends import triton_is_interpreted, why_not_triton


class Skipped(Exception):
    """This machine does not have what a check needs."""


def examine(device: str) -> None:
    runtime = resolve(Execution(device=device))
    print(f"Python {platform.python_version()} on {platform.platform()}, CUDA {torch.version.cuda}")
    print(", ".join(f"{name} {version}" for name, version in package_versions().items()))
    print(f"A run would use {runtime}\n")
    failed = []
    if device == "auto" and (fault := unusable_card()):
        print(f"{'GPU':<15}FAILED   {fault}")
        failed.append("GPU")
    for name, check in CHECKS.items():
        try:
            with using(runtime.device):
                verdict = f"ok       {check(runtime)}"
        except Skipped as reason:
            verdict = f"skipped  {reason}"
        except Exception as error:  # Whatever one check raises, the others still report.
            verdict = f"FAILED   {type(error).__name__}: {str(error).strip()[-600:]}"
            failed.append(name)
        print(f"{name:<15}{verdict}", flush=True)
    if failed:
        raise TrainingError(f"failed: {', '.join(failed)}")


def _kernels(runtime: Runtime) -> str:
    if reason := why_not_triton(runtime.device):
        raise Skipped(reason)
    method, rows, features = _problem(runtime)
    _refuse(method_faults(method_calls(method, runtime, features.to(runtime.dtype), rows)))
    where = "at cifar100-50's shapes" if _has_real_kernels(runtime) else "in Triton's interpreter"
    return f"all four equal torch, forward and backward, {where}"


def _image_kernels(runtime: Runtime) -> str:
    if reason := why_not_triton(runtime.device):
        raise Skipped(reason)
    size, rows = (224, 16) if _has_real_kernels(runtime) else (16, 4)
    config = preset("imagenet-a", image_size=size, treat_as_large=True, solarise_prob=0.2, equalise_prob=0.2)
    torch.manual_seed(0)
    encoder = resnet18(config.preprocessing).channels_last().to(runtime.device)
    calls = encoder_calls(encoder, config.augmentation, rows, runtime)
    _refuse(crop_faults(config.preprocessing, runtime.device) | encoder_faults(calls))
    return f"crops, colour and ResNet-18's layers equal torch at {size} px"


def _has_real_kernels(runtime: Runtime) -> bool:
    return runtime.device.type == "cuda" and not triton_is_interpreted()


def _refuse(faults: dict[str, str]) -> None:
    if faults:
        raise TrainingError("; ".join(f"{name} {fault}" for name, fault in faults.items()))


def _compilation(runtime: Runtime) -> str:
    if not runtime.compile:
        raise Skipped("there is no compiler")
    return _compare_steps(replace(runtime, cuda_graph=False), replace(runtime, cuda_graph=False, compile=False))


def _graph_capture(runtime: Runtime) -> str:
    if not runtime.cuda_graph:
        raise Skipped("it needs a CUDA device")
    return _compare_steps(runtime, replace(runtime, cuda_graph=False))


def _dali(runtime: Runtime) -> str:
    if not has_dali():
        raise Skipped("DALI is not installed")
    return _compare_with_pillow(replace(runtime, loader="dali"))


def _nvjpeg(runtime: Runtime) -> str:
    if runtime.device.type != "cuda":
        raise Skipped("it needs a CUDA device")
    return _compare_with_pillow(replace(runtime, loader="torch"))


def _compare_with_pillow(runtime: Runtime) -> str:
    config, rng = preset("imagenet-a"), np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        for number in range(4):
            coarse = Image.fromarray(rng.integers(256, size=(6, 8, 3), dtype=np.uint8))
            coarse.resize((500, 375), Image.Resampling.BICUBIC).save(Path(folder, f"{number}.jpg"))
        images, rows = index_folder(Path(folder), Path(folder, ".cache")), np.arange(4)
        crops = [random_crops(rng, images.sizes, 2, 224, config.augmentation, (0.5, 1.0))]
        loader = build_loader(images, config.preprocessing, config.execution, runtime)
        loader.keep(rows[2:])
        loaded = loader.load(rows, crops)[0].cpu()
        expected = TorchLoader(images, loaded.device, config.preprocessing, 1, 1, 0).load(rows, crops)[0]
    if not isinstance(loader, BatchLoader) or loader.refused:
        raise TrainingError("it could not decode a plain JPEG")
    difference = float((loaded.float() - expected.float()).abs().mean())
    if difference > 2:
        raise TrainingError(f"its crops differ from Pillow's by {difference:.1f} levels on average")
    return f"decoded and kept pictures on {runtime.device} are within {difference:.2f} levels of Pillow's on average"


def _problem(runtime: Runtime) -> tuple[Method, Rows, Tensor]:
    """The heads of cifar100-50 and a batch of features. Without a GPU they are small, for the interpreter's sake."""
    on_gpu = _has_real_kernels(runtime)
    config = preset("cifar100-50") if on_gpu else preset(num_heads=1, queue_size=16, hidden_dim=32, proj_dim=16)
    rows, dim, classes = 256 if on_gpu else 16, 512 if on_gpu else 32, config.data.classes
    torch.manual_seed(0)
    experts = Experts(dim, *classes, config.architecture)
    labels, features = (
        own.to(runtime.device) for own in (torch.randint(classes.base, (rows // 2,)), torch.randn(2, rows, dim))
    )
    method = method_of(config)(Setup(config, experts, Ops.on(runtime.backend))).to(runtime.device)
    return method, Rows.unplaced(labels, rows // 2), features


def _compare_steps(tried: Runtime, trusted: Runtime) -> str:
    steps, losses = WARM_UP_CALLS + 4, []
    for runtime in (tried, trusted):
        method, rows, features = _problem(runtime)
        step = Step(nn.Identity(), method, runtime, World(), Rates(method.setup.config.schedule, 1e-4))
        for index in range(steps):  # A replay that missed the new rate or the new inputs would show in the last loss.
            step.totals.zero_()
            step.learning_rate.fill_(0.005 * index)
            step([*rows, features * (1 + index) + index / 4])
        losses.append(float(step.totals[0]))
    if not abs(losses[0] - losses[1]) <= 0.02 * abs(losses[1]):
        raise TrainingError(f"the loss is {losses[0]:.4f} with it and {losses[1]:.4f} without")
    return f"the loss after {steps} steps is {losses[0]:.4f} with it and {losses[1]:.4f} without"


CHECKS: dict[str, Callable[[Runtime], str]] = {
    "kernels": _kernels,
    "image kernels": _image_kernels,
    "compilation": _compilation,
    "graph capture": _graph_capture,
    "DALI": _dali,
    "nvJPEG": _nvjpeg,
}
