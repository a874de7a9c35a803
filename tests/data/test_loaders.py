"""Both loaders show the same pictures, and no file stops them."""

import shutil
import weakref

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from sklearn.datasets import load_sample_images
from torchvision.transforms.v2 import functional as vision

from comex_fast import InputError, TrainingError, preset
from comex_fast.data.batching.colour import Colour, pack_colours
from comex_fast.data.batching.crops import Crops, centre_crops, random_crops
from comex_fast.data.batching.prefetch import prefetched
from comex_fast.data.batching.resident import ResidentLoader
from comex_fast.data.batching.sampling import Sampler
from comex_fast.data.batching.torch_loader import cut
from comex_fast.data.decoding.pictures import read_picture
from comex_fast.data.decoding.probing import Kind
from comex_fast.data.finding.index import index_folder
from comex_fast.data.task import Task
from comex_fast.machine.runtime import has_dali, resolve
from comex_fast.settings.groups import Preprocessing, Schedule
from comex_fast.training.loader_choice import build_loader
from comex_kernels.backends import triton_is_interpreted
from helpers import photo

needs_dali = pytest.mark.skipif(not has_dali(), reason="DALI is not installed")
# Interpreted, the crop kernel would take minutes at these sizes. tests/cuda has smaller ones.
BACKEND = "torch" if triton_is_interpreted() else "auto"
RECIPE = preset("imagenet-a").augmentation


@pytest.fixture(params=["torch", pytest.param("dali", marks=needs_dali)])
def open_loader(request, tmp_path):
    def open_loader(folder, **settings):
        config = preset("imagenet-a", loader=request.param, compile=False, backend=BACKEND, **settings)
        images = index_folder(folder, tmp_path / ".cache")
        return build_loader(images, config.preprocessing, config.execution, resolve(config.execution))

    return open_loader


@pytest.fixture
def photographs(tmp_path):
    """The two real JPEGs that scikit-learn ships, three times each."""
    for index, path in enumerate(load_sample_images().filenames * 3):
        shutil.copy(path, tmp_path / f"{index}.jpg")
    return tmp_path


def whole(count, size=48):
    return [Crops(size, np.tile(np.float32([0, 0, 1, 1]), (1, count, 1)), np.zeros((1, count), np.float32))]


def distance(loaded, picture):
    expected = vision.pil_to_tensor(picture.convert("RGB").resize(loaded.shape[-2:], Image.Resampling.BILINEAR))
    return float((loaded.cpu().float() - expected).abs().mean())


@pytest.mark.parametrize("box", [[0.1, 0.2, 0.9, 0.7], [0.9, 0.2, 0.1, 0.7]], ids=["plain", "mirrored"])
def test_a_crop_is_resized_with_its_channels_interleaved(box):
    assert cut(np.zeros((60, 80, 3), np.uint8), np.float32(box), 32, "bilinear").flags.c_contiguous


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_random_views_of_real_photos_equal_torchvisions(open_loader, photographs, interpolation):
    loader, rng, rows = (
        open_loader(photographs, interpolation=interpolation),
        np.random.default_rng(0),
        np.array([5, 0, 3, 2]),
    )
    loader.keep(np.array([0, 5]))
    groups = [random_crops(rng, loader.sizes[rows], 2, size, RECIPE, (0.1, 1.0)) for size in (224, 96)]
    for crops, batch in zip(groups, loader.load(rows, groups), strict=True):
        assert (batch.dtype, batch.shape) == (torch.uint8, (2, 4, 3, crops.size, crops.size))
        for view, position in np.ndindex(2, 4):
            picture = read_picture(loader.images.paths[rows[position]])
            left, top, right, bottom = (crops.boxes[view, position] * (picture.size * 2)).round().astype(int).tolist()
            region = top, min(left, right), bottom - top, abs(right - left)
            expected = vision.resized_crop(picture, *region, [crops.size] * 2, vision.InterpolationMode(interpolation))
            assert distance(batch[view, position], vision.horizontal_flip(expected) if left > right else expected) < 1


def write_odd_files(folder):
    """Each file's name, with the picture that it should show."""
    picture, shown = photo(0), {}
    grey, palette = picture.convert("L"), picture.quantize(256)
    half_clear, over_white = picture.convert("RGBA"), picture.copy()
    half_clear.paste((0, 0, 0, 0), (0, 0, 60, 90))
    over_white.paste("white", (0, 0, 60, 90))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    for name, stored, expected, options in [
        ("cmyk.jpg", picture.convert("CMYK"), picture, {"quality": 98}),
        ("grey.jpg", grey, grey, {"quality": 98}),
        ("progressive.jpg", picture, picture, {"quality": 98, "progressive": True}),
        ("palette.png", palette, palette, {}),
        ("sixteen bit.png", Image.fromarray(np.asarray(grey).astype(np.uint16) * 257), grey, {}),
        ("alpha.png", half_clear, over_white, {}),
        ("lossless.webp", picture, picture, {"lossless": True}),
        ("really a png.JPEG", picture, picture, {"format": "PNG"}),
        ("Füße 猫.JPG", picture, picture, {"quality": 98}),
        ("phone.jpg", picture.rotate(90, expand=True), picture, {"quality": 98, "exif": exif}),
        ("phone.png", picture.rotate(90, expand=True), picture, {"exif": exif}),
    ]:
        stored.save(folder / name, **options)
        shown[str(folder / name)] = expected
    return shown


