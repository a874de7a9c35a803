"""Every setting, in groups. Names are unique across the groups, so flags and overrides need no prefix."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from comex_fast.errors import InputError

# These record where a configuration's defaults came from. `presets.preset` applies them.
_NAMES = ("preset", "recipe", "method")
LARGE_VIEWS = 2
"""The first two views give the targets. Any further ones are small crops, which only predict."""
RESIDENT_SIZE = 64
"""Data sets with images up to this size live on the device whole."""
DATASET, MODULE = "<dataset>", "<module>"
"""In the settings, these stand for what a Python caller passed. A module's class name follows its mark."""


class Classes(NamedTuple):
    base: int
    novel: int


@dataclass(frozen=True)
class Data:
    """The images and their split into base and novel classes."""

    labelled: str | None = None
    """Your own labelled photos: a folder of class folders, or a CSV file with the columns path and label."""
    unlabelled: str | None = None
    """The folder of photos to sort, at any depth. It may hold known classes too."""
    truth: str | None = None
    """Labels for some or all of --unlabelled, as class folders or a CSV file. They are used only for scoring."""
    held_out: float = 0.2
    """Share of each --labelled class that is kept out of training, to measure base accuracy."""
    dataset: Literal["digits", "folders", "cifar10", "cifar100", "imagenet", "imagenet-mini"] = "folders"
    """What --data-dir holds, or what to download or generate without it."""
    data_dir: str | None = None
    """train/<class>/ with test/<class>/ or val/<class>/, or torchvision's CIFAR download."""
    download: bool = False
    """Download CIFAR into --data-dir if it is not there."""
    imagenet_split: Literal["a", "b", "c"] = "a"
    """Which published set of 30 ImageNet classes is novel."""
    num_base_classes: int | None = 5
    """The first classes in sorted order are labelled. None: all of --labelled."""
    num_novel_classes: int | Literal["auto"] = 5
    """The classes after those are unlabelled. auto estimates their number."""
    train_per_class: int | None = None
    """Use only the first training images of each class."""
    test_per_class: int | None = None
    """Use only the first test images of each class."""

    @property
    def classes(self) -> Classes:
        """The counts to build a model for. Until a survey has settled `auto`, one novel class stands in."""
        assert self.num_base_classes is not None, "reading the labels settles this"
        return Classes(self.num_base_classes, 1 if self.num_novel_classes == "auto" else self.num_novel_classes)


@dataclass(frozen=True)
class Preprocessing:
    """How a picture becomes the encoder's input. A pretrained encoder brings its own interpolation, mean and std."""

    image_size: int = 32
    """Side of the square input. Up to 64, the whole data set lives on the device."""
    centre_crop: float = 1.0
    """Share of the shorter side that evaluation keeps."""
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    std: tuple[float, float, float] = (0.229, 0.224, 0.225)
    treat_as_large: bool = False
    """Handle images of up to 64 px as larger ones: decode them for each batch, and give resnet18 its strided stem."""

    @property
    def is_small(self) -> bool:
        return self.image_size <= RESIDENT_SIZE and not self.treat_as_large


@dataclass(frozen=True)
class Augmentation:
    """How the views of a training image differ. Names that end in _prob are probabilities."""

    min_area: float = 0.8
    """The smallest share of the picture that a resized crop covers."""
    pad: int = 4
    """The largest shift of a pad-and-crop, in pixels."""
    pad_prob: float = 0.5
    """Pad and crop, in place of a resized crop."""
    rotate: float = 0.0
    """The largest rotation, in degrees."""
    flip_prob: float = 0.5
    jitter: tuple[float, float, float, float] = (0.3, 0.3, 0.15, 0.1)
    """Brightness, contrast, saturation and hue, as in torchvision's ColorJitter."""
    jitter_prob: float = 0.5
    grey_prob: float = 0.1
    blur_prob: float = 0.0
    solarise_prob: float = 0.0
    equalise_prob: float = 0.0
    noise: float = 0.0
    """Standard deviation of pixel noise, where white is 1."""
    small_crops: int = 0
    """Extra views at a lower resolution, which predict the two large views' targets."""
    small_size: int = 18
    small_area: tuple[float, float] = (0.3, 0.8)
    small_probs: tuple[float, float, float, float, float] = (0.8, 0.0, 0.0, 0.2, 0.2)
    """Probabilities of jitter, grey, blur, solarise and equalise in the small crops."""


