"""A machine that lacks something says so, and trains with what it has."""

import os
import sysconfig

import pytest
import torch

import comex_fast
from comex_fast import InputError, preset
from comex_fast.encoders.from_scratch import resnet18
from comex_fast.jobs.cache import clear_cache
from comex_fast.machine import runtime
from comex_fast.settings.groups import Execution
from comex_fast.training import kernel_check, kernel_choice
from comex_fast.training.op_calls import Call, encoder_calls
from comex_fast.training.phases import plan_discovery, plan_pretraining
from comex_fast.training.trial_process import tried_apart
from comex_kernels import backends
from helpers import needs_triton, tiny, trainer_for


@pytest.fixture
def old_driver(tmp_path, monkeypatch):
    (program := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'NVIDIA A100, 535.104.05'\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def test_imagenet_does_not_start_on_the_cpu_beside_a_card_that_torch_cannot_use(old_driver, tmp_path, caplog):
    with pytest.raises(InputError, match=r"A100, 535\.104\.05.*--device cpu"):
        comex_fast.train(preset("imagenet-a", data_dir=tmp_path, out=tmp_path / "imagenet"))
    comex_fast.train(tiny(tmp_path / "asked"))
    assert "cannot use" not in caplog.text
    comex_fast.train(tiny(tmp_path / "short", device="auto"))
    assert "cannot use this machine's GPU" in caplog.text


@needs_triton
def test_without_python_s_headers_nothing_is_compiled(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(sysconfig, "get_path", lambda _: str(tmp_path))
    monkeypatch.setattr(sysconfig, "get_config_var", lambda _: str(tmp_path))
    monkeypatch.setattr(backends, "MISSING_FOR_LAUNCHER", backends.missing_to_build("sh"))
    monkeypatch.setattr(backends.fused, "INTERPRETED", False)
    card = torch.device("cuda")
    assert not runtime.resolve(Execution(device="cpu")).compile and not runtime._can_compile(card)
    assert runtime._backend("auto", card) == "torch" and backends.select_for("auto", card) is backends.plain
    assert caplog.text.count("Python.h") == 3


def test_the_threads_follow_a_container_s_quota(monkeypatch):
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")  # joblib takes the least of this, the quota and the affinity.
    assert runtime.resolve(Execution(device="cpu")).workers == 1


@needs_triton
def test_a_kernel_that_ends_its_process_leaves_the_run_s_own_and_the_next_trial_whole(device, monkeypatch):
    assert tried_apart(os._exit, 1, device) == "ended the process that tried it"
    monkeypatch.setattr(kernel_check, "_can_spoil", lambda _: True)
    config = preset("imagenet-mini", image_size=16, device=device.type, precision="fp32", compile=False)
    encoder = resnet18(config.preprocessing).channels_last().to(device)
    calls = encoder_calls(encoder, config.augmentation, 17, runtime.resolve(config.execution))
    # Thirty-four views are checked as two repeats of seventeen.
    assert kernel_check.encoder_faults({name: calls[name][:1] for name in calls}) == {}


@needs_triton
def test_each_phase_chooses_its_kernels_at_each_of_its_sizes(tmp_path, monkeypatch):
    settings = {"encoder": "slimnet", "start_size": 8, "image_size": 24, "epochs": 10, "backend": "triton"}
    config, sizes = tiny(tmp_path, **settings).with_settings(backend="auto"), []

    def faults(calls, _):
        sizes.append([call.args[0].shape[-1] for call in calls["colour_views"]])
        return {"colour_views": "differs"} if len(sizes) == 1 else {}

    monkeypatch.setattr(kernel_choice, "encoder_faults", faults)
    with trainer_for(tiny(tmp_path, **settings)) as (trainer, task):
        phases = [plan(task, config, 1) for plan in (plan_pretraining, plan_discovery)]
        checks = [kernel_choice.encoder_checks(trainer.model, phase, config, trainer.machine)[0] for phase in phases]
        choice = kernel_choice.begin(checks, config, trainer.machine)()
    assert sizes == [[24], [8, 16, 24]]
    assert choice.replaced == {"pretraining": {"colour_views": "torch"}, "discovery": {}}


@needs_triton
def test_a_passed_check_is_not_repeated_but_a_failed_one_and_another_shape_are(device, tmp_path, monkeypatch):
    outcomes = ["differs", None, None, None]
    monkeypatch.setattr(kernel_check, "_can_spoil", lambda _: True)
    monkeypatch.setattr(kernel_check, "tried_apart", lambda *_: outcomes.pop(0))

    def check(rows):
        call = Call("sinkhorn", (torch.rand(rows, 3, device=device),), {"iters": 3})
        return kernel_check.method_faults({"sinkhorn": [call]}, tmp_path), len(outcomes)

    assert [check(rows) for rows in (4, 4, 4, 5)] == [({"sinkhorn": "differs"}, 3), ({}, 2), ({}, 2), ({}, 1)]
    clear_cache(tmp_path)
    assert check(4) == ({}, 0)


@pytest.mark.parametrize(
    ("name", "features", "expected"),
    [
        ("AMD EPYC", ["avx512_bf16"], "bf16"),
        ("AMD EPYC", [], "fp32"),
        ("Intel Xeon", ["avx512_bf16", "amx_bf16"], "bf16"),
        ("Intel Xeon", ["avx512_bf16"], "fp32"),
    ],
)
def test_a_cpu_trains_in_bf16_only_where_that_is_faster(name, features, expected, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": name} | dict.fromkeys(features, True))
    assert runtime.best_precision(torch.device("cpu")) == expected
