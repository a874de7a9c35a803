"""The settings that serve every method, in groups. Names are unique across the groups, so flags need no prefix."""

from dataclasses import dataclass, replace
from typing import Annotated, Literal, NamedTuple

from annotated_types import Interval

from comex_fast.settings.bounds import (
    Amount,
    ClassCount,
    Count,
    Detail,
    Few,
    FewOrNone,
    Part,
    Positive,
    Several,
    Share,
    Side,
    Width,
)

Level = Annotated[float, Interval(ge=-1000, le=1000)]
FROM_SCRATCH_NAMES = ("resnet18", "deepnet", "smallnet", "convnet", "poolnet", "slimnet")
LOCATIONS = ("data_dir", "labelled", "unlabelled", "truth")
"""Where the images are. They may move, because a run knows them by their content."""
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
    """The photos to sort: a folder, at any depth, or a CSV file with the column path. It may hold known classes."""
    truth: str | None = None
    """Labels for some or all of --unlabelled, as class folders or a CSV file. They are used only for scoring."""
    held_out: Annotated[float, Interval(ge=0, le=0.9)] = 0.2
    """Share of each --labelled class that is kept out of training, to measure base accuracy."""
    join_copies: Detail[bool] = True
    """Take files of equal content as one photo, so that a copy of a labelled photo has its label."""
    dataset: Literal["digits", "folders", "cifar10", "cifar100", "imagenet", "imagenet-mini", "tiny-imagenet"] = (
        "folders"
    )
    """What --data-dir holds, or what to download or generate without it."""
    data_dir: str | None = None
    """train/<class>/ with test/<class>/ or val/<class>/, a file from `pack`, or torchvision's CIFAR download."""
    download: bool = False
    """Download CIFAR into --data-dir if it is not there."""
    imagenet_split: Detail[Literal["a", "b", "c"]] = "a"
    """Which published set of 30 ImageNet classes is novel."""
    base_classes: tuple[str, ...] = ()
    """The labelled classes by name, in place of the first ones. All the others are novel."""
    labelled_share: Part = 1.0
    """The share of each base class that is labelled. The rest joins the unlabelled images."""
    num_base_classes: ClassCount | None = 5
    """The first classes in sorted order are labelled. None: all of --labelled."""
    num_novel_classes: ClassCount | Literal["auto"] = 5
    """The classes after those are unlabelled. auto estimates their number."""
    all_classes: Detail[bool] = False
    """Refuse a --data-dir with more classes than those two counts. Giving either count turns this off."""
    train_per_class: Several | None = None
    """Use only the first training images of each class."""
    test_per_class: Several | None = None
    """Use only the first test images of each class."""

    @property
    def classes(self) -> Classes:
        """The counts to build a model for. Until a survey has settled `auto`, one novel class stands in."""
        assert self.num_base_classes is not None, "reading the labels settles this"
        return Classes(self.num_base_classes, 1 if self.num_novel_classes == "auto" else self.num_novel_classes)


@dataclass(frozen=True)
class Preprocessing:
    """How a picture becomes the encoder's input. A pretrained encoder brings its own interpolation, mean and std."""

    image_size: Side = 32
    """Side of the square input. Up to 64, the whole data set lives on the device."""
    centre_crop: Detail[Part] = 1.0
    """Share of the shorter side that evaluation keeps."""
    interpolation: Detail[Literal["bilinear", "bicubic"]] = "bilinear"
    mean: tuple[Level, Level, Level] = (0.485, 0.456, 0.406)
    std: tuple[Positive, Positive, Positive] = (0.229, 0.224, 0.225)
    treat_as_large: bool = False
    """Handle images of up to 64 px as larger ones: decode them for each batch, and give resnet18 its strided stem."""

    @property
    def is_small(self) -> bool:
        return self.image_size <= RESIDENT_SIZE and not self.treat_as_large


