"""A program that runs on commit 1dcdf43, and so must run on every later one. Never rewrite it."""

import csv
from pathlib import Path

import torch
from PIL import Image

import comex_fast
import comex_kernels
from comex_fast.cli import main
from comex_fast.config import Config, Data, Schedule
from comex_fast.results.classifier import Classifier
from comex_fast.results.predictor import Answer

config = comex_fast.preset("digits", recipe="best", method="comex", epochs=1, pretrain_epochs=1, out=Path("run"))
config = config.with_settings(train_per_class=20, test_per_class=4, device="cpu", precision="fp32", report=False)
assert Config(data=Data(dataset="digits"), schedule=Schedule(seed=1)).settings()["seed"] == 1

metrics = comex_fast.train(config=config)
assert {"task_aware", "task_agnostic", "kmeans", "head", "mean_over_heads", "novel_classes"} <= metrics.keys()
assert comex_fast.evaluate(run="run", device="cpu", precision="fp32")["task_agnostic"] == metrics["task_agnostic"]

classifier = comex_fast.load("run", "cpu")
picture = Image.new("L", (8, 8), 90)
(answer,) = classifier.predict(pictures=picture, reject_below=0.0)
label, kind, confidence = answer
assert isinstance(classifier, Classifier) and isinstance(answer, Answer) and label in classifier.labels
assert next(classifier.stream(iter([picture]), 1.0)).kind == "rejected"
assert len(classifier.predict(torch.rand(2, 3, 9, 9))) == 2
assert classifier.predictor.answers(torch.ones(1, classifier.model.encoder.dim))[0].label in classifier.labels

picture.save("picture.png")
assert main(["predict", "run", "picture.png", "--out", "labels.csv", "--reject-below", "0", "--device", "cpu"]) == 0
assert list(csv.reader(Path("labels.csv").read_text().splitlines())) == [
    ["path", "label", "kind", "confidence"],
    ["picture.png", label, kind, f"{confidence:.4f}"],
]
try:
    comex_fast.train(config.with_settings(epochs=2))
except comex_fast.InputError:
    finished = comex_kernels.sinkhorn(torch.eye(4), 0.05, 3, backend="torch").argmax(1).tolist() == [0, 1, 2, 3]
