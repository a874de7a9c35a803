"""Builds the loader that a run's settings and machine call for."""

import os
import sys

import torch

from comex_fast.config import Execution, Preprocessing
from comex_fast.data.images import Images
from comex_fast.data.loader import DecodingLoader, Loader
from comex_fast.data.resident import ResidentLoader
from comex_fast.data.torch_loader import TorchLoader
from comex_fast.limits import RESIDENT_SIZE
from comex_fast.training.runtime import Runtime


def build_loader(images: Images, preprocessing: Preprocessing, execution: Execution, runtime: Runtime) -> Loader:
    budget = _memory(runtime) / 3 if execution.cache_gb is None else execution.cache_gb * 1e9
    arguments = images, runtime.device, preprocessing.interpolation, runtime.workers, execution.prefetch, budget
    decoder: DecodingLoader
    if runtime.loader == "dali":
        from comex_fast.data.dali_loader import DaliLoader

        decoder = DaliLoader(*arguments, hw_decoder_load=execution.hw_decoder_load)
    else:
        decoder = TorchLoader(*arguments)
    return ResidentLoader(decoder, preprocessing.image_size) if preprocessing.image_size <= RESIDENT_SIZE else decoder


def _memory(runtime: Runtime) -> float:
    """This process's share of the memory in which its loader keeps pictures."""
    if runtime.loader == "dali" and runtime.device.type == "cuda":
        return torch.cuda.get_device_properties(runtime.device).total_memory
    total = 8e9 if sys.platform == "win32" else os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return total / int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