@dataclass(frozen=True)
class Augmentation:
    """How the views of a training image differ. Names that end in _prob are probabilities."""

    min_area: Part = 0.8
    """The smallest share of the picture that a resized crop covers."""
    pad: Detail[Count] = 4
    """The largest shift of a pad-and-crop, in pixels."""
    pad_prob: Detail[Share] = 0.5
    """Pad and crop, in place of a resized crop."""
    rotate: Detail[Amount] = 0.0
    """The largest rotation, in degrees."""
    flip_prob: Share = 0.5
    jitter: Detail[tuple[Amount, Amount, Amount, Annotated[float, Interval(ge=0, le=0.5)]]] = (0.3, 0.3, 0.15, 0.1)
    """Brightness, contrast, saturation and hue, as in torchvision's ColorJitter."""
    jitter_prob: Share = 0.5
    grey_prob: Share = 0.1
    blur_prob: Detail[Share] = 0.0
    solarise_prob: Detail[Share] = 0.0
    equalise_prob: Detail[Share] = 0.0
    noise: Detail[Amount] = 0.0
    """Standard deviation of pixel noise, where white is 1."""
    cutout: Detail[Share] = 0.0
    """The side of a square that is blanked in each view, as a share of the view's."""
    pretrain_min_area: Detail[Part | None] = None
    """If given, pretraining takes one view, which it only flips and crops, down to this share of the picture.
    At 1 it shifts the picture by --pad, which keeps a small one as sharp as evaluation sees it."""
    views: Detail[Annotated[int, Interval(ge=1, le=2)]] = LARGE_VIEWS
    """Views of each image in a step: 2, or 1 with --target-epochs."""
    small_crops: FewOrNone = 0
    """Extra views at a lower resolution, which predict the two large views' targets."""
    small_size: Detail[Side] = 18
    small_area: Detail[tuple[Part, Part]] = (0.3, 0.8)
    small_probs: Detail[tuple[Share, Share, Share, Share, Share]] = (0.8, 0.0, 0.0, 0.2, 0.2)
    """Probabilities of jitter, grey, blur, solarise and equalise in the small crops."""

    def in_pretraining(self) -> "Augmentation":
        if self.pretrain_min_area is None:
            return self
        colours = dict.fromkeys(["jitter_prob", "grey_prob", "blur_prob", "solarise_prob", "equalise_prob"], 0.0)
        crops = {"min_area": self.pretrain_min_area, "pad_prob": 1.0 if self.pretrain_min_area == 1 else self.pad_prob}
        return replace(self, cutout=0.0, views=1, **crops, **colours)  # type: ignore[arg-type]


@dataclass(frozen=True)
class Architecture:
    """The encoder and the experts."""

    encoder: str = "resnet18"
    """resnet18, deepnet, smallnet or convnet; or a pretrained torchvision/, timm/ or Hugging Face name."""
    width: Annotated[int, Interval(ge=1, le=2048)] = 64
    """The channels of deepnet's first convolution. Its last has four times as many."""
    encoder_revision: Detail[str | None] = None
    """The commit of an encoder on the Hugging Face hub. None: the newest, which the run then records."""
    frozen_views: FewOrNone = 0
    """If not 0, freeze the encoder. Heads train on this many stored views of each image; one pairs with the plain."""
    tune_blocks: Several | None = None
    """Train only this many of a pretrained encoder's last blocks. None: all of it."""
    token_views: FewOrNone = 0
    """If not 0, tune a transformer's last block alone, on stored tokens of this many augmented views and the plain."""
    token_gb: Positive = 20.0
    """The most that those tokens may take on disk. Beyond it, a sample of the images trains."""
    guard: bool = True
    """Where the survey answers, keep the frozen features unless tuning helps known classes whose labels are hidden."""
    whiten: bool = False
    """Damp the directions in which a frozen encoder's features vary within the base classes."""
    pretrained: str | None = None
    """Skip pretraining and start from this run folder, or from a ComEx or UNO .cp file."""
    hidden_dim: Width = 2048
    proj_dim: Width = 256
    num_heads: Few = 4
    overcluster_factor: Few = 3
    class_experts: bool = True
    batch_experts: bool = True

    @property
    def is_built_in(self) -> bool:
        return self.encoder.removeprefix("whitened-") in FROM_SCRATCH_NAMES


