import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torchvision

from comex_fast import InputError, preset
from comex_fast.data.decoding import workers
from comex_fast.data.decoding.probing import Kind, probe
from comex_fast.data.finding import index
from comex_fast.data.finding.sources import imagenet_classes, load_benchmark
from helpers import photo, write_tree


def load(root, name="small", **settings):
    settings = {"num_base_classes": 2, "num_novel_classes": 2} | settings
    return load_benchmark(preset(name, data_dir=root, **settings).data, root / ".cache")


def test_the_first_classes_are_base_and_the_first_files_are_taken(tmp_path):
    write_tree(tmp_path, classes=["dog", "ant", "eel", "cat", "bee"], test_folder="val")
    task, truth = load(tmp_path, train_per_class=3, test_per_class=1)

    def folders(rows):
        return [Path(task.images.paths[row]).parent.name for row in rows]

    assert task.base_names == ["ant", "bee"]
    assert folders(task.base) == [task.base_names[label] for label in task.base_labels] == ["ant"] * 3 + ["bee"] * 3
    assert folders(task.novel) == [{2: "cat", 3: "dog"}[label] for label in truth.novel_labels]
    assert (folders(truth.test), truth.test_labels.tolist()) == (["ant", "bee", "cat", "dog"], [0, 1, 2, 3])
    assert task.images.paths[:3] == sorted(map(str, (tmp_path / "train/ant").iterdir()))[:3]


def test_clutter_is_ignored_and_damaged_images_are_listed(tmp_path):
    ant = write_tree(tmp_path) / "train/ant"
    intact = next(ant.iterdir()).read_bytes()
    clutter = [
        ant / ".DS_Store",
        ant / "._x.jpg",
        ant / "Thumbs.db",
        ant / ".ipynb_checkpoints/a.jpg",
        ant / "notes.txt",
    ]
    for path in [*clutter, tmp_path / "train/.ipynb_checkpoints/a.jpg", tmp_path / "train/__MACOSX/a.jpg"]:
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(intact)
    damaged = {"empty.jpg": b"", "text.png": b"hello", "truncated.jpg": intact[:-200]}
    for name, content in (damaged | {"trailing bytes.jpg": intact + b"\0\0"}).items():
        (ant / name).write_bytes(content)
    (ant / "loop").symlink_to(ant)

    task, _ = load(tmp_path)
    assert task.base_names == ["ant", "bee"]
    assert np.bincount(task.base_labels).tolist() == [7, 6]
    assert task.damaged == [str(ant / name) for name in damaged]


def test_the_index_reads_only_the_files_that_changed(tmp_path, monkeypatch):
    folder, probed = write_tree(tmp_path) / "train", []
    (folder / "ant/bad.jpg").touch()
    first = index.index_folder(folder, tmp_path / ".cache")
    monkeypatch.setattr(workers, "probe", lambda path, content: probed.append(path) or probe(path, content))

    photo(0).save(folder / "ant/bad.jpg")
    second = index.index_folder(folder, tmp_path / ".cache")
    assert (second.paths, probed) == (first.paths, [str(folder / "ant/bad.jpg")])
    assert (Kind.DAMAGED in first.kinds, Kind.DAMAGED in second.kinds) == (True, False)

    photo(0).save(folder / "dog/new.png")
    assert len(index.index_folder(folder, tmp_path / ".cache")) == len(first) + 1
    assert probed[1:] == [str(folder / "dog/new.png")]
    next((tmp_path / ".cache/index").iterdir()).write_bytes(b"damaged")
    assert len(index.index_folder(folder, tmp_path / ".cache")) == len(first) + 1


def test_the_imagenet_splits():
    splits = [imagenet_classes(preset(f"imagenet-{name}").data) for name in "abc"]
    assert all(len(set(classes)) == 912 and classes[:882] == splits[0][:882] for classes in splits)
    assert all(part == sorted(part) for classes in splits for part in (classes[:882], classes[882:]))
    assert len({tuple(classes[882:]) for classes in splits}) == 3


def test_imagenet_takes_its_classes_from_the_split(tmp_path):
    classes = imagenet_classes(preset("imagenet-b", num_base_classes=2).data)[:4]
    write_tree(tmp_path, ["n00000001", *classes], test_folder="val")
    assert load(tmp_path, "imagenet-b")[0].base_names == classes[:2]
    shutil.rmtree(tmp_path / "val" / classes[3])
    with pytest.raises(InputError, match=f"val lacks 1 of the classes: {classes[3]}. Put each"):
        load(tmp_path, "imagenet-b")


def test_imagenet_minis_folder_names_say_which_classes_are_novel(tmp_path):
    write_tree(tmp_path, ["novel-a", "base-z", "base-y", "novel-b", "base-x"], test_folder="val")
    task, _ = load(tmp_path, "imagenet-mini")
    assert task.base_names == ["base-x", "base-y"]
    assert {Path(task.images.paths[row]).parent.name for row in task.novel} == {"novel-a", "novel-b"}
    with pytest.raises(InputError, match="has 3 base classes and 2 novel ones"):
        load(tmp_path, "imagenet-mini", num_novel_classes=3)
    (tmp_path / "train/base-z").rename(tmp_path / "train/z")
    with pytest.raises(InputError, match="z needs a name that starts with base- or novel-"):
        load(tmp_path, "imagenet-mini")


def test_a_flat_val_folder_says_what_to_do(tmp_path):
    write_tree(tmp_path, test=0)
    shutil.rmtree(tmp_path / "test")
    (tmp_path / "val").mkdir()
    photo(0).save(tmp_path / "val/ILSVRC2012_val_00000001.JPEG")
    with pytest.raises(InputError, match=r"holds images but no class folders\. Move each into"):
        load(tmp_path)


def test_a_class_with_no_images_is_named(tmp_path):
    for path in (write_tree(tmp_path) / "train/cat").iterdir():
        path.write_bytes(b"")
    with pytest.raises(InputError, match="class cat has no readable training image"):
        load(tmp_path)


def test_torchvisions_cifar_download(tmp_path, monkeypatch):
    monkeypatch.setattr(torchvision.datasets.cifar, "check_integrity", lambda *_: True)
    folder, pixels = (
        tmp_path / "cifar-100-python",
        np.random.default_rng(0).integers(256, size=(8, 3072), dtype=np.uint8),
    )
    folder.mkdir()
    (folder / "meta").write_bytes(pickle.dumps({"fine_label_names": ["ant", "bee", "cat", "dog"]}))
    for part in ("train", "test"):
        (folder / part).write_bytes(pickle.dumps({"data": pixels, "fine_labels": [3, 2, 1, 0] * 2}))

    task, truth = load(tmp_path, "cifar100-50")
    assert (task.base_names, task.base_labels.tolist(), truth.novel_labels.tolist()) == (
        ["ant", "bee"],
        [0, 0, 1, 1],
        [3, 2, 3, 2],
    )
    assert np.array_equal(task.images.read(task.base[0]), pixels[3].reshape(3, 32, 32).transpose(1, 2, 0))
