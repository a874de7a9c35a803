"""Makes the stored targets anew, by clustering the whole novel set in the encoder's present features."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from comex_fast.discovery import whole_set
from comex_fast.discovery.whole_set import Clusterer, assigned, without_nuisance
from comex_fast.features.sources import LiveFeatures
from comex_fast.method.stored_targets import StoredDiscovery
from comex_fast.runs.folder import RunFolder, write_tensors
from comex_fast.training import arithmetic
from comex_fast.training.phases import Phase

# The over-clusters get one, because they never predict and each of their starts costs ten times as much.
_CLASS_STARTS = 8


class Seen(NamedTuple):
    base: np.ndarray
    """Places in the task's base images."""
    features: Tensor
    """Of those, and then of every novel image."""


def renew_targets(objective: StoredDiscovery, source: LiveFeatures, phase: Phase, epoch: int, run: RunFolder) -> Seen:
    """After the first time, the clusters start from the last ones, and so keep their numbers."""
    world, task, device, seed = source.machine.world, phase.sampler.task, objective.targets.device, phase.schedule.seed
    if not epoch:
        objective.experts.share_base_prototypes()
    base = np.sort(np.random.default_rng(seed).permutation(len(task.base))[: phase.summarised_base_images])
    features, summaries = source.features_and_summaries(np.concatenate([task.base[base], task.novel]))
    if world.is_first:
        summaries, labels = summaries.to(device), torch.from_numpy(task.base_labels[base]).to(device)
        units = without_nuisance(summaries[: len(base)], labels, summaries[len(base) :])
        _cluster(objective, Clusterer(units, objective.experts.num_novel, seed), phase, is_first=not epoch)
        flop = arithmetic.of_renewal(phase, source.encoder, objective.experts.clusters)
        run.ledger.enter(f"targets for epoch {epoch + 1}", flop=flop)
        if not epoch and phase.surveyed is None:
            write_tensors(
                run.first_clusters, {"clusters": objective.targets[:, : objective.experts.num_novel].argmax(1)}
            )
    world.share(objective.targets)
    return Seen(base, features)


def _cluster(objective: StoredDiscovery, clusterer: Clusterer, phase: Phase, is_first: bool) -> None:
    settings, (classes, over_clusters) = objective.settings, objective.targets.split(objective.experts.clusters, 1)
    epsilon, iterations, count = settings.sinkhorn_epsilon, settings.sinkhorn_iters, classes.shape[1]
    # A large class can take several over-clusters, so those are always equal.
    cosines = clusterer.cosines(over_clusters.shape[1], whole_set.EQUAL, None if is_first else over_clusters)
    over_clusters.copy_(objective.ops.sinkhorn(cosines, epsilon, iterations))

    is_equal = settings.equal_classes and phase.surveyed is None
    balance, earlier = whole_set.EQUAL if is_equal else whole_set.UNEQUAL, None if is_first else classes.contiguous()
    if is_first and phase.surveyed is not None:
        earlier = one_hot(torch.from_numpy(phase.surveyed), count).to(classes)
    cosines = clusterer.cosines(count, balance, earlier, _CLASS_STARTS)
    starts = [assigned(cosines / epsilon, balance.in_kmeans, iterations)[0]]
    if earlier is not None:
        starts.append(earlier)
    if not is_equal:
        starts.append(clusterer.joined(over_clusters, earlier))
    classes.copy_(clusterer.best_voted(starts, balance))
