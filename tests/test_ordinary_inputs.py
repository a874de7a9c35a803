"""Data sets as people download them, pictures as programs save them, and disks and shares as they are."""

import io
import json
import shutil
import sqlite3
import tarfile
import threading
from contextlib import closing

import filelock
import numpy as np
import pytest
import torch
import torchvision
from PIL import Image, PngImagePlugin
from torch import nn
from torchvision.datasets import ImageFolder

import comex_fast
from comex_fast import InputError, preset
from comex_fast.data import packing
from comex_fast.data.decoding.pictures import read_picture
from comex_fast.data.decoding.probing import Kind, probe
from comex_fast.data.finding.index import index_folder
from comex_fast.data.finding.sources import load_benchmark
from comex_fast.features import store, token_store
from comex_fast.settings import checks
from comex_kernels import queue_aggregate, swapped_cross_entropy
from helpers import command, photo, tiny, tiny_flags, write_tree

TINY_VIT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}


def test_a_pack_stops_when_files_go_away_and_the_good_one_stays(tmp_path, monkeypatch, capsys):
    data, target, pack_files = write_tree(tmp_path / "data"), tmp_path / "pack", packing.pack_files
    assert command("pack", data, target) == 0
    good = target.read_bytes()

    def vanishing(*arguments):
        (data / "train/bee").rename(tmp_path / "away")
        return pack_files(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr("comex_fast.jobs.pack.pack_files", vanishing)
        assert command("pack", data, target) == 2 and "drive away" in capsys.readouterr().err
    assert command("pack", data, target) == 2 and "would lack: train/bee" in capsys.readouterr().err
    assert target.read_bytes() == good
    (tmp_path / "away").rename(data / "train/bee")
    assert command("pack", data, target) == 0 and target.read_bytes() == good


@pytest.mark.parametrize("fault", ["flat", "archives", "disk"])
def test_a_pack_that_cannot_succeed_is_refused_at_once(fault, tmp_path, monkeypatch, capsys):
    data = write_tree(tmp_path / "data", test_folder="val")
    if fault == "flat":
        files = list(data.glob("val/*/*"))
        (data / "val/images").mkdir()
        for file in files:
            file.rename(data / "val/images" / file.name)
    for folder in list(data.glob("train/*")) * (fault == "archives"):
        with tarfile.open(f"{folder}.tar", "w") as archive:
            archive.add(folder)
        shutil.rmtree(folder)
    if fault == "disk":
        monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(0, 0, 1000))
    words = {"flat": "val/<class>/", "archives": "unpack each", "disk": "the pack needs about"}[fault]
    assert command("pack", data, tmp_path / "pack") == 2 and words in capsys.readouterr().err
    assert not list(tmp_path.glob("*pack*.partial")) and not (tmp_path / "pack").exists()


@pytest.mark.parametrize("place", ["images/{name}", "{name}"])
def test_tiny_imagenet_s_test_images_may_have_been_sorted_into_folders(place, tmp_path):
    data, lines = write_tree(tmp_path / "data"), []
    (data / "val/images").mkdir(parents=True)
    for file in data.glob("test/*/*"):
        (folder := data / "val" / place.format(name=file.parent.name)).mkdir(exist_ok=True)
        lines.append(f"{file.rename(folder / file.name).name}\t{file.parent.name}\t0\t0\t9\t9\n")
    (data / "val/val_annotations.txt").write_text("".join(lines))
    assert command("pack", data, tmp_path / "pack") == 0
    for source in data, tmp_path / "pack":
        task, truth = load_benchmark(preset(data_dir=source, num_base_classes=2, num_novel_classes=2).data, tmp_path)
        assert np.bincount(truth.test_labels).tolist() == [2] * 4 and not task.damaged


