"""`sweep`: many runs in one folder. Each is an ordinary run, so the same command resumes them all."""

import copy
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from torch import nn

from comex_fast.config import NAMES, Config
from comex_fast.errors import InputError
from comex_fast.evaluation.summary import Row, Summary, check_summary_place, write_summary
from comex_fast.io.files import read_json
from comex_fast.jobs.opening import read_manifest, read_task
from comex_fast.jobs.python_inputs import PythonInputs
from comex_fast.jobs.train import train
from comex_fast.machine.process import started
from comex_fast.methods.catalogue import Objective
from comex_fast.methods.hooks import Hooks
from comex_fast.methods.published import published
from comex_fast.runs.folder import RunFolder
from comex_fast.runs.manifest import Manifest
from comex_fast.runs.resuming import as_begun, check_settings
from comex_fast.settings import checks
from comex_fast.settings.checks import unused_settings
from comex_fast.settings.groups import Prediction

logger = logging.getLogger(__name__)
Settings = dict[str, Any]

# Variants that differ only in these share their pretraining.
_DISCOVERY_ONLY = {*vars(Objective()), *vars(Prediction())} - {"temperature", "label_smoothing"} | {
    *("method", "epochs", "weight_decay", "base_share", "hidden_dim", "proj_dim"),
    *("num_heads", "overcluster_factor", "as_in_gcd", "class_experts", "batch_experts"),
}
# The rows of the paper's ablation, by the parts that each keeps.
ABLATION = (
    "batch",
    "batch+reg",
    "batch+queue",
    "class",
    "class+queue",
    "batch+class",
    "batch+reg+class",
    "batch+class+queue",
    "batch+reg+class+queue",
)


@dataclass(frozen=True)
class Variant:
    name: str
    settings: Settings
    """Its method may be a caller's class."""


def variants(config: Config, ablation: bool, grid: dict[str, list[Any]]) -> list[Variant]:
    """Each row of the ablation, if asked for, with each combination of the grid's values."""
    if bad := [
        name for name in grid if name not in config.values() or name in ("seed", "out", "preset") or not grid[name]
    ]:
        raise InputError(f"a grid needs values of settings other than seed, out and preset, not {', '.join(bad)}")
    rows = [Variant(row, _ablated(config, row.split("+"))) for row in ABLATION] if ablation else [Variant("", {})]
    points = [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]
    return [
        Variant(",".join(filter(None, [row.name, _name(point)])) or "default", row.settings | point)
        for row in rows
        for point in points
    ]


def sweep(
    config: Config, seeds: Sequence[int], chosen: Sequence[Variant], pretrain_each_seed: bool, inputs: PythonInputs
) -> Summary:
    if not seeds or len(set(seeds)) < len(seeds):
        raise InputError("--seeds needs one or more different numbers")
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise InputError("a sweep runs in one process; start it without torchrun")
    folder = Path(config.execution.out or f"runs/{config.preset}-sweep").expanduser()
    runs = {
        (variant.name, seed): _plan(config, variant, seed, seed if pretrain_each_seed else seeds[0], folder)
        for variant in chosen
        for seed in seeds
    }
    # A mistake in the last run should not wait for the first to finish.
    _check_effects(config, chosen, [runs[variant.name, seeds[0]][-1] for variant in chosen])
    check_summary_place(folder)
    own_inputs = {variant.name: _inputs_of(variant, inputs) for variant in chosen}
    for (name, _), stages in runs.items():
        if (run := RunFolder(stages[-1].run_folder)).config.exists():
            own_inputs[name].check_same_code(run.read_description(), run)
        for stage in stages:
            checks.check(stage)
            stage = as_begun(RunFolder(stage.run_folder), stage)
            check_settings(RunFolder(stage.run_folder), stage)
            _check_images(stage, inputs)

    metrics = {}
    for number, (key, (*pretraining, discovery)) in enumerate(runs.items(), 1):
        logger.info("Run %d of %d: %s, seed %d", number, len(runs), *key)
        for stage in pretraining:
            if not RunFolder(stage.run_folder).pretrained.exists():
                train(stage, _fresh(PythonInputs(inputs.datasets, inputs.encoder)), only_pretrain=True, warns=False)
        run = RunFolder(discovery.run_folder)
        is_done = run.metrics.exists()
        metrics[key] = read_json(run.metrics) if is_done else train(discovery, _fresh(own_inputs[key[0]]), warns=False)
    rows = [
        Row(
            variant.name,
            {seed: runs[variant.name, seed][-1].made_by | metrics[variant.name, seed] for seed in seeds},
            published(
                runs[variant.name, seeds[0]][-1], "default" if variant.settings.keys() <= {*NAMES} else variant.name
            ),
        )
        for variant in chosen
    ]
    return write_summary(rows, folder)


