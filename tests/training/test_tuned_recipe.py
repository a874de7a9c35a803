"""Tuning a transformer's last block from stored tokens."""

import errno
import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import comex_fast
from comex_fast import InputError
from comex_fast.encoders.encoder import Encoder
from comex_fast.encoders.hub import _Pooled, build_encoder
from comex_fast.encoders.last_block import LastBlock
from comex_fast.errors import Stopped
from comex_fast.features import token_store
from comex_fast.settings.groups import Preprocessing
from helpers import album_config, assert_same_weights, command, labels_of, stop_at

transformers, timm = pytest.importorskip("transformers"), pytest.importorskip("timm")
SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4, "image_size": 16}


def from_transformers(family, **settings):
    config = getattr(transformers, f"{family}Config")(**SIZES | settings)
    return _Pooled(getattr(transformers, f"{family}Model")(config), takes_bgr=False)


def from_timm(**settings):
    sizes = {"img_size": 16, "patch_size": 4, "embed_dim": 16, "depth": 2, "num_heads": 2, "num_classes": 0}
    return timm.models.VisionTransformer(**sizes | settings)


FAMILIES = {
    "DINOv2": lambda: from_transformers("Dinov2"),
    "DINOv2 with SwiGLU and registers": lambda: from_transformers("Dinov2WithRegisters", use_swiglu_ffn=True),
    "DINO and ViT": lambda: from_transformers("ViT", intermediate_size=24, qkv_bias=False),
    "CLIP": lambda: from_transformers("CLIPVision", intermediate_size=24),
    "timm's ViT": from_timm,
    "timm's DINOv2": lambda: from_timm(init_values=0.5, reg_tokens=2),
    "timm's CLIP": lambda: from_timm(pre_norm=True, qkv_bias=False),
}


def varied(network):
    """New norms have a gain of 1 and a bias of 0, which would hide a mistake in either."""
    torch.manual_seed(0)
    for parameter in network.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    return Encoder(network.eval(), 16, Preprocessing(16))


@pytest.mark.parametrize("family", FAMILIES)
def test_features_and_gradients_are_those_of_the_whole_block(family):
    encoder = varied(FAMILIES[family]())
    block, images, rows = LastBlock(encoder, family), torch.randn(3, 3, 16, 16), torch.tensor([2, 0, 1])
    tokens = block.tokens(encoder.network, images).detach()
    torch.testing.assert_close(block(tokens, rows), encoder(images[rows]), atol=1e-4, rtol=0)

    encoder.double()
    tokens, weights = block.tokens(encoder.network, images.double()).detach(), torch.randn(3, 16).double()
    ours, theirs = (
        torch.autograd.grad(features, list(block.parameters()), weights, materialize_grads=True)
        for features in (block(tokens, rows), encoder(images[rows].double()))
    )
    torch.testing.assert_close(ours, theirs, atol=1e-10, rtol=0)


@pytest.mark.parametrize("settings", [{"qk_norm": True}, {"global_pool": "avg"}])
def test_a_block_that_it_would_get_wrong_is_refused(settings):
    with pytest.raises(InputError, match="cannot tune odd"):
        LastBlock(varied(from_timm(**settings)), "odd")


def tuned(album, dinov2, out, **settings):
    short = {"epochs": 3, "batch_size": 32, "compile": False, "guard": False, "truth": album / "pile"}
    return album_config(album, dinov2, out, recipe="tuned", **short | settings)


def changed_weights(run, dinov2):
    before, after = build_encoder(dinov2, Preprocessing(16)).state_dict(), load_file(run / "model.safetensors")
    return [name for name, tensor in before.items() if not torch.equal(tensor, after[f"encoder.{name}"])]


@pytest.mark.parametrize(
    "settings", [{}, {"method": "simgcd", "epochs": 30}, {"method": "uno", "labels_from": "survey"}], ids=str
)
def test_the_last_block_alone_changes_and_the_run_answers_with_it(settings, album, dinov2, tmp_path):
    metrics = comex_fast.train(tuned(album, dinov2, tmp_path, **settings))
    changed, labels = changed_weights(tmp_path, dinov2), labels_of(tmp_path)
    assert changed and all("layer.1." in name or "layernorm" in name for name in changed)
    assert metrics["method"] == settings.get("method", "simgcd") and metrics["unlabelled"]["all"] > 50
    answers = comex_fast.load(tmp_path).predict(list(labels))
    assert [answer.label for answer in answers] == [label.removeprefix("'") for label in labels.values()]


def test_another_kind_of_encoder_is_refused_by_name(album, tmp_path):
    with pytest.raises(InputError, match="cannot tune smallnet"):
        comex_fast.train(tuned(album, "smallnet", tmp_path))
    assert not (tmp_path / "config.json").exists()


def test_above_the_limit_a_sample_trains_and_every_photo_is_labelled(album, dinov2, tmp_path, caplog):
    with caplog.at_level("INFO", "comex_fast"):
        metrics = comex_fast.train(
            tuned(album, dinov2, tmp_path / "run", token_gb=2.1e-4, cache_dir=tmp_path / "cache")
        )
    (tokens,) = tmp_path.glob("cache/tokens/*.bin")
    assert 1.9e5 < tokens.stat().st_size <= 2.1e5 and "Tuning on 60 of the 179 images" in caplog.text
    assert len(labels_of(tmp_path / "run")) == 131 and metrics["unlabelled"]["all"] > 90
    assert command("cache", "--cache-dir", tmp_path / "cache", "--clear") == 0 and not tokens.exists()


def test_a_full_disk_and_a_stop_lose_nothing(album, dinov2, tmp_path, monkeypatch):
    comex_fast.train(tuned(album, dinov2, tmp_path / "whole", cache_dir=tmp_path / "first"))
    config, append, sizes = (
        tuned(album, dinov2, tmp_path / "parts", cache_dir=tmp_path / "second"),
        token_store._append,
        [],
    )

    def filling(file, array):
        sizes.append(len(array))
        if len(sizes) == 3:
            file.write(b"half a record")
            raise OSError(errno.ENOSPC, "No space left on device")
        append(file, array)

    monkeypatch.setattr(token_store, "_append", filling)
    with pytest.raises(OSError, match="No space"):
        comex_fast.train(config)
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        stop_at(patch, 4)
        comex_fast.train(config)
    comex_fast.train(config)
    assert_same_weights(tmp_path / "whole", tmp_path / "parts")
    assert sizes == [64, 64, 64, 64, 64, 51, 51]


def test_tokens_that_cannot_fit_are_refused_before_any_is_encoded(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(0, 0, 10**9))
    store = token_store.TokenStore(tmp_path, "key", np.dtype(("<f2", (10**6,))))
    with pytest.raises(InputError, match=r"need 2\.00 GB more"):
        store.mapped(np.arange(1000), pytest.fail)


def test_the_guard_keeps_features_that_separate_the_classes_already(album, dinov2, tmp_path, caplog):
    metrics = comex_fast.train(tuned(album, dinov2, tmp_path, guard=True, report=True))
    assert not changed_weights(tmp_path, dinov2) and labels_of(tmp_path) == labels_of(album / "run")
    assert "keeps the frozen features" in caplog.text and "keeps the frozen" in (tmp_path / "report.html").read_text()
    assert metrics["method"] == "none" and not json.loads((tmp_path / "guard.json").read_text())["tunes"]
