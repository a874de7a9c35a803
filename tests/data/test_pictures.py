"""Files as people really have them give their picture, or a reason."""

import io
import os
import struct
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import ExifTags, Image, ImageFile, ImageOps

from comex_fast import InputError, preset
from comex_fast.data.decoding.pictures import read_picture, reduction, upright_rgb, why_unreadable
from comex_fast.data.decoding.probing import Kind, probe
from comex_fast.data.finding.index import class_folders, index_folder
from comex_fast.data.finding.labels import read_labelled
from comex_fast.data.finding.photos import load_photos
from helpers import photo

PICTURE = photo(0)
SIDEWAYS = PICTURE.rotate(90, expand=True)
GREY = np.asarray(PICTURE.convert("L"))


def saved(picture, kind, **options):
    file = io.BytesIO()
    picture.save(file, kind, **options)
    return file.getvalue()


def exif_with_text_resolution(text):
    """Orientation 6, and an XResolution that is text where it should be a fraction."""
    fields = struct.pack(">HHIHH", 0x112, 3, 1, 6, 0) + struct.pack(">HHI4s", 0x11A, 2, len(text) + 1, text)
    fields += struct.pack(">HHIHH", 0x128, 3, 1, 2, 0)
    return b"Exif\0\0MM\0*" + struct.pack(">IH", 8, 3) + fields + bytes(4)


def png_chunk(kind, content):
    return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))


def png_with(chunk, at_end=False):
    content = saved(PICTURE, "PNG")
    place = len(content) - 12 if at_end else 33
    return content[:place] + chunk + content[place:]