@dataclass(frozen=True)
class Architecture:
    """The encoder and the experts."""

    encoder: str = "resnet18"
    """resnet18, smallnet, slimnet or convnet from scratch; or a pretrained torchvision/, timm/ or Hugging Face name."""
    frozen_views: int = 0
    """If not 0, freeze the encoder and cache this many augmented views of each image. One pairs with the plain."""
    tune_blocks: int | None = None
    """Train only this many of a pretrained encoder's last blocks. None: all of it."""
    whiten: bool = False
    """Damp the directions in which a frozen encoder's features vary within the base classes."""
    pretrained: str | None = None
    """Skip pretraining and start from this run folder, or from a ComEx or UNO .cp file."""
    hidden_dim: int = 2048
    proj_dim: int = 256
    num_heads: int = 4
    overcluster_factor: int = 3
    class_experts: bool = True
    batch_experts: bool = True
    whiten_patches: bool = False
    """Replace the first layer of smallnet or slimnet by a fixed one that whitens the training images' patches."""


@dataclass(frozen=True)
class Objective:
    """Targets and losses of discovery."""

    temperature: float = 0.1
    sinkhorn_epsilon: float = 0.05
    sinkhorn_iters: int = 3
    queue_size: int = 500
    """Rows in each queue; 0 turns aggregation and sharpening off."""
    queue_alpha: float = 0.5
    """Weight of a row's own target against its neighbours'."""
    sharp: float = 0.5
    """Mixed targets are raised to 1 / sharp."""
    reg_weight: float = 1.0
    inter_class_weight: float = 0.0
    """IIC's term that pushes base and novel rows apart. Its paper has 0.05, and 0.02 for cifar100-20."""
    intra_class_weight: float = 0.0
    """IIC's term that pulls a row's views together. Its paper has 0.01."""
    graph_start: bool = False
    """Start the novel prototypes from a spectral clustering of the features, replacing any that --pretrained gave."""
    survey: bool = False
    """Before discovery, find known classes among the unlabelled images, and the novel classes' sizes."""
    join_bursts: bool = False
    """Has no effect, because the survey always counts a burst of near-duplicates as one image."""
    class_prior: bool = False
    """Estimate the novel classes' sizes as BYOP does. In a short run from scratch, this can empty a cluster."""


@dataclass(frozen=True)
class Prediction:
    """How the experts' logits become one answer."""

    batch_expert_weight: float = 1.0
    """Weight of the batch experts beside the class experts."""
    calibrate: bool = False
    """Predict with a linear classifier fitted to the base labels and the discovered clusters."""


@dataclass(frozen=True)
class Schedule:
    """Batches, epochs and the optimiser."""

    seed: int = 0
    pretrain_epochs: int = 200
    epochs: int = 200
    """Epochs of discovery."""
    warmup_epochs: int = 10
    batch_size: int = 256
    """Images in a step, over all GPUs together."""
    base_share: float | None = None
    """Share of base rows in a batch, with an epoch as one pass over them. None: in proportion to the two sets."""
    base_lr: float = 0.2
    min_lr: float = 0.001
    encoder_lr_scale: float = 1.0
    """The encoder's learning rate, as a share of the experts'."""
    momentum: float = 0.9
    pretrain_weight_decay: float = 1e-4
    weight_decay: float = 1.5e-4
    start_size: int | None = None
    """Progressive resizing: begin each phase at this image size."""
    sync_batch_norm: bool = False
    """Take the encoder's batch statistics over all GPUs."""
    optimiser: Literal["sgd", "muon"] = "sgd"
    """muon trains the convolutions of an encoder from scratch, and leaves the other weights to SGD."""
    muon_lr: float = 0.1
    """Muon's rate where SGD's is --base-lr."""
    warmup_share: float | None = None
    """Change the rate in every step, and warm up for this share of each phase in place of --warmup-epochs."""