def _inputs_of(variant: Variant, inputs: PythonInputs) -> PythonInputs:
    method = variant.settings.get("method", inputs.method)
    return inputs._replace(method=None if isinstance(method, str) else method)


def _fresh(inputs: PythonInputs) -> PythonInputs:
    """With copies of the modules, which a run would train in place."""
    hooks = (copy.deepcopy(hook) if isinstance(hook, nn.Module) else hook for hook in inputs.hooks)
    return inputs._replace(encoder=copy.deepcopy(inputs.encoder), hooks=Hooks(*hooks))


def _check_effects(asked: Config, chosen: Sequence[Variant], configs: list[Config]) -> None:
    """Rows that differ in a setting with no effect would pass for a finding."""
    varied, unused = {name for variant in chosen for name in variant.settings}, list(map(unused_settings, configs))
    for name in sorted(varied | asked.chosen):
        if all(name in own for own in unused):
            if name in varied:
                raise InputError(f"a sweep over it would give equal rows: {unused[0][name]}")
            logger.warning("%s", unused[0][name])


def _check_images(config: Config, inputs: PythonInputs) -> None:
    """A finished run is not opened again, so this is where its images are found to have changed."""
    run = RunFolder(config.run_folder)
    if not run.config.exists():
        return
    with started(config.execution) as machine:
        manifest = read_manifest(run, config, machine, inputs)
        assert manifest is not None
        task, _ = read_task(config, machine, inputs, manifest.left_out, manifest.digests)
    run.check_images(manifest, Manifest.of(task), in_order=False)


def _plan(config: Config, variant: Variant, seed: int, pretraining_seed: int, folder: Path) -> list[Config]:
    """The pretraining that a run starts from, unless it was given one, and then the run."""
    settings = dict(variant.settings)
    if "method" in settings:
        settings |= {"own_method": None} | _inputs_of(variant, PythonInputs()).settings()
    run = config.with_settings(**settings, seed=seed, out=folder / variant.name / f"seed{seed}")
    if run.architecture.pretrained or not run.trains:
        return [run]
    shared = {name: value for name, value in variant.settings.items() if name not in _DISCOVERY_ONLY}
    out = folder / "pretraining" / _name(shared) / f"seed{pretraining_seed}"
    pretraining = config.with_settings(**shared, seed=pretraining_seed, out=out, own_method=None)
    if not pretraining.trains:  # Only the variant's method makes it train.
        pretraining = pretraining.with_settings(labels_from="heads")
    return [pretraining, run.with_settings(pretrained=out)]


def _ablated(config: Config, parts: list[str]) -> Settings:
    paper = Objective()
    return {
        "batch_experts": "batch" in parts,
        "class_experts": "class" in parts,
        "reg_weight": (config.objective.reg_weight or paper.reg_weight) if "reg" in parts else 0.0,
        "queue_size": (config.objective.queue_size or paper.queue_size) if "queue" in parts else 0,
    }


def _name(settings: Settings) -> str:
    words = (f"{name}={value.__name__ if isinstance(value, type) else value}" for name, value in settings.items())
    return ",".join(words).replace("/", "_").replace(os.sep, "_")
