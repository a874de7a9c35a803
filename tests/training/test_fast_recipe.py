"""Muon, patch whitening, the smooth schedule and the count of a run's cost."""

import json
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn.functional import conv2d
from torch.utils.flop_counter import FlopCounterMode

import comex_fast
from comex_fast import InputError, preset
from comex_fast.data.batching.crops import random_crops
from comex_fast.encoders.patch_whitening import PatchWhitening
from comex_fast.errors import Stopped
from comex_fast.inference.scores import Scores
from comex_fast.jobs.fitting import take_survey
from comex_fast.methods.stored.method import StoredTargets
from comex_fast.settings import checks
from comex_fast.settings.groups import Augmentation
from comex_fast.settings.presets import RECIPES
from comex_fast.training.muon import Muon, orthogonalised
from comex_fast.training.phases import plan_discovery
from comex_fast.training.step import Step
from helpers import album_config, assert_same_weights, stop_at, tiny, trainer_for

FAST = {"encoder": "whitened-slimnet", "optimiser": "muon", "warmup_share": 0.2}


def stages(run):
    return json.loads((run / "cost.json").read_text())


@pytest.mark.parametrize("shape", [(8, 40), (40, 8)])
def test_an_update_keeps_its_directions_and_evens_out_their_lengths(shape):
    left, _, right = torch.linalg.svd(
        torch.randn(shape, generator=torch.Generator().manual_seed(0)), full_matrices=False
    )
    result = left.T @ orthogonalised((left * torch.linspace(30, 300, 8) @ right)[None])[0] @ right.T
    torch.testing.assert_close(result, result.diag().diag(), atol=1e-4, rtol=0)
    assert result.diag().min() > 0.6 and result.diag().max() < 1.25


def test_muon_undoes_the_loss_scale_and_skips_an_overflow():
    def trained(scaler, factors):
        weight = nn.Parameter(torch.randn(4, 5, 3, 3, generator=torch.Generator().manual_seed(0)))
        muon = Muon([weight], torch.tensor(0.1), nullcontext)
        for factor in factors:
            scaler.scale((weight**3).sum() * factor).backward()
            scaler.step(muon)
            scaler.update()
            muon.zero_grad()
        return weight.detach()

    plain = trained(torch.amp.GradScaler("cpu", enabled=False), [1, 2])
    torch.testing.assert_close(trained(torch.amp.GradScaler("cpu"), [1, torch.inf, 2]), plain)
    assert plain.norm() == pytest.approx(2, abs=0.2)


def test_weights_of_one_shape_move_together_as_they_would_alone():
    torch.manual_seed(0)
    starts = [torch.randn(shape) for shape in [(4, 5, 3, 3), (6, 4, 1, 1), (4, 5, 3, 3)]]

    def trained(starts):
        weights = [nn.Parameter(start.clone()) for start in starts]
        sum((weight**3).sum() for weight in weights).backward()
        Muon(weights, torch.tensor(0.1), nullcontext).step()
        return weights

    torch.testing.assert_close(trained(starts), [trained([start])[0] for start in starts])


STORED = FAST | {"target_epochs": 2, "epochs": 4, "views": 1, "queue_size": 0, "base_share": 0.375}


def test_the_heads_end_on_the_last_clusters_and_nothing_else_moves(tmp_path, monkeypatch):
    ends, finish = [], StoredTargets.finish
    monkeypatch.setattr(StoredTargets, "finish", lambda *given: ends.append(given) or finish(*given))
    for epochs in 0, 60:
        comex_fast.train(tiny(tmp_path / str(epochs), **STORED, head_epochs=epochs))
    objective, tools = ends[-1]
    task, source = tools.sampler.task, tools.source
    answers = Scores.of(objective.experts, source.features(task.novel), 1.0).novel.argmax(-1)
    assert (answers == objective.stored[:, :5].argmax(1)).float().mean() > 0.9

    joint = Scores.of(objective.experts, source.features(task.base), 1.0).joint.argmax(-1)
    assert (joint < objective.experts.num_base).float().mean() > 0.9

    without, fitted = (load_file(tmp_path / f"{epochs}/model.safetensors") for epochs in (0, 60))
    assert all(torch.equal(without[name], fitted[name]) for name in without if name.startswith("encoder."))
    assert stages(tmp_path / "60")["heads"]["flop"] > 0


@pytest.mark.parametrize("halved,shares", [(0, [1, 1, 1, 1]), (2, [1, 1, 0.5, 0.25]), (9, [1, 0.5, 0.25, 0.125])])
def test_the_last_rounds_halve_their_rate_but_the_first_never_does(tmp_path, halved, shares):
    config = tiny(tmp_path, **STORED | {"epochs": 7}, halved_rounds=halved)
    with trainer_for(config) as (_, task):
        phase = plan_discovery(task, config, 1)
    rates = np.array([phase.rate_at(step) for step in range(phase.steps)]) / config.schedule.base_lr
    rounds = np.split(rates, 2 * phase.sampler.steps_per_epoch * np.arange(1, 4))
    assert [own.max() for own in rounds] == pytest.approx(shares)


@pytest.mark.slow
def test_the_heads_are_fitted_after_a_compiled_step_too(tmp_path):
    comex_fast.train(tiny(tmp_path, **STORED | {"pretrain_epochs": 0}, head_epochs=1, compile=True))
    assert stages(tmp_path)["heads"]["flop"] > 0


def test_pretraining_on_whole_pictures_only_shifts_and_flips_them():
    recipe = Augmentation(pretrain_min_area=1.0, pad=3, pad_prob=0.0).in_pretraining()
    boxes = 32 * random_crops(np.random.default_rng(0), np.full((200, 2), 32), 1, 32, recipe, (1.0, 1.0)).boxes[0]
    assert (abs(boxes[:, 2:] - boxes[:, :2]) == 32).all() and set(boxes[:, 1]) == set(range(-3, 4))


