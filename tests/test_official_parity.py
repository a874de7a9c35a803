"""Replays training steps recorded from the official ComEx code through the step that training uses."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from comex_fast import Config
from comex_fast.machine.runtime import Runtime
from comex_fast.machine.world import World
from comex_fast.methods.batch import Rows
from comex_fast.methods.comex import ComEx
from comex_fast.methods.experts import Experts
from comex_fast.methods.method import Setup
from comex_fast.methods.official_names import expert_tensors
from comex_fast.methods.ops import Ops
from comex_fast.training.optimisers import Rates
from comex_fast.training.step import Step

FILES = sorted(Path(os.environ.get("COMEX_PARITY_DIR", Path(__file__).parent / "parity")).glob("*.npz"))


def assert_matches(actual, recorded, what):
    np.testing.assert_allclose(actual.detach().cpu().numpy(), recorded, rtol=0, atol=1e-4, err_msg=what)


def test_there_are_recordings():
    assert FILES


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_replay(path, backend, device):
    recording = np.load(path)
    settings = json.loads(str(recording["config"]))
    feature_dim, rate = settings.pop("feature_dim"), settings.pop("lr")
    config = Config().with_settings(**settings)
    experts = Experts(feature_dim, config.data.num_base_classes, config.data.num_novel_classes, config.architecture)
    tensors = expert_tensors(experts)
    assert {f"initial/{name}" for name in tensors} == {key for key in recording if key.startswith("initial/")}
    for name, tensor in tensors.items():
        tensor.copy_(torch.from_numpy(recording[f"initial/{name}"]))

    ops = Ops.on(backend)
    objective, outcomes = ComEx(Setup(config, experts, ops)), []
    objective.register_forward_hook(lambda module, inputs, outcome: outcomes.append(outcome))
    runtime = Runtime(device, "fp32", backend, "torch", compile=False, cuda_graph=False, workers=1)
    step = Step(nn.Identity(), objective, runtime, World(), Rates(config.schedule, config.schedule.weight_decay))
    step.learning_rate.fill_(rate)

    for index, loss in enumerate(recording["loss"]):
        features = torch.tensor(recording["features"][index], dtype=torch.float32, device=device, requires_grad=True)
        labels = torch.tensor(recording["labels"][index], device=device)
        step([*Rows.unplaced(labels, features.shape[1] - len(labels)), features])
        assert_matches(outcomes[-1].loss, loss, f"loss of step {index}")
        assert_matches(features.grad, recording["features_grad"][index], f"feature gradient of step {index}")
        for key, targets in zip(("targets", "targets_over"), outcomes[-1].targets, strict=True):
            if key in recording:
                assert_matches(targets.transpose(0, 1), recording[key][index], f"{key} of step {index}")

    granularities, _ = experts.eval()(features[:1], ops)
    for kind, pair in zip(("class", "batch"), granularities[0], strict=True):
        assert (pair is not None) == (f"eval/novel_{kind}" in recording)
        if pair is not None:
            assert_matches(pair.base[0], recording[f"eval/base_{kind}"], f"base-{kind} logits")
            assert_matches(pair.novel[:, 0], recording[f"eval/novel_{kind}"], f"novel-{kind} logits")
