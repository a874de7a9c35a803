"""The optional parts of a model that are fitted at once from training features, and not by SGD."""

from dataclasses import replace

import numpy as np
import torch

from comex_fast.config import Config
from comex_fast.data.batching.colour import standardise
from comex_fast.data.batching.crops import evaluation_crops
from comex_fast.data.task import Task
from comex_fast.discovery.spectral import graph_clusters
from comex_fast.discovery.survey import Survey, labelled_sample, survey, survey_of_new
from comex_fast.discovery.whitening import Whitening
from comex_fast.encoders.patch_whitening import PatchWhitening
from comex_fast.evaluation.protocols import ProtocolAnswers
from comex_fast.inference.calibration import choose_images, fit_readout
from comex_fast.machine.process import seed_torch
from comex_fast.methods.model import Model
from comex_fast.training import kernel_choice
from comex_fast.training.feeds import Feed
from comex_fast.training.token_feed import TokenFeed
from comex_fast.training.trainer import Trainer

# All of them pass through every MLP as one batch.
_MOST_GRAPH_IMAGES = 10_000
# Where the clusters are known already, a sample places their centres.
_SURVEYED_PER_CLUSTER = 100
_WHITENED_PIXELS = 512_000


def fit_whitening(model: Model, feed: Feed, task: Task) -> None:
    if isinstance(model.whitening, Whitening):
        model.whitening.fit(feed.features(task.base), torch.from_numpy(task.base_labels), feed.features(task.novel))


def fit_patch_whitening(model: Model, config: Config, feed: Feed, task: Task) -> None:
    """Every rank fits it to the same images. Weights from --pretrained bring their own."""
    encoder = model.encoder
    layers = [layer for layer in encoder.modules() if isinstance(layer, PatchWhitening)]
    if not layers or config.architecture.pretrained or feed.live is None:  # Stored features would be outdated.
        return
    loader = feed.live.loader
    rows = np.random.default_rng(config.schedule.seed).permutation(np.concatenate([task.base, task.novel]))
    rows = rows[: max(16, _WHITENED_PIXELS // encoder.preprocessing.image_size**2)]
    ((crops,),) = loader.load(rows, [evaluation_crops(loader.sizes[rows], encoder.preprocessing)])
    layers[0].fit(standardise(crops.cpu(), encoder.preprocessing))


def take_survey(feed: Feed, task: Task, requested: Config) -> Survey:
    count = None if requested.data.num_novel_classes == "auto" else requested.data.num_novel_classes
    seed = requested.schedule.seed
    sample = labelled_sample(task.base_labels, seed)
    labels, parts = task.base_labels[sample], (task.base[sample], task.novel)
    if not requested.objective.target_epochs or feed.live is None:
        base, pile = (feed.steadied(feed.features(rows), rows) for rows in parts)
        return survey(base, labels, pile, count, seed)
    # The last layer of an encoder that has seen the base classes alone takes nearly every image for one of them.
    base, pile = (feed.live.summarised(rows)[1].cpu() for rows in parts)
    if requested.has_mixed_pile or len(pile) < 2:
        return survey(base, labels, pile, count, seed)
    return survey_of_new(base, labels, pile, count, seed)


def with_survey(trainer: Trainer, task: Task, found: Survey) -> Trainer:
    """A trainer with new experts for the classes that were found. It has at least one cluster, which may stay empty."""
    # Once the count is settled, only the setting says that there was a survey.
    config = trainer.config.with_defaults(num_novel_classes=max(1, found.novel_classes), survey=True)
    machine = trainer.machine
    seed_torch(config.schedule.seed, machine.runtime.device)
    model = trainer.model.with_classes(config)
    sizes = torch.from_numpy(found.labels[found.labels >= 0]).bincount(minlength=sum(config.data.classes))
    novel_sizes = sizes[config.data.classes.base :].clamp(min=1)
    model.experts.shares = (novel_sizes / novel_sizes.sum()).to(model.device)
    phase = trainer.plan_discovery(task, found)
    checks = kernel_choice.method_checks(model, phase, config, machine)
    if isinstance(trainer.feed, TokenFeed):
        checks += kernel_choice.attention_checks(trainer.feed, phase, config, machine)
    kernels = trainer.kernels | kernel_choice.begin(checks, config, machine)()
    return replace(trainer, config=config, model=model, kernels=kernels)


def start_from_graph(trainer: Trainer, task: Task, found: Survey | None) -> None:
    """With a survey, the heads that predict start from its clusters."""
    model, seed, novel = trainer.model, trainer.config.schedule.seed, task.novel
    experts = model.experts
    if not (trainer.config.objective.graph_start or found) or len(novel) < 2:
        return
    # Where the whole pile only tunes the features for a later survey, a start from the first would keep its mistakes.
    if trainer.method.takes_whole_pile and not trainer.config.has_heads:
        return
    most = min(_MOST_GRAPH_IMAGES, _SURVEYED_PER_CLUSTER * experts.num_novel) if found else _MOST_GRAPH_IMAGES
    chosen = np.random.default_rng(seed).permutation(len(novel))[:most]
    features = model.whitening(trainer.feed.on_device(novel[chosen], model.device))
    clusterings = graph_clusters(features, experts.clusters, experts.num_heads, seed)
    if found:
        clusters = torch.from_numpy(found.labels) - experts.num_base
        clusterings[0] = clusters[clusters >= 0][chosen].expand(experts.num_heads, -1)
    experts.start_from(features, clusterings)


def fit_classifier(model: Model, config: Config, feed: Feed, task: Task, found: Survey | None) -> None:
    """The readout, to the labels and to the clusters of the heads or the survey. Outliers are left out."""
    if model.readout is None:
        return
    task, num_base = task if found is None else task.with_labels(found.labels), len(task.base_names)
    classes = sum(config.data.classes) if config.trains_on_images else None
    base, novel = choose_images(len(task.base), len(task.novel), config.schedule.seed, classes)
    features = feed.on_device(np.concatenate([task.base[base], task.novel[novel]]), model.device)
    if config.has_heads:
        clusters = num_base + ProtocolAnswers.of(model, features[len(base) :], config).as_novel[model.best_head]
    else:
        assert found is not None
        clusters = found.labels[found.labels >= num_base][novel]
    labels = np.concatenate([task.base_labels[base], clusters])
    fit_readout(model.readout, model.whitening(features), torch.from_numpy(labels))
