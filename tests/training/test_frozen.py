"""Pretrained encoders, from folders that the tests write, and their cached features."""

from unittest.mock import ANY

import pytest
import torch
from safetensors.torch import load_file
from torch.nn.functional import normalize

import comex_fast
from comex_fast import InputError
from comex_fast.data.batching.sampling import Sampler
from comex_fast.encoders.hub import build_encoder
from comex_fast.settings.groups import Preprocessing
from helpers import TINY, assert_same_weights, photo, tiny, trainer_for, write_tree


def test_a_hugging_face_encoder_brings_its_preprocessing(dinov2):
    encoder = build_encoder(dinov2, Preprocessing(image_size=16))
    assert encoder.preprocessing == Preprocessing(16, 1.0, "bicubic", (0.1, 0.2, 0.3), (0.5, 0.5, 0.5))
    images = torch.randn(2, 3, 16, 16)
    torch.testing.assert_close(encoder(images), encoder.network.model(images).last_hidden_state[:, 0])


def test_a_timm_folder(tmp_path):
    timm = pytest.importorskip("timm")
    model = timm.create_model("test_vit")
    timm.models._hub.save_for_hf(model, tmp_path, safe_serialization=True)
    encoder = build_encoder(str(tmp_path), Preprocessing(image_size=32))
    assert (encoder.dim, encoder.preprocessing.mean) == (model.num_features, model.pretrained_cfg["mean"])
    assert torch.equal(encoder.network.cls_token, model.cls_token)


def test_a_folder_that_holds_no_encoder(tmp_path):
    with pytest.raises(InputError, match="cannot use --encoder"):
        build_encoder(str(tmp_path), Preprocessing())


def test_features_are_computed_once_until_an_image_changes(dinov2, tmp_path, encoded):
    settings = {"data_dir": write_tree(tmp_path / "data"), "encoder": dinov2, "frozen_views": 3, "image_size": 16}
    settings |= {"num_base_classes": 2, "num_novel_classes": 2, "cache_dir": tmp_path / "cache"}

    comex_fast.train(tiny(tmp_path / "first", **settings))
    comex_fast.train(tiny(tmp_path / "cached", **settings))
    comex_fast.train(
        tiny(tmp_path / "other split", **settings | {"num_base_classes": 1, "num_novel_classes": 3, "seed": 1})
    )
    assert len(encoded) == 32
    assert_same_weights(tmp_path / "first", tmp_path / "cached")
    trained = load_file(tmp_path / "first/model.safetensors")
    for name, tensor in build_encoder(dinov2, Preprocessing(16)).state_dict().items():
        assert torch.equal(trained[f"encoder.{name}"], tensor)

    photo(999).save(next((tmp_path / "data/test/ant").iterdir()))
    comex_fast.train(tiny(tmp_path / "changed", **settings))
    assert len(encoded) == 33


def test_the_best_recipe_resumes_exactly(dinov2, tmp_path):
    settings = TINY | {"data_dir": write_tree(tmp_path / "data"), "encoder": dinov2, "image_size": 16, "recipe": "best"}
    config = comex_fast.preset("frozen", **settings, num_base_classes=2, num_novel_classes=2, out=tmp_path / "run")
    metrics = comex_fast.train(config)
    finished = (tmp_path / "run/model.safetensors").read_bytes()
    (tmp_path / "run/model.safetensors").unlink()
    metrics["cost"]["seconds"] = ANY  # The calibration is timed again.
    assert comex_fast.train(config) == comex_fast.evaluate(tmp_path / "run", device="cpu", precision="fp32") == metrics
    assert (tmp_path / "run/model.safetensors").read_bytes() == finished


@pytest.mark.parametrize(("count", "sources"), [(1, {0, 1}), (3, {1, 2, 3})])
def test_a_step_takes_two_cached_views_and_the_plain_one_only_if_it_must(count, sources, dinov2, tmp_path):
    settings = {"data_dir": write_tree(tmp_path / "data"), "encoder": dinov2, "frozen_views": count, "image_size": 16}
    config = tiny(tmp_path / "run", **settings, num_base_classes=2, num_novel_classes=2)
    with trainer_for(config) as (trainer, task):
        feed = trainer.feed
        draw = next(Sampler.for_discovery(task, config.schedule, 1).draws(0, 1))
        *_, views = next(feed.batches([draw], int))
    cached = torch.cat([feed.features(draw.rows)[None], feed.views[:count, draw.rows]])
    found = (views[:, None] == cached).all(-1)
    assert found.any(1).all() and (views[0] != views[1]).any(-1).all()
    assert set(found.nonzero()[:, 1].tolist()) == sources
    torch.testing.assert_close(feed.steadied(feed.features(draw.rows), draw.rows), normalize(cached, dim=-1).sum(0))
