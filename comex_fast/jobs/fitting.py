"""The optional parts of a model that are fitted at once from training features, and not by SGD."""

import numpy as np
import torch

from comex_fast.method.graph import graph_clusters
from comex_fast.method.whitening import Whitening
from comex_fast.results.calibration import choose_images, fit_readout
from comex_fast.results.predictions import Predictions
from comex_fast.training.setup import Setup

# All of them pass through every MLP as one batch.
_MOST_GRAPH_IMAGES = 10_000


def fit_whitening(setup: Setup) -> None:
    task, whitening = setup.task, setup.model.whitening
    if isinstance(whitening, Whitening):
        whitening.fit(
            setup.feed.features(task.base), torch.from_numpy(task.base_labels), setup.feed.features(task.novel)
        )


def start_from_graph(setup: Setup) -> None:
    experts, seed = setup.model.experts, setup.config.schedule.seed
    if setup.config.objective.graph_start and len(setup.task.novel) > 1:
        rows = np.random.default_rng(seed).permutation(setup.task.novel)[:_MOST_GRAPH_IMAGES]
        features = setup.model.whitening(setup.feed.features(rows).to(setup.runtime.device))
        experts.start_from(features, graph_clusters(features, experts.clusters, experts.num_heads, seed))


def calibrate(setup: Setup) -> None:
    task, model = setup.task, setup.model
    if model.readout is None:
        return
    base, novel = choose_images(len(task.base), len(task.novel), setup.config.schedule.seed)
    features = setup.feed.features(np.concatenate([task.base[base], task.novel[novel]])).to(setup.runtime.device)
    clusters = Predictions.of(model, features[len(base) :], setup.config).as_novel[model.best_head]
    labels = np.concatenate([task.base_labels[base], len(task.base_names) + clusters])
    fit_readout(model.readout, model.whitening(features), torch.from_numpy(labels))
