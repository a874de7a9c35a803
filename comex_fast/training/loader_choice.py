"""Builds the loader that a run's settings and machine call for."""

import logging
from pathlib import Path

import torch

from comex_fast.data.batching.batch_loader import BatchLoader
from comex_fast.data.batching.loader import DecodingLoader, Loader
from comex_fast.data.batching.pixel_loader import PixelLoader
from comex_fast.data.batching.resident import ResidentLoader
from comex_fast.data.batching.torch_loader import TorchLoader
from comex_fast.data.decoding.decoders import Decoder, TorchvisionDecoder
from comex_fast.data.decoding.probing import Kind
from comex_fast.data.images import Images
from comex_fast.machine.memory import total_memory
from comex_fast.machine.process import Machine
from comex_fast.machine.runtime import Runtime
from comex_fast.machine.world import World
from comex_fast.settings.groups import Execution, Preprocessing
from comex_fast.training.kernel_check import choose_backends, crop_faults
from comex_kernels import Backend

logger = logging.getLogger(__name__)
# Raw pixels may take this share of a card, less the room for a step at the paper's ImageNet shapes.
_PIXELS_SHARE, _STEP_BYTES = 0.9, 16e9
# Batches under way, and the share of JPEGs for DALI's hardware decoder. On an H200, more of either gained nothing.
_PREFETCH, _HW_DECODER_LOAD = 2, 0.65


def build_loader(
    images: Images, preprocessing: Preprocessing, execution: Execution, runtime: Runtime, world: World = World()
) -> Loader:
    pixels = images.pack.pixels if images.pack else None
    # Small images are cropped without antialiasing, so raw pixels of another size are first resized as files are.
    if pixels is not None and (not preprocessing.is_small or pixels.shape[1] == preprocessing.image_size):
        room = _PIXELS_SHARE * total_memory(runtime.device) - _STEP_BYTES
        room = max(room, total_memory(runtime.device) / 10)
        budget = room if execution.cache_gb is None else execution.cache_gb * 1e9
        backend = _crop_backend(preprocessing, execution, runtime)
        return PixelLoader(images, preprocessing, Machine(runtime, world), _PREFETCH, budget, backend)
    decoder = _batch_decoder(images, preprocessing, runtime) if pixels is None else None
    kept_on = torch.device("cpu") if decoder is None else runtime.device
    budget = total_memory(kept_on) / 3 if execution.cache_gb is None else execution.cache_gb * 1e9
    arguments = images, runtime.device, preprocessing, runtime.workers, _PREFETCH, budget
    loader: DecodingLoader
    if decoder is None:
        loader = TorchLoader(*arguments)
    else:
        loader = BatchLoader(*arguments, decoder=decoder, backend=_crop_backend(preprocessing, execution, runtime))
    return ResidentLoader(loader, preprocessing.image_size) if preprocessing.is_small else loader


def _crop_backend(preprocessing: Preprocessing, execution: Execution, runtime: Runtime) -> Backend:
    uses_kernel = runtime.backend == "triton" and runtime.device.type == "cuda" and not preprocessing.is_small
    faults = crop_faults(preprocessing, runtime.device, Path(execution.cache_dir).expanduser()) if uses_kernel else {}
    return choose_backends(faults, execution.backend).get("resized_crops", runtime.backend)


def _batch_decoder(images: Images, preprocessing: Preprocessing, runtime: Runtime) -> Decoder | None:
    """None where Pillow decodes everything."""
    if runtime.loader == "dali":
        from comex_fast.data.decoding.dali_decoder import DaliDecoder

        width, height = images.sizes[images.kinds == Kind.PLAIN].max(0, initial=0).tolist()
        threads = max(1, runtime.workers // _PREFETCH)
        return DaliDecoder(runtime.device, threads, _HW_DECODER_LOAD, (width, height))
    # Small images are decoded only once, and at their size nvJPEG's coarser chroma would show.
    if runtime.device.type != "cuda" or preprocessing.is_small:
        return None
    decoder = TorchvisionDecoder(runtime.device)
    if fault := decoder.fault():
        logger.warning("Pillow decodes on the host, because %s does not work here: %s", decoder.name, fault)
        return None
    return decoder
