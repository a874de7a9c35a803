"""Every setting, in groups. Names are unique across the groups, so flags and overrides need no prefix."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from comex_fast.errors import InputError

NAMES = ("preset", "recipe", "method")
"""These say where a configuration's defaults come from. `presets.preset` applies them."""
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
    held_out: float = 0.2
    """Share of each --labelled class that is kept out of training, to measure base accuracy."""
    join_copies: bool = True
    """Take files of equal content as one photo, so that a copy of a labelled photo has its label."""
    dataset: Literal["digits", "folders", "cifar10", "cifar100", "imagenet", "imagenet-mini", "tiny-imagenet"] = (
        "folders"
    )
    """What --data-dir holds, or what to download or generate without it."""
    data_dir: str | None = None
    """train/<class>/ with test/<class>/ or val/<class>/, a file from `pack`, or torchvision's CIFAR download."""
    download: bool = False
    """Download CIFAR into --data-dir if it is not there."""
    imagenet_split: Literal["a", "b", "c"] = "a"
    """Which published set of 30 ImageNet classes is novel."""
    base_classes: tuple[str, ...] = ()
    """The labelled classes by name, in place of the first ones. All the others are novel."""
    labelled_share: float = 1.0
    """The share of each base class that is labelled. The rest joins the unlabelled images."""
    num_base_classes: int | None = 5
    """The first classes in sorted order are labelled. None: all of --labelled."""
    num_novel_classes: int | Literal["auto"] = 5
    """The classes after those are unlabelled. auto estimates their number."""
    all_classes: bool = False
    """Refuse a --data-dir with more classes than those two counts. Giving either count turns this off."""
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
    cutout: float = 0.0
    """The side of a square that is blanked in each view, as a share of the view's."""
    pretrain_min_area: float | None = None
    """If given, pretraining takes one view, which it only flips and crops, down to this share of the picture.
    At 1 it shifts the picture by --pad, which keeps a small one as sharp as evaluation sees it."""
    views: int = LARGE_VIEWS
    """Views of each image in a step: 2, or 1 with --target-epochs."""
    small_crops: int = 0
    """Extra views at a lower resolution, which predict the two large views' targets."""
    small_size: int = 18
    small_area: tuple[float, float] = (0.3, 0.8)
    small_probs: tuple[float, float, float, float, float] = (0.8, 0.0, 0.0, 0.2, 0.2)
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
    width: int = 64
    """The channels of deepnet's first convolution. Its last has four times as many."""
    encoder_revision: str | None = None
    """The commit of an encoder on the Hugging Face hub. None: the newest, which the run then records."""
    frozen_views: int = 0
    """If not 0, freeze the encoder. Heads train on this many stored views of each image; one pairs with the plain."""
    tune_blocks: int | None = None
    """Train only this many of a pretrained encoder's last blocks. None: all of it."""
    token_views: int = 0
    """If not 0, tune a transformer's last block alone, on stored tokens of this many augmented views and the plain."""
    token_gb: float = 20.0
    """The most that those tokens may take on disk. Beyond it, a sample of the images trains."""
    guard: bool = True
    """Where the survey answers, keep the frozen features unless tuning helps known classes whose labels are hidden."""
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
    target_epochs: int = 0
    """If not 0, train on targets from clusters of the whole novel set, and renew them every so many epochs.
    An epoch is then a pass over the novel set."""
    equal_classes: bool = False
    """The novel classes are known to be of one size. Without this, stored targets find their sizes."""
    halved_rounds: int = 0
    """Each of the last so many rounds of stored targets trains at half the rate of the round before it."""
    head_epochs: int = 0
    """If not 0, the stored targets are renewed at the end, and the novel experts alone train so long on them."""
    label_smoothing: float = 0.0
    """In pretraining, and with --target-epochs in discovery."""
    entropy_weight: float = 2.0
    """How strongly SimGCD keeps a batch's mean prediction even."""
    graph_start: bool = False
    """Start the novel prototypes from a spectral clustering of the features, replacing any that --pretrained gave."""
    survey: bool = False
    """Before discovery, find known classes among the unlabelled images, and the novel classes' sizes."""


@dataclass(frozen=True)
class Prediction:
    """What gives the answers."""

    labels_from: Literal["survey", "heads"] = "heads"
    """Who finds the classes: a survey of the encoder's features, or the heads that the method has trained."""
    batch_expert_weight: float = 1.0
    """Weight of the batch experts beside the class experts."""
    calibrate: bool = True
    """Answer by a linear classifier fitted to the base labels and the heads' clusters, not by their summed logits."""


