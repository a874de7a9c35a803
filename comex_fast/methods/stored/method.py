"""ComEx's experts, trained on targets from clusters of the whole novel set, as in SeLa (Asano et al. 2020).

With many classes, a batch has too few rows of each for Sinkhorn to balance it. Stored targets also need no second view.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from comex_fast.data.batching.sampling import Sampler
from comex_fast.data.task import Task
from comex_fast.discovery import whole_set
from comex_fast.discovery.whole_set import Clusterer, assigned, without_nuisance
from comex_fast.machine.transfer import upload
from comex_fast.methods.batch import Batch
from comex_fast.methods.comex import ExpertLoss
from comex_fast.methods.method import Setup, Tools
from comex_fast.methods.stored.head_fitting import fit_heads
from comex_kernels import sinkhorn

# They only give a covariance, and the heads' examples of what is not novel.
_MOST_BASE_IMAGES = 10_000
# The over-clusters get one, because they never predict and each of their starts costs ten times as much.
CLASS_STARTS = 8
# In later rounds, these may find what the first features could not show.
_LATER_STARTS = 2


class StoredTargets(ExpertLoss):
    stored: Tensor
    """[novel images, Cn + over-clusters]. Half precision halves most of a checkpoint."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.smoothing = self.settings.label_smoothing
        self.register_buffer("stored", torch.zeros(setup.novel_images, sum(self.experts.clusters), dtype=torch.float16))

    def targets(self, batch: Batch) -> list[Tensor]:
        """[Nn, K] for each granularity. Every head and view has the same."""
        return list(self.stored[batch.places].float().split(self.experts.clusters, 1))

    def start(self, tools: Tools) -> None:
        self.experts.share_base_prototypes()

    def begin_round(self, epoch: int, tools: Tools) -> None:
        self._renew(epoch, tools)

    def finish(self, tools: Tools) -> None:
        if not self.settings.head_epochs:
            return
        base, features = self._renew(self.setup.config.schedule.epochs, tools, is_final=True)
        if tools.world.is_first:
            tools.note_cost("heads", fit_heads(self, base, features, tools))
        for tensor in self.experts.state_dict().values():
            tools.world.share(tensor)

    def round_flop(self, sampler: Sampler, image_flop: int) -> int:
        """The passes over the images and the novel ones' mirrors, two searches for neighbours, and k-means."""
        base, novel = min(len(sampler.task.base), _MOST_BASE_IMAGES), len(sampler.task.novel)
        count, over_count = self.experts.clusters
        centres = whole_set.LATER_ROUNDS * (count + over_count) + whole_set.FIRST_ROUNDS * _LATER_STARTS * count
        products = 4 * novel * whole_set.axes_for(count) * (novel + centres)
        return (base + 2 * novel) * image_flop + products

    def cluster(self, units: Tensor, earlier: list[Tensor] | None, tools: Tools) -> tuple[Tensor, Tensor]:
        """The novel images' shares of the classes and of the over-clusters, from their unit summaries [Nn, axes].

        Clusters that start from the `earlier` shares keep their numbers.
        """
        settings, (count, over_count) = self.settings, self.experts.clusters
        epsilon, iterations = settings.sinkhorn_epsilon, settings.sinkhorn_iters
        clusterer = Clusterer(units, count, self.setup.config.schedule.seed, tools.replayed)
        learnt, over_clusters = earlier or (None, None)
        # A large class can take several over-clusters, so those are always equal.
        cosines = clusterer.cosines(over_count, whole_set.EQUAL, over_clusters, 0 if earlier else 1)
        over_clusters = sinkhorn(cosines, epsilon, iterations, backend="torch")  # So few calls repay no compilation.

        is_equal = settings.equal_classes and tools.surveyed is None
        balance = whole_set.EQUAL if is_equal else whole_set.UNEQUAL
        classes, starts = learnt, []
        if learnt is None and tools.surveyed is not None:
            classes = one_hot(upload(tools.surveyed, units.device), count).float()
            starts.append(classes)
        cosines = clusterer.cosines(count, balance, classes, CLASS_STARTS if classes is None else _LATER_STARTS)
        starts.append(assigned(cosines / epsilon, balance.in_kmeans, iterations)[0])
        if not is_equal:
            starts.append(clusterer.joined(over_clusters, classes))
        return clusterer.best_voted(starts, balance, learnt), over_clusters

    def _renew(self, epoch: int, tools: Tools, is_final: bool = False) -> tuple[np.ndarray, Tensor]:
        """Returns the places of some base images, and the features of those and then of every novel image."""
        task, source, seed = tools.sampler.task, tools.source, self.setup.config.schedule.seed
        assert source is not None
        base = base_sample(task, seed)
        # Without its mirror, the way that a base image faces counts as nuisance too.
        base_features, base_summaries = source.summarised(task.base[base], is_final, mirrors=False)
        features, summaries = source.summarised(task.novel, is_final)
        if tools.world.is_first:
            labels = torch.from_numpy(task.base_labels[base])
            units = without_nuisance(base_summaries, labels, summaries, self.experts.num_novel)
            earlier = [own.float() for own in self.stored.split(self.experts.clusters, 1)] if epoch else None
            classes, over_clusters = self.cluster(units, earlier, tools)
            self.stored.copy_(torch.cat([classes, over_clusters], 1))
            tools.note_cost(
                f"targets for epoch {epoch + 1}", self.round_flop(tools.sampler, source.encoder.image_flop())
            )
            if not epoch and tools.surveyed is None:
                tools.note_first_clusters(classes.argmax(1))
        tools.world.share(self.stored)
        return base, torch.cat([base_features, features])


def base_sample(task: Task, seed: int) -> np.ndarray:
    """Places among the base images."""
    return np.sort(np.random.default_rng(seed).permutation(len(task.base))[:_MOST_BASE_IMAGES])
