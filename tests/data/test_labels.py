"""A user's labelled photos, as class folders or a spreadsheet's CSV file, and the pile."""

from pathlib import Path

import pytest

from comex_fast import InputError, preset
from comex_fast.data.finding.labels import read_labelled
from comex_fast.data.finding.photos import load_photos
from comex_fast.data.task import UNKNOWN
from helpers import photo

LABELS = {"007": ["c.png"], "café": ["a, 1.jpg", "b.jpg"]}


@pytest.fixture
def pile(tmp_path):
    (tmp_path / "pile/2024/trip").mkdir(parents=True)
    for seed, name in enumerate(["a, 1.jpg", "b.jpg", "c.png", "2024/d.webp", "2024/trip/e.JPG", "2024/trip/f.bmp"]):
        photo(seed, (20 + seed, 30)).save(tmp_path / "pile" / name)
    return tmp_path / "pile"


def labels_of(table, content):
    table.write_bytes(content if isinstance(content, bytes) else content.encode())
    classes = read_labelled(str(table), "--labelled", table.parent / ".cache")
    return {name: [Path(path).name for path in images.paths] for name, images in classes.items()}


@pytest.mark.parametrize(
    "content",
    [
        'path,label\n"a, 1.jpg",café\nb.jpg,café\nc.png,007\n',
        "\ufeffPath;Label\r\na, 1.jpg;café\r\n;\r\n\r\nb.jpg;café\r\nc.png;007",
        "sep=;\nMy photos;;\n\n Class ; notes ; File name \ncafé;x;a, 1.jpg\n café ;;b.jpg\n007;;c.png\n",
        "PATH\tLABEL\t\ra, 1.jpg\tcafé\t\r..\\pile\\b.jpg\tcafe\u0301\rc.png\t007\rc.png\t007\r",
        '"path", "label"\n"a, 1.jpg", "café"\n"path", "label"\n"b.jpg", "café"\n"c.png", "007"\n',
    ],
)
def test_a_csv_file_as_spreadsheets_save_it(content, pile):
    assert labels_of(pile / "labels.csv", content) == LABELS


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("b.jpg,cat\nc.png,dog\n", "needs a header row"),
        ("path,label\n", "no rows below its header"),
        ("path,label\nb.jpg,café\n".encode("cp1252"), "CSV UTF-8"),
        ("path,label,label\nb.jpg,cat,dog\n", "one label column"),
        ("path,label\na, 1.jpg,cat\n", "line 2 has more cells"),
        ("path,label\nb.jpg,cat\nb.jpg,dog\n", "line 3 labels b.jpg 'dog', and line 2 labels it 'cat'"),
        ("path,label\nb.jpg,cat\nc.png,Cat\n", "differ only in case"),
        ("path,label\nb.jpg,cat\nc.png,cat.\n", "or a closing mark"),
        ("path,label\nb.jpg,\n", "line 2 has no label"),
        ("path,label\nz.jpg,cat\n", "line 2: there is no file"),
        ('path,label\nb.jpg,"cat\nc.png,dog\n', "closing quote"),
    ],
)
def test_an_ambiguous_csv_file_names_its_cause(content, words, pile):
    with pytest.raises(InputError, match=words):
        labels_of(pile / "labels.csv", content)


def test_labelled_files_leave_the_pile_and_truth_may_be_partial(pile):
    (pile / "labels.csv").write_text("path,label\nb.jpg,cat\nc.png,dog\n")
    (pile / "truth.csv").write_text("path,label\n2024/d.webp,dog\n2024/trip/f.bmp,owl\n")
    (pile / "empty.jpg").touch()
    data = preset(labelled=pile / "labels.csv", unlabelled=pile, truth=pile / "truth.csv").data
    task, truth = load_photos(data, pile / ".cache")
    assert [task.images.file_name(row) for row in task.novel] == ["a, 1.jpg", "d.webp", "e.JPG", "f.bmp"]
    assert (truth.novel_labels.tolist(), truth.novel_names) == ([UNKNOWN, 1, UNKNOWN, 2], ["owl"])
    assert (task.base_names, task.damaged) == (["cat", "dog"], [str(pile / "empty.jpg")])


def test_a_share_of_each_class_is_held_out_but_never_all_of_it(pile, tmp_path):
    for name, count in ("one", 1), ("five", 5), ("ten", 10):
        (tmp_path / "known" / name).mkdir(parents=True)
        for seed in range(count):
            photo(seed, (8, 8)).save(tmp_path / "known" / name / f"{seed}.png")
    task, truth = load_photos(preset(labelled=tmp_path / "known", unlabelled=pile).data, tmp_path / "cache")
    assert [task.base_names[label] for label in truth.test_labels] == ["five", "ten", "ten"]
    assert sorted([*task.base, *truth.test]) == list(range(16))


@pytest.mark.parametrize(("on_disk", "written"), [("caf\u00e9", "cafe\u0301"), ("cafe\u0301", "caf\u00e9")])
def test_a_files_accents_may_be_spelled_either_way(on_disk, written, pile):
    (pile / "c.png").rename(pile / f"{on_disk}.png")
    assert len(labels_of(pile / "labels.csv", f"path,label\n{written}.png,cat\n")["cat"]) == 1