def png_of_16_bit_colour(levels):
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in levels)
    header = png_chunk(b"IHDR", struct.pack(">IIBBBBB", *PICTURE.size, 16, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + png_chunk(b"IDAT", zlib.compress(rows)) + png_chunk(b"IEND", b"")


def heic(picture, orientation=1):
    file, exif = io.BytesIO(), Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    pillow_heif.from_pillow(picture).save(file, quality=95, exif=exif.tobytes())
    return file.getvalue()


JPEG = saved(PICTURE, "JPEG", quality=98)
PROGRESSIVE = saved(PICTURE, "JPEG", quality=98, progressive=True)
USED = {
    "text resolution.jpg": saved(SIDEWAYS, "JPEG", quality=98, exif=exif_with_text_resolution(b"72")),
    "one-letter resolution.jpg": saved(SIDEWAYS, "JPEG", quality=98, exif=exif_with_text_resolution(b"7")),
    "rubbish exif.jpg": saved(PICTURE, "JPEG", quality=98, exif=b"Exif\0\0not a TIFF header"),
    "rubbish exif.png": png_with(png_chunk(b"eXIf", b"not a TIFF header")),
    "large profile.png": saved(PICTURE, "PNG", icc_profile=bytes(1_500_000)),
    "large note.png": png_with(png_chunk(b"zTXt", b"note\0\0" + zlib.compress(bytes(2_000_000))), at_end=True),
    "bad checksum.png": png_with(png_chunk(b"tEXt", b"note\0text")[:-1] + b"?"),
    "no end.jpg": JPEG[:-2],
    "half an end.jpg": JPEG[:-1],
    "no end, progressive.jpg": PROGRESSIVE[:-2],
    "with a video.jpg": JPEG + b"ftypmp42" * 100,
    "depth map.jpg": saved(PICTURE, "MPO", quality=98, save_all=True, append_images=[photo(1)]),
    "16-bit colour.png": png_of_16_bit_colour(np.asarray(PICTURE).astype(np.uint16) * 257),
    "IMG_0001.HEIC": heic(PICTURE),
    "turned.heic": heic(SIDEWAYS, 6),
    "old.jpe": JPEG,
    "no extension": JPEG,
}
USED_IN_GREY = {
    "unit floats.tif": saved(Image.fromarray(GREY.astype(np.float32) / 255), "TIFF"),
    "byte floats.tif": saved(Image.fromarray(GREY.astype(np.float32)), "TIFF"),
}
SKIPPED = {
    "twelve bits.tif": (saved(Image.fromarray(GREY.astype(np.uint16) * 16), "TIFF"), "12 bits stored in 16"),
    "eight bits.png": (saved(Image.fromarray(GREY.astype(np.uint16)), "PNG"), "12 bits stored in 16"),
    "twelve-bit colour.png": (png_of_16_bit_colour(np.asarray(PICTURE).astype(np.uint16) * 16), "12 bits stored in 16"),
    "signed.tif": (saved(Image.fromarray(GREY.astype(np.float32) - 1000), "TIFF"), "white is unknown"),
    "truncated.jpg": (JPEG[:-40], "truncated"),
    "truncated, progressive.jpg": (PROGRESSIVE[: len(PROGRESSIVE) // 2], "truncated"),
    "truncated.heic": (heic(PICTURE)[:-200], "damaged"),
    "DSC_0001.NEF": (saved(PICTURE, "TIFF"), "raw files"),
    "DSC_0001.dng": (saved(PICTURE, "TIFF"), "raw files"),
    "clip.mov": (b"\0\0\0\x14ftypqt  " + bytes(100), "not an image"),
    "drawing.eps": (saved(PICTURE, "EPS"), "not an image"),
}


def distance(first, second):
    return np.abs(np.asarray(first.convert("RGB"), float) - np.asarray(second.convert("RGB"))).mean()


@pytest.mark.parametrize("name", USED | USED_IN_GREY)
def test_a_file_gives_its_picture(name, tmp_path):
    (tmp_path / name).write_bytes((USED | USED_IN_GREY)[name])
    images = index_folder(tmp_path, tmp_path / ".cache")
    assert images.sizes.tolist() == [[120, 90]] and images.kinds[0] != Kind.DAMAGED
    assert distance(images.read(0), PICTURE if name in USED else Image.fromarray(GREY)) < 2.5


@pytest.mark.parametrize("name", SKIPPED)
def test_a_file_is_listed_with_its_reason(name, tmp_path):
    content, words = SKIPPED[name]
    (tmp_path / name).write_bytes(content)
    images = index_folder(tmp_path, tmp_path / ".cache")
    assert images.kinds.tolist() == [Kind.DAMAGED] and words in why_unreadable(images.paths[0])


@pytest.mark.parametrize("kind", ["jpg", "png", "webp", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_pillows(orientation, kind, tmp_path):
    exif, path = Image.Exif(), tmp_path / f"a.{kind}"
    exif[ExifTags.Base.Orientation] = orientation
    PICTURE.save(path, exif=exif)
    expected = ImageOps.exif_transpose(Image.open(path))
    assert probe(str(path))[:2] == expected.size and distance(read_picture(path), expected) == 0


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM", "JPEG2000"])
def test_a_picture_is_plain_and_leaves_its_source_as_it_was(kind):
    """Pillow 13.1 cannot give the pixels of a WebP image whose `info` was emptied."""
    content = saved(PICTURE, kind, comment="at home")
    source = Image.open(io.BytesIO(content))
    expected, info = np.asarray(source.convert("RGB")), dict(source.info)
    pictures = upright_rgb(source), read_picture("a.jpg", content=content)
    assert source.info == info
    source.close()
    for picture in pictures:
        assert type(picture) is Image.Image and not picture.info and np.array_equal(picture, expected)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_no_change_to_the_metadata_costs_a_picture(tmp_path):
    rng, exif = np.random.default_rng(0), exif_with_text_resolution(b"72")
    for _ in range(200):
        spoilt = np.frombuffer(exif, np.uint8).copy()
        spoilt[rng.integers(6, len(exif), 3)] = rng.integers(256, size=3)
        (tmp_path / "a.jpg").write_bytes(JPEG[:2] + b"\xff\xe1\0" + bytes([len(exif) + 2, *spoilt]) + JPEG[2:])
        assert read_picture(tmp_path / "a.jpg").size == probe(str(tmp_path / "a.jpg"))[:2] in ((120, 90), (90, 120))


@pytest.mark.parametrize("kind", ["jpg", "png"])
def test_a_large_picture_is_reduced_as_it_is_decoded(kind, tmp_path):
    large = photo(0, (2001, 1501))
    large.save(tmp_path / f"a.{kind}")
    picture = read_picture(tmp_path / f"a.{kind}", 320)
    assert picture.size == (501, 376) and distance(picture, large.resize(picture.size)) < 2.5


def test_a_reduced_picture_is_large_enough_and_is_not_reduced_again():
    sides = np.arange(1, 6000)[:, None]
    reduced = np.ceil(sides / reduction(sides, 320)[:, None]).astype(int)
    assert (reduced >= np.minimum(sides, 320)).all() and (reduction(reduced, 320) == 1).all()


def test_indexing_decodes_no_phone_photo(tmp_path, monkeypatch):
    for name in "text resolution.jpg", "with a video.jpg", "depth map.jpg", "turned.heic":
        (tmp_path / name).write_bytes(USED[name])
    decoded = []
    monkeypatch.setattr("comex_fast.data.decoding.probing.read_with_size", lambda path, *_: decoded.append(path))
    assert index_folder(tmp_path, tmp_path / ".cache").sizes.tolist() == [[120, 90]] * 4 and not decoded


def test_only_a_huge_picture_is_blamed_for_a_lack_of_memory(tmp_path, monkeypatch):
    def exhausted(_):
        raise MemoryError

    Image.new("1", (9000, 8000)).save(tmp_path / "huge.png")
    PICTURE.save(tmp_path / "small.png")
    monkeypatch.setattr(ImageFile.ImageFile, "load", exhausted)
    assert why_unreadable(str(tmp_path / "huge.png")) == "its 9000 x 8000 pixels do not fit in memory"
    with pytest.raises(MemoryError):
        read_picture(tmp_path / "small.png")


def test_a_photo_replaced_in_place_is_indexed_as_with_a_cold_cache(tmp_path):
    photo(0, (240, 48)).save(tmp_path / "a.bmp")
    before, times = index_folder(tmp_path, tmp_path / ".warm"), (tmp_path / "a.bmp").stat()
    photo(0, (48, 240)).save(tmp_path / "a.bmp")
    os.utime(tmp_path / "a.bmp", ns=(times.st_atime_ns, times.st_mtime_ns))
    warm, cold = (index_folder(tmp_path, tmp_path / cache) for cache in (".warm", ".cold"))
    assert warm.sizes.tolist() == cold.sizes.tolist() == [[48, 240]]
    assert warm.digests == cold.digests != before.digests


def test_a_folder_that_cannot_be_read_and_a_pipe_are_listed(tmp_path, monkeypatch):
    def refusing(listing):
        def refuse(path):
            if str(path).endswith("private"):
                raise PermissionError(13, "Permission denied", str(path))
            return listing(path)

        return refuse

    (tmp_path / "private").mkdir()
    os.mkfifo(tmp_path / "pipe.jpg")
    for name in "scandir", "listdir":
        monkeypatch.setattr(os, name, refusing(getattr(os, name)))
    pipe, folder = map(why_unreadable, index_folder(tmp_path, tmp_path / ".cache").paths)
    assert "not a regular file" in pipe and "Permission denied" in folder


def test_the_bins_of_other_systems_are_no_classes(tmp_path):
    for name in "ant", "#recycle", "#snapshot", "$RECYCLE.BIN", "@Recycle", "System Volume Information", "lost+found":
        (tmp_path / name).mkdir()
    assert class_folders(tmp_path) == ["ant"]


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_one_file_under_two_labels_is_refused_by_name(link, tmp_path, caplog):
    for name in "ant", "bee":
        (tmp_path / name).mkdir()
        (tmp_path / name / "copy.jpg").write_bytes(PROGRESSIVE)
    assert len(read_labelled(str(tmp_path), "--labelled", tmp_path / ".cache")) == 2
    assert "Equal pictures have different labels" in caplog.text

    (tmp_path / "ant/a.jpg").write_bytes(JPEG)
    link(tmp_path / "ant/a.jpg", tmp_path / "bee/b.jpg")
    with pytest.raises(InputError, match=r"ant/a\.jpg is 'ant', and .*bee/b\.jpg is 'bee'"):
        read_labelled(str(tmp_path), "--labelled", tmp_path / ".cache")


def test_truth_may_spell_a_class_in_another_case(tmp_path):
    for seed, name in enumerate(["known/ant/0.png", "pile/Ant/1.png", "pile/Bee/2.png", "pile/bee /3.png"]):
        (tmp_path / name).parent.mkdir(parents=True)
        photo(seed).save(tmp_path / name)
    data = preset(labelled=tmp_path / "known", unlabelled=tmp_path / "pile", truth=tmp_path / "pile").data
    _, truth = load_photos(data, tmp_path / "cache")
    assert (truth.novel_labels.tolist(), truth.novel_names) == ([0, 1, 1], ["Bee"])
