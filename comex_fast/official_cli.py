"""The command lines of the official main_pretrain.py and main_discover.py, with their defaults, as a Config."""

import argparse
import os
from datetime import datetime
from pathlib import Path
from typing import Any

from comex_fast.config import Config, preset
from comex_fast.errors import InputError

# Official flag: our setting, and the official default.
_SHARED: dict[str, tuple[str, Any]] = {
    "data_dir": ("data_dir", "/data/dataset/CIFAR100"),
    "num_base_classes": ("num_base_classes", 80),
    "num_novel_classes": ("num_novel_classes", 20),
    "warmup_epochs": ("warmup_epochs", 10),
    "batch_size": ("batch_size", 256),
    "base_lr": ("base_lr", 0.2),
    "min_lr": ("min_lr", 0.001),
    "momentum_opt": ("momentum", 0.9),
    "num_workers": ("workers", 8),
    "temperature": ("temperature", 0.1),
    "proj_dim": ("proj_dim", 256),
    "hidden_dim": ("hidden_dim", 2048),
    "num_heads": ("num_heads", 4),
    "overcluster_factor": ("overcluster_factor", 3),
    "num_iters_sk": ("sinkhorn_iters", 3),
    "epsilon_sk": ("sinkhorn_epsilon", 0.05),
    "batch_head_reg": ("reg_weight", 1.0),
    "alpha": ("batch_expert_weight", 1.0),
    "queue_size": ("queue_size", 500),
    "queue_alpha": ("queue_alpha", 0.5),
    "sharp": ("sharp", 0.25),
}
_OWN: dict[str, dict[str, tuple[str, Any]]] = {
    "pretrain": {"max_epochs": ("pretrain_epochs", 1000), "weight_decay_opt": ("pretrain_weight_decay", 1e-4)},
    "discover": {"max_epochs": ("epochs", 1000), "weight_decay_opt": ("weight_decay", 1.5e-4)},
}
_UNO_NAMES = {"num_base_classes": ["--num_labeled_classes"], "num_novel_classes": ["--num_unlabeled_classes"]}
_ONLY_VALUES = {"arch": "resnet18", "num_views": 2, "num_hidden_layers": 1}


def parse(command: str, arguments: list[str]) -> tuple[Config, Path]:
    """The run's settings, and where the official code would write its .cp file."""
    flags, unknown = _parser(command).parse_known_args(arguments)
    if unknown:
        names = [word.partition("=")[0] for word in unknown if word.startswith("-")] or unknown
        raise InputError(f"{command} cannot honour {', '.join(names)}")
    _refuse_what_differs(command, flags)

    name = "-".join([command, flags.arch, flags.dataset, flags.comment])
    settings = {setting: getattr(flags, flag) for flag, (setting, _) in (_SHARED | _OWN[command]).items()}
    wants_wandb = (flags.project or flags.entity) and not flags.offline
    settings |= {
        "out": Path(flags.log_dir, name),
        "download": flags.download,
        "pretrained": flags.pretrained,
        "batch_experts": flags.batch_head,
        "batch_size": flags.batch_size * max(1, flags.gpus),  # There it counts one GPU's images.
        "workers": max(1, flags.num_workers),
        "device": "cuda" if flags.gpus else "cpu",
        "precision": "fp32" if flags.precision == 32 else "auto",
        "wandb": f"{flags.entity or ''}/{flags.project or 'NCD'}" if wants_wandb else None,
    }
    presets = {"CIFAR10": "cifar10", "CIFAR100": "cifar100-20", "ImageNet": f"imagenet-{flags.imagenet_split.lower()}"}
    config = preset(presets[flags.dataset], **settings, compile=flags.compile, cuda_graph=flags.cuda_graph)
    # Only a flag that was typed is worth a warning if it has no effect.
    typed = {word.partition("=")[0].removeprefix("--") for word in arguments}
    untyped = {setting for flag, (setting, _) in (_SHARED | _OWN[command]).items() if flag not in typed}
    untyped |= {"download"} - typed
    return config.marking(config.chosen - untyped), Path(flags.checkpoint_dir, f"{name}.cp")


def _parser(command: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        f"comex-fast {command}", description=f"The flags of the official main_{command}.py."
    )
    for flag, (setting, default) in (_SHARED | _OWN[command]).items():
        note = f"train's --{setting.replace('_', '-')} (default: {default})"
        parser.add_argument(f"--{flag}", *_UNO_NAMES.get(flag, []), type=type(default), default=default, help=note)
    for flag, value in _ONLY_VALUES.items():
        parser.add_argument(f"--{flag}", type=type(value), default=value, help=f"only {value}")
    for flag in ("download", "offline", "batch_head", "batch_head_multi_novel"):
        parser.add_argument(f"--{flag}", action="store_true")
    for flag in ("compile", "cuda-graph"):
        parser.add_argument(f"--{flag}", action=argparse.BooleanOptionalAction, default=True, help="as in train")
    for flag in ("pretrained", "project", "entity"):
        parser.add_argument(f"--{flag}")
    parser.add_argument("--dataset", choices=["CIFAR10", "CIFAR100", "ImageNet"], default="CIFAR100")
    parser.add_argument("--imagenet_split", choices=["A", "B", "C"], default="A")
    parser.add_argument("--gpus", type=int, default=0)
    parser.add_argument("--precision", type=int, choices=[16, 32], default=32)
    parser.add_argument("--comment", default=datetime.now().strftime("%b%d_%H-%M-%S"))
    parser.add_argument("--log_dir", default="logs")
    parser.add_argument("--checkpoint_dir", default="checkpoints")
    return parser


def _refuse_what_differs(command: str, flags: argparse.Namespace) -> None:
    for flag, value in _ONLY_VALUES.items():
        if getattr(flags, flag) != value:
            raise InputError(f"{command} cannot honour --{flag} {getattr(flags, flag)}; only {value} is supported")
    if flags.batch_head and not flags.batch_head_multi_novel:
        raise InputError("--batch_head needs --batch_head_multi_novel: every novel expert has all heads here")
    if command == "discover" and not flags.pretrained:
        raise InputError("discover needs --pretrained; `comex-fast train` runs both phases")
    if command == "pretrain" and flags.pretrained:
        raise InputError("pretrain cannot honour --pretrained: it always starts from scratch")
    processes = int(os.environ.get("WORLD_SIZE", "1"))
    if flags.gpus < 0 or max(1, flags.gpus) != processes:
        raise InputError(
            f"--gpus {flags.gpus} needs one process a GPU: torchrun --nproc-per-node N -m comex_fast {command}"
        )
    if processes > 1 and flags.comment == _parser(command).get_default("comment"):
        raise InputError("give --comment, so that all processes name the same run folder")
