"""Finds the encoder that `--encoder` names. Pretrained ones load as tensors only, and none of their code runs."""

import json
from contextlib import ExitStack
from dataclasses import replace
from inspect import signature
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import torchvision
from torch import Tensor, nn

from comex_fast.encoders.encoder import Encoder, check_steady
from comex_fast.encoders.from_scratch import FROM_SCRATCH
from comex_fast.encoders.own_module import OwnEncoder
from comex_fast.errors import InputError, import_extra, some_of
from comex_fast.settings.groups import MODULE, Preprocessing

_NOT_BEHAVIOUR = ("_name_or_path", "transformers_version")


def build_encoder(
    name: str, preprocessing: Preprocessing, module: nn.Module | None = None, revision: str | None = None
) -> Encoder:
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
            is_timm = _is_timm(folder / "config.json")
            network, own = _timm(f"local-dir:{folder}", preprocessing) if is_timm else _transformers(str(folder))
        elif name.startswith("torchvision/"):
            network, own = _torchvision(name.removeprefix("torchvision/"))
        elif name.startswith("timm/"):
            repository = import_extra("timm", "encoders").get_pretrained_cfg(name.removeprefix("timm/"))
            hub_id = repository and repository.hf_hub_id
            revision = _settings_file(hub_id, revision).parent.name if hub_id else None
            pinned = {"hf_hub_id": f"{hub_id}@{revision}"} if revision else {}
            network, own = _timm(name.removeprefix("timm/"), preprocessing, pinned)
        else:
            import_extra("transformers", "encoders")
            settings = _settings_file(name, revision)
            revision, is_timm = settings.parent.name, _is_timm(settings)
            network, own = (
                _timm(f"hf-hub:{name}@{revision}", preprocessing) if is_timm else _transformers(name, revision)
            )
        dim = _feature_width(network.eval(), preprocessing.image_size, name)
    except InputError:
        raise
    except Exception as error:  # Three libraries and their HTTP clients share no narrower base class.
        raise InputError(f"cannot use --encoder {name} at {preprocessing.image_size} px: {error}") from error
    mean, std, resampling = own
    interpolation: Literal["bilinear", "bicubic"] = "bicubic" if resampling == "bicubic" else "bilinear"
    own_steps = replace(preprocessing, mean=tuple(mean), std=tuple(std), interpolation=interpolation)
    encoder = Encoder(network, dim, own_steps)
    encoder.revision, encoder.behaviour = revision, getattr(network, "behaviour", b"")
    return encoder


def _settings_file(repository: str, revision: str | None) -> Path:
    """The hub's cache keeps each file in a folder that is named after its commit."""
    hub = import_extra("huggingface_hub", "encoders")
    return Path(hub.hf_hub_download(repository, "config.json", revision=revision))


def _is_timm(settings: Path) -> bool:
    return "architecture" in json.loads(settings.read_bytes())


@torch.no_grad()
def _feature_width(network: nn.Module, size: int, name: str) -> int:
    images = torch.rand(1, 3, size, size, generator=torch.Generator().manual_seed(0))
    try:
        features = network(images)
    except (RuntimeError, ValueError, AssertionError) as error:
        own = getattr(getattr(getattr(network, "model", None), "config", None), "image_size", None)
        own = own or getattr(network, "pretrained_cfg", {}).get("input_size", [224])[-1]
        raise InputError(
            f"cannot use --encoder {name} at {size} px; try --image-size {own}. It says: {error}"
        ) from error
    check_steady(features, network(images), f"--encoder {name}")
    _, dim = features.shape
    return dim


def _torchvision(name: str) -> tuple[nn.Module, Any]:
    if name.lower() not in torchvision.models.list_models(torchvision.models):
        raise InputError(f"--encoder torchvision/{name} is none of torchvision's image classifiers, such as resnet50")
    weights = torchvision.models.get_model_weights(name).DEFAULT
    network = torchvision.models.get_model(name, weights=weights)
    if linear := [name for name, module in network.named_modules() if isinstance(module, nn.Linear)]:
        network.set_submodule(linear[-1], nn.Identity())
    else:  # SqueezeNet classifies by a convolution, and then pools.
        network.classifier = nn.AdaptiveAvgPool2d(1)
    transforms = weights.transforms()
    return network, (transforms.mean, transforms.std, transforms.interpolation.value)


def _timm(name: str, preprocessing: Preprocessing, pinned: dict[str, str] | None = None) -> tuple[nn.Module, Any]:
    timm = import_extra("timm", "encoders")
    network = timm.create_model(name, pretrained=True, num_classes=0, pretrained_cfg_overlay=pinned)
    if hasattr(network, "set_input_size"):  # Transformers need their position embeddings resized.
        network.set_input_size(img_size=(preprocessing.image_size,) * 2)
    own = timm.data.resolve_model_data_config(network)
    return network, (own["mean"], own["std"], own["interpolation"])


