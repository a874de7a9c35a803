"""`--recipe fast` as one function of the task and the budget."""

import json

import numpy as np
import pytest
from PIL import Image

import comex_fast
from comex_fast import preset
from comex_fast.encoders.patch_whitening import PatchWhitening
from comex_fast.jobs.pack import pack
from comex_fast.settings import checks, fast_recipe
from comex_fast.settings.presets import RECIPES
from comex_kernels import ops
from helpers import photo, tiny, write_tree

ON_CPU = {"recipe": "fast", "device": "cpu", "precision": "fp32", "compile": False, "report": False}
COLOURS = ["white", "black", "grey", "red", "blue", "yellow"]


def settings_of(run):
    return json.loads((run / "config.json").read_text())["settings"]


def flop_of(run):
    return {name: stage["flop"] for name, stage in json.loads((run / "cost.json").read_text()).items()}


@pytest.fixture(scope="module")
def unequal(tmp_path_factory):
    """Three base classes, and novel ones of 220, 50 and 30 images."""
    root, seeds = tmp_path_factory.mktemp("unequal"), iter(range(10**6))
    for part, sizes in ("train", (60, 60, 60, 220, 50, 30)), ("test", (4,) * 6):
        for number, (colour, size) in enumerate(zip(COLOURS, sizes, strict=True)):
            (folder := root / part / f"{number}-{colour}").mkdir(parents=True)
            for seed in [next(seeds) for _ in range(size)]:
                picture = Image.blend(Image.new("RGB", (16, 16), colour), photo(seed, (16, 16)), 0.2)
                picture.save(folder / f"{seed}.png")
    return root


def on_colours(root, out, **settings):
    plain = {"num_base_classes": 3, "num_novel_classes": 3, "budget": 1e-4, "jitter_prob": 0.0, "grey_prob": 0.0}
    return preset(**ON_CPU | plain | settings, data_dir=root, out=out)


def test_every_preset_has_the_same_recipe():
    first, *others = RECIPES["fast"].values()
    assert len(others) >= 8 and all(other == first for other in others)


@pytest.mark.parametrize("budget", [0.05, 1.2, 4, 30])
@pytest.mark.parametrize("labelled_share", [0.3, 0.8, 0.97])
def test_the_rounds_spend_the_budget_and_no_more(budget, labelled_share):
    costs = fast_recipe.Costs(*(round(share * budget * 1e15) for share in (0.012, 0.025, 0.008)))
    plan = fast_recipe.rounds(budget, labelled_share, costs)
    renewals = 1 + -(-plan["epochs"] // plan["target_epochs"])
    spent = np.dot(costs, [plan["pretrain_epochs"], plan["epochs"], renewals])
    assert 0.94 < spent / budget / 1e15 <= 1


@pytest.mark.parametrize("budget", np.linspace(0.3, 4, 30))
def test_the_last_round_is_no_stub(budget):
    plan = fast_recipe.rounds(budget, 0.5, fast_recipe.Costs(8 * 10**12, 11 * 10**12, 14 * 10**12))
    assert plan["target_epochs"] == 6 and plan["epochs"] % 6 in (0, 3, 4, 5)


def test_a_cifar_split_gets_about_one_pflop_and_more_buys_a_wider_encoder():
    assert 1 <= fast_recipe.default_budget(50_000, 32) <= 1.2
    assert [fast_recipe.shapes(budget, 32)["width"] for budget in (0.05, 1.2, 4)] == [32, 64, 80]


@pytest.mark.parametrize("side,view,is_packed", [(16, 16, False), (45, 33, True), (224, 48, False)])
def test_folders_and_packs_of_any_size_get_the_one_algorithm(tmp_path, monkeypatch, side, view, is_packed):
    seen, patches = set(), PatchWhitening.forward
    monkeypatch.setattr(
        PatchWhitening, "forward", lambda own, x: seen.add((own.training, len(x) > 2, x.shape[-1])) or patches(own, x)
    )
    data = write_tree(tmp_path / "data", size=(side + side // 4, side))
    if is_packed:
        pack(data, data := tmp_path / "data.pack", side, True, workers=1)
    counts = {"num_base_classes": 2, "num_novel_classes": 2}
    comex_fast.train(preset(**ON_CPU, **counts, budget=3e-5, data_dir=data, out=tmp_path / "run"))
    settings, flop = settings_of(tmp_path / "run"), flop_of(tmp_path / "run")
    assert (settings["encoder"], settings["image_size"]) == ("deepnet", min(side, 64))
    assert flop["targets for epoch 1"] > 0 and flop["heads"] > 0
    assert {(trains, size) for trains, is_batch, size in seen if is_batch} == {(True, view), (False, min(side, 64))}


def test_views_larger_than_the_image_are_refused():
    with pytest.raises(comex_fast.InputError, match="view_size must not exceed"):
        checks.check(preset("cifar10", recipe="fast", data_dir="data", view_size=40))


@pytest.mark.parametrize(
    "settings,view", [({"view_size": 12}, 12), ({"start_size": 28}, 28), ({"encoder": "convnet"}, None)]
)
def test_the_views_fit_what_was_chosen(unequal, tmp_path, settings, view):
    comex_fast.train(on_colours(unequal, tmp_path, image_size=32, pretrain_epochs=1, epochs=0, **settings))
    assert settings_of(tmp_path)["view_size"] == view


def test_unequal_classes_are_found_by_default_within_the_budget(unequal, tmp_path):
    metrics = comex_fast.train(on_colours(unequal, tmp_path, budget=4e-4))
    assert metrics["task_aware"]["novel_train"] == 100
    assert 0.9 < metrics["cost"]["pflop"] / 4e-4 < 1.05


def test_a_pretrained_run_brings_its_width_and_its_image_size(unequal, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    comex_fast.train(on_colours(unequal, first, width=48, image_size=20, epochs=0))
    comex_fast.train(on_colours(unequal, second, pretrained=first))
    assert (settings_of(second)["width"], settings_of(second)["image_size"]) == (48, 20)


@pytest.mark.parametrize("settings", [{"num_novel_classes": "auto"}, {"survey": True}, {"labelled_share": 0.5}])
def test_a_survey_keeps_the_stored_targets(unequal, tmp_path, settings):
    metrics = comex_fast.train(on_colours(unequal, tmp_path, **settings))
    assert flop_of(tmp_path)["targets for epoch 1"] > 0
    assert settings_of(tmp_path)["num_novel_classes"] == 3 and metrics["unlabelled"]["all"] > 98


def test_the_renewals_keep_to_the_backend(tmp_path, monkeypatch):
    asked, select = set(), ops.select
    monkeypatch.setattr(ops, "select", lambda backend, **floats: asked.add(backend) or select(backend, **floats))
    comex_fast.train(tiny(tmp_path, target_epochs=2, views=1, queue_size=0, backend="torch"))
    assert asked == {"torch"}
