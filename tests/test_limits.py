"""Oversized and hostile inputs end quickly, with their cause, and run no code."""

import http.server
import json
import os
import shutil
import struct
import subprocess
import sys
import threading
import zlib
from pathlib import Path

import pytest
import torch
from PIL import Image

import comex_fast
from comex_fast import InputError
from comex_fast.encoders.hub import build_encoder
from comex_fast.settings.groups import Preprocessing
from helpers import PROGRAM, read_rows, tiny, tiny_flags, write_tree

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it caps memory with ulimit")


def capped(arguments, **environment):
    """The program, with 4 GB for its data."""
    command = ["bash", "-c", 'ulimit -d 4000000 && exec "$@"', "bash", *PROGRAM, *arguments]
    run = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=300)
    assert "Traceback" not in run.stderr
    return run


def black_png(width, height):
    """A valid one-bit PNG, which is tiny on disk."""

    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    header, pixels = struct.pack(">IIBBBBB", width, height, 1, 0, 0, 0, 0), bytes(height * (1 + width // 8))
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(pixels)) + chunk(b"IEND", b"")


@linux_only
def test_a_picture_past_the_pixel_limit_is_skipped_without_decoding(tmp_path):
    data = write_tree(tmp_path / "data")
    (data / "train/cat/huge.png").write_bytes(black_png(40_000, 40_000))
    run = capped(tiny_flags(tmp_path / "run", preset="digits", data_dir=data, num_base_classes=2, num_novel_classes=2))
    (skipped,) = read_rows(tmp_path / "run/skipped.csv")
    assert run.returncode == 0 and "exceeds limit of 400000000 pixels" in skipped["reason"]


@linux_only
def test_200_megapixels_with_little_memory_are_decoded_small_or_skipped_by_name(tmp_path):
    Image.new("L", (16_320, 12_240), 90).save(tmp_path / "sensor.jpg")
    (tmp_path / "scan.png").write_bytes(black_png(16_320, 12_240))
    program = """
import resource, sys
from PIL import Image
from comex_fast.data.decoding.pictures import least_side, read_picture, why_unreadable
Image.MAX_IMAGE_PIXELS = None
used = next(int(line.split()[1]) * 1024 for line in open("/proc/self/status") if line.startswith("VmData"))
resource.setrlimit(resource.RLIMIT_DATA, (used + 150_000_000,) * 2)
print(read_picture("sensor.jpg", least_side(112)).size, why_unreadable("scan.png"))
"""
    run = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert run.stdout == "(510, 383) its 16320 x 12240 pixels do not fit in memory\n", run.stderr


@linux_only
def test_running_out_of_memory_names_the_setting(tmp_path):
    run = capped(tiny_flags(tmp_path, queue_size=1_000_000, proj_dim=160, pretrain_epochs=0))
    assert run.returncode and "lower --queue-size" in run.stderr


@linux_only
def test_a_model_that_cannot_be_downloaded(tmp_path):
    pytest.importorskip("transformers")

    class EmptyHub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_error(404)

        do_GET = do_HEAD

    with http.server.HTTPServer(("127.0.0.1", 0), EmptyHub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        address = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "no_proxy": "127.0.0.1"}
        run = capped(tiny_flags(tmp_path, encoder="nobody/nothing"), **address)
        hub.shutdown()
    assert run.returncode == 2 and "cannot use --encoder nobody/nothing" in run.stderr


class Trap:
    """Unpickling it creates a file."""

    def __init__(self, mark):
        self.mark = mark

    def __reduce__(self):
        return Path.touch, (self.mark,)


def test_a_pretrained_file_runs_no_code(tmp_path):
    torch.save({"weights": Trap(tmp_path / "mark")}, tmp_path / "trap.cp")
    with pytest.raises(InputError, match="not a checkpoint of tensors"):
        comex_fast.train(tiny(tmp_path / "run", pretrained=tmp_path / "trap.cp"))
    assert not (tmp_path / "mark").exists()


@pytest.mark.parametrize("library", ["transformers", "timm"])
def test_an_encoders_pickled_weights_run_no_code(library, dinov2, tmp_path):
    folder = shutil.copytree(dinov2, tmp_path / "encoder", ignore=shutil.ignore_patterns("*.safetensors"))
    if library == "timm":
        (folder / "config.json").write_text(json.dumps({"architecture": "test_vit", "pretrained_cfg": {}}))
    torch.save({"weights": Trap(tmp_path / "mark")}, folder / "pytorch_model.bin")
    with pytest.raises(InputError, match=r"(?i)weights.only"):
        build_encoder(str(folder), Preprocessing(16))
    assert not (tmp_path / "mark").exists()


def test_code_that_an_encoders_settings_name_is_not_run(dinov2, tmp_path):
    folder = shutil.copytree(dinov2, tmp_path / "encoder")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'mark')!r}, 'w')")
    named = {"auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"}, "attn_implementation": "no-kernel"}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | named))
    assert build_encoder(str(folder), Preprocessing(16)).network.model.config._attn_implementation == "sdpa"
    assert not (tmp_path / "mark").exists()
