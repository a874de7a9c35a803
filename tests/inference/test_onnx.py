"""The exported predictor, used as a program without comex-fast would use it."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

import comex_fast
from comex_fast.cli import main
from helpers import KNOWN, PILE, photo, scene, tiny

onnxruntime = pytest.importorskip("onnxruntime")


def assert_exports_as_it_predicts(run, pictures):
    assert main(["export", str(run), "--format", "onnx", "--out", str(run / "model.onnx")]) == 0
    session, classifier = onnxruntime.InferenceSession(run / "model.onnx"), comex_fast.load(run)
    metadata = session.get_modelmeta().custom_metadata_map
    labels, kinds = json.loads(metadata["labels"]), json.loads(metadata["kinds"])
    for picture, answer in zip(pictures, classifier.predict(pictures), strict=True):
        for probabilities in session.run(None, {"images": np.stack([picture] * 3)})[0]:
            place = probabilities.argmax()
            expected = answer if answer.label else answer._replace(confidence=1)
            assert (labels[place], kinds[place], probabilities[place]) == pytest.approx(tuple(expected), abs=0.01)
    assert str(run).encode() not in (run / "model.onnx").read_bytes()
    return labels


def test_a_pretrained_encoder_with_merged_names(album, tmp_path):
    run = shutil.copytree(album / "run", tmp_path / "run")
    (run / "names.csv").write_text("cluster,name\nnovel-0,owl\nnovel-2,owl\n")
    sizes = [(16, 16), (9, 13), (300, 201), (64, 99), (17, 16)]
    pictures = [scene(name, 999, size) for name, size in zip(PILE, sizes, strict=True)]
    pictures += [photo(3), *(Image.open(path) for path in sorted(album.glob("pile/*/*"))[::9])]
    assert assert_exports_as_it_predicts(run, pictures) == [*KNOWN, "owl", "novel-1", ""]
    session, own = onnxruntime.InferenceSession(run / "model.onnx"), [scene(name, 5, (16, 16)) for name in PILE]
    (scores,) = session.run(["familiarity"], {"images": np.stack(own)})
    assert scores.tolist() == pytest.approx(comex_fast.load(run).familiarity(own), abs=0.02) and scores.any()


def test_the_summed_experts_with_a_centre_crop(tmp_path):
    comex_fast.train(tiny(tmp_path, centre_crop=0.8, calibrate=False))
    assert len(assert_exports_as_it_predicts(tmp_path, [photo(seed, (30 + 7 * seed, 41)) for seed in range(4)])) == 10
