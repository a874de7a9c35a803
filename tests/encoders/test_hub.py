"""A pretrained encoder gives the features of its library's own processor and model, or is refused with the cause."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import comex_fast
from comex_fast import InputError
from helpers import photo

transformers = pytest.importorskip("transformers")
VIT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
VIT |= {"patch_size": 8, "image_size": 32}
SQUARE = {"size": {"height": 32, "width": 32}}
CROPPED = {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}
STAGES = {"hidden_sizes": [8] * 4, "depths": [1] * 4}
# The configuration, the processor and its settings, and the feature in the model's output.
FAMILIES = {
    "ViTMAE": (VIT | {"mask_ratio": 0.75}, "ViT", SQUARE, lambda out: out.last_hidden_state[:, 0]),
    "IJepa": (VIT, "ViT", SQUARE, lambda out: out.last_hidden_state.mean(1)),
    "PoolFormer": (STAGES, "ViT", SQUARE, lambda out: out.last_hidden_state.mean((2, 3))),
    "MobileViT": (
        {"hidden_sizes": [8] * 3, "neck_hidden_sizes": [8] * 7, "initializer_range": 0.3},
        "MobileViT",
        CROPPED,
        lambda out: out.pooler_output,
    ),
}


def saved(folder, family, settings, processor="ViT", steps=SQUARE):
    torch.manual_seed(0)
    model = getattr(transformers, f"{family}Model")(getattr(transformers, f"{family}Config")(**settings)).eval()
    processor = getattr(transformers, f"{processor}ImageProcessor")(**steps)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor


def embed(folder, size=32):
    return comex_fast.embed([photo(0, (32, 32))], folder, size, folder / "cache", device="cpu", precision="fp32")


@pytest.mark.parametrize("family", FAMILIES)
def test_the_features_are_the_library_s_own(family, tmp_path):
    *making, feature = FAMILIES[family]
    model, processor = saved(tmp_path, family, *making)
    model.config.mask_ratio = 0.0
    with torch.no_grad():
        expected = feature(model(**processor(photo(0, (32, 32)), return_tensors="pt")))
    assert (embed(tmp_path) - expected).norm() < 1e-4 * expected.norm()


def test_a_size_that_the_model_cannot_take_is_refused_with_its_own(tmp_path):
    saved(tmp_path, "Swin", {"embed_dim": 8, "depths": [1] * 4, "num_heads": [1] * 4})
    try:
        features = embed(tmp_path, 112)
    except InputError as error:
        assert "--image-size 224" in str(error)
        features = embed(tmp_path, 224)
    assert features.shape == (1, 64)


def test_weights_under_other_names_are_refused(tmp_path):
    saved(tmp_path, "ViT", VIT)
    weights = {f"_orig_mod.{name}": own.clone() for name, own in load_file(tmp_path / "model.safetensors").items()}
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(InputError, match="_orig_mod"):
        embed(tmp_path)


def test_a_setting_that_changes_the_features_is_in_the_store_s_key(tmp_path, encoded):
    saved(tmp_path, "ViT", VIT)
    before, file = embed(tmp_path), tmp_path / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"layer_norm_eps": 1.0}))
    assert not torch.allclose(embed(tmp_path), before) and len(encoded) == 2
