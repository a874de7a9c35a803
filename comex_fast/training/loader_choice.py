"""Builds the loader that a run's settings and machine call for."""

import logging

import torch

from comex_fast.config import Execution, Preprocessing
from comex_fast.data.batch_loader import BatchLoader
from comex_fast.data.decoders import Decoder, TorchvisionDecoder
from comex_fast.data.images import Images
from comex_fast.data.loader import DecodingLoader, Loader
from comex_fast.data.probing import Kind
from comex_fast.data.resident import ResidentLoader
from comex_fast.data.torch_loader import TorchLoader
from comex_fast.machine.memory import total_memory
from comex_fast.machine.runtime import Runtime
from comex_fast.training.kernel_check import choose_backends, crop_faults

logger = logging.getLogger(__name__)


def build_loader(images: Images, preprocessing: Preprocessing, execution: Execution, runtime: Runtime) -> Loader:
    decoder = _batch_decoder(images, preprocessing, execution, runtime)
    kept_on = torch.device("cpu") if decoder is None else runtime.device
    budget = total_memory(kept_on) / 3 if execution.cache_gb is None else execution.cache_gb * 1e9
    arguments = images, runtime.device, preprocessing, runtime.workers, execution.prefetch, budget
    loader: DecodingLoader
    if decoder is None:
        loader = TorchLoader(*arguments)
    else:
        uses_kernel = runtime.backend == "triton" and runtime.device.type == "cuda"
        faults = crop_faults(preprocessing, runtime.device) if uses_kernel else {}
        backend = choose_backends(faults, execution.backend).get("resized_crops", runtime.backend)
        loader = BatchLoader(*arguments, decoder=decoder, backend=backend)
    return ResidentLoader(loader, preprocessing.image_size) if preprocessing.is_small else loader


def _batch_decoder(
    images: Images, preprocessing: Preprocessing, execution: Execution, runtime: Runtime
) -> Decoder | None:
    """None where Pillow decodes everything."""
    if runtime.loader == "dali":
        from comex_fast.data.dali_decoder import DaliDecoder

        width, height = images.sizes[images.kinds == Kind.PLAIN].max(0, initial=0).tolist()
        threads = max(1, runtime.workers // execution.prefetch)
        return DaliDecoder(runtime.device, threads, execution.hw_decoder_load, (width, height))
    # Small images are decoded only once, and at their size nvJPEG's coarser chroma would show.
    if runtime.device.type != "cuda" or preprocessing.is_small:
        return None
    decoder = TorchvisionDecoder(runtime.device)
    if fault := decoder.fault():
        logger.warning("Pillow decodes on the host, because %s does not work here: %s", decoder.name, fault)
        return None
    return decoder