@pytest.mark.parametrize("words", [["train", "--data-dir", "{}"], ["pack", "{}", "{}.pack"]], ids=["train", "pack"])
def test_a_data_set_further_down_is_named(words, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = write_tree(tmp_path / "kaggle/ILSVRC/Data/CLS-LOC")
    assert command(*(word.format(tmp_path / "kaggle") for word in words)) == 2
    assert f"Did you mean {data}?" in capsys.readouterr().err


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags.tobytes()


def turned_png(kind):
    info, file = PngImagePlugin.PngInfo(), io.BytesIO()
    if kind == "raw profile":
        info.add_text("Raw profile type exif", f"\nexif\n{len(exif(6))}\n{exif(6).hex()}", zip=True)
    else:
        info.add_itxt("XML:com.adobe.xmp", '<x tiff:Orientation="6"/>')
    photo(0, (40, 24)).save(file, "PNG", pnginfo=info)
    content = file.getvalue()
    if kind == "XMP after the pixels":
        start, pixels = content.index(b"iTXt") - 4, content.index(b"IDAT") - 4
        return content[:start] + content[pixels:-12] + content[start:pixels] + content[-12:]
    return content


@pytest.mark.parametrize("kind", ["XMP", "raw profile", "XMP after the pixels"])
def test_the_index_turns_a_png_as_pillow_does(kind, tmp_path):
    (tmp_path / "a.png").write_bytes(turned_png(kind))
    assert probe(str(tmp_path / "a.png")) == (24, 40, Kind.UNUSUAL) and read_picture(tmp_path / "a.png").size == (
        24,
        40,
    )


@pytest.mark.parametrize("blocks", [(1, 6), (6, 1), (1, 3)])
def test_every_decoder_goes_by_a_jpeg_s_first_exif_block(blocks, tmp_path):
    pytest.importorskip("nvidia.dali")
    photo(0, (40, 24)).save(file := io.BytesIO(), "JPEG", quality=95, subsampling=0)
    segments = b"".join(b"\xff\xe1" + (len(exif(own)) + 2).to_bytes(2) + exif(own) for own in blocks)
    (tmp_path / "a.jpg").write_bytes(file.getvalue()[:2] + segments + file.getvalue()[2:])
    features = [
        comex_fast.embed([tmp_path / "a.jpg"], nn.Flatten(), 8, tmp_path / loader, loader=loader)
        for loader in ("torch", "dali")
    ]
    torch.testing.assert_close(*features, atol=0.05, rtol=0)


@pytest.mark.parametrize(
    ("originals", "previews"),
    [
        ("My.photoslibrary/originals/0", "My.photoslibrary/resources/derivatives/0"),
        ("2024", "Catalog Previews.lrdata/0"),
        ("2024", "2024/Thumbnails"),
    ],
)
def test_previews_are_no_photos(originals, previews, tmp_path, caplog):
    for folder, size in (originals, (40, 30)), (previews, (8, 6)), ("thumbs", (40, 30)):
        (tmp_path / "pile" / folder).mkdir(parents=True)
        for seed in range(3):
            photo(seed, size).save(tmp_path / "pile" / folder / f"{seed}.jpg")
    images = index_folder(tmp_path / "pile", tmp_path / "cache").readable(skipped := [])
    assert images.sizes.tolist() == [[40, 30]] * 6 and len(skipped) == 1 and skipped[0] in caplog.text


def test_a_transformer_s_default_size_fits_its_patches(album, tmp_path):
    transformers = pytest.importorskip("transformers")
    transformers.ViTModel(transformers.ViTConfig(**TINY_VIT, patch_size=32)).save_pretrained(tmp_path / "vit")
    transformers.ViTImageProcessor().save_pretrained(tmp_path / "vit")
    edged = Image.new("RGB", (112, 112))
    edged.paste("white", (100, 0, 112, 112))
    plain, other = comex_fast.embed([Image.new("RGB", (112, 112)), edged], tmp_path / "vit", cache_dir=tmp_path)
    assert not torch.allclose(plain, other, atol=1e-3)
    photos = {"labelled": album / "known", "unlabelled": album / "pile", "report": False}
    for _ in range(2):
        comex_fast.train(preset(**photos, encoder=tmp_path / "vit", out=tmp_path / "run"))
        assert comex_fast.load(tmp_path / "run").model.encoder.preprocessing.image_size == 128


def test_a_timm_model_of_another_owner_gives_its_features(tmp_path, monkeypatch):
    timm, hub = pytest.importorskip("timm"), pytest.importorskip("huggingface_hub.constants")
    monkeypatch.setattr(hub, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(hub, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "hub/models--someone--net"
    snapshot = repository / "snapshots" / ("a" * 40)
    timm.models._hub.save_for_hf(timm.create_model("test_resnet"), snapshot, safe_serialization=True)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("a" * 40)
    by_name, by_folder = (
        comex_fast.embed([photo(0)], own, 32, tmp_path / f"cache{place}")
        for place, own in enumerate(["someone/net", snapshot])
    )
    assert torch.equal(by_name, by_folder)


def test_squeezenet_gives_the_features_before_its_classifier(tmp_path, monkeypatch):
    weights = torchvision.models.squeezenet1_1().state_dict()
    monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", lambda *_, **__: weights)
    assert comex_fast.embed([photo(0)], "torchvision/squeezenet1_1", 32, tmp_path).shape == (1, 512)


def test_a_naflex_model_is_refused_for_what_it_is(tmp_path):
    transformers = pytest.importorskip("transformers")
    transformers.Siglip2VisionModel(transformers.Siglip2VisionConfig(**TINY_VIT)).save_pretrained(tmp_path)
    transformers.Siglip2ImageProcessor().save_pretrained(tmp_path)
    with pytest.raises(InputError, match="NaFlex"):
        comex_fast.embed([photo(0)], tmp_path, cache_dir=tmp_path / "cache")


def test_an_encoder_that_draws_random_numbers_is_refused(tmp_path):
    class Noisy(nn.Module):
        def forward(self, images):
            return nn.functional.dropout(images.flatten(1))

    with pytest.raises(InputError, match="draws random numbers"):
        comex_fast.embed([photo(0)], Noisy(), 8, tmp_path)


def test_joined_image_folders_keep_their_classes_names(tmp_path):
    first, second = (
        ImageFolder(write_tree(tmp_path / own[0], own) / "train") for own in (["bee", "cat"], ["ant", "bee"])
    )
    unlabelled = [photo(seed) for seed in range(900, 910)]
    comex_fast.train(
        tiny(tmp_path / "run", num_novel_classes=2, held_out=0.0), labelled=first + second, unlabelled=unlabelled
    )
    run = comex_fast.open_review(tmp_path / "run").run
    assert run.read_description()["base_classes"] == ["ant", "bee", "cat"]
    assert np.bincount(run.read_manifest().roles + 1).tolist() == [10, 6, 12, 6]


def test_a_lock_that_a_killed_run_left_on_a_share_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(filelock, "FileLock", filelock.SoftFileLock)
    (tmp_path / ".lock").write_text("1\nanother-node\n")
    with pytest.raises(InputError, match=f"delete {tmp_path / '.lock'}"):
        comex_fast.train(tiny(tmp_path))
    (tmp_path / ".lock").unlink()
    assert comex_fast.train(tiny(tmp_path))


def test_a_store_that_cannot_be_locked_is_waited_for_once(tmp_path, monkeypatch):
    tries = []

    def refusing(*arguments, **_):
        tries.append(arguments)
        raise sqlite3.OperationalError("database is locked")

    monkeypatch.setattr(sqlite3, "connect", refusing)
    own = store.FeatureStore(tmp_path)
    assert [list(own.read(1, view, np.arange(3))) for view in range(4)] == [[]] * 4 and len(tries) == 1


def tokens_of(digests, encoded, between=lambda: None):
    def encode(missing):
        for row in missing:
            encoded.append(row)
            yield np.full((1, 300), digests[row], np.float32)
            between()

    return encode


def token_values(cache, digests, encoded, **options):
    own = token_store.TokenStore(cache, "0" * 32, np.dtype(("<f4", (300,))))
    records, places = own.mapped(digests, tokens_of(digests, encoded, **options))
    return records[places].min(1).tolist()


def test_tokens_that_were_damaged_are_encoded_again(tmp_path):
    digests, encoded = np.arange(1, 6), []
    token_values(tmp_path, digests, [])
    with closing(next(tmp_path.glob("tokens/*.bin")).open("r+b")) as file:
        file.seek(1300)
        file.write(bytes(100))
    for _ in range(2):
        assert token_values(tmp_path, digests, encoded) == [1, 2, 3, 4, 5] and encoded == [1]


def test_the_cache_may_be_cleared_while_tokens_are_stored(tmp_path):
    def clear():
        assert command("cache", "--cache-dir", tmp_path, "--clear") == 0

    assert token_values(tmp_path, np.arange(1, 4), [], between=clear) == [1, 2, 3]


def test_a_held_token_lock_is_named(tmp_path, caplog):
    (tmp_path / "tokens").mkdir()
    lock = filelock.FileLock(tmp_path / "tokens" / f"{'0' * 32}.lock", thread_local=False)
    holder = threading.Thread(target=lock.acquire)
    holder.start()
    holder.join()
    threading.Timer(4, lock.release).start()
    assert token_values(tmp_path, np.arange(1, 3), []) == [1, 2] and lock.lock_file in caplog.text


@pytest.mark.parametrize("name", ["small", "cifar10", "digits"])
def test_the_defaults_follow_a_large_image_size(name):
    for config in preset(name, image_size=224), preset(name).with_settings(image_size=224):
        checks.check(config)
        assert config.architecture.encoder != "convnet"
    with pytest.raises(InputError, match="pad_prob"):
        checks.check(preset(name, image_size=224, pad_prob=0.5))


def test_pretrain_takes_no_compile_and_warns_only_of_flags_that_were_given(tmp_path, capsys):
    flags = ["--dataset", "CIFAR10", "--data_dir", write_tree(tmp_path / "data", train=2), "--max_epochs", 0]
    flags += ["--num_base_classes", 2, "--num_novel_classes", 2, "--log_dir", tmp_path, "--checkpoint_dir", tmp_path]
    assert command("pretrain", *flags, "--hidden_dim", 8, "--no-compile", "--comment", "a") == 0
    assert "no effect" not in capsys.readouterr().err
    assert not json.loads(next(tmp_path.glob("*-a/config.json")).read_text())["settings"]["compile"]


def test_a_sweep_does_not_warn_of_the_settings_that_it_makes_itself(tmp_path, capsys):
    assert (
        command(
            "sweep", *tiny_flags(tmp_path, epochs=0), "--seeds", 0, "--grid", "batch-experts=false,true", "reg-weight=0"
        )
        == 0
    )
    assert "no effect" not in capsys.readouterr().err


def test_a_learnable_temperature_is_refused():
    temperature, rows = torch.tensor(0.1, requires_grad=True), torch.rand(4, 3)
    tables = torch.rand(2, 4, 2), torch.rand(1, 2, 4, 3), torch.tensor([0, 1]), torch.rand(1, 2, 2, 3), 2
    for op in (
        lambda: swapped_cross_entropy(*tables, temperature),
        lambda: queue_aggregate(rows, rows, rows, temperature),
    ):
        with pytest.raises(TypeError, match="no gradient"):
            op()
