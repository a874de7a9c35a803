"""Settles the settings that follow from the task, before a run's first stage."""

import logging
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from comex_fast.config import Config, chosen_settings
from comex_fast.data.task import Task
from comex_fast.encoders.encoder import Encoder
from comex_fast.errors import InputError
from comex_fast.jobs.opening import new_model
from comex_fast.jobs.python_inputs import PythonInputs
from comex_fast.machine.process import Machine
from comex_fast.methods.model import Model, ModelWithHeads
from comex_fast.runs.folder import RunFolder, weights_file
from comex_fast.runs.pretraining import run_holding
from comex_fast.runs.resuming import as_planned
from comex_fast.settings import checks, fast_recipe
from comex_fast.settings.bounds import MIN_IMAGE_SIZE
from comex_fast.settings.groups import MODULE
from comex_fast.training import arithmetic
from comex_fast.training.phases import Phase, plan_discovery, plan_pretraining

logger = logging.getLogger(__name__)


class Plan(NamedTuple):
    config: Config
    model: Model
    phases: list[Phase]
    """Pretraining and discovery as they stand before any survey, or none."""
    machine: Machine
    """It compiles only where that will save time."""


def resolved(requested: Config, task: Task, machine: Machine, inputs: PythonInputs, begun: RunFolder | None) -> Plan:
    """The run's settings, with the model that it starts from. A run that has `begun` keeps what it settled then."""
    config = requested.with_defaults(num_base_classes=len(task.base_names))
    config = as_planned(begun, config) if begun else _within_budget(config, task, machine, inputs)
    model = new_model(config, machine, inputs.encoder)
    if not begun:
        if (fitting := with_whole_patches(config, model.encoder)) != config:
            config, model = fitting, new_model(fitting, machine, inputs.encoder)
        _check_resolution(config, task)
    config = config.with_defaults(encoder_revision=model.encoder.revision)
    if not isinstance(model, ModelWithHeads):
        return Plan(config, model, [], machine)
    ranks = machine.world.size
    phases = [plan_pretraining(task, config, ranks), plan_discovery(task, config, ranks, inputs.method)]
    runtime = machine.runtime
    if runtime.device.type == "cuda" and runtime.compile and "compile" not in config.chosen:
        flop = sum(arithmetic.of_phase(phase, model, config) for phase in phases)
        machine = machine._replace(runtime=replace(runtime, compile=flop >= 1e15 * fast_recipe.COMPILED_FROM))
    return Plan(config, model, phases, machine)


def _within_budget(config: Config, task: Task, machine: Machine, inputs: PythonInputs) -> Config:
    """With whatever the budget decides and nobody chose."""
    budget = config.schedule.budget
    if budget is None:
        return config
    chosen, images = chosen_settings(config), np.concatenate([task.base, task.novel])

    def unless_chosen(config: Config, settings: dict[str, object]) -> Config:
        return config.with_defaults(**{name: settings[name] for name in settings.keys() - chosen.keys()})

    side = chosen.get("image_size") or max(MIN_IMAGE_SIZE, int(np.median(task.images.sizes[images].min(1))))
    if budget == "auto":
        budget = fast_recipe.default_budget(len(images), side)
    config = unless_chosen(config, fast_recipe.shapes(budget, side) | _pretrained_shapes(config))
    if config.architecture.encoder == "deepnet":  # Another may take one size only.
        view_size = max(fast_recipe.view_size(config.preprocessing.image_size), config.schedule.start_size or 0)
        config = unless_chosen(config, {"view_size": view_size})
    labelled_share = len(task.base) / len(images)
    config = unless_chosen(config, {"base_share": fast_recipe.base_share(labelled_share)})
    checks.check(config)
    costs = _costs(config, task, machine, inputs)
    return unless_chosen(config, fast_recipe.rounds(budget, labelled_share, costs))


def _pretrained_shapes(config: Config) -> dict[str, int]:
    """Another run's weights fit only its own encoder, whatever this budget would choose."""
    source = config.architecture.pretrained
    if not source or not (run := run_holding(weights_file(source))):
        return {}
    theirs = run.read_config()
    return {"width": theirs.architecture.width, "image_size": theirs.preprocessing.image_size}


def with_whole_patches(config: Config, encoder: Encoder) -> Config:
    """With an image size of which a pretrained encoder ignores nothing, unless one was chosen."""
    name, size, fitting = config.architecture.encoder, config.preprocessing.image_size, encoder.fitting_size()
    if fitting == size or config.architecture.is_built_in or name.startswith(MODULE):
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


def _costs(config: Config, task: Task, machine: Machine, inputs: PythonInputs) -> fast_recipe.Costs:
    """They are counted for one process, so that every machine makes the same plan."""
    config = config.with_defaults(pretrain_epochs=1, epochs=1, pretrained=None)
    model = new_model(config, machine, inputs.encoder)
    assert isinstance(model, ModelWithHeads)
    pretraining, discovery = plan_pretraining(task, config, 1), plan_discovery(task, config, 1, inputs.method)
    epochs = arithmetic.of_phase(pretraining, model, config), arithmetic.of_phase(discovery, model, config)
    return fast_recipe.Costs(*epochs, arithmetic.of_round(discovery, model, config))