@dataclass(frozen=True)
class Prediction:
    """What gives the answers."""

    labels_from: Literal["survey", "heads"] = "heads"
    """Who finds the classes: a survey of the encoder's features, or the heads that the method has trained."""
    batch_expert_weight: Detail[Amount] = 1.0
    """Weight of the batch experts beside the class experts."""
    calibrate: bool = True
    """Answer by a linear classifier fitted to the base labels and the heads' clusters, not by their summed logits."""


@dataclass(frozen=True)
class Schedule:
    """Batches, epochs and the optimiser."""

    seed: Annotated[int, Interval(ge=0, le=2**32 - 1)] = 0
    budget: Annotated[float, Interval(gt=0, le=100_000)] | Literal["auto"] | None = None
    """PFLOP for --recipe fast. From it and the images follow the image size, the width, the batch and the epochs.
    auto is in proportion to the images, and about 1 for CIFAR."""
    pretrain_epochs: Count = 200
    epochs: Count = 200
    """Epochs of discovery."""
    warmup_epochs: Count = 10
    batch_size: Annotated[int, Interval(ge=2)] = 256
    """Images in a step, over all GPUs together."""
    base_share: Part | None = None
    """Share of base rows in a batch, with an epoch as one pass over them. None: in proportion to the two sets."""
    as_in_gcd: Detail[bool] = False
    """As in GCD's code, an epoch has a row for each image, no bias decays, and tuning leaves the last norm fixed."""
    base_lr: Positive = 0.2
    min_lr: Detail[Amount] = 0.001
    encoder_lr_scale: Positive = 1.0
    """The encoder's learning rate, as a share of the experts'."""
    momentum: Detail[Share] = 0.9
    pretrain_weight_decay: Detail[Amount] = 1e-4
    weight_decay: Amount = 1.5e-4
    view_size: Detail[Side | None] = None
    """Train on views of this side, and encode whole pictures at --image-size. None: the two are the same."""
    start_size: Side | None = None
    """Progressive resizing: begin each phase at this image size."""
    sync_batch_norm: bool = False
    """Take the encoder's batch statistics over all GPUs."""
    optimiser: Literal["sgd", "muon", "adamw"] = "sgd"
    """What trains the encoder. muon takes the matrices of one from scratch, and leaves the rest to SGD."""
    muon_lr: Positive = 0.1
    """Muon's rate where SGD's is --base-lr."""
    discovery_muon_share: Detail[Positive] = 1.0
    """The share of that rate which discovery takes."""
    warmup_share: Detail[Annotated[float, Interval(ge=0, le=0.9)] | None] = None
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
    """Unless it is asked for, a card compiles only a run that is long enough to win the time back."""
    cuda_graph: bool = True
    backend: Literal["auto", "triton", "torch"] = "auto"
    """auto: Triton on CUDA, but for any kernel that fails its check. On a CPU, triton means its slow interpreter."""
    loader: Literal["auto", "dali", "torch"] = "auto"
    """auto: DALI on CUDA, if it is installed. torch decodes with nvJPEG on CUDA, and with Pillow elsewhere."""
    workers: Few | None = None
    """Decoding threads of each process. None: its share of the cores."""
    cache_gb: Amount | None = None
    """Memory for decoded novel images, where the loader keeps them. None: a third of that memory."""
    cache_dir: str = "~/.cache/comex-fast"
    """Where file indexes and the feature store are kept. `comex-fast cache` shows their size."""
    checkpoint_minutes: Amount = 10.0
    """The longest time between checkpoints."""
    log_every: Several = 50
    """Steps between log lines. Each line waits for the device once."""
    tensorboard: bool = False
    wandb: str | None = None
    """Log to this Weights & Biases project, as PROJECT or ENTITY/PROJECT."""
    report: bool = True
    """Write report.html at the end."""
    score_rounds: bool = False
    """Log the accuracy on the novel training images after each round or epoch. It never steers the run."""
    profile: bool = False
    """Write a trace of a few steps of each phase to the run folder."""


def flag(setting: str) -> str:
    return "--" + setting.replace("_", "-")