@dataclass(frozen=True)
class Execution:
    """Where and how the run executes. These may change when it resumes."""

    out: str | None = None
    """The run folder. None: runs/<preset>-seed<seed>."""
    device: str = "auto"
    """auto, cpu, cuda, cuda:1 or mps."""
    precision: Literal["auto", "bf16", "fp16", "fp32"] = "auto"
    compile: bool = True
    cuda_graph: bool = True
    backend: Literal["auto", "triton", "torch"] = "auto"
    """auto: Triton on CUDA, but for encoder ops that torch runs faster. On a CPU, triton means its slow interpreter."""
    loader: Literal["auto", "dali", "torch"] = "auto"
    """auto: DALI on CUDA, if it is installed. torch decodes with nvJPEG on CUDA, and with Pillow elsewhere."""
    workers: int | None = None
    """Decoding threads of each process. None: its share of the cores."""
    prefetch: int = 2
    """Batches being loaded while a step runs."""
    hw_decoder_load: float = 0.65
    """Share of JPEGs that DALI gives to the GPU's hardware decoder."""
    cache_gb: float | None = None
    """Memory for decoded novel images, where the loader keeps them. None: a third of that memory."""
    cache_dir: str = "~/.cache/comex-fast"
    """Where file indexes and the feature store are kept. `comex-fast cache` shows their size."""
    checkpoint_minutes: float = 10.0
    """The longest time between checkpoints."""
    log_every: int = 50
    """Steps between log lines. Each line waits for the device once."""
    tensorboard: bool = False
    wandb: str | None = None
    """Log to this Weights & Biases project, as PROJECT or ENTITY/PROJECT."""
    report: bool = True
    """Write report.html at the end."""
    profile: bool = False
    """Write a trace of a few steps of each phase to the run folder."""


@dataclass(frozen=True)
class Config:
    """Train a classifier for labelled base classes and unlabelled novel ones."""

    preset: str = "cifar10"
    """Where the other defaults come from. `comex-fast train --preset NAME --help` shows them."""
    recipe: str = "paper"
    """A set of changes to the preset: paper, best, fast or uno-v2; last-blocks or fine-tune for frozen."""
    method: Literal["comex", "uno"] = "comex"
    """uno turns the batch experts and the queue off."""
    data: Data = Data()
    preprocessing: Preprocessing = Preprocessing()
    augmentation: Augmentation = Augmentation()
    architecture: Architecture = Architecture()
    objective: Objective = Objective()
    prediction: Prediction = Prediction()
    schedule: Schedule = Schedule()
    execution: Execution = Execution()

    def settings(self) -> dict[str, Any]:
        """Every setting by its name."""
        groups = asdict(self)
        names = {name: groups.pop(name) for name in _NAMES}
        return names | {name: value for group in groups.values() for name, value in group.items()}

    def groups(self) -> dict[str, Any]:
        return {name: group for name, group in vars(self).items() if name not in _NAMES}

    def with_settings(self, **settings: Any) -> Self:
        """A copy with these settings changed. Lists become tuples, so values read from JSON work."""
        if unknown := settings.keys() - self.settings().keys():
            raise InputError(f"unknown settings: {', '.join(sorted(unknown))}")
        values = {name: _plain(value) for name, value in settings.items()}
        groups = {
            title: replace(group, **{name: values[name] for name in values.keys() & vars(group).keys()})
            for title, group in self.groups().items()
        }
        return replace(self, **groups, **{name: values[name] for name in values.keys() & _NAMES})

    @property
    def surveys(self) -> bool:
        return self.objective.survey or self.data.num_novel_classes == "auto"

    @property
    def cache_folder(self) -> Path:
        return Path(self.execution.cache_dir).expanduser()

    @property
    def run_folder(self) -> str:
        return self.execution.out or f"runs/{self.preset}-seed{self.schedule.seed}"


def flag(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(value)
    return value.__fspath__() if hasattr(value, "__fspath__") else value
