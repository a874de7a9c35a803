"""The official command lines and .cp files keep working."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import comex_fast
from bench.baselines.baseline import BaselineHeads
from comex_fast import InputError, official_cli, preset
from comex_fast.cli import main
from comex_fast.encoders.encoder import Encoder
from comex_fast.methods.model import ModelWithHeads
from comex_fast.methods.official_names import official_state
from comex_fast.training.pretrained import load_pretrained
from helpers import tiny, write_tree
from test_official_parity import FILES

DISCOVER = "--pretrained p.cp --comment x"


def test_the_papers_command_is_the_papers_preset():
    line = "--dataset CIFAR100 --data_dir d --gpus 1 --precision 16 --max_epochs 200 --batch_size 256 "
    line += "--num_base_classes 50 "
    line += f"--num_novel_classes 50 --batch_head --batch_head_multi_novel --batch_head_reg 1.0 --sharp 0.5 {DISCOVER}"
    config, _ = official_cli.parse("discover", line.split())
    expected = preset("cifar100-50", data_dir="d", pretrained="p.cp", device="cuda", workers=8, out=config.run_folder)
    assert config.groups() == expected.with_settings(num_novel_classes=50).groups()


def test_official_defaults_and_uno_names():
    line = "--dataset ImageNet --imagenet_split B --num_labeled_classes 882 --num_unlabeled_classes 30"
    line += f" --entity lab {DISCOVER}"
    settings = official_cli.parse("discover", line.split())[0].values()
    expected = {
        "imagenet_split": "b",
        "num_base_classes": 882,
        "num_novel_classes": 30,
        "sharp": 0.25,
        "batch_experts": False,
    }
    expected |= {"warmup_epochs": 10, "precision": "fp32", "wandb": "lab/NCD"}
    assert {name: settings[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--magic", "cannot honour --magic"),
        ("--accumulate_grad_batches=2", "cannot honour --accumulate_grad_batches"),
        ("--num_views 3", "cannot honour --num_views 3"),
        ("--arch resnet50", "cannot honour --arch"),
        ("--batch_head", "needs --batch_head_multi_novel"),
        ("--gpus 2", "torchrun"),
    ],
)
def test_a_flag_that_cannot_be_honoured_is_named(flags, words, capsys):
    assert main(["discover", *DISCOVER.split(), *flags.split()]) == 2
    assert words in capsys.readouterr().err


def test_pretrain_then_discover(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("comex_fast.machine.runtime._can_compile", lambda _: False)
    write_tree(tmp_path / "data", train=2, test=1)
    shared = "--dataset CIFAR10 --data_dir data --num_base_classes 2 --num_novel_classes 2 --max_epochs 1"
    shared += " --comment x --offline"
    assert main(f"pretrain {shared} --hidden_dim 8".split()) == 0
    pretrained = torch.load("checkpoints/pretrain-resnet18-CIFAR10-x.cp", weights_only=True)
    assert {name.split(".")[0] for name in pretrained} == {"encoder", "head_base"}
    assert pretrained["encoder.conv1.weight"].shape == (64, 3, 3, 3)

    assert (
        main(f"discover {shared} --hidden_dim 8 --pretrained checkpoints/pretrain-resnet18-CIFAR10-x.cp".split()) == 0
    )
    assert "encoder (120 tensors), head_base (1 tensor)" in capsys.readouterr().err
    started_from = load_file("logs/discover-resnet18-CIFAR10-x/pretrained.safetensors")
    assert torch.equal(started_from["experts.base_class"], pretrained["head_base.prototypes.weight"])


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_recorded_weights_survive_loading_and_export(path, tmp_path):
    recording = np.load(path)
    settings = json.loads(str(recording["config"]))
    dim, _ = settings.pop("feature_dim"), settings.pop("lr")
    config = preset("cifar10", **settings)
    weights = {
        key.removeprefix("initial/"): torch.from_numpy(recording[key])
        for key in recording
        if key.startswith("initial/")
    }
    torch.save(weights, tmp_path / "comex.cp")
    model = ModelWithHeads(Encoder(nn.Identity(), dim, config.preprocessing), config)

    load_pretrained(model, str(tmp_path / "comex.cp"))
    exported = official_state(model)

    torch.testing.assert_close({name: exported[name] for name in weights}, weights, rtol=0, atol=0)
    if config.architecture.batch_experts:  # Its modules are the official ones, counts of batches included.
        assert exported.keys() == {name for name in BaselineHeads(dim, config).state_dict() if name.startswith("head_")}


def test_an_uno_checkpoint_keeps_its_base_classifier(tmp_path, caplog):
    caplog.set_level("INFO", "comex_fast")
    comex_fast.train(tiny(tmp_path / "uno", method="uno"))
    assert main(["export", str(tmp_path / "uno"), "--format", "official", "--out", str(tmp_path / "uno.cp")]) == 0
    state = torch.load(tmp_path / "uno.cp", weights_only=True)
    renamed = {
        name.replace("head_base", "head_lab").replace("head_novel", "head_unlab"): value
        for name, value in state.items()
    }
    torch.save(renamed | {"extra.weight": torch.ones(1)}, tmp_path / "uno.cp")

    comex_fast.train(tiny(tmp_path / "comex", pretrained=tmp_path / "uno.cp", epochs=0))
    uno, comex = (load_file(tmp_path / name / "model.safetensors") for name in ("uno", "comex"))
    assert torch.equal(comex["experts.base_class"], uno["experts.base_class"])
    assert torch.equal(comex["experts.novel.2"], uno["experts.novel.1"])
    assert "newly initialised: head_batch_base" in caplog.text and "Not used: extra" in caplog.text
    with pytest.raises(InputError, match=r"other class counts.*\(5, 512\) there and \(4, 512\) here"):
        comex_fast.train(tiny(tmp_path / "other", pretrained=tmp_path / "uno.cp", num_base_classes=4))
