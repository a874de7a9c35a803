"""Makes the stored targets anew, by clustering the whole novel set in the encoder's present features."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from comex_fast.data.task import Task
from comex_fast.discovery.balanced import balanced_cosines, best_voted, neighbours_of, smoothed, without_nuisance
from comex_fast.features.sources import LiveFeatures
from comex_fast.method.stored_targets import StoredDiscovery
from comex_fast.runs.folder import RunFolder, write_tensors

# They only give a covariance, and the heads' examples of what is not novel.
_MOST_BASE_IMAGES = 10_000
# The over-clusters get one, because they never predict and each of their starts costs ten times as much.
_CLASS_STARTS = 8


class Seen(NamedTuple):
    base: np.ndarray
    """Places in the task's base images."""
    features: Tensor
    """Of those, and then of every novel image."""


def renew_targets(
    objective: StoredDiscovery, source: LiveFeatures, task: Task, epoch: int, seed: int, run: RunFolder
) -> Seen:
    """After the first time, the clusters start from the last ones, and so keep their numbers."""
    world, settings, sizes = source.machine.world, objective.settings, objective.experts.clusters
    if not epoch:
        objective.experts.share_base_prototypes()
    base = np.sort(np.random.default_rng(seed).permutation(len(task.base))[:_MOST_BASE_IMAGES])
    labels = torch.from_numpy(task.base_labels[base]).to(objective.targets.device)
    with FlopCounterMode(display=False) as passes:
        features, summaries = source.features_and_summaries(np.concatenate([task.base[base], task.novel]))
    if world.is_first:
        with FlopCounterMode(display=False) as clustering:
            summaries = summaries.to(labels.device)
            units = without_nuisance(summaries[: len(base)], labels, summaries[len(base) :])
            neighbours = neighbours_of(units, sizes[0])
            units, (classes, over_clusters) = smoothed(units, neighbours), objective.targets.split(sizes, 1)
            earlier = [classes.clone()] if epoch else []
            for own, starts in (classes, _CLASS_STARTS), (over_clusters, 1):
                cosines = balanced_cosines(units, own.shape[1], own if epoch else None, seed, starts)
                own.copy_(objective.ops.sinkhorn(cosines, settings.sinkhorn_epsilon, settings.sinkhorn_iters))
            classes.copy_(best_voted([classes, *earlier], neighbours))
        flop = passes.get_total_flops() * world.size + clustering.get_total_flops()
        run.ledger.enter(f"targets for epoch {epoch + 1}", flop=flop)
        if not epoch:
            write_tensors(run.first_clusters, {"clusters": classes.argmax(1)})
    world.share(objective.targets)
    return Seen(base, features)


def summarised_images(task: Task) -> int:
    return min(len(task.base), _MOST_BASE_IMAGES) + len(task.novel)