def test_stored_targets_are_balanced_and_resume_to_the_same_bits(tmp_path, monkeypatch):
    settings = STORED | {"head_epochs": 2, "equal_classes": True}
    comex_fast.train(tiny(tmp_path / "whole", **settings))
    sizes = load_file(tmp_path / "whole/first-clusters.safetensors")["clusters"].bincount()
    assert len(sizes) == 5 and sizes.min() > 16 / 2
    for steps in 5, 5:  # In the first round of targets, and at its very end.
        with monkeypatch.context() as patch, pytest.raises(Stopped):
            stop_at(patch, steps)
            comex_fast.train(tiny(tmp_path / "parts", **settings))
    comex_fast.train(tiny(tmp_path / "parts", **settings))
    assert_same_weights(tmp_path / "whole", tmp_path / "parts")


def test_whitened_patches_are_uncorrelated():
    noise = torch.randn(200, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    images, layer = noise.cumsum(2).cumsum(3), PatchWhitening(16)
    layer.fit(images)
    outputs = conv2d(images, layer.filters[:8], stride=2).permute(1, 0, 2, 3).flatten(1)
    torch.testing.assert_close(outputs @ outputs.T / outputs.shape[1], torch.eye(8), atol=0.01, rtol=0)
    assert layer(images).shape == (200, 16, 8, 8) and torch.equal(layer.filters[8:], -layer.filters[:8])


def test_it_resumes_to_the_same_bits_and_the_same_cost(tmp_path, monkeypatch):
    whole = comex_fast.train(tiny(tmp_path / "whole", **FAST, log_every=1))
    stop_at(monkeypatch, 6)
    with pytest.raises(Stopped):
        comex_fast.train(tiny(tmp_path / "parts", **FAST))
    so_far = stages(tmp_path / "parts")["discovery"]["seconds"]
    parts = comex_fast.train(tiny(tmp_path / "parts", **FAST))
    assert_same_weights(tmp_path / "whole", tmp_path / "parts")
    assert (
        parts["cost"]["pflop"] == whole["cost"]["pflop"]
        and stages(tmp_path / "parts")["discovery"]["seconds"] > so_far > 0
    )
    assert comex_fast.evaluate(tmp_path / "parts")["cost"] == parts["cost"]

    filters = load_file(tmp_path / "whole/model.safetensors")["encoder.network.0.filters"]
    assert torch.equal(filters[16:], -filters[:16])
    rates = [json.loads(line)["learning_rate"] for line in (tmp_path / "whole/log.jsonl").read_text().splitlines()][2:]
    assert rates[:3] == pytest.approx([0.025, 0.05, 0.05]) and rates[2:] == sorted(set(rates[2:]), reverse=True)


@pytest.mark.parametrize("settings", [{}, FAST | {"start_size": 4, "small_crops": 1, "small_size": 6}])
def test_the_cost_is_what_the_counter_sees_in_the_real_steps(tmp_path, monkeypatch, settings):
    call, counted = Step.__call__, []

    def counting(step, batch):
        with FlopCounterMode(display=False) as counter:
            call(step, batch)
        counted.append(counter.get_total_flops())

    monkeypatch.setattr(Step, "__call__", counting)
    metrics = comex_fast.train(tiny(tmp_path / "a", **settings, calibrate=True))
    flop = {name: stage["flop"] for name, stage in stages(tmp_path / "a").items()}
    assert [flop["pretraining"], flop["discovery"]] == pytest.approx([sum(counted[:2]), sum(counted[2:])], rel=0.01)
    assert flop["calibration"] > 0 and metrics["cost"]["pflop"] == pytest.approx(sum(flop.values()) / 1e15)

    monkeypatch.setenv("HOME", str(tmp_path))
    for name, source in {"b": tmp_path / "a", "c": tmp_path / "a/pretrained.safetensors", "d": "~/a"}.items():
        comex_fast.train(tiny(tmp_path / name, **settings, pretrained=source))
        assert stages(tmp_path / name)["pretraining"] == stages(tmp_path / "a")["pretraining"]


def test_stored_features_count_as_if_they_were_encoded(album, dinov2, tmp_path):
    comex_fast.train(album_config(album, dinov2, tmp_path))
    assert stages(tmp_path)["features"]["flop"] == stages(album / "run")["features"]["flop"] > 0


@pytest.mark.parametrize("name", RECIPES["fast"])
def test_it_stays_comex_from_scratch(name):
    checks.check(config := preset(name, recipe="fast"))
    own = config.architecture
    assert own.class_experts and own.batch_experts and not own.pretrained
    assert own.is_built_in


def test_muon_refuses_a_pretrained_encoder():
    with pytest.raises(InputError, match="--optimiser muon"):
        checks.check(preset("frozen", optimiser="muon"))


def test_a_survey_encodes_only_the_labelled_images_that_it_takes(tmp_path, monkeypatch):
    monkeypatch.setattr("comex_fast.discovery.survey._MOST_LABELLED", 20)
    config = tiny(tmp_path, **STORED, num_novel_classes="auto")
    with trainer_for(tiny(tmp_path, **STORED)) as (trainer, task):
        found = take_survey(trainer.feed, task, config)
    labelled = trainer.feed.live.encoded // 2 - len(task.novel)  # Each passes with its mirror.
    assert 20 <= labelled <= 20 + 5 < len(task.base)
    assert len(found.labels) == len(task.novel) and found.labels.min() == 5
