import numpy as np
import pytest
from PIL import ExifTags, Image

from comex_fast import InputError
from comex_fast.jobs.prepare import prepare
from helpers import photo


@pytest.fixture
def source(tmp_path):
    folder = tmp_path / "source/train/ant"
    folder.mkdir(parents=True)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    photo(0).rotate(90, expand=True).save(folder / "a.JPEG", exif=exif)
    photo(1).save(folder / "a.png")
    photo(2, (50, 40)).save(folder / "small.jpg")
    (folder / "broken.jpg").touch()
    return tmp_path / "source"


def test_the_copy_is_smaller_upright_and_resumable(source, tmp_path):
    copy = tmp_path / "copy/train/ant"
    assert "1 unreadable, 3 written" in prepare(source, tmp_path / "copy", 60, 95, 2)
    assert sorted(path.name for path in copy.iterdir()) == ["a.JPEG", "a.png.jpg", "small.jpg"]
    assert np.abs(np.asarray(Image.open(copy / "a.JPEG"), float) - photo(0, (80, 60))).mean() < 4
    assert (copy / "small.jpg").read_bytes() == (source / "train/ant/small.jpg").read_bytes()
    assert "broken.jpg" in (tmp_path / "copy/skipped.csv").read_text()

    (copy / "a.JPEG").rename(copy / ".a.JPEG.1.partial")
    assert "2 already there, 1 unreadable, 1 written" in prepare(source, tmp_path / "copy", 60, 95, 2)
    assert len(list(copy.iterdir())) == 3
    with pytest.raises(InputError, match="other settings"):
        prepare(source, tmp_path / "copy", 30, 95, 2)


def test_it_never_writes_among_other_files(source, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/notes.txt").touch()
    for target, words in (
        (source, "inside one another"),
        (source / "x", "inside one another"),
        (tmp_path / "mine", "neither"),
    ):
        with pytest.raises(InputError, match=words):
            prepare(source, target, 60, 95, 1)
