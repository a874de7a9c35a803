"""Naming and merging clusters in names.csv, and rejecting doubtful answers."""

import re
import shutil

import pytest

import comex_fast
from comex_fast import InputError
from comex_fast.cli import main
from comex_fast.inference.naming import Classes
from helpers import KNOWN, photo, read_rows, scene


@pytest.fixture
def run(album, tmp_path):
    return shutil.copytree(album / "run", tmp_path / "run")


def test_one_name_merges_clusters_and_adds_their_probabilities(run):
    assert read_rows(run / "names.csv") == [{"cluster": f"novel-{number}", "name": ""} for number in range(3)]
    pictures = [scene(name, 999) for name in ("large", "medium", "small")]
    before = comex_fast.load(run).predict(pictures)
    names = "\ufeffCluster;Name\r\nnovel-0;=owl\r\n;\r\nnovel-1;=owl\r\nnovel-2;café\r\n".encode()
    (run / "names.csv").write_bytes(names)

    classifier = comex_fast.load(run)
    after = classifier.predict(pictures)
    assert classifier.labels == [*KNOWN, "=owl"]
    assert [answer[:2] for answer in after] == [("=owl", "novel"), ("=owl", "novel"), ("café", "base")]
    assert all(new.confidence > old.confidence for new, old in zip(after, before, strict=True))
    assert main(["report", str(run)]) == 0
    assert sum(row["label"] == "'=owl" for row in read_rows(run / "assignments.csv")) == 100
    assert "=owl" in (run / "report.html").read_text()
    assert re.sub(rb";version [0-9a-f]{8}", b"", (run / "names.csv").read_bytes(), count=1) == names


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        ("novel-7,owl", "line 2: there is no cluster 'novel-7'"),
        ("novel-0,owl\nnovel-0,hen", "an earlier line names it 'owl'"),
        ("novel-0,Cat", "differ only in case"),
        ("novel-0,novel-1\nnovel-1,owl", "call both 'owl'"),
    ],
)
def test_mistakes_in_names(rows, words, tmp_path):
    (tmp_path / "names.csv").write_text(f"cluster,name\n{rows}\n")
    with pytest.raises(InputError, match=words):
        Classes(["cat"], 2).read_names(tmp_path / "names.csv")


def test_a_base_class_named_like_a_cluster_stays_apart():
    assert Classes(["novel-0"], 2).own_names == ["novel-0", "novel-1", "novel-2"]


def test_answers_below_the_threshold_are_rejected(album, tmp_path):
    scene("large", 999).save(tmp_path / "clear.png")
    photo(0).convert("L").save(tmp_path / "strange.png")
    command = ["predict", str(album / "run"), str(tmp_path), "--out", str(tmp_path / "out.csv")]
    command += ["--reject-unfamiliar", "0"]
    assert main(command) == 0
    clear, strange = read_rows(tmp_path / "out.csv")
    threshold = (float(clear["confidence"]) + float(strange["confidence"])) / 2
    assert main([*command, "--reject-below", str(threshold)]) == 0
    assert read_rows(tmp_path / "out.csv") == [clear, strange | {"label": "", "kind": "rejected"}]
    assert main([*command, "--reject-below", "80"]) == 2