def test_every_kind_of_file_shows_its_picture(open_loader, tmp_path):
    shown = write_odd_files(tmp_path)
    loader = open_loader(tmp_path)
    assert loader.sizes.tolist() == [[120, 90]] * len(shown)
    (batch,) = loader.load(np.arange(len(shown)), whole(len(shown)))
    distances = {path: distance(view, shown[path]) for path, view in zip(loader.images.paths, batch[0], strict=True)}
    assert {path: value for path, value in distances.items() if value > 1.5} == {}
    assert not getattr(loader, "refused", None)


@pytest.mark.parametrize("damage", [b"", b"not a picture", "truncated", "deleted"])
def test_a_file_that_changes_after_indexing_stops_the_loader_until_it_is_back(open_loader, photographs, damage):
    loader, victim = open_loader(photographs), photographs / "2.jpg"
    content = victim.read_bytes()
    if damage == "deleted":
        victim.unlink()
    else:
        victim.write_bytes(content[:300] if damage == "truncated" else damage)
    with pytest.raises(InputError, match=r"2\.jpg has gone or changed"):
        loader.load(np.arange(4), whole(4))
    victim.write_bytes(content)
    (batch,) = loader.load(np.arange(4), whole(4))
    assert not loader.damaged and distance(batch[0, 2], read_picture(victim)) < 1


def test_kept_pictures_are_not_read_again_and_fit_the_budget(open_loader, photographs):
    loader = open_loader(photographs)
    loader.budget = 2.5 * 640 * 427 * 3
    loader.keep(np.array([4, 1, 0]))
    assert loader.kept.keys() == {4, 1}
    (photographs / "4.jpg").unlink()
    (batch,) = loader.load(np.array([0, 4]), whole(2))
    assert not loader.damaged
    assert distance(batch[0, 1], read_picture(photographs / "0.jpg")) < 1


def test_prefetched_batches_keep_their_order_and_content(open_loader, photographs):
    loader = open_loader(photographs)
    requests = [np.array([index % 6, 1]) for index in range(9)]
    batches = list(prefetched(lambda rows: loader.load(rows, whole(2)), requests, 2, loader.device))
    for rows, (batch,) in zip(requests, batches, strict=True):
        assert distance(batch[0, 0], read_picture(loader.images.paths[rows[0]])) < 1


def test_each_epoch_has_its_full_steps_and_a_new_order_and_nothing_piles_up(open_loader, tmp_path):
    for shade in range(12):
        Image.new("RGB", (80, 70), (20 * shade,) * 3).save(tmp_path / f"{shade:02d}.png")
    loader, rows = open_loader(tmp_path), np.arange(12)
    task = Task(loader.images, rows, rows, rows[:0], [], []).numbered()
    sampler = Sampler.for_pretraining(task, Schedule(batch_size=4), 1)
    shades, alive = [], []
    for (batch,) in prefetched(lambda draw: loader.load(draw.rows, whole(4)), sampler.draws(0, 9), 2, loader.device):
        shades += (batch[0, :, 0, 9, 9] / 20).round().int().tolist()
        alive.append(weakref.ref(batch))
    epochs = [tuple(shades[start : start + 12]) for start in (0, 12, 24)]
    assert [sorted(epoch) for epoch in epochs] == [list(range(12))] * 3 and len(set(epochs)) == 3
    assert not any(batch() is not None for batch in alive[:-1])


def test_a_hue_of_a_tenth_is_torchvisions_shift(open_loader, photographs):
    (batch,) = open_loader(photographs).load(np.array([1]), whole(1))
    hue = pack_colours(*(np.array([value]) for value in ((0, 0, 0, 0.1), (0, 1, 2, 3), 0, 2, 0, 0)))
    (shifted,) = 255 * Colour(RECIPE, Preprocessing(mean=(0, 0, 0), std=(1, 1, 1)))(batch[0].cpu(), torch.tensor(hue))
    small = read_picture(photographs / "1.jpg").resize((48, 48), Image.Resampling.BILINEAR)
    assert distance(shifted, vision.adjust_hue(small, 0.1)) < 1.5 < 10 < distance(shifted, small)


