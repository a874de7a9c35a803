"""What is known of the methods before torch loads: their names, their own settings, and their defaults."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from annotated_types import Interval

from comex_fast.settings.bounds import Amount, Count, Detail, Few, FewOrNone, Positive, Share

Name = Literal["comex", "uno", "simgcd"]
USUAL: Name = "comex"
FOR_TUNING: Name = "simgcd"


@dataclass(frozen=True)
class ComExSettings:
    """Those of ComEx and UNO."""

    sinkhorn_epsilon: Positive = 0.05
    sinkhorn_iters: Few = 3
    queue_size: Annotated[int, Interval(ge=0, le=1_000_000)] = 500
    """Rows in each queue; 0 turns aggregation and sharpening off."""
    queue_alpha: Share = 0.5
    """Weight of a row's own target against its neighbours'."""
    sharp: Positive = 0.5
    """Mixed targets are raised to 1 / sharp."""
    reg_weight: Amount = 1.0


@dataclass(frozen=True)
class StoredSettings:
    target_epochs: Count = 0
    """If not 0, train on targets from clusters of the whole novel set, and renew them every so many epochs.
    An epoch is then a pass over the novel set."""
    equal_classes: bool = False
    """The novel classes are known to be of one size. Without this, stored targets find their sizes."""
    halved_rounds: Detail[FewOrNone] = 0
    """Each of the last so many rounds of stored targets trains at half the rate of the round before it."""
    head_epochs: Detail[Count] = 0
    """If not 0, the stored targets are renewed at the end, and the novel experts alone train so long on them."""


@dataclass(frozen=True)
class SimGcdSettings:
    entropy_weight: Amount = 2.0
    """How strongly SimGCD keeps a batch's mean prediction even."""
    labelled_weight: Share = 0.35
    """SimGCD's weight of the labelled rows' losses against those of all rows."""
    teacher_temperatures: tuple[Positive, Positive] = (0.07, 0.04)
    """Of SimGCD's teacher: at first, and from 15% of the steps on."""
    contrast_temperatures: tuple[Positive, Positive] = (0.07, 1.0)
    """Of SimGCD's contrast between the labelled rows' classes, and of that between any image's views."""


@dataclass(frozen=True)
class Objective(SimGcdSettings, StoredSettings, ComExSettings):
    """Targets and losses of discovery. The last four serve every method."""

    temperature: Positive = 0.1
    label_smoothing: Share = 0.0
    """In pretraining, and with --target-epochs in discovery."""
    graph_start: bool = False
    """Start the novel prototypes from a spectral clustering of the features, replacing any that --pretrained gave."""
    survey: bool = False
    """Before discovery, find known classes among the unlabelled images, and the novel classes' sizes."""


_CLASS_EXPERTS_ALONE = {"batch_experts": False, "queue_size": 0}
# From the scripts of SimGCD's authors. The default is CUB's.
_ENTROPY_WEIGHTS = {"cifar10": 1.0, "cifar100": 4.0, "imagenet": 1.0, "imagenet-mini": 1.0, "tiny-imagenet": 1.0}


def defaults(method: str, dataset: str) -> dict[str, Any]:
    """What a method changes in any preset. The schedule stays, so that methods compete on equal terms."""
    if method == "simgcd":
        weight = _ENTROPY_WEIGHTS.get(dataset, SimGcdSettings.entropy_weight)
        return _CLASS_EXPERTS_ALONE | {"num_heads": 1, "entropy_weight": weight}
    return _CLASS_EXPERTS_ALONE if method == "uno" else {}


def unread(method: str, objective: Objective) -> list[tuple[bool, str, str]]:
    """Whether some settings have no effect under this method, their names, and the cause."""
    of_comex, of_stored, of_simgcd = (" ".join(vars(own())) for own in (ComExSettings, StoredSettings, SimGcdSettings))
    return [
        (
            method == "simgcd",
            f"{of_comex} overcluster_factor",
            "SimGCD has no queue, no Sinkhorn and no over-clustering",
        ),
        (method != "simgcd", of_simgcd, "the method is not SimGCD"),
        (not objective.target_epochs, of_stored.removeprefix("target_epochs"), "no targets are stored"),
        (bool(objective.target_epochs), "queue_size queue_alpha sharp", "stored targets take the queue's place"),
        (not objective.queue_size, "queue_alpha sharp", "there is no queue"),
    ]


def conflicts(method: str, values: dict[str, Any]) -> dict[str, object]:
    """Each refusal, and whether these values call for it."""
    has_more = values["num_heads"] > 1 or any(
        values[name] for name in ("batch_experts", "target_epochs", "small_crops")
    )
    return {
        "one view of each image needs --target-epochs": values["views"] == 1 and not values["target_epochs"],
        "--target-epochs needs an encoder that trains, so no --frozen-views or --token-views": (
            values["target_epochs"] and (values["frozen_views"] or values["token_views"])
        ),
        "--method simgcd has one head of class experts and two views, and takes no --target-epochs": (
            method == "simgcd" and has_more
        ),
    }
