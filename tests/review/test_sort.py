"""`sort`: a folder for each label."""

import pytest

import comex_fast
from comex_fast import InputError
from comex_fast.cli import main
from comex_fast.io.csv_output import write_csv


def contents(folder):
    return {str(file.relative_to(folder)): file.read_text() for file in folder.rglob("*") if file.is_file()}


def assign(run, root, *labels):
    """A file called x.jpg for each label, which holds its number."""
    paths = [root / f"card{number}/x.jpg" for number in range(len(labels))]
    for number, path in enumerate(paths):
        path.parent.mkdir(parents=True)
        path.write_text(str(number))
    write_csv(run / "assignments.csv", ["path", "label"], zip(paths, labels, strict=True))
    return paths


@pytest.mark.parametrize("flags", [[], ["--link"]])
def test_every_photo_goes_to_its_label(run, tmp_path, flags):
    assert main(["sort", str(run), "--out", str(tmp_path / "out"), *flags]) == 0
    sizes = {folder.name: len(list(folder.iterdir())) for folder in (tmp_path / "out").iterdir()}
    assert sizes == {"novel-0": 70, "novel-1": 30, "novel-2": 15, "café": 8, "_b_ant & co": 8}
    assert {file.is_symlink() for file in (tmp_path / "out").glob("*/*")} == {bool(flags)}


def test_any_label_is_one_folder_of_its_own_inside_out(run, tmp_path):
    assign(run, tmp_path, "a/b", "a_b", "..", "/etc", "", "NUL", "Cat", "cat", "=x", "é" * 300)
    comex_fast.sort(run, tmp_path / "out")
    folders = ["a_b (2)", "a_b", "__", "_etc", "(no class)", "_NUL", "Cat", "cat (2)", "=x", "é" * 100]
    assert contents(tmp_path / "out") == {f"{folder}/x.jpg": str(number) for number, folder in enumerate(folders)}


@pytest.mark.parametrize("link", [False, True])
def test_equal_names_overwrite_nothing_and_a_second_sort_adds_nothing(run, tmp_path, link):
    paths, out = assign(run, tmp_path, "a", "a", "a", "a"), tmp_path / "out"
    paths[2].write_text("1")
    paths[3].unlink()
    (out / "a").mkdir(parents=True)
    (out / "a/x.jpg").write_text("mine")
    (out / "a/x (2).jpg").symlink_to(tmp_path / "nothing")
    for _ in range(2):
        assert comex_fast.sort(run, out, link) == {"a": 3}
        assert contents(out / "a") == {"x.jpg": "mine", "x (3).jpg": "0", "x (4).jpg": "1", "x (5).jpg": "1"}
    assert [path.read_text() for path in paths[:3]] == ["0", "1", "1"] and not (tmp_path / "nothing").exists()


def test_it_does_not_write_among_the_run_s_own_photos(run, album):
    with pytest.raises(InputError, match="is inside"):
        comex_fast.sort(run, album / "pile/sorted")