@dataclass(frozen=True)
class Schedule:
    """Batches, epochs and the optimiser."""

    seed: int = 0
    budget: float | Literal["auto"] | None = None
    """PFLOP for --recipe fast. From it and the images follow the image size, the width, the batch and the epochs.
    auto is in proportion to the images, and about 1 for CIFAR."""
    pretrain_epochs: int = 200
    epochs: int = 200
    """Epochs of discovery."""
    warmup_epochs: int = 10
    batch_size: int = 256
    """Images in a step, over all GPUs together."""
    base_share: float | None = None
    """Share of base rows in a batch, with an epoch as one pass over them. None: in proportion to the two sets."""
    as_simgcd: bool = False
    """As in SimGCD's code, an epoch has a row for each image, no bias decays, and tuning leaves the last norm fixed."""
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
    discovery_muon_share: float = 1.0
    """The share of that rate which discovery takes."""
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
    """auto: Triton on CUDA, but for any kernel that fails its check. On a CPU, triton means its slow interpreter."""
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
    """A set of changes to the preset: paper, best, fast or uno-v2; tuned, last-blocks or fine-tune for frozen."""
    method: Literal["comex", "uno", "simgcd"] = "comex"
    """uno turns the batch experts and the queue off. On your own photos, asking for a method makes its heads answer."""
    data: Data = Data()
    preprocessing: Preprocessing = Preprocessing()
    augmentation: Augmentation = Augmentation()
    architecture: Architecture = Architecture()
    objective: Objective = Objective()
    prediction: Prediction = Prediction()
    schedule: Schedule = Schedule()
    execution: Execution = Execution()

    chosen = frozenset[str]()
    """The settings that were asked for by name. The others are defaults, which a run that resumes takes from before."""

    def settings(self) -> dict[str, Any]:
        """Every setting by its name."""
        names = {name: getattr(self, name) for name in NAMES}
        return names | {name: value for group in self.groups().values() for name, value in asdict(group).items()}

    def groups(self) -> dict[str, Any]:
        return {name: group for name, group in vars(self).items() if name not in (*NAMES, "chosen")}

    def with_settings(self, **settings: Any) -> "Config":
        """A copy with these settings changed. Another preset, recipe or method brings its defaults for the others."""
        asks_method = "method" in settings.keys() - self.chosen  # Asking for it makes its heads answer.
        if asks_method or any(settings[name] != getattr(self, name) for name in settings.keys() & NAMES):
            from comex_fast.presets import planned_again  # It imports this module.

            return planned_again(self, **settings)
        counts_base = "num_base_classes" in settings and not settings.get("base_classes", self.data.base_classes)
        if "num_novel_classes" in settings or (counts_base and settings["num_base_classes"] is not None):
            settings.setdefault("all_classes", False)
        changed = self.with_defaults(**settings).marking(self.chosen | settings.keys())
        is_large = isinstance(changed.preprocessing.image_size, int) and not changed.preprocessing.is_small
        if is_large and settings.keys() & {"image_size", "treat_as_large"}:  # Only resident images shift and rotate.
            fitting: dict[str, Any] = {"pad_prob": 0.0, "rotate": 0.0}
            if changed.architecture.encoder == "convnet":  # It has features for each position, which would fill memory.
                fitting["encoder"] = "smallnet"
            return changed.with_defaults(**{name: fitting[name] for name in fitting.keys() - changed.chosen})
        return changed

    def with_defaults(self, **settings: Any) -> Self:
        """A copy with these values, which do not count as chosen. Lists become tuples, so values from JSON work."""
        if unknown := settings.keys() - self.settings().keys():
            raise InputError(f"unknown settings: {', '.join(sorted(unknown))}")
        values = {name: _plain(value) for name, value in settings.items()}
        groups = {
            title: replace(group, **{name: values[name] for name in values.keys() & vars(group).keys()})
            for title, group in self.groups().items()
        }
        return replace(self, **groups, **{name: values[name] for name in values.keys() & NAMES}).marking(self.chosen)

    def marking(self, chosen: Iterable[str]) -> Self:
        """A copy in which these settings count as chosen."""
        marked = replace(self)
        object.__setattr__(marked, "chosen", frozenset(chosen))
        return marked

    @property
    def has_heads(self) -> bool:
        """Whether the method's heads answer."""
        return self.prediction.labels_from == "heads"

    @property
    def trains(self) -> bool:
        """With a frozen encoder and the survey's labels, no step of training would change an answer."""
        return self.has_heads or not self.architecture.frozen_views

    @property
    def trains_on_images(self) -> bool:
        """Whether a step runs the whole encoder, and does not start from stored features or tokens."""
        return not (self.architecture.frozen_views or self.architecture.token_views)

    @property
    def has_mixed_pile(self) -> bool:
        """Whether unlabelled images may belong to known classes."""
        return self.objective.survey or self.data.labelled_share < 1

    @property
    def surveys(self) -> bool:
        """Whether a survey tells the known classes and the number of new ones, to the training or as the answer."""
        return self.has_mixed_pile or self.data.num_novel_classes == "auto" or not self.has_heads

    @property
    def made_by(self) -> dict[str, str]:
        """What a table says of the run that made its figures."""
        method = self.method if self.trains else "none"
        return {"method": method, "recipe": self.recipe, "labels_from": self.prediction.labels_from}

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