def _transformers(name: str, revision: str | None = None) -> tuple[nn.Module, Any]:
    transformers = import_extra("transformers", "encoders")
    safely = {"trust_remote_code": False, "revision": revision}
    with ExitStack() as stack:
        if transformers.logging.is_progress_bar_enabled():
            transformers.logging.disable_progress_bar()
            stack.callback(transformers.logging.enable_progress_bar)
        processor = transformers.AutoImageProcessor.from_pretrained(name, **safely)
        # A config.json may name an attention kernel, which transformers would download and run.
        settings = transformers.AutoConfig.from_pretrained(name, attn_implementation=None, **safely)
        if getattr(settings, "mask_ratio", 0):  # ViT-MAE hides patches at random even in evaluation.
            settings.mask_ratio = 0.0
        options = {"config": settings, "dtype": torch.float32, "output_loading_info": True}
        model, loading = transformers.AutoModel.from_pretrained(name, **options, **safely)
    network = _Pooled(getattr(model, "vision_model", model), bool(getattr(processor, "do_flip_channel_order", False)))
    if "spatial_shapes" in network.takes:
        raise InputError(
            f"--encoder {name} takes patches at each picture's own shape, as NaFlex models do, and comex-fast gives "
            "square images. Choose a model of a fixed resolution"
        )
    used = {id(parameter) for parameter in network.parameters() if parameter.requires_grad}
    if missing := [key for key, own in model.named_parameters() if id(own) in used and key in loading["missing_keys"]]:
        found = some_of(sorted(loading["unexpected_keys"]), 2) or "no others"
        raise InputError(
            f"--encoder {name} has no weights for {some_of(missing, 2)}, which would be random. It has {found}"
        )
    return network, _scaling(processor)


def _scaling(processor: Any) -> tuple[Any, Any, str]:
    """The mean and the deviation that scale pixels from 0 to 1 as this processor does, and its interpolation."""
    normalises = getattr(processor, "do_normalize", False)
    mean, std = (
        np.broadcast_to(part, 3) for part in ((processor.image_mean, processor.image_std) if normalises else (0, 1))
    )
    white = 255 * processor.rescale_factor if getattr(processor, "do_rescale", True) else 255
    if getattr(processor, "rescale_offset", False) or getattr(processor, "include_top", False):
        raise ValueError("its processor scales pixels in a way that comex-fast does not follow")
    interpolation = "bicubic" if int(processor.resample) == 3 else "bilinear"  # Pillow's numbering.
    return (mean / round(white, 6)).tolist(), (std / round(white, 6)).tolist(), interpolation


class _Pooled(nn.Module):
    """One feature vector from a Hugging Face vision model: its pooler's, its class token's, or its patches' mean."""

    def __init__(self, model: Any, takes_bgr: bool) -> None:
        super().__init__()
        self.model, self.takes_bgr = model, takes_bgr
        # Published ViT classifiers hold no weights for the pooling layer that the bare model adds.
        if hasattr(getattr(model, "pooler", None), "dense"):
            model.pooler = None
        for name, parameter in model.named_parameters():
            if name.endswith("mask_token"):  # It gets no gradient here, and DDP would wait for one.
                parameter.requires_grad_(False)
        self.has_class_token = any(
            name.endswith(("cls_token", "class_embedding")) for name, _ in model.named_parameters()
        )
        self.takes = tuple(signature(model.forward).parameters)
        self.options = {"interpolate_pos_encoding": True} if "interpolate_pos_encoding" in self.takes else {}
        # For the feature store's key: any of these settings may change a feature.
        settings = {name: value for name, value in model.config.to_dict().items() if name not in _NOT_BEHAVIOUR}
        self.behaviour = json.dumps([settings, takes_bgr], sort_keys=True, default=str).encode()

    def forward(self, images: Tensor) -> Tensor:
        options: dict[str, Any] = dict(self.options)
        if "noise" in self.takes:  # ViT-MAE orders its patches by this.
            patches = (images.shape[-1] // self.model.config.patch_size) ** 2
            options["noise"] = torch.arange(patches, device=images.device).expand(len(images), -1)
        output = self.model(images.flip(1) if self.takes_bgr else images, **options)
        if (pooled := getattr(output, "pooler_output", None)) is not None:
            return pooled.flatten(1)
        last = output.last_hidden_state
        return last.mean((2, 3)) if last.ndim == 4 else last[:, 0] if self.has_class_token else last.mean(1)
