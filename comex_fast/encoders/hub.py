"""Finds the encoder that `--encoder` names. Pretrained ones load as tensors only, and none of their code runs."""

import json
from contextlib import ExitStack
from dataclasses import replace
from inspect import signature
from pathlib import Path
from typing import Any, Literal

import torch
import torchvision
from torch import Tensor, nn

from comex_fast.config import MODULE, Preprocessing
from comex_fast.encoders.encoder import Encoder
from comex_fast.encoders.from_scratch import FROM_SCRATCH
from comex_fast.encoders.own_module import OwnEncoder
from comex_fast.errors import InputError, import_extra


def build_encoder(name: str, preprocessing: Preprocessing, module: nn.Module | None = None) -> Encoder:
    if name.startswith(MODULE):
        if module is None:
            raise InputError(
                f"this run's encoder is a {name.removeprefix(MODULE)} that came from Python, and its code is not "
                "stored. Pass one as encoder=... to comex_fast.load, evaluate or train"
            )
        return OwnEncoder(module, preprocessing)
    if module is not None:
        raise InputError(f"this run's encoder is {name}, so it takes no module")
    if name in FROM_SCRATCH:
        return FROM_SCRATCH[name](preprocessing)
    folder = Path(name).expanduser()
    if "/" not in name and not folder.is_dir():
        raise InputError(
            f"--encoder {name} is none of {', '.join(FROM_SCRATCH)}, nor a folder, nor a name such as "
            "torchvision/resnet50, timm/resnet18.a1_in1k or facebook/dinov2-small"
        )
    try:
        if folder.is_dir():
            is_timm = "architecture" in json.loads((folder / "config.json").read_bytes())
            network, own = _timm(f"local-dir:{folder}", preprocessing) if is_timm else _transformers(str(folder))
        elif name.startswith("torchvision/"):
            network, own = _torchvision(name.removeprefix("torchvision/"))
        elif name.startswith("timm/"):
            network, own = _timm(name.removeprefix("timm/"), preprocessing)
        else:
            network, own = _transformers(name)
        with torch.no_grad():
            size = preprocessing.image_size
            _, dim = network.eval()(torch.zeros(1, 3, size, size)).shape
    except InputError:
        raise
    except Exception as error:  # Three libraries and their HTTP clients share no narrower base class.
        raise InputError(f"cannot use --encoder {name} at {preprocessing.image_size} px: {error}") from error
    mean, std, resampling = own
    interpolation: Literal["bilinear", "bicubic"] = "bicubic" if resampling == "bicubic" else "bilinear"
    return Encoder(network, dim, replace(preprocessing, mean=tuple(mean), std=tuple(std), interpolation=interpolation))


def _torchvision(name: str) -> tuple[nn.Module, Any]:
    weights = torchvision.models.get_model_weights(name).DEFAULT
    network = torchvision.models.get_model(name, weights=weights)
    classifier = [name for name, module in network.named_modules() if isinstance(module, nn.Linear)][-1]
    network.set_submodule(classifier, nn.Identity())
    transforms = weights.transforms()
    return network, (transforms.mean, transforms.std, transforms.interpolation.value)


def _timm(name: str, preprocessing: Preprocessing) -> tuple[nn.Module, Any]:
    timm = import_extra("timm", "encoders")
    network = timm.create_model(name, pretrained=True, num_classes=0)
    if hasattr(network, "set_input_size"):  # Transformers need their position embeddings resized.
        network.set_input_size(img_size=(preprocessing.image_size,) * 2)
    own = timm.data.resolve_model_data_config(network)
    return network, (own["mean"], own["std"], own["interpolation"])


def _transformers(name: str) -> tuple[nn.Module, Any]:
    transformers = import_extra("transformers", "encoders")
    safely = {"trust_remote_code": False}
    with ExitStack() as stack:
        if transformers.logging.is_progress_bar_enabled():
            transformers.logging.disable_progress_bar()
            stack.callback(transformers.logging.enable_progress_bar)
        processor = transformers.AutoImageProcessor.from_pretrained(name, **safely)
        # A config.json may name an attention kernel, which transformers would download and run.
        settings = transformers.AutoConfig.from_pretrained(name, attn_implementation=None, **safely)
        model = transformers.AutoModel.from_pretrained(name, config=settings, dtype=torch.float32, **safely)
    interpolation = "bicubic" if int(processor.resample) == 3 else "bilinear"  # Pillow's numbering.
    return _Pooled(getattr(model, "vision_model", model)), (processor.image_mean, processor.image_std, interpolation)


class _Pooled(nn.Module):
    """One feature vector from a Hugging Face vision model."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        # Published ViT classifiers hold no weights for the pooling layer that the bare model adds.
        if hasattr(getattr(model, "pooler", None), "dense"):
            model.pooler = None
        for name, parameter in model.named_parameters():
            if name.endswith("mask_token"):  # It gets no gradient here, and DDP would wait for one.
                parameter.requires_grad_(False)
        self.options = (
            {"interpolate_pos_encoding": True}
            if "interpolate_pos_encoding" in signature(model.forward).parameters
            else {}
        )

    def forward(self, images: Tensor) -> Tensor:
        output = self.model(images, **self.options)
        pooled = getattr(output, "pooler_output", None)
        return output.last_hidden_state[:, 0] if pooled is None else pooled.flatten(1)
