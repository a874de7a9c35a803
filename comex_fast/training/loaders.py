"""Builds the loader that a run's settings and machine call for."""

import torch

from comex_fast.config import Execution, Preprocessing
from comex_fast.data.images import Images
from comex_fast.data.loader import DecodingLoader, Loader
from comex_fast.data.resident import ResidentLoader
from comex_fast.data.torch_loader import TorchLoader
from comex_fast.training.memory import total_memory
from comex_fast.training.runtime import Runtime


def build_loader(images: Images, preprocessing: Preprocessing, execution: Execution, runtime: Runtime) -> Loader:
    kept_on = runtime.device if runtime.loader == "dali" else torch.device("cpu")
    budget = total_memory(kept_on) / 3 if execution.cache_gb is None else execution.cache_gb * 1e9
    arguments = images, runtime.device, preprocessing.interpolation, runtime.workers, execution.prefetch, budget
    decoder: DecodingLoader
    if runtime.loader == "dali":
        from comex_fast.data.dali_loader import DaliLoader

        decoder = DaliLoader(*arguments, hw_decoder_load=execution.hw_decoder_load)
    else:
        decoder = TorchLoader(*arguments)
    return ResidentLoader(decoder, preprocessing.image_size) if preprocessing.is_small else decoder
