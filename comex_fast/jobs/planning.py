"""Settles the settings that follow from the task, before a run's first stage."""

import logging

import numpy as np
from torch import nn

from comex_fast import fast_recipe, limits
from comex_fast.config import MODULE, Config
from comex_fast.data.task import Task
from comex_fast.encoders.encoder import Encoder
from comex_fast.errors import InputError
from comex_fast.jobs.opening import new_model
from comex_fast.machine.process import Machine
from comex_fast.method.model import Model, ModelWithHeads
from comex_fast.presets import chosen_settings
from comex_fast.training import arithmetic
from comex_fast.training.phases import plan_discovery, plan_pretraining

logger = logging.getLogger(__name__)


def planned(requested: Config, task: Task, machine: Machine, module: nn.Module | None = None) -> Config:
    """With the number of base classes, and with whatever the budget decides and nobody chose."""
    config, budget = requested.with_defaults(num_base_classes=len(task.base_names)), requested.schedule.budget
    if budget is None:
        return config
    chosen, images = chosen_settings(requested), np.concatenate([task.base, task.novel])

    def unless_chosen(config: Config, settings: dict[str, object]) -> Config:
        return config.with_defaults(**{name: settings[name] for name in settings.keys() - chosen.keys()})

    side = chosen.get("image_size") or max(limits.MIN_IMAGE_SIZE, int(np.median(task.images.sizes[images].min(1))))
    if budget == "auto":
        budget = fast_recipe.default_budget(len(images), side)
    config = unless_chosen(config, fast_recipe.shapes(budget, side))
    config = unless_chosen(config, fast_recipe.views(config.preprocessing.image_size))
    limits.check(config)
    costs = _costs(config, task, machine, module)
    return unless_chosen(config, fast_recipe.rounds(budget, len(task.base) / len(images), costs))


def planned_model(
    requested: Config, task: Task, machine: Machine, module: nn.Module | None = None
) -> tuple[Config, Model]:
    """The settings of a new run, and the model that it starts from."""
    config = planned(requested, task, machine, module)
    model = new_model(config, machine, module)
    if (fitting := with_whole_patches(config, model.encoder)) != config:
        config, model = fitting, new_model(fitting, machine, module)
    _check_resolution(config, task)
    return config, model


def with_whole_patches(config: Config, encoder: Encoder) -> Config:
    """With an image size of which a pretrained encoder ignores nothing, unless one was chosen."""
    name, size, fitting = config.architecture.encoder, config.preprocessing.image_size, encoder.fitting_size()
    if fitting == size or name in limits.FROM_SCRATCH_NAMES or name.startswith(MODULE):
        return config
    if "image_size" in chosen_settings(config):
        logger.warning(
            "%s ignores the edge of an image of %d px; --image-size %d fits its patches", name, size, fitting
        )
        return config
    return config.with_defaults(image_size=fitting)


def _check_resolution(config: Config, task: Task) -> None:
    """A model that has seen only enlarged pictures is scored on such, and then fails on the sharp ones."""
    pack, size = task.images.pack, config.preprocessing.image_size
    if pack and pack.is_shrunk and pack.side < size:
        raise InputError(
            f"{pack.path} holds pictures that were shrunk to {pack.side} px, and --image-size is {size}. "
            f"Pack them again with --size {size} or more, or train with --image-size {pack.side}"
        )


def _costs(config: Config, task: Task, machine: Machine, module: nn.Module | None) -> fast_recipe.Costs:
    """They are counted for one process, so that every machine makes the same plan."""
    config = config.with_defaults(pretrain_epochs=1, epochs=1, pretrained=None)
    model = new_model(config, machine, module)
    assert isinstance(model, ModelWithHeads)
    pretraining, discovery = plan_pretraining(task, config, 1), plan_discovery(task, config, 1)
    epochs = arithmetic.of_phase(pretraining, model, config), arithmetic.of_phase(discovery, model, config)
    return fast_recipe.Costs(*epochs, arithmetic.of_renewal(discovery, model.encoder, model.experts.clusters))
