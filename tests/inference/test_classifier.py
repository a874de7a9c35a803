"""`predict` and `load` answer as the run's own evaluation did."""

import csv

import pytest
import torch
from PIL import ExifTags, Image
from torchvision.transforms.v2.functional import pil_to_tensor

import comex_fast
from comex_fast.cli import main
from comex_fast.jobs.train import train
from helpers import photo, tiny, write_tree


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("classifier")
    data = write_tree(root / "data", train=40)
    comex_fast.train(
        tiny(root / "run", data_dir=data, num_base_classes=2, num_novel_classes=2, calibrate=True, train_per_class=40)
    )
    return root


def read(path):
    with path.open() as file:
        return {row["path"]: (row["label"], row["kind"], float(row["confidence"])) for row in csv.DictReader(file)}


def test_predict_repeats_the_assignments_and_lists_what_it_cannot_read(root, tmp_path, capsys):
    (tmp_path / "broken.jpg").touch()
    paths = [root / "data/train/cat", tmp_path / "broken.jpg", root / "data/train/dog"]
    assert main(["predict", str(root / "run"), *map(str, paths), "--out", str(tmp_path / "out.csv")]) == 0
    expected = read(root / "run/assignments.csv")
    expected[str(tmp_path / "broken.jpg")] = "", "unreadable", 0
    assert read(tmp_path / "out.csv") == {path: pytest.approx(answer, abs=2e-4) for path, answer in expected.items()}
    assert list(read(tmp_path / "out.csv"))[40].endswith("broken.jpg") and "broken.jpg" in capsys.readouterr().err


def test_every_form_of_one_picture_gets_one_answer(root, tmp_path):
    classifier, picture, exif = comex_fast.load(root / "run"), photo(5), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    picture.rotate(90, expand=True).save(tmp_path / "phone.png", exif=exif)
    pixels, (expected,) = pil_to_tensor(picture), classifier.predict(picture)
    with Image.open(tmp_path / "phone.png") as phone:
        found = classifier.predict([pixels, pixels / 255, picture.convert("RGBA"), phone])
    found += classifier.predict(torch.stack([pixels, pixels]))
    assert [tuple(answer) for answer in found] == [pytest.approx(tuple(expected), abs=1e-5)] * 6


@pytest.mark.parametrize(
    ("path", "out", "words"),
    [("nowhere", "a.csv", "no file or folder"), ("run", "a.csv", "hold no images"), ("data", "a.jpg", ".csv file")],
)
def test_bad_paths(path, out, words, root, capsys):
    assert main(["predict", str(root / "run"), str(root / path), "--out", str(root / out)]) == 2
    assert words in capsys.readouterr().err


def test_a_run_that_only_finished_pretraining(root, tmp_path, capsys):
    train(tiny(tmp_path), only_pretrain=True)
    assert main(["predict", str(tmp_path), str(root / "data"), "--out", str(tmp_path / "a.csv")]) == 2
    assert "has not finished discovery" in capsys.readouterr().err
