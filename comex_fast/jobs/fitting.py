"""The optional parts of a model that are fitted at once from training features, and not by SGD."""

import logging

import numpy as np
import torch

from comex_fast.discovery.bursts import find_bursts
from comex_fast.discovery.spectral import graph_clusters
from comex_fast.discovery.survey import Survey, survey, survey_bursts
from comex_fast.discovery.whitening import Whitening
from comex_fast.evaluation.protocols import ProtocolAnswers
from comex_fast.inference.calibration import choose_images, fit_readout
from comex_fast.training.setup import Setup

logger = logging.getLogger(__name__)

# All of them pass through every MLP as one batch.
_MOST_GRAPH_IMAGES = 10_000
# Where the clusters are known already, a sample places their centres.
_SURVEYED_PER_CLUSTER = 100


def fit_whitening(setup: Setup) -> None:
    task, whitening = setup.task, setup.model.whitening
    if isinstance(whitening, Whitening):
        whitening.fit(
            setup.feed.features(task.base), torch.from_numpy(task.base_labels), setup.feed.features(task.novel)
        )


def take_survey(setup: Setup) -> Survey:
    config, task, feed = setup.config, setup.task, setup.feed
    count = None if config.data.num_novel_classes == "auto" else config.data.num_novel_classes
    base, pile = feed.features(task.base), feed.features(task.novel)
    bursts = find_bursts(base, task.base_labels, pile, count) if config.objective.join_bursts else None
    base, pile = feed.steadied(base, task.base), feed.steadied(pile, task.novel)
    if config.objective.join_bursts and setup.world.is_first:
        if bursts is None:
            logger.warning("--join-bursts is not applied: it would leave too few unlabelled images to find classes in")
        else:
            logger.info("%d images nearly repeat another, and are surveyed with it", bursts.spare)
    if bursts is None:
        return survey(base, task.base_labels, pile, count, config.schedule.seed)
    return survey_bursts(base, task.base_labels, pile, count, config.schedule.seed, bursts)


def start_from_graph(setup: Setup) -> None:
    """With a survey, the heads that predict start from its clusters."""
    experts, seed, novel = setup.model.experts, setup.config.schedule.seed, setup.discovery_task.novel
    if not (setup.config.objective.graph_start or setup.survey) or len(novel) < 2:
        return
    most = min(_MOST_GRAPH_IMAGES, _SURVEYED_PER_CLUSTER * experts.num_novel) if setup.survey else _MOST_GRAPH_IMAGES
    chosen = np.random.default_rng(seed).permutation(len(novel))[:most]
    features = setup.model.whitening(setup.feed.features(novel[chosen]).to(setup.runtime.device))
    clusterings = graph_clusters(features, experts.clusters, experts.num_heads, seed)
    if setup.survey:
        clusters = torch.from_numpy(setup.survey.labels) - experts.num_base
        clusterings[0] = clusters[clusters >= 0][chosen].expand(experts.num_heads, -1)
    experts.start_from(features, clusterings)


def calibrate(setup: Setup) -> None:
    task, model = setup.discovery_task, setup.model
    if model.readout is None:
        return
    base, novel = choose_images(len(task.base), len(task.novel), setup.config.schedule.seed)
    features = setup.feed.features(np.concatenate([task.base[base], task.novel[novel]])).to(setup.runtime.device)
    clusters = ProtocolAnswers.of(model, features[len(base) :], setup.config).as_novel[model.best_head]
    labels = np.concatenate([task.base_labels[base], len(task.base_names) + clusters])
    fit_readout(model.readout, model.whitening(features), torch.from_numpy(labels))