def test_resident_crops_equal_torchvisions(open_loader, tmp_path):
    photo(0, (32, 32)).save(tmp_path / "a.png")
    loader, picture = open_loader(tmp_path, image_size=32), vision.pil_to_tensor(photo(0, (32, 32)))
    assert isinstance(loader, ResidentLoader)
    boxes = np.float32([[0, 0, 32, 32], [29, 2, -3, 34], [4, 6, 28, 26], [0, 0, 32, 32]])[:, None] / 32
    crops = Crops(32, boxes, np.float32([[0], [0], [0], [np.pi / 2]]))
    same, shifted, zoomed, turned = loader.load(np.array([0]), [crops])[0][:, 0].cpu()
    assert torch.equal(same, picture)
    assert torch.equal(shifted, vision.crop(vision.pad(picture, [4]), 6, 1, 32, 32).flip(-1))
    assert (zoomed.int() - vision.resized_crop(picture, 6, 4, 20, 24, [32, 32]))[:, 1:-1, 1:-1].abs().max() <= 1
    assert torch.equal(turned, picture.rot90(1, (1, 2)))


def test_evaluation_crop_is_resize_256_centre_224(open_loader, tmp_path):
    photo(0, (512, 384)).save(tmp_path / "a.png")
    loader = open_loader(tmp_path)
    assert loader.images.kinds.tolist() == [Kind.PLAIN]
    (batch,) = loader.load(np.array([0]), [centre_crops(loader.sizes, 224, 224 / 256)])
    assert distance(batch[0, 0], vision.center_crop(vision.resize(photo(0, (512, 384)), [256]), [224, 224])) < 1.5


@pytest.fixture
def batch_loader(open_loader, photographs):
    loader = open_loader(photographs)
    if not hasattr(loader, "decoder"):
        pytest.skip("Pillow decodes everything")
    return loader


def test_only_the_file_that_a_decoder_fails_on_goes_to_pillow(batch_loader, photographs, monkeypatch):
    photo(3, (640, 427)).save(photographs / "2.jpg")
    odd, decode, counts = (photographs / "2.jpg").read_bytes(), batch_loader.decoder.decode, []

    def choosy(files):
        counts.append(len(files))
        if any(file.tobytes() == odd for file in files):
            raise RuntimeError("unsupported JPEG")
        return decode(files)

    monkeypatch.setattr(batch_loader.decoder, "decode", choosy)
    for _ in range(2):
        counts.clear()
        (batch,) = batch_loader.load(np.arange(4), whole(4))
        assert max(distance(batch[0, row], read_picture(photographs / f"{row}.jpg")) for row in range(4)) < 1
    assert (batch_loader.refused, batch_loader.damaged, counts) == ({2}, set(), [3])


def test_a_file_that_is_corrupt_between_a_good_start_and_end_is_listed(batch_loader, photographs, monkeypatch):
    monkeypatch.setattr(type(batch_loader.images), "has_changed", lambda *_: False)  # As if it were indexed so.
    (photographs / "2.jpg").write_bytes(b"\xff\xd8" + bytes(500) + b"\xff\xd9")
    for _ in range(2):
        (batch,) = batch_loader.load(np.arange(4), whole(4))
        assert batch_loader.refused == batch_loader.damaged == {2}
        assert distance(batch[0, 3], read_picture(photographs / "3.jpg")) < 1


@pytest.mark.parametrize(
    ("error", "from_count", "raised"),
    [
        (
            RuntimeError("Critical error in pipeline: Can't allocate 4160749568 bytes on device 0."),
            1,
            torch.OutOfMemoryError,
        ),
        (
            RuntimeError("CUDA runtime API error cudaErrorMemoryAllocation (2): out of memory"),
            2,
            torch.OutOfMemoryError,
        ),
        (MemoryError(), 1, MemoryError),
        (RuntimeError("an illegal memory access was encountered"), 1, TrainingError),
        (RuntimeError("nvJPEG error 5"), 2, TrainingError),
    ],
)
def test_a_failure_that_no_file_causes_stops_the_run(error, from_count, raised, batch_loader, monkeypatch):
    decode = batch_loader.decoder.decode

    def failing(files):
        if len(files) >= from_count:
            raise error
        return decode(files)

    monkeypatch.setattr(batch_loader.decoder, "decode", failing)
    with pytest.raises(raised):
        batch_loader.load(np.arange(4), whole(4))
    assert not batch_loader.refused and not batch_loader.damaged


@needs_dali
def test_dalis_gpu_graph_builds_with_its_hints_and_stays_on_the_gpu():
    from nvidia.dali import Pipeline

    from comex_fast.data.decoding.dali_decoder import define_graph

    pipeline = define_graph(Pipeline(8, 1, None), on_gpu=True, hw_decoder_load=0.8, largest=(640, 427))
    serialised = pipeline.serialize()
    assert [output.device for output in pipeline._graph_out] == ["gpu"]
    for word in b"decoders__Image", b"hw_decoder_load", b"preallocate_width_hint", b"preallocate_height_hint":
        assert serialised.count(word) == 1
